"""Read adapter_config.json with peft, and refuse every option that the engine does not reproduce."""

import re
from typing import Any

from pydantic import BaseModel, ConfigDict, PositiveInt, ValidationError

from kserve_llm.config import Config
from kserve_llm.errors import InvalidRequest, excerpt
from kserve_llm.storage.adapter import CONFIG, naming_file
from kserve_llm.storage.model import one_line
from kserve_llm.storage.text import json_object

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
# What quantized copies and mirrors add to a model's name: unsloth/llama-3-8b-bnb-4bit is meta-llama/Meta-Llama-3-8B.
_AFFIXES = re.compile(
    r"^meta-|([-_](unsloth|hf|bnb|[48]-?bit|nf4|gptq|awq|int[48]|fp8(-dynamic|-block)?|bf16|fp16"
    r"|gguf|i1|i?q\d(_[a-z\d]{1,3}){1,2}))+$"
)
_FIRST_OWNER = re.compile(r"(?<=/)[^_]+_(?=.*gguf$)", re.IGNORECASE)  # as in bartowski/Qwen_Qwen3-8B-GGUF
# These shape training or loading, and leave no trace in what saved weights compute.
_INERT = {
    *("peft_type", "peft_version", "auto_mapping", "base_model_name_or_path", "revision", "inference_mode"),
    *("lora_dropout", "fan_in_fan_out", "eva_config", "megatron_core", "qalora_group_size", "runtime_config"),
}
# The other initializations, such as PiSSA and LoftQ, change the base model's own weights.
_CHOICES = {"task_type": ("CAUSAL_LM",), "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal", "nora")}
_OFF: tuple[Any, ...] = (False, "", [], {})  # so an option of a newer peft is accepted while it is not used


class _Options(BaseModel):
    """The options that the engine reproduces. peft itself checks no types."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False, from_attributes=True)

    r: PositiveInt
    lora_alpha: float
    use_rslora: bool
    use_dora: bool
    rank_pattern: dict[str, PositiveInt]
    alpha_pattern: dict[str, float]
    target_modules: str | set[str]
    exclude_modules: str | set[str] | None
    layers_to_transform: int | list[int] | None
    layers_pattern: str | list[str] | None
    modules_to_save: list[str] | None
    ensure_weight_tying: bool


def read_options(raw: bytes, config: Config) -> dict[str, Any]:
    """The options that matter, as JSON with every default filled in. The same meaning gives the same value."""
    from peft import LoraConfig

    with naming_file(CONFIG):
        # Unsloth adds notes on how it trained, such as unsloth_load_in_4bit.
        given = {name: value for name, value in json_object(raw).items() if not name.startswith("unsloth_")}
    given = {name: value for name, value in given.items() if value is not None}
    if given.get("peft_type") != "LORA":
        raise InvalidRequest(f"only LORA adapters are supported, but peft_type is {excerpt(given.get('peft_type'))}")
    _check_base(given.get("base_model_name_or_path"), config)
    defaults = LoraConfig().to_dict()
    for name, value in given.items():
        usual = _CHOICES.get(name) or ((defaults[name],) if defaults.get(name) else _OFF)
        if name not in _INERT and name not in _Options.model_fields and value not in usual:
            hint = "" if name in defaults else ": peft does not know it, so remove it if it is only a note"
            raise InvalidRequest(f"the option {excerpt(name)} is {excerpt(value)}, which is not supported{hint}")
    try:
        lora = LoraConfig(**{name: value for name, value in given.items() if name in _Options.model_fields})
        options = _Options.model_validate(lora).model_dump()
    except ValidationError as failure:
        first = failure.errors()[0]
        rule = first["msg"].replace("Input should", "it must")
        raise InvalidRequest(f"{CONFIG} has an invalid {first['loc'][0]}: {excerpt(first['input'])}; {rule}") from None
    except (ValueError, TypeError) as error:
        raise InvalidRequest(f"peft refuses {CONFIG}: {one_line(error)}") from None
    return {name: sorted(value) if isinstance(value, set) else value for name, value in options.items()}


def _check_base(trained_on: object, config: Config) -> None:
    """Only hub names can be compared, and without their owners, as models are mirrored. Shapes are checked later."""
    served = [name for name in (config.model_id, *config.model_alias) if name and not name.lower().endswith(".gguf")]
    served += [_FIRST_OWNER.sub("", name) for name in served]
    if not (isinstance(trained_on, str) and _HUB_NAME.fullmatch(trained_on) and any(map(_HUB_NAME.fullmatch, served))):
        return
    if _model_of(trained_on) not in map(_model_of, (*served, *config.adapter_base)):
        raise InvalidRequest(
            f"it was trained on another base model, {excerpt(trained_on)}; "
            "if that is this model, give its name to --adapter_base or --model_alias"
        )


def _model_of(name: str) -> str:
    return _AFFIXES.sub("", name.rpartition("/")[2].lower())
