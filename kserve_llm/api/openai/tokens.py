"""vLLM's tokenizer routes."""

from typing import Any

from pydantic import Field

from kserve_llm.api.fields.base import Int, RequestSchema, ResponseDict
from kserve_llm.api.http import large
from kserve_llm.api.http.body import parse_json
from kserve_llm.api.http.routing import Call
from kserve_llm.api.openai.messages import ChatMessage, ConversationFields
from kserve_llm.api.tgi import routes as tgi
from kserve_llm.errors import InvalidRequest


class TokenizePrompt(ConversationFields):
    """A text as completions would tokenize it, or a conversation as chats would."""

    model: str | None = None
    """Whose tokenizer to use, by default the base model's."""
    prompt: str | None = None
    """A text, in place of `messages`."""
    messages: list[ChatMessage] = Field(default_factory=list)
    """A conversation, in place of `prompt`."""
    add_special_tokens: bool | None = None
    """Let the tokenizer add its BOS. By default it does for text, and not for chats."""
    return_token_strs: bool = False
    """Give each token as the vocabulary spells it."""


class Tokenized(ResponseDict):
    """A prompt's tokens."""

    tokens: list[int]
    """Their ids."""
    count: int
    """How many there are."""
    max_model_len: int
    """Most tokens in a prompt plus its reply."""
    token_strs: list[str] | None
    """Null unless asked for."""


class DetokenizeRequest(RequestSchema):
    """Token ids to turn into text."""

    model: str | None = None
    """Whose tokenizer to use, by default the base model's."""
    tokens: list[Int]
    """The ids."""


class Detokenized(ResponseDict):
    """The text of some tokens."""

    prompt: str
    """With the special tokens written out."""


class TokenizerInfo(ResponseDict):
    """The base model's tokenizer."""

    tokenizer_class: str
    """Its class in transformers."""
    bos_token: str | None
    """Starts a sequence."""
    eos_token: str | None
    """Ends a sequence."""
    pad_token: str | None
    """Pads a sequence."""
    chat_template: str | None
    """The template that chats use."""


async def tokenize(call: Call) -> Any:
    """Tokenize a prompt, a conversation, or TGI's inputs."""
    given = await call.parse(lambda: parse_json(call.raw, call.catalog.config))
    if isinstance(given, dict) and given.get("inputs") is not None:
        return await tgi.tokenize(call)
    body = await call.body(TokenizePrompt)
    for_chat = [name for name in ConversationFields.model_fields if name in body.model_fields_set]
    if body.prompt is not None and for_chat:
        raise InvalidRequest("cannot be combined with `prompt`", field=for_chat[0])
    if body.prompt is None and "messages" not in for_chat:
        raise InvalidRequest("is required, or else `messages` or `inputs`", field="prompt")
    target = await call.find(body.model)
    pipeline = await target.pipeline()
    prompt = await call.parse(body.chat) if body.prompt is None else body.prompt
    ids = await pipeline.tokenize(prompt, body.add_special_tokens)
    to_strings = pipeline.prompts.tokenizer.convert_ids_to_tokens
    strings = await large.WRITERS.run(to_strings, ids, size=len(ids)) if body.return_token_strs else None
    return Tokenized(tokens=ids, count=len(ids), max_model_len=target.service.info.max_model_len, token_strs=strings)


async def detokenize(call: Call) -> Detokenized:
    """Turn token ids into text."""
    body = await call.body(DetokenizeRequest)
    pipeline = await (await call.find(body.model)).pipeline()
    try:
        return {"prompt": await pipeline.detokenize(body.tokens)}
    except InvalidRequest as error:
        error.field = "tokens"
        raise


async def tokenizer_info(call: Call) -> TokenizerInfo:
    """Describe the tokenizer."""
    service = call.catalog.default
    service.require_ready()
    tokenizer = service.prompts.tokenizer
    return {
        "tokenizer_class": type(tokenizer).__name__,
        "bos_token": tokenizer.bos_token,
        "eos_token": tokenizer.eos_token,
        "pad_token": tokenizer.pad_token,
        "chat_template": service.prompts.template(),
    }
