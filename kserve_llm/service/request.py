"""The one request that every dialect becomes, and the chunks that answer it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from kserve_llm.parameters import Parameters
from kserve_llm.types import FinishReason, ProcessorSpec


@dataclass(frozen=True)
class Constraint:
    """What the reply must match. `json` takes a schema, `choice` a list of strings, and `json_object` nothing."""

    kind: Literal["json", "json_object", "regex", "choice", "lark"]
    value: Any = None
    field: str = "grammar"  # where the client put it, for errors


@dataclass(frozen=True)
class Tool:
    """A function that the model may call."""

    name: str
    description: str | None = None
    parameters: Mapping[str, Any] | None = None
    strict: bool = False  # a call must fit even the parts of the schema that cannot be enforced
    grammar: Constraint | None = None  # a regex or a Lark grammar for the one argument of a custom tool, `input`


@dataclass(frozen=True)
class ToolCall:
    """A call of a tool, in a reply or in an earlier turn."""

    id: str
    name: str
    arguments: str  # JSON


@dataclass(frozen=True)
class Message:
    """One turn of a chat."""

    role: str
    content: str = ""
    name: str | None = None
    reasoning: str | None = None
    tool_calls: Sequence[ToolCall] = ()
    tool_call_id: str | None = None


@dataclass(frozen=True, kw_only=True)
class Chat:
    """A conversation, and how the chat template is to write it."""

    messages: Sequence[Message]
    tools: Sequence[Tool] = ()
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"  # a `Tool` needs only its name
    parallel_tool_calls: bool = True
    effort: str | None = None  # how hard to think, from "none" to "max"; None leaves it to the template
    thinking_budget: int | None = None  # the most tokens of thinking
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    add_generation_prompt: bool = True
    continue_final_message: bool = False


Prompt = str | Sequence[int] | Chat


@dataclass(frozen=True)
class AdapterRef:
    """A LoRA adapter, as a request names it."""

    name: str
    version: str | None = None  # None takes the newest
    source: str | None = None  # LoRAX's adapter_source
    weight: float = 1.0  # in a linear merge


Use = Literal["generate", "embed", "rerank", "classify"]


@dataclass(frozen=True, kw_only=True)
class Pooling:
    """What a request asks of a model that gives a vector for each prompt."""

    use: Use
    truncate: int | None = None  # keep this many first tokens; -1 is as many as fit, and 0 refuses a long prompt
    query: str | None = None  # to rerank: it is paired with each prompt
    document_tokens: int | None = None  # to rerank: each prompt is first cut to this many
    prompt_name: str | None = None
    input_type: str | None = None  # query or document
    dimensions: int | None = None
    normalize: bool | None = None


@dataclass(frozen=True, kw_only=True)
class Request:
    """What a client asks for, in no dialect. The service checks every range, so a dialect checks only types."""

    prompts: Sequence[Prompt]
    parameters: Parameters = Parameters()
    # A parameter comes from the request, the operator, `defaults`, the model, then `fallbacks`.
    defaults: Parameters = Parameters()
    fallbacks: Parameters = Parameters()
    clamp_max_tokens: bool = False  # cut a `max_tokens` that does not fit down, rather than refuse it
    n: int = 1  # choices for each prompt; choice j of prompt i has index i * n + j
    adapters: Sequence[AdapterRef] = ()  # several are merged
    constraint: Constraint | None = None
    processors: Sequence[ProcessorSpec] = ()
    pooling: Pooling | None = None  # with it, each prompt gives a vector and no tokens
    cache_salt: str | None = None
    priority: int = 0  # among its tenant's requests. The lower, the more urgent
    add_special_tokens: bool | None = None  # by default for text, and not for chats
    skip_special_tokens: bool = True
    keep_stop_text: bool = False
    describe_prompt: bool = False  # fill `Chunk.prompt` even where the prompt is not scored
    field_names: Mapping[str, str] = field(default_factory=dict)  # the dialect's name for each of ours, for errors


class Token(NamedTuple):
    """A token of a prompt or a reply, with its text and its likeliest alternatives."""

    id: int
    text: str  # the whole characters that this token completes; a special token's own marker
    logprob: float | None  # None for a prompt token that was not scored
    special: bool
    raw: bytes  # the token's own bytes, which may be part of a character
    top: tuple["Token", ...] = ()


class ToolDelta(NamedTuple):
    """A piece of tool call number `index`. Only its first piece has the id and the name."""

    index: int  # type: ignore[assignment]
    arguments: str
    id: str | None = None
    name: str | None = None


class PromptDetails(NamedTuple):
    """A prompt, token by token."""

    text: str  # as the model saw it: templated and truncated
    tokens: list[Token]


@dataclass(slots=True)
class Chunk:
    """One token of one choice, and the text that it releases. Only `max_tokens` 0 gives a chunk with no token."""

    index: int
    token: Token | None
    text: str = ""
    reasoning: str = ""
    tool_deltas: Sequence[ToolDelta] = ()
    finish: FinishReason | None = None  # on a choice's last chunk
    called_tools: bool = False  # with `finish`: the reply ended on whole tool calls
    prompt: PromptDetails | None = None  # on a choice's first chunk, where asked for
    stop: str | None = None  # with `finish`: the stop string that ended the reply
    finished_calls: Sequence[ToolCall] = ()  # those that this token completes


@dataclass(frozen=True, slots=True)
class Reply:
    """One choice's chunks, collected."""

    index: int
    text: str
    reasoning: str
    tool_calls: list[ToolCall]
    tokens: list[Token]
    finish: FinishReason
    called_tools: bool
    prompt: PromptDetails | None
    stop: str | None = None

    @property
    def logprob(self) -> float:
        return sum(token.logprob or 0.0 for token in self.tokens)
