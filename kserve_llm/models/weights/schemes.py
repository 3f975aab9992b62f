"""What a `quantization_config` says, and whether the fused decoder reads it."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from kserve_llm.errors import StartupError
from kserve_llm.models.config import quantization

WHOLE = 2**62  # a block's side that spans the matrix
_BY_ROW, _BY_TENSOR = (1, WHOLE), (WHOLE, WHOLE)
_COMPRESSED_FORMATS = {"dense", "mixed-precision", *(f"{kind}-quantized" for kind in ("pack", "int", "float", "naive"))}


class Scheme(NamedTuple):
    """Each module may differ, so this lists what is possible, and the shapes of a module's tensors choose from it."""

    name: str  # for people, such as "gptq (int4)"
    layout: str | None = None  # awq, gptq, gptq_v2, scaled or mxfp4. None for one that is left to transformers
    bits: frozenset[int] = frozenset()
    blocks: frozenset[tuple[int, int]] = frozenset()  # the outputs and inputs that share a scale
    symmetric: bool = True
    reordered: bool = False  # whether a group's inputs are scattered over the row


class _Variant(Exception):
    """Something that only transformers may be able to run. The message names it."""


def scheme_of(hf_config: Any) -> Scheme | None:
    """None for a checkpoint of plain floats."""
    if not (settings := quantization(hf_config)):
        return None
    if not isinstance(settings, dict):
        raise StartupError("the quantization_config in config.json must be a JSON object")
    method = str(settings.get("quant_method", "bitsandbytes" if "load_in_8bit" in settings else "an unnamed method"))
    if method not in _METHODS:
        return Scheme(method)
    try:
        scheme = _METHODS[method](settings)
    except _Variant as variant:
        return Scheme(f"{method} ({variant})")
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise StartupError(f"the quantization_config for {method} in config.json is not valid: {reason}") from None
    return scheme._replace(name=f"{method} ({scheme.name})" if scheme.name else method)


def _awq(settings: dict[str, Any]) -> Scheme:
    _only({"gemm"}, str(settings.get("version") or settings.get("format") or "gemm").lower())
    if settings.get("backend") == "llm-awq":
        raise _Variant("llm-awq")
    name = _only({"int4"}, f"int{settings.get('bits', 4)}")
    return Scheme(name, "awq", frozenset([4]), _blocks([(1, settings.get("group_size", 128))]), symmetric=False)


def _gptq(settings: dict[str, Any]) -> Scheme:
    layout = "marlin" if settings.get("is_marlin_format") else settings.get("checkpoint_format", settings.get("format"))
    layout = _only({"gptq", "gptq_v2"}, str(layout or "gptq").lower())
    _only({"packed in int32"}, f"packed in {settings.get('pack_dtype') or 'int32'}")
    # GPTQModel's `dynamic` changes the settings of the modules that match a pattern.
    each = [settings, *(settings | (changes or {}) for changes in (settings.get("dynamic") or {}).values())]
    name = ", ".join(sorted({_only({"int4", "int8"}, f"int{own['bits']}") for own in each}))
    bits, blocks = frozenset(int(own["bits"]) for own in each), _blocks((1, own.get("group_size", 128)) for own in each)
    reordered = bool(settings.get("desc_act")) and not settings.get("static_groups")
    return Scheme(name, layout, bits, blocks, all(own.get("sym", True) for own in each), reordered)


def _fp8(settings: dict[str, Any]) -> Scheme:
    _only({"e4m3"}, settings.get("fmt") or "e4m3")
    blocks = _blocks([settings.get("weight_block_size") or (128, 128)])
    return Scheme("", "scaled", frozenset([8]), blocks | {_BY_ROW, _BY_TENSOR})


def _compressed_tensors(settings: dict[str, Any]) -> Scheme:
    settings = settings | (settings.get("quantization_config") or {})  # some versions nest it
    for transform in ((settings.get("transform_config") or {}).get("config_groups") or {}).values():
        # Those of the weights are already in them. transformers would leave the others out, and answer with noise.
        if {each["location"] for each in transform["apply"]} - {"weight_input", "weight_output"}:
            raise StartupError(
                "the checkpoint's compressed-tensors transform_config rotates activations: nothing runs it"
            )
    _only({"dense"}, (settings.get("sparsity_config") or {}).get("format") or "dense")
    groups = list((settings.get("config_groups") or {}).values())
    if preset := next((group for group in groups if not isinstance(group, dict)), None):
        raise _Variant(f"a preset scheme for {preset}")
    for part in (settings, *groups):
        _only(_COMPRESSED_FORMATS, part.get("format") or "dense")
    weights = [group["weights"] for group in groups if group.get("weights")]
    kinds = {
        f"{'fp' if each.get('type') == 'float' else each.get('type', 'int')}{each['num_bits']}" for each in weights
    }
    return Scheme(
        ", ".join(_only({"int4", "int8", "fp8"}, kind) for kind in sorted(kinds)),
        "scaled",
        frozenset(int(each["num_bits"]) for each in weights),
        _blocks(map(_compressed_block, weights)),
        all(each.get("symmetric", True) for each in weights),
        any(each.get("actorder") in (True, "group", "dynamic") for each in weights),
    )


def _compressed_block(weights: dict[str, Any]) -> Any:
    strategy = weights.get("strategy") or ("group" if weights.get("group_size") else "tensor")
    if _only({"tensor", "channel", "group", "block"}, strategy) == "block":
        sides = weights["block_structure"]
        return sides.split("x") if isinstance(sides, str) else sides
    return (1, weights["group_size"]) if strategy == "group" else _BY_ROW if strategy == "channel" else _BY_TENSOR


def _only(known: set[str], found: str) -> str:
    if found not in known:
        raise _Variant(found)
    return found


def _blocks(stated: Iterable[Any]) -> frozenset[tuple[int, int]]:
    blocks = frozenset((int(height), WHOLE if width == -1 else int(width)) for height, width in stated)
    for height, width in blocks:
        if min(height, width) < 1:
            raise ValueError(f"a group's or block's size must be positive, got {min(height, width)}")
        if width % 16:
            raise _Variant(f"groups of {width}")
    return blocks


_METHODS: dict[str, Callable[[dict[str, Any]], Scheme]] = {  # by quant_method
    "awq": _awq,
    "gptq": _gptq,
    "fp8": _fp8,
    "mxfp4": lambda _: Scheme("", "mxfp4"),
    "fbgemm_fp8": _fp8,
    "compressed-tensors": _compressed_tensors,
}
