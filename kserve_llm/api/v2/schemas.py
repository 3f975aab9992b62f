"""V2's requests and replies."""

from typing import Annotated, Any, Literal

from pydantic import Field

from kserve_llm.api.fields.adapters import AdapterFields
from kserve_llm.api.fields.base import Int, RequestSchema, ResponseSchema
from kserve_llm.api.fields.sampling import VllmFields, parameter_field
from kserve_llm.types import FinishReason

_AddsOutput = Annotated[bool, Field(description="Add Triton's output of this name.")]


class GenerateParameters(AdapterFields, VllmFields):
    """How to generate, and what to return."""

    max_tokens: Int | None = parameter_field("max_tokens", ge=1, description="Most tokens to generate, by default 20.")
    max_completion_tokens: Int | None = parameter_field("max_tokens", ge=1)
    max_new_tokens: Int | None = parameter_field("max_tokens", ge=1)
    truncate: Int | None = parameter_field("truncate")
    truncate_prompt_tokens: Int | None = parameter_field("truncate")
    stop_words: str | list[str] | None = parameter_field("stop", description="Triton's name for more of `stop`.")
    n: Int = 1
    """Replies for each prompt. Only infer can return more than one."""
    details: bool = False
    """Return the finish reason and every token. top_logprobs and prompt_logprobs imply it."""
    top_logprobs: Int | None = parameter_field("top_logprobs")
    logprobs: Int | None = parameter_field("top_logprobs")
    top_n_tokens: Int | None = parameter_field("top_logprobs")
    prompt_logprobs: Int | None = parameter_field("prompt_logprobs")
    return_full_text: bool = False
    """Put the prompt in front of the reply."""
    exclude_input_in_output: bool = True
    """Triton's opposite of return_full_text."""
    stream: bool = False
    """On gRPC's ModelStreamInfer, answer with each token. Elsewhere the route decides."""
    sampling_parameters: dict[str, Any] | str | None = None
    """Triton's place for these same parameters, as an object or as JSON. Those in it win."""
    return_finish_reason: _AddsOutput = False
    return_cumulative_logprob: _AddsOutput = False
    return_logprobs: _AddsOutput = False
    return_num_input_tokens: _AddsOutput = False
    return_num_output_tokens: _AddsOutput = False


class GenerateRequest(GenerateParameters):
    """A prompt. As in Triton, a parameter may also stand at the top level."""

    text_input: str | list[str]
    """The prompt, or a list that holds it. No chat template is applied."""
    id: str | None = Field(None, max_length=256)
    """Returned in the reply, and in each event."""
    parameters: GenerateParameters | None = None
    """Parameters. These win over those at the top level."""


class Alternative(ResponseSchema):
    """A token that the model weighed."""

    id: int
    """The token's id."""
    text: str
    """The whole characters that it completes, or a special token's marker."""
    logprob: float
    """The model's own log probability, before temperature, penalties and masks."""
    special: bool
    """Whether it is a mark, such as end-of-sequence, and not text."""


class Token(Alternative):
    """A token of the reply."""

    top_logprobs: list[Alternative] = Field(default_factory=list)
    """The likeliest tokens at this position, where asked for."""


class PromptToken(Token):
    """A token of the prompt."""

    logprob: float | None  # type: ignore[assignment]
    """The model's log probability. The first token has none."""


class _Outcome(ResponseSchema):
    """How a reply ended, streamed or not."""

    finish_reason: FinishReason
    """Why the reply ended."""
    prompt_tokens: int
    """Tokens in the prompt."""
    generated_tokens: int
    """Tokens in the reply."""
    seed: int
    """The seed that gives this reply again."""
    prompt_logprobs: list[PromptToken] = Field(default_factory=list)
    """The prompt's tokens, where asked for."""


class Details(_Outcome):
    """How a reply ended, and its tokens."""

    logprobs: list[Token]
    """Every token of the reply."""


class StreamDetails(_Outcome):
    """How a stream ended."""

    token: Token
    """The last token."""


class _Output(ResponseSchema):
    """The fields of a reply, and of each event of a stream."""

    text_output: str
    """The reply. In a stream, the text that this event adds."""
    model_name: str
    """The model or adapter that answered."""
    model_version: str
    """Its version."""
    id: str = ""
    """The request's id, if it had one."""
    finish_reason: Literal["stop", "length", "None"] = "None"
    """With return_finish_reason. As in Triton, it is "None" until a stream's end."""
    cumulative_logprob: float = 0
    """With return_cumulative_logprob: the sum over the reply so far."""
    logprobs: str = ""
    """With return_logprobs: JSON, with a map from id to logprob, rank and decoded_token for each token."""
    num_input_tokens: int = 0
    """With return_num_input_tokens: tokens in the prompt."""
    num_output_tokens: int = 0
    """With return_num_output_tokens: tokens in this reply or event."""


class GenerateResponse(_Output):
    """A whole reply."""

    details: Details | None = None
    """Present where asked for."""


class GenerateStreamResponse(_Output):
    """One token of a streamed reply."""

    token: Token
    """The token. Its text may reach text_output later, or never if it is part of a stop string."""
    details: StreamDetails | None = None
    """Present in the last event, and only there."""
    is_finished: bool = False
    """True in the last event, for LiteLLM."""
    stop_reason: Literal["stop", "length"] = "stop"
    """In the last event, for LiteLLM."""


class InputTensor(RequestSchema):
    """text_input, or any parameter of generate under its own name."""

    name: str
    """The tensor's name."""
    shape: list[Int]
    """Its dimensions, which must account for its elements."""
    datatype: str
    """BYTES, BOOL, or a type of number such as INT32 or FP32."""
    data: Any = None
    """The elements, flat or nested, unless they follow the JSON as binary."""
    parameters: dict[str, Any] = Field(default_factory=dict)
    """binary_data_size gives the bytes that follow the JSON for this tensor."""


class RequestedOutput(RequestSchema):
    """An output to return."""

    name: str
    """text_output, or one of Triton's additional outputs."""
    parameters: dict[str, Any] = Field(default_factory=dict)
    """binary_data asks for this tensor as binary."""


class InferRequest(RequestSchema):
    """Prompts as tensors, named as in Triton's vLLM backend."""

    inputs: list[InputTensor] = Field(max_length=256)
    """text_input, with one element for each prompt, and any parameters."""
    id: str | None = Field(None, max_length=256)
    """Returned in the reply."""
    model_name: str | None = None
    """KServe's client repeats the name here. The path decides."""
    parameters: dict[str, Any] = Field(default_factory=dict)
    """The parameters of generate. binary_data_output asks for every output as binary."""
    outputs: list[RequestedOutput] = Field(default_factory=list, max_length=256)
    """The outputs to return. By default, text_output and those that a return_ flag adds."""


class TensorMetadata(ResponseSchema):
    """A tensor's name and type."""

    name: str
    """The tensor's name."""
    datatype: str
    """The type of its elements."""
    shape: list[int]
    """Its dimensions. -1 is any size."""


class OutputTensor(TensorMetadata):
    """One element for each reply."""

    data: list[Any] = Field(default_factory=list)
    """The elements, unless they follow the JSON as binary."""
    parameters: dict[str, int] = Field(default_factory=dict)
    """binary_data_size gives the bytes that follow the JSON for this tensor."""


class InferResponse(ResponseSchema):
    """Replies as tensors."""

    model_name: str
    """The model or adapter that answered."""
    model_version: str
    """Its version."""
    id: str
    """The request's id, or an empty string."""
    outputs: list[OutputTensor]
    """The outputs."""


class ModelMetadata(ResponseSchema):
    """What a model takes and gives on infer."""

    name: str
    """The model's name."""
    versions: list[str]
    """The version that answers to this name."""
    platform: str
    """Always kserve-llm."""
    inputs: list[TensorMetadata]
    """Its inputs. All but text_input are optional."""
    outputs: list[TensorMetadata]
    """Its outputs."""


class ServerLive(ResponseSchema):
    """No engine has died or hung."""

    live: bool
    """Always true. Otherwise the status is 503."""
    status: str
    """Always alive, for V1 clients."""


class ServerReady(ResponseSchema):
    """Requests are being accepted."""

    ready: bool
    """Always true. Otherwise the status is 503."""


class ModelReady(ServerReady):
    """The model accepts requests."""

    name: str
    """The model's name."""
