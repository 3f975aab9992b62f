"""Any transformers causal LM: packed where that is right, else one sequence at a time, else refused by name."""

import contextlib
import copy
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
)
from transformers.quantizers.auto import AutoHfQuantizer

from kserve_llm.config import EngineConfig
from kserve_llm.errors import StartupError, is_out_of_memory
from kserve_llm.kernels.reference import Kernels
from kserve_llm.kernels.weight import FLOAT, Format
from kserve_llm.models.batch import Batch
from kserve_llm.models.config import architecture_name, quantization, runs_own_code
from kserve_llm.models.hf.experts import expert_weights
from kserve_llm.models.hf.fallback import Fallback
from kserve_llm.models.hf.hub_kernels import allow_hub_kernels
from kserve_llm.models.hf.packed import Packed
from kserve_llm.models.hf.probe import Probe
from kserve_llm.models.hf.wrapped import Unsupported, WrappedModel, wrapped_bytes
from kserve_llm.models.network import Inputs, Network
from kserve_llm.models.weights.schemes import scheme_of
from kserve_llm.storage.model import one_line
from kserve_llm.types import CacheGroup

logger = logging.getLogger(__name__)


class _GeneralNetwork(WrappedModel):
    """A transformers model, run by the packed path or else by the fallback."""

    def __init__(self, model: Any, config: EngineConfig, kernels: Kernels, format: Format) -> None:
        super().__init__(model, kernels, format)
        self._executor = self._choose(config.model_path, Probe(self))
        self.keep_adaptable_targets()
        self.path = self._executor.path

    def _choose(self, path: str, probe: Probe) -> Packed | Fallback:
        name = type(self.model).__name__
        if path != "fallback":
            try:
                return Packed(self, probe)
            except Exception as error:  # a model's own code can fail in any way on a batch that it does not expect
                logger.debug("The packed trial failed", exc_info=True)
                if path == "packed":
                    raise StartupError(f"--model_path packed cannot run {name}: {_reason(error)}") from error
                logger.warning("%s runs one sequence at a time, without prefix caching: %s", name, _reason(error))
        return Fallback(self, probe)

    def cache_groups(self) -> tuple[CacheGroup, ...]:
        return (self._executor.cache_group,)

    def allocate(self, blocks: int, max_tokens: int, max_model_len: int) -> None:
        self._executor.allocate(blocks)

    def run(self, hidden: Tensor, inputs: Inputs, batch: Batch) -> Tensor:
        return self._executor.run(hidden, inputs, batch)

    def release(self, sequence_id: int) -> None:
        self._executor.release(sequence_id)


def load_general(folder: Path, hf_config: Any, config: EngineConfig, kernels: Kernels, format: Format) -> Network:
    name = architecture_name(hf_config)
    if _auto_class(hf_config, config) is None:
        own_code = "AutoModelForCausalLM" in getattr(hf_config, "auto_map", ())
        remedy = "; pass --trust_remote_code to run its own code" if own_code else ""
        raise StartupError(f"transformers cannot run {name} as a causal language model{remedy}")
    allow_hub_kernels(config.trust_remote_code)
    method = _check_quantization(hf_config, config)
    with loading_errors(name, method, config.trust_remote_code):
        return _GeneralNetwork(_read(folder, hf_config, config, kernels), config, kernels, format)


@contextlib.contextmanager
def loading_errors(name: str, method: str | None = None, trusted: bool = False) -> Iterator[None]:
    """A model's own code can fail in any way. `method` is how its checkpoint is quantized."""
    try:
        yield
    except Exception as error:
        if isinstance(error, StartupError) or is_out_of_memory(error):
            raise
        logger.debug("Loading failed", exc_info=True)
        quantized = f", quantized with {method}," if method else ""
        blocked = method and not trusted and "kernel" in str(error)
        remedy = "; kernels from the hub run only with --trust_remote_code" if blocked else ""
        raise StartupError(f"{name}{quantized} cannot be served: {_reason(error)}{remedy}") from error


def general_bytes(hf_config: Any, config: EngineConfig, format: Format, dtype: torch.dtype, on_cpu: bool) -> int:
    """The most that the weights will take, from a model without values.

    transformers loads them whole before any is quantized. On a CPU that is only a map of the files, but for experts.
    """
    allow_hub_kernels(config.trust_remote_code)
    try:
        model = _build(copy.deepcopy(hf_config), config, torch.device("meta"), dtype)
    except Exception:  # loading will fail too, and say why
        return 0
    has_experts = any(expert_weights(module, format) for module in model.modules())
    return wrapped_bytes(model, format if on_cpu and not has_experts else FLOAT)


def stays_quantized(hf_config: Any, config: EngineConfig) -> bool:
    """transformers widens compressed-tensors, and also MXFP4 and FP8 unless it may take kernels from the hub."""
    settings = quantization(hf_config)
    widened = ("compressed-tensors",) if config.trust_remote_code else ("compressed-tensors", "mxfp4", "fp8")
    return bool(settings) and settings.get("quant_method") not in widened


def _reason(error: Exception) -> str:
    return str(error) if isinstance(error, Unsupported) else f"{type(error).__name__}: {one_line(error)}"


def _check_quantization(hf_config: Any, config: EngineConfig) -> str | None:
    """The method that the checkpoint was quantized with, if any."""
    scheme, settings = scheme_of(hf_config), quantization(hf_config)
    if scheme is None or config.random_weights:
        return None
    # transformers would skip a method that it does not know, and read the packed numbers as weights.
    if not {"quant_method", "load_in_8bit"} & settings.keys() or not AutoHfQuantizer.supports_quant_method(settings):
        raise StartupError(f"The checkpoint is quantized with {scheme.name}, which transformers cannot run")
    if not stays_quantized(hf_config, config):
        logger.warning("THE WEIGHTS ARE WIDENED to --dtype: transformers cannot multiply %s here", scheme.name)
        settings["dequantize"] = True
        if "config_groups" in settings:
            settings["run_compressed"] = False  # its name in earlier versions of transformers
    return scheme.name


def _auto_class(hf_config: Any, config: EngineConfig) -> Any:
    """A model with a vision tower may have no class for text alone. Its own runs text too."""
    if type(hf_config) in MODEL_FOR_CAUSAL_LM_MAPPING or runs_own_code(hf_config, config):
        return AutoModelForCausalLM
    return AutoModelForImageTextToText if type(hf_config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING else None


def _options(config: EngineConfig, dtype: torch.dtype) -> dict[str, Any]:
    # Eager attention is each model's own definition: the others drop soft caps and sinks.
    return {"dtype": dtype, "attn_implementation": "eager", "trust_remote_code": config.trust_remote_code}


def _build(hf_config: Any, config: EngineConfig, device: torch.device, dtype: torch.dtype) -> Any:
    with device:
        model = _auto_class(hf_config, config).from_config(hf_config, **_options(config, dtype))
    return model.eval().requires_grad_(False)


def _read(folder: Path, hf_config: Any, config: EngineConfig, kernels: Kernels) -> Any:
    if config.random_weights:
        torch.manual_seed(0)
        return _build(hf_config, config, kernels.device, kernels.dtype)
    options = _options(config, kernels.dtype)
    if (quantization(hf_config) or {}).get("quant_method") == "fp8":
        # transformers would drop a scale that has AutoFP8's name, and take the codes for weights.
        options["key_mapping"] = {r"\.weight_scale$": ".weight_scale_inv"}
    loaded: Any = _auto_class(hf_config, config).from_pretrained(
        folder,
        config=hf_config,
        device_map=kernels.device,
        use_safetensors=None if config.allow_pickle else True,
        ignore_mismatched_sizes=True,  # so that they are in the report, by name
        output_loading_info=True,
        **options,
    )
    model, report = loaded
    check_report(report, config)
    return model.eval().requires_grad_(False)


def check_report(report: dict[str, Any], config: EngineConfig) -> None:
    """transformers makes up the weights that it does not find."""
    if missing := sorted(report["missing_keys"]):
        raise StartupError(f"{config.source} lacks {len(missing)} of the model's weights, such as {missing[0]}")
    for key, found, wanted in sorted(report["mismatched_keys"]):
        raise StartupError(f"{key} has the shape {list(found)}, but config.json implies {list(wanted)}")
