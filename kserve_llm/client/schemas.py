"""What a request takes and a reply holds. Fields that a newer server adds are ignored."""

from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

from pydantic import AliasChoices, BaseModel, ConfigDict, Field

from kserve_llm.types import FinishReason


class Parameters(TypedDict, total=False):
    """The V2 parameters, which the server checks."""

    max_tokens: int
    min_tokens: int
    temperature: float
    top_p: float
    top_k: int
    min_p: float
    typical_p: float
    seed: int
    stop: str | Sequence[str]
    stop_token_ids: Sequence[int]
    bad_words: str | Sequence[str]
    include_stop_str_in_output: bool
    ignore_eos: bool
    repetition_penalty: float
    presence_penalty: float
    frequency_penalty: float
    logit_bias: Mapping[int, float]
    truncate: int
    add_special_tokens: bool
    skip_special_tokens: bool
    top_logprobs: int
    prompt_logprobs: int
    return_full_text: bool
    adapter_id: str
    adapter_version: str | int
    adapter_source: str
    merged_adapters: Mapping[str, Any]
    cache_salt: str
    priority: int
    guided_json: Mapping[str, Any] | str
    guided_regex: str
    guided_choice: Sequence[str]
    guided_grammar: str
    logits_processors: Sequence[str | Mapping[str, Any]]


class _Response(BaseModel):
    """A response or a part of one, which cannot be changed."""

    model_config = ConfigDict(frozen=True, protected_namespaces=())


class Token(_Response):
    """A token of the reply or of the prompt."""

    id: int
    text: str
    logprob: float | None  # None for a prompt's first token
    special: bool
    top_logprobs: list["Token"] = []


class Details(_Response):
    """How a reply ended, and what it cost."""

    finish_reason: FinishReason
    prompt_tokens: int
    generated_tokens: int
    seed: int
    tokens: list[Token] = Field([], validation_alias=AliasChoices("logprobs", "tokens"))  # empty in a stream
    prompt_logprobs: list[Token] = []


class _Output(_Response):
    """Text, and the model or adapter that wrote it."""

    text: str = Field(validation_alias=AliasChoices("text_output", "text"))
    model_name: str
    model_version: str


class Reply(_Output):
    """A whole reply."""

    details: Details


class Event(_Output):
    """One token of a stream, and the text that it adds."""

    token: Token
    details: Details | None = None  # on the last event


class Model(_Response):
    """The base model, or one version of an adapter."""

    name: str
    version: str
    state: str
