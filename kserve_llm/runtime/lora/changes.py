"""An adapter's tensors, checked against its config and the model, and merged with others."""

import hashlib
import io
import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kserve_llm.errors import InvalidRequest, excerpt
from kserve_llm.models.network import Network
from kserve_llm.runtime.lora.names import Spelling, possible_spellings, spelling_of
from kserve_llm.storage.adapter import CONFIG, WEIGHTS, is_in_tower, read_header
from kserve_llm.types import AdapterPart

_OTHER_BASE = "it may be for another base model"
_compiled = lru_cache(4096)(re.compile)  # a pattern for each module of a large model overflows re's own cache
Options = Mapping[str, Any]  # adapter_config.json


class Factors(NamedTuple):
    """A module's weight gains `b @ a * scaling`. An embedding counts as a layer from tokens to features."""

    a: Tensor  # [rank, in_features]
    b: Tensor  # [out_features, rank]
    scaling: float
    magnitude: Tensor | None = None  # [out_features], for DoRA


@dataclass
class Changes:
    """All that one adapter does to the model."""

    factors: dict[str, Factors] = field(default_factory=dict)  # by module
    replaced: dict[str, tuple[Tensor, Tensor | None]] = field(default_factory=dict)  # a weight, and its bias
    unchanged: dict[str, Tensor] = field(default_factory=dict)  # peft's copies of the base model's own weights


def read_changes(parts: Sequence[AdapterPart], network: Network, max_rank: int) -> Changes:
    first = _read_part(parts[0], network, max_rank)
    if len(parts) == 1 and parts[0].weight == 1:
        return first
    # As peft's add_weighted_adapter(combination_type="linear"): each factor is a weighted sum of its own.
    merged = Changes()
    for index, part in enumerate(parts):
        changes = _read_part(part, network, max_rank) if index else first
        if changes.replaced or part.config.get("use_dora"):
            raise InvalidRequest("an adapter with use_dora or modules_to_save cannot be merged")
        merged.unchanged |= changes.unchanged
        for name, (a, b, scaling, _) in changes.factors.items():
            root = math.sqrt(abs(part.weight * scaling))
            a, b = a.float() * math.copysign(root, part.weight * scaling), b.float() * root
            if before := merged.factors.get(name):
                if len(a) != len(before.a):
                    raise InvalidRequest(f"a merge needs equal ranks, but {name} has {len(before.a)} and {len(a)}")
                a, b = a + before.a, b + before.b
            merged.factors[name] = Factors(a, b, 1.0)
    return merged


def _read_tensors(part: AdapterPart) -> dict[str, Tensor]:
    try:
        with open(os.path.join(part.folder, WEIGHTS), "rb") as stream:
            content = torch.empty(os.fstat(stream.fileno()).st_size, dtype=torch.uint8).numpy().data
            size = stream.readinto(content)
    except OSError as error:
        raise InvalidRequest(f"{WEIGHTS} cannot be read: {error.strerror}") from None
    if hashlib.sha256(content[:size]).hexdigest() != part.digest:
        raise InvalidRequest(f"{WEIGHTS} changed while it was read: try again")
    header = io.BytesIO(content[: 8 + int.from_bytes(content[:8], "little")])
    return {
        name.removeprefix("base_model.model."): torch.frombuffer(
            content, dtype=getattr(torch, dtype), count=math.prod(shape), offset=offset
        ).view(shape)
        for name, (dtype, shape, offset) in read_header(header, size).items()
        if not is_in_tower(name)
    }


def _read_part(part: AdapterPart, network: Network, max_rank: int) -> Changes:
    stored, options, changes = _read_tensors(part), part.config, Changes()
    own, spellings = spelling_of(network), possible_spellings(network, stored)
    tensors = {spellings[0].translate(name, own): tensor for name, tensor in stored.items()}
    tensors = {name: tensor for name, tensor in tensors.items() if name.partition(".lora_")[0] not in network.unused}

    def take(name: str, *shape: int) -> Tensor:
        if name not in tensors:
            raise InvalidRequest(f"{CONFIG} calls for {name}, which {WEIGHTS} lacks: {_OTHER_BASE}")
        if (found := tensors[name].shape) != shape:
            implied = f"this model and {CONFIG} imply {list(shape)}"
            raise InvalidRequest(f"{name} has the shape {list(found)}, but {implied}: {_OTHER_BASE}")
        return tensors.pop(name)

    embedding, head, vocabulary = network.embedding_name, network.head_name, network.vocab_size
    widths = {name: (target.in_features, target.out_features) for name, target in network.targets.items()}
    widths |= {embedding: (vocabulary, network.hidden_size), head: (network.head.in_features, vocabulary)}
    for name in tensors:
        if ".lora_" in name and (module := name.partition(".lora_")[0]) not in widths:
            reason = _why_fixed(module, network)
            raise InvalidRequest(f"this model has no layer {excerpt(module, 200)} that can be adapted: {reason}")

    for name, width in ((embedding, network.hidden_size), (head, network.head.in_features)):
        # With ensure_weight_tying, peft saves both of a tied pair and lists only one.
        tied = options.get("ensure_weight_tying") and embedding in changes.replaced and f"{name}.weight" in tensors
        listed = tuple(f".{saved}" for saved in options.get("modules_to_save") or ())
        if tied or any(f".{own.translate(name, spelling)}".endswith(listed) for spelling in spellings):
            bias = take(f"{name}.bias", vocabulary) if name == head and f"{name}.bias" in tensors else None
            changes.replaced[name] = take(f"{name}.weight", vocabulary, width), bias
        for copy in (name, f"{name}.base_layer"):
            if f"{copy}.weight" in tensors:
                changes.unchanged[name] = take(f"{copy}.weight", vocabulary, width)
            if name == head and f"{copy}.bias" in tensors:
                changes.unchanged[f"{name}.bias"] = take(f"{copy}.bias", vocabulary)

    try:
        choices = [_targets(options, network, spelling) for spelling in spellings]
        adapted = {name.partition(".lora_")[0] for name in tensors if ".lora_" in name}
        targets = next((choice for choice in choices if choice.keys() - {head} == adapted - {head}), choices[0])
        if options.get("ensure_weight_tying") and head in adapted:
            targets.setdefault(head, head)
        for name, spelled in targets.items():
            (inputs, outputs), (rank, scaling) = widths[name], rank_and_scaling(options, spelled)
            if rank > max_rank:
                raise InvalidRequest(f"its rank must be at most {max_rank} (--max_lora_rank), got {rank}")
            factor = f"{name}.lora_embedding_%s" if name == embedding else f"{name}.lora_%s.weight"
            a, b = take(factor % "A", rank, inputs), take(factor % "B", outputs, rank)
            magnitude = take(f"{name}.lora_magnitude_vector", outputs) if options.get("use_dora") else None
            changes.factors[name] = Factors(a, b, scaling, magnitude)
    except re.error as error:
        raise InvalidRequest(f"{CONFIG} has an invalid regular expression, {excerpt(error.pattern)}") from None

    if unused := next(iter(tensors), None):
        if ".lora_" in unused:
            raise InvalidRequest(f"{CONFIG} does not call for the tensor {excerpt(unused, 200)}")
        rule = "modules_to_save may hold only the embedding and the output head"
        raise InvalidRequest(f"the tensor {excerpt(unused, 200)} is not supported: {rule}")
    if not (changes.factors or changes.replaced):
        raise InvalidRequest(f"it changes no layer that text passes through in this model: {_OTHER_BASE}")
    return changes


def _why_fixed(module: str, network: Network) -> str:
    if "experts" in module.split(".") or module.endswith(".router"):
        return "routed experts cannot be, nor their router"
    if network.path == "fused" and module.endswith(".kv_b_proj"):
        return "the fused decoder folds it into attention, so try --model_path packed"
    if network.path == "fused" and module.endswith(".router.proj"):
        return "the fused decoder does not adapt routers, so try --model_path fallback"
    return _OTHER_BASE


def _targets(options: Options, network: Network, spelling: Spelling) -> dict[str, str]:
    """The modules that the config selects if it has this spelling, each with its name there."""
    modules = (*network.targets, network.embedding_name, network.head_name)
    names = {module: spelling_of(network).translate(module, spelling) for module in modules}
    return {module: name for module, name in names.items() if is_target(options, name, inner=module in network.targets)}


# peft's two rules are restated, since the engine starts seconds sooner without it. A test compares them.


def is_target(options: Options, name: str, *, inner: bool) -> bool:
    """`inner` is for a linear layer other than the head."""

    def matches(modules: str | Sequence[str]) -> bool:
        if isinstance(modules, str):
            return re.fullmatch(modules, name) is not None
        return any(f".{name}".endswith(f".{module}") for module in modules)

    targets, layers = options["target_modules"], options.get("layers_to_transform")
    saved = any(re.search(rf"(^|\.){module}($|\.)", name) for module in options.get("modules_to_save") or ())
    if saved or matches(options.get("exclude_modules") or ()):
        return False
    if isinstance(targets, str):
        return inner if targets.lower() == "all-linear" else matches(targets)
    if layers in (None, []) or name in targets or not matches(targets):
        return matches(targets)
    stacks = options.get("layers_pattern") or ()
    patterns = [rf"(?:^|\.){stack}" for stack in ([stacks] if isinstance(stacks, str) else stacks)] or [r"\.[^.]*"]
    found = next(filter(None, (re.search(rf"{pattern}\.(?P<layer>\d+)\.", name) for pattern in patterns)), None)
    return bool(found and found["layer"] and int(found["layer"]) in (layers if isinstance(layers, list) else [layers]))


def rank_and_scaling(options: Options, name: str) -> tuple[int, float]:
    def chosen(patterns: str, default: str) -> Any:
        by_pattern = (options.get(patterns) or {}).items()
        return next(
            (value for key, value in by_pattern if _compiled(rf"(.*\.)?({key})$").match(name)), options[default]
        )

    rank, alpha = chosen("rank_pattern", "r"), chosen("alpha_pattern", "lora_alpha")
    return rank, alpha / (math.sqrt(rank) if options.get("use_rslora") else rank)
