"""TGI's and LoRAX's bodies. One reply holds what the clients of either require."""

from typing import Annotated

from pydantic import Field

from kserve_llm.api.fields.adapters import AdapterFields
from kserve_llm.api.fields.base import Int, Off, RequestSchema, ResponseSchema, only_false
from kserve_llm.api.fields.sampling import SamplingFields, parameter_field
from kserve_llm.types import FinishReason


class GenerateParameters(AdapterFields, SamplingFields):
    """How to generate."""

    max_new_tokens: Int | None = parameter_field("max_tokens", ge=1)
    do_sample: bool | None = None
    """Sample. Without it the reply is greedy, unless temperature, top_k, top_p or typical_p reshapes the draw."""
    seed: Int | None = parameter_field("seed", ge=0)
    best_of: Int = 1
    """Sample this many replies, and return the one with the highest mean logprob. Not in a stream."""
    ignore_eos: bool | None = parameter_field("ignore_eos", alias="ignore_eos_token")
    truncate: Int | None = parameter_field("truncate")
    return_full_text: bool = False
    """Put the prompt before the reply in generated_text."""
    details: bool = False
    """Return the tokens, the finish reason and the seed."""
    decoder_input_details: bool = False
    """Return details, with the prompt's tokens and their logprobs. Not in a stream."""
    top_n_tokens: Int | None = parameter_field("top_logprobs", ge=0)
    return_k_alternatives: Int | None = Field(None, ge=0)
    """The same in LoRAX's form, as each token's alternative_tokens."""
    watermark: Annotated[Off, only_false("the operator can register one with --logits_processors")] = False
    apply_chat_template: Annotated[Off, only_false("send chats to /v1/chat/completions")] = False


class TokenizeRequest(RequestSchema):
    """A text to split into tokens."""

    inputs: str
    """The prompt."""
    parameters: GenerateParameters = Field(default_factory=lambda: GenerateParameters.model_validate({}))
    """How to generate. /tokenize uses only the adapter, and always describes the whole prompt."""
    add_special_tokens: bool | None = None
    """Add the tokenizer's BOS and the like. By default, unless the prompt starts with BOS."""
    model: str | None = None
    """A model or an adapter. By default the server's model."""


class GenerateRequest(TokenizeRequest):
    """A prompt to continue."""

    stream: bool = False
    """Answer with server-sent events. /generate_stream always does."""


class PrefillToken(ResponseSchema):
    """A token of the prompt."""

    id: int
    """Its place in the vocabulary."""
    text: str
    """The whole characters that it completes."""
    logprob: float | None
    """The model's own log-probability. Null for a prompt's first token."""


class Token(PrefillToken):
    """A generated token. In a stream, the texts join to generated_text, so a special token's is empty."""

    special: bool
    """Whether it is a marker, such as EOS, and no part of the text."""
    skipped: bool = False
    """For LoRAX's client. Always false."""
    alternative_tokens: list[PrefillToken] = Field(default_factory=list)
    """The likeliest tokens at this position, with return_k_alternatives."""


class Outcome(ResponseSchema):
    """How a reply ended."""

    finish_reason: FinishReason
    """Why it ended."""
    generated_tokens: int
    """Tokens in the reply."""
    prompt_tokens: int
    """Tokens in the prompt."""
    skipped_tokens: int
    """For LoRAX's client. Always 0."""
    seed: int | None
    """The seed that repeats this request. Null when greedy."""


class Details(Outcome):
    """A reply's tokens, and the replies that best_of passed over."""

    prefill: list[PrefillToken]
    """The prompt's tokens with decoder_input_details, and otherwise empty."""
    tokens: list[Token]
    """The reply's tokens."""
    top_tokens: list[list[Token]] = Field(default_factory=list)
    """The likeliest tokens at each position, with top_n_tokens."""
    generated_text: str = ""
    """In `best_of_sequences`: that reply's text."""
    best_of_sequences: list["Details"] = Field(default_factory=list)
    """The other replies, best first, with best_of."""


class GenerateResponse(ResponseSchema):
    """A whole reply."""

    generated_text: str
    """The reply."""
    details: Details | None = None
    """Present where asked for."""


class StreamDetails(Outcome):
    """How a streamed reply ended."""

    input_length: int
    """TGI's name for prompt_tokens."""


class StreamResponse(ResponseSchema):
    """One token of a stream."""

    index: int
    """Counts from 1."""
    token: Token
    """The token."""
    top_tokens: list[Token] = Field(default_factory=list)
    """The likeliest tokens at this position, with top_n_tokens."""
    generated_text: str | None
    """The whole reply on the last event, and null before it."""
    details: StreamDetails | None
    """On the last event, where asked for."""


class SimpleToken(ResponseSchema):
    """A token, and where it lies in the prompt."""

    id: int
    """Its place in the vocabulary."""
    text: str
    """The prompt's characters from start to stop."""
    start: int
    """Its first character."""
    stop: int
    """The character after its last."""


class Info(ResponseSchema):
    """The model and its limits."""

    model_id: str
    """Its hub name, or its served name where it came from a folder."""
    model_pipeline_tag: str
    """The hub's name for the model's task, such as text-generation."""
    model_dtype: str
    """Type of the weights."""
    model_device_type: str
    """cpu or cuda."""
    max_concurrent_requests: int
    """Sequences that may run or wait at once."""
    max_best_of: int
    """Highest best_of."""
    max_stop_sequences: int
    """Most stop strings."""
    max_input_tokens: int
    """Most tokens in a prompt."""
    max_total_tokens: int
    """Most tokens in a prompt plus its reply."""
    max_client_batch_size: int
    """Most prompts in one request to /v1/completions."""
    validation_workers: int
    """Threads that tokenize ordinary prompts."""
    router: str
    """Always kserve-llm."""
    version: str
    """The version of kserve-llm."""
