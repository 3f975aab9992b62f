"""Fill in a request's defaults and check its limits, so that the engine gets only what it can run."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, get_args

import pydantic

from kserve_llm.config import Config
from kserve_llm.errors import InvalidRequest, PromptTooLong, StartupError, excerpt
from kserve_llm.parameters import PARAMETERS, Parameters, Sampling
from kserve_llm.service.request import Request, Use
from kserve_llm.storage.text import text_or_file
from kserve_llm.types import ModelInfo, Task

_MAX_SALT_LENGTH = 1024
_ROUTES: dict[Use, str] = {
    "generate": "/v1/completions",
    "embed": "/v1/embeddings",
    "rerank": "/v1/rerank",
    "classify": "/v1/models/NAME:predict",
}


def _between(value: float, low: float, high: float, field: str, flag: str = "") -> None:
    if not low <= value <= high:
        raise InvalidRequest(f"must be from {low} to {high}{flag and f' ({flag})'}, got {value}", field=field)


def _at_most(count: int, limit: int, things: str, field: str, flag: str) -> None:
    if count > limit:
        raise InvalidRequest(f"must hold at most {limit} {things} ({flag}), got {count}", field=field)


def check_parameters(given: Parameters, config: Config, vocab_size: float = math.inf) -> None:
    for name, value in vars(given).items():
        if value is not None and (bounds := PARAMETERS[name].metadata["bounds"]):
            for number in value.values() if isinstance(value, Mapping) else [value]:
                _between(number, bounds[0], bounds[1], name)
    if given.truncate == 0:
        raise InvalidRequest("must be at least 1, or -1 for as many tokens as fit", field="truncate")
    for name in ("top_logprobs", "prompt_logprobs"):
        _between(getattr(given, name) or 0, 0, config.max_top_logprobs, name, "--max_top_logprobs")
    _at_most(len(given.stop or ()), config.max_stop_sequences, "strings", "stop", "--max_stop_sequences")
    for stop in given.stop or ():
        _at_most(len(stop), config.max_stop_length, "characters in a string", "stop", "--max_stop_length")
    for name in ("stop_token_ids", "logit_bias"):
        tokens = getattr(given, name) or ()
        _at_most(len(tokens), config.max_logit_bias, "tokens", name, "--max_logit_bias")
        for token in tokens:
            if not 0 <= token < vocab_size:
                raise InvalidRequest(f"must name token ids from 0 to {vocab_size - 1}, got {token}", field=name)


def uses_of(info: ModelInfo) -> tuple[Use, ...]:
    if info.task is Task.CLASSIFICATION:
        return ("rerank", "classify") if info.vector_size == 1 else ("classify",)
    return ("embed",) if info.task is Task.EMBEDDING else ("generate",)


def check_use(request: Request, name: str, info: ModelInfo) -> None:
    """The route must fit the model's task."""
    use, uses = request.pooling.use if request.pooling else "generate", uses_of(info)
    if use not in uses:
        labels = f" with {info.vector_size} labels, not one" if (use, *uses) == ("rerank", "classify") else ""
        route = _ROUTES[uses[0]].replace("NAME", name)
        raise InvalidRequest(
            f"{name} cannot {use}: its task is {info.task}{labels}; POST to {route}", code="wrong_task"
        )
    if info.encoder_len and request.parameters.prompt_logprobs is not None:
        raise InvalidRequest("cannot be scored, since an encoder-decoder model does not predict it", field="prompt")


def check_request(request: Request, config: Config, info: ModelInfo) -> None:
    check_parameters(request.parameters, config, info.vocab_size)
    if not request.prompts:
        raise InvalidRequest("must not be an empty list", field="prompt")
    own, things = (
        (config.max_inputs, "texts") if request.pooling else (config.max_choices, "choices, as prompts times n")
    )
    most = min(own, info.max_num_seqs + config.max_queue)
    flag = "--max_num_seqs plus --max_queue" if most < own else "--max_inputs" if request.pooling else "--max_choices"
    _between(request.n, 1, most, "n", flag)
    _at_most(len(request.prompts) * request.n, most, things, "prompt", flag)
    if len(request.cache_salt or "") > _MAX_SALT_LENGTH:
        raise InvalidRequest(f"must be at most {_MAX_SALT_LENGTH} characters", field="cache_salt")


def operator_defaults(config: Config, vocab_size: float = math.inf) -> Parameters:
    flag, given = "--generation_defaults", config.generation_defaults
    try:
        values = json.loads(text_or_file(given, flag)) if isinstance(given, str) else dict(given)
        if not isinstance(values, dict):
            raise StartupError(f"{flag} must be a JSON object")
        values = {"max_tokens" if name == "max_new_tokens" else name: value for name, value in values.items()}
        if unknown := [name for name in values if name not in PARAMETERS]:
            raise StartupError(f"{flag} has no {excerpt(unknown[0])}; it takes {', '.join(PARAMETERS)}")
        defaults = Parameters(**{name: _typed(name, value) for name, value in values.items()})
        check_parameters(defaults, config, vocab_size)
    except json.JSONDecodeError as error:
        raise StartupError(f"{flag} is not plain JSON: {error}{_json_advice(error)}") from None
    except InvalidRequest as error:
        raise StartupError(f"{flag}: {error}") from None
    return defaults


def _json_advice(error: json.JSONDecodeError) -> str:
    before, rest = error.doc[: error.pos].rstrip(), error.doc[error.pos :]
    causes = {
        "; it is empty": not before and not rest,
        "; remove the lines of backticks": rest.startswith("```"),
        "; remove the comment": rest.startswith(("//", "/*", "#")),
        "; remove the last comma": re.match(r",\s*[]}]", before[-1:] + rest) or re.match(r",\s*[]}]", rest),
    }
    return next((advice for advice, found in causes.items() if found), "")


def _typed(name: str, value: Any) -> Any:
    """A value from JSON, as the type that the parameter declares."""
    kind = get_args(PARAMETERS[name].type)[0]
    try:
        return pydantic.TypeAdapter(kind | (str if kind == Sequence[str] else kind) | None).validate_python(value)
    except pydantic.ValidationError as error:
        raise InvalidRequest(f"is invalid: {error.errors()[0]['msg']}", field=name) from None


def model_defaults(generation_config: Mapping[str, Any]) -> Parameters:
    values: dict[str, Any] = {}
    for name, declaration in PARAMETERS.items():
        value, bounds = generation_config.get(name), declaration.metadata["bounds"]
        if declaration.metadata["from_model"] and isinstance(value, int | float) and bounds[0] <= value <= bounds[1]:
            values[name] = get_args(declaration.type)[0](value)
    if generation_config.get("do_sample") is False:
        values["temperature"] = 0.0
    return Parameters(**values)


def merged(*layers: Parameters) -> Parameters:
    """Each parameter from the first layer that sets it."""
    given = {name: value for layer in reversed(layers) for name, value in vars(layer).items() if value is not None}
    return Parameters(**given)


def room(info: ModelInfo) -> int:
    """The most tokens that one sequence can hold."""
    return min(info.max_model_len, info.cache_tokens)


def kept_tokens(parameters: Parameters, asked: Parameters, info: ModelInfo) -> int | None:
    """How many of the prompt's tokens `truncate` keeps. With -1, a default `max_tokens` gets at most half the room."""
    if parameters.truncate != -1:
        return parameters.truncate
    if info.encoder_len:
        return min(info.encoder_len, room(info) // 2)
    reply = max(1, asked.min_tokens or 0, min(parameters.max_tokens or 0, room(info) // 2))
    return max(1, room(info) - (reply if asked.max_tokens is None else asked.max_tokens))


def sampling_for(
    parameters: Parameters, asked: Parameters, prompt_tokens: int, info: ModelInfo, clamp: bool = False
) -> Sampling:
    """A `max_tokens` that was `asked` for must fit, unless `clamp` is set. A default one gives way to the prompt."""
    least = parameters.min_tokens or 0
    if asked.max_tokens is not None and (asked.min_tokens or 0) > asked.max_tokens:
        raise InvalidRequest(f"must be at most the token limit, {asked.max_tokens}, got {least}", field="min_tokens")
    if asked.max_tokens is None or (clamp and asked.max_tokens > 0):
        field, needed = "min_tokens", max(1, asked.min_tokens or 0)
    else:
        field, needed = "max_tokens", asked.max_tokens
    left = room(info) - prompt_tokens
    if most := info.encoder_len:
        if prompt_tokens > most:
            message = f"has {prompt_tokens} tokens, but the model's encoder takes {most}"
            raise PromptTooLong(message, tokens=prompt_tokens, limit=most)
        _between(needed, 0, most - 1, field)
        left = min(left, most - 1)
    if needed > left:
        holder = "the model's context" if room(info) == info.max_model_len else "the KV cache (--kv_cache_size)"
        if left < 1:
            message = f"has {prompt_tokens} tokens, but {holder} holds {room(info)} with the reply"
            raise PromptTooLong(message, tokens=prompt_tokens, limit=room(info) - 1)
        message = f"must be at most {left}, got {needed}: the prompt has {prompt_tokens} tokens"
        raise InvalidRequest(f"{message} and {holder} holds {room(info)}", field=field, code="context_length_exceeded")
    most = left if parameters.max_tokens is None else min(left, max(needed, parameters.max_tokens))
    return Sampling(**vars(replace(parameters, max_tokens=most, top_k=max(0, parameters.top_k or 0))))


def check_scoring(parameters: Parameters, prompt_tokens: int, config: Config) -> None:
    """A prompt's scores come in one piece and are kept to the end, so a stream does not bound them."""
    if parameters.prompt_logprobs is not None:
        count, things = prompt_tokens * (1 + parameters.prompt_logprobs), "scored tokens and alternatives"
        _at_most(count, config.max_reply_tokens, things, "prompt", "--max_reply_tokens")
