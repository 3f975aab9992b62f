"""The request fields that completions, chats and responses have in common."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from kserve_llm.api.fields.constraints import ConstraintFields
from kserve_llm.api.fields.sampling import SamplingFields
from kserve_llm.api.http.body import Int, Schema
from kserve_llm.errors import InvalidRequest
from kserve_llm.service.catalog import Target
from kserve_llm.service.request import Parameters, Prompt, Request


def _off(value: Any) -> Any:
    if value is not False:
        raise ValueError("is not supported, so it must be false")
    return value


Off = Annotated[Literal[False], BeforeValidator(_off)]
_OUR_NAMES = {name for name in vars(Parameters()) if not name.endswith("_logprobs")}


class StreamOptions(Schema):
    """What a stream carries beside the text."""

    include_usage: bool = False
    """End with an event that has the usage and no choices."""
    continuous_usage_stats: bool = False
    """With `include_usage`, put the usage so far in every event."""
    include_obfuscation: Off = False
    """Not supported."""


class GenerationFields(SamplingFields, ConstraintFields):
    model: str | None = None
    """The model, an alias or an adapter. Without it, or as `tgi` or `dummy`, the base model."""
    stream: bool = False
    """Answer with server-sent events."""
    stream_options: StreamOptions = StreamOptions()
    """Asks for usage in a stream."""
    truncate: Int | None = Field(None, alias="truncate_prompt_tokens")
    """Keep this many of the prompt's last tokens. -1 keeps as many as fit."""
    cache_salt: str | None = None
    """Only requests with the same salt share cached prefixes."""
    user: str | None = None
    """An annotation, with no effect."""
    safety_identifier: str | None = None
    """An annotation, with no effect."""
    metadata: dict[str, Any] | None = None
    """An annotation, with no effect."""
    service_tier: str | None = None
    """No effect: there is one tier."""
    prompt_cache_key: str | None = None
    """No effect: every prefix is cached. `cache_salt` keeps prefixes apart."""
    prompt_cache_retention: Literal["in_memory"] = "in_memory"
    """Prefixes are cached in memory only."""
    store: Off = False
    """Not supported: nothing is stored."""
    use_beam_search: Off = False
    """Not supported."""
    priority: Literal[0] = 0
    """Not supported: requests run in their order of arrival."""

    def request(
        self, target: Target, prompts: list[Prompt], own: Mapping[str, Any], spellings: Mapping[str, str], n: int = 1
    ) -> Request:
        """`own` has the parameters that each route spells in its own way."""
        given = {name: value for name, value in vars(self).items() if name in _OUR_NAMES}
        if isinstance(self.stop, str):
            given["stop"] = [self.stop] if self.stop else []
        return Request(
            prompts=prompts,
            parameters=Parameters(**{**given, **own}),
            fallbacks=Parameters(temperature=1.0),
            n=n,
            adapters=target.adapters,
            constraint=self.constraint(),
            processors=self.processors(),
            cache_salt=self.cache_salt,
            add_special_tokens=self.add_special_tokens,
            skip_special_tokens=self.skip_special_tokens,
            keep_stop_text=self.include_stop_str_in_output,
            spellings={"truncate": "truncate_prompt_tokens", **spellings},
        )


class ChoiceFields(GenerationFields):
    n: Int = 1
    """Choices for each prompt. They share its prefill."""
    best_of: Int | None = None
    """Not supported, so it must be 1 or equal `n`."""
    prompt_logprobs: Int | None = None
    """Score the prompt in vLLM's form, with this many alternatives. Not in streams."""

    def check(self) -> None:
        if self.best_of not in (None, 1, self.n):
            raise InvalidRequest(f"is not supported, so it must equal `n`, got {self.best_of}", field="best_of")
        if self.stream and self.prompt_logprobs is not None:
            raise InvalidRequest("cannot be streamed", field="prompt_logprobs")
