"""The request fields of every route that embeds, reranks or classifies."""

from collections.abc import Sequence
from typing import Any, Literal

from pydantic import Field

from kserve_llm.api.fields.base import Int, RequestSchema, Unsupported
from kserve_llm.errors import InvalidRequest
from kserve_llm.parameters import Parameters
from kserve_llm.service.request import Pooling, Prompt, Request

_NO_REPLY = Parameters(max_tokens=0)
_INPUT_TYPES = {"search_query": "query", "search_document": "document", "passage": "document"}


class InputFields(RequestSchema):
    """How texts become tokens."""

    truncate_prompt_tokens: Int | None = None
    """Keep this many of each input's first tokens. -1 keeps as many as fit. Without it, a long input is refused."""
    truncate: bool | None = None
    """True is `truncate_prompt_tokens` of -1."""
    truncation_side: Literal["right"] = "right"
    """Only an input's end can be cut."""
    instruction: Unsupported = None
    add_special_tokens: bool | None = None
    """Let the tokenizer add its own, as it does by default."""
    cache_salt: str | None = None
    """Needless, since these models cache nothing."""
    priority: Int = 0
    """Among a tenant's requests, the lower the more urgent."""

    def to_request(self, inputs: Sequence[Prompt], field: str, **asked: Any) -> Request:
        """`field` holds the inputs, and `asked` is the rest of `Pooling`."""
        if self.truncate_prompt_tokens == 0:
            raise InvalidRequest("must be at least 1, or -1 for as many tokens as fit", field="truncate_prompt_tokens")
        truncate = self.truncate_prompt_tokens or (None if self.truncate is None else -self.truncate)
        return Request(
            prompts=inputs,
            parameters=_NO_REPLY,
            pooling=Pooling(truncate=truncate, **asked),
            add_special_tokens=self.add_special_tokens,
            priority=self.priority,
            field_names={"prompt": field},
        )


class EmbeddingFields(InputFields):
    """What only an embedding model takes."""

    dimensions: Int | None = Field(None, ge=1)
    """Keep this many of each vector's first values, and normalize them again where the model normalizes."""
    normalize: bool | None = None
    """Whether vectors have the length 1. By default, as the model's modules.json says."""
    prompt_name: str | None = None
    """One of the model's sentence-transformers prompts, to put in front of each text in place of its default."""
    input_type: Literal["query", "document", "passage", "search_query", "search_document"] | None = None
    """Takes the model's prompt for queries or for documents, where it has one."""

    def embedding_options(self) -> dict[str, Any]:
        """Those that were given."""
        options = self.model_dump(include={"dimensions", "normalize", "prompt_name", "input_type"}, exclude_none=True)
        return options | ({"input_type": _INPUT_TYPES[self.input_type]} if self.input_type in _INPUT_TYPES else {})
