"""From V2's fields to a `Request`, and from chunks to Triton's outputs. generate, infer and gRPC share it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import orjson

from kserve_llm.api.fields.base import validated
from kserve_llm.api.http import large
from kserve_llm.api.http.body import parse_json
from kserve_llm.api.http.routing import parsed
from kserve_llm.api.openai.replies import finish_reason, ranked
from kserve_llm.api.v2.predict import PredictRequest
from kserve_llm.api.v2.schemas import GenerateParameters, GenerateRequest
from kserve_llm.api.v2.tensors import FOR_THE_TRANSPORT, INPUTS, OUTPUTS, Tensor, decoded, of_choices
from kserve_llm.config import Config
from kserve_llm.errors import InvalidRequest, excerpt
from kserve_llm.parameters import Parameters
from kserve_llm.service.catalog import Target
from kserve_llm.service.generate import Service
from kserve_llm.service.generation import Generation
from kserve_llm.service.request import Chunk, Request, Token

_DEFAULTS = Parameters(max_tokens=20, temperature=1.0)
# Later names win: LiteLLM sends max_completion_tokens beside a max_tokens of its own.
_ALIASES = {
    "max_new_tokens": "max_tokens",
    "max_completion_tokens": "max_tokens",
    "truncate_prompt_tokens": "truncate",
    "top_n_tokens": "top_logprobs",
    "logprobs": "top_logprobs",
}


@dataclass(frozen=True)
class V2Request:
    """A generate or infer request, with its parameters gathered from the three places where they may stand."""

    body: GenerateRequest
    field_names: Mapping[str, str]
    wanted: Sequence[str]  # Triton's outputs

    @classmethod
    def from_json(cls, value: Any, config: Config, wanted: Sequence[str] = ()) -> "V2Request":
        body = validated(GenerateRequest, value)
        layers: list[GenerateParameters] = [body, body.parameters] if body.parameters else [body]
        field = "sampling_parameters"
        for inner in [layer.sampling_parameters for layer in layers if layer.sampling_parameters]:
            inner = parse_json(inner, config, field) if isinstance(inner, str) else inner
            layers.append(validated(GenerateParameters, inner, field))
            if layers[-1].sampling_parameters:
                raise InvalidRequest("must not hold itself", field=field)
        values, field_names = {}, {"prompt": "text_input"}
        for layer in layers:
            given = layer.model_fields_set
            for name in (*(given - _ALIASES.keys()), *(alias for alias in _ALIASES if alias in given)):
                ours = _ALIASES.get(name, name)
                values[ours], field_names[ours] = getattr(layer, name), name
        if "stop_words" in values and "stop" not in values:
            field_names["stop"] = "stop_words"
        body = body.model_copy(update=values)
        flagged = [name for name in OUTPUTS if getattr(body, f"return_{name}", True)]
        return cls(body, field_names, wanted or flagged)

    @classmethod
    def from_tensors(
        cls,
        inputs: Iterable[tuple[str, list[Any]]],
        parameters: Mapping[str, Any],
        wanted: Sequence[str],
        config: Config,
    ) -> "V2Request":
        """Each input is a field of generate's body."""
        value: dict[str, Any] = {}
        for name, elements in inputs:
            if name in value:
                raise InvalidRequest("is given twice", field=name[:200])
            elements = decoded(name, elements)
            value[name] = elements if len(elements) != 1 or name == "stop_token_ids" else elements[0]
        if "text_input" not in value:
            raise InvalidRequest(f"must have a tensor named text_input, got {excerpt(list(value))}", field="inputs")
        if "parameters" in value:
            raise InvalidRequest(f"must be among {', '.join(INPUTS)}, or name a parameter", field="inputs")
        if unknown := [name for name in wanted if name not in OUTPUTS]:
            raise InvalidRequest(f"must be among {', '.join(OUTPUTS)}, got {excerpt(unknown[0])}", field="outputs")
        value["parameters"] = {name: each for name, each in parameters.items() if name not in FOR_THE_TRANSPORT}
        request = cls.from_json(value, config, wanted)
        if request.body.details or request.body.prompt_logprobs is not None:
            field = "details" if request.body.details else "prompt_logprobs"
            raise InvalidRequest("has no tensor: use generate, or return_logprobs", field=field)
        return request

    @property
    def prompts(self) -> list[str]:
        return [self.body.text_input] if isinstance(self.body.text_input, str) else self.body.text_input

    @property
    def echoes(self) -> bool:
        return self.body.return_full_text or not self.body.exclude_input_in_output

    def _request(self, target: Target) -> Request:
        body = self.body
        if self.echoes:
            field = "return_full_text" if body.return_full_text else "exclude_input_in_output"
            large.check_echo(sum(map(len, self.prompts)), body.n, target.service.config, field)
        parameters = body.to_parameters()
        if words := Parameters(stop=body.stop_words).stop:
            parameters = replace(parameters, stop=[*(parameters.stop or ()), *words])
        own = {"prompts": self.prompts, "parameters": parameters, "adapters": body.adapters(target)}
        return body.to_request(target.service.config, **own, n=body.n, defaults=_DEFAULTS, field_names=self.field_names)

    async def start(self, target: Target, size: int = 0) -> "Outputs":
        """Queue the request, whose body had `size` bytes. The caller must close the result's generation."""
        service, request = target.service, await parsed(size, lambda: self._request(target))
        generation = await service.generate(request)
        target, count = Target(service, tuple(generation.request.adapters)), len(generation.choices)
        model = {"model_name": target.name, "model_version": target.version}
        prefixes = [self.prompts[index // self.body.n] if self.echoes else "" for index in range(count)]
        return Outputs(generation, service.config, model, self.wanted, prefixes, [0.0] * count, ["None"] * count)


@dataclass
class Outputs:
    """The outputs of Triton's vLLM backend, each with one element for each choice."""

    generation: Generation
    config: Config
    model: dict[str, str]  # the name and version of the model or adapter that answers
    wanted: Sequence[str]
    prefixes: list[str]  # still to be written
    totals: list[float]
    reasons: list[str]

    @property
    def finished(self) -> bool:
        return "None" not in self.reasons

    def take(self, chunks: Iterable[Chunk]) -> dict[str, list[Any]]:
        """What these chunks add."""
        texts, self.prefixes = [[prefix] for prefix in self.prefixes], [""] * len(self.prefixes)
        tokens: list[list[Token]] = [[] for _ in texts]
        for chunk in chunks:
            texts[chunk.index].append(chunk.text)
            if chunk.token:
                tokens[chunk.index].append(chunk.token)
                self.totals[chunk.index] += chunk.token.logprob or 0.0
            if chunk.finish:
                self.reasons[chunk.index] = finish_reason(chunk.finish)
        values: dict[str, Iterable[Any]] = {
            "text_output": map("".join, texts),
            "finish_reason": self.reasons,
            "cumulative_logprob": self.totals,
            "logprobs": map(_logprobs, tokens),
            "num_input_tokens": (len(choice.prompt.ids) for choice in self.generation.choices),
            "num_output_tokens": map(len, tokens),
        }
        return {name: list(values[name]) for name in self.wanted}

    def tensors(self, chunks: Iterable[Chunk]) -> list[Tensor]:
        return of_choices(self.take(chunks))

    async def collect(self) -> list[Tensor]:
        return await large.collect(self.generation, self.config, lambda choices: self.tensors(chain(*choices)))


def infer_request(
    service: Service,
    inputs: Sequence[tuple[str, list[Any]]],
    parameters: Mapping[str, Any],
    wanted: Sequence[str],
    config: Config,
) -> V2Request | PredictRequest:
    """What the tensors mean depends on the model's task."""
    service.require_ready()
    if service.pools:
        return PredictRequest.from_tensors(inputs, parameters, wanted)
    return V2Request.from_tensors(inputs, parameters, wanted, config)


def _logprobs(tokens: Sequence[Token]) -> str:
    return orjson.dumps([ranked(token, len(token.top), lambda each: each.text) for token in tokens]).decode()
