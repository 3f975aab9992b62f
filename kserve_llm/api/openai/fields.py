"""The request fields that completions, chats and responses have in common."""

from collections.abc import Mapping
from typing import Any

from kserve_llm.api.fields.base import Ignored, Int, Metadata, Off, RequestSchema
from kserve_llm.api.fields.sampling import VllmFields, parameter_field
from kserve_llm.api.http.routing import Call
from kserve_llm.errors import InvalidRequest
from kserve_llm.parameters import Parameters
from kserve_llm.service.catalog import Target
from kserve_llm.service.request import Prompt, Request


class StreamOptions(RequestSchema):
    """What a stream carries beside the text."""

    include_usage: bool = False
    """End with an event that has the usage and no choices."""
    continuous_usage_stats: bool = False
    """With `include_usage`, put the usage so far in every event."""
    include_obfuscation: Off = False


class GenerationFields(VllmFields):
    """The fields of every route that generates."""

    model: str | None = None
    """The model, an alias or an adapter. Without it, or as `tgi` or `dummy`, the base model."""
    stream: bool = False
    """Answer with server-sent events."""
    stream_options: StreamOptions = StreamOptions()
    """Asks for usage in a stream."""
    truncate: Int | None = parameter_field("truncate", alias="truncate_prompt_tokens")
    user: Ignored = None
    safety_identifier: Ignored = None
    metadata: Metadata = None
    service_tier: Ignored = None
    prompt_cache_key: Ignored = None
    prompt_cache_retention: Ignored = None
    prompt_cache_options: Ignored = None
    client_metadata: Ignored = None
    context_management: Ignored = None
    request_id: Ignored = None
    use_beam_search: Off = False

    def request(
        self, target: Target, prompts: list[Prompt], own: Mapping[str, Any], field_names: Mapping[str, str], n: int = 1
    ) -> Request:
        """`own` has the parameters that each route names in its own way."""
        return self.to_request(
            target.service.config,
            prompts=prompts,
            parameters=self.to_parameters(**own),
            fallbacks=Parameters(temperature=1.0),
            n=n,
            adapters=target.adapters,
            field_names={"truncate": "truncate_prompt_tokens", **field_names},
        )


class ChoiceFields(GenerationFields):
    """The fields of completions and chats, which may have several choices."""

    n: Int = 1
    """Choices for each prompt. They share its prefill."""
    best_of: Int | None = None
    """Not supported, so it must be 1 or equal `n`."""
    prompt_logprobs: Int | None = parameter_field("prompt_logprobs")
    store: bool = False
    """No effect: only /v1/responses stores its replies."""

    def check(self, call: Call) -> None:
        if self.store:
            call.ignore("store")
        if self.best_of not in (None, 1, self.n):
            raise InvalidRequest(f"is not supported, so it must equal `n`, got {self.best_of}", field="best_of")
        if self.stream and self.prompt_logprobs is not None:
            raise InvalidRequest("cannot be streamed", field="prompt_logprobs")
