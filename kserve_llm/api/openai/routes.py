"""The dialect's routes."""

from collections.abc import Awaitable, Callable
from typing import Any

from kserve_llm.api.http.routing import Call, Route
from kserve_llm.api.openai import chat, completions, models, output, responses, tokens
from kserve_llm.api.openai.replies import OPENAI
from kserve_llm.api.tgi import schemas as tgi

_AND_AT_THE_ROOT = ("/v1", "/openai/v1", "")


def _route(
    line: str,
    handler: Callable[[Call], Awaitable[Any]],
    summary: str,
    prefixes: tuple[str, ...] = ("/v1", "/openai/v1"),
    **rest: Any,
) -> Route:
    method, path = line.split()
    paths = [prefix + path for prefix in prefixes]
    return Route(method=method, paths=paths, handler=handler, dialect=OPENAI, summary=summary, **rest)


ROUTES: list[Route] = [
    _route(
        "POST /completions",
        completions.complete,
        "Continue or score prompts",
        request=completions.CompletionRequest,
        response=completions.Completion,
        event=completions.Completion,
        ends_with_done=True,
    ),
    _route(
        "POST /chat/completions",
        chat.chat,
        "Answer a conversation",
        request=chat.ChatRequest,
        response=chat.ChatCompletion,
        event=chat.ChatCompletionChunk,
        ends_with_done=True,
    ),
    _route(
        "POST /responses",
        responses.respond,
        "Answer a conversation, as output items",
        request=responses.ResponseRequest,
        response=output.ModelResponse,
        event=output.ResponseEvent,
    ),
    _route("GET /models", models.list_models, "List the models and their adapters", response=models.ModelList),
    _route("GET /models/{name:path}", models.show_model, "Describe a model or an adapter", response=models.ModelCard),
    _route(
        "POST /tokenize",
        tokens.tokenize,
        "Tokenize a prompt, a conversation, or TGI's inputs",
        _AND_AT_THE_ROOT,
        request=tokens.PromptToTokenize | tgi.TokenizeRequest,
        response=tokens.Tokenized | tgi.TokenizeResponse,
        error=OPENAI.error_schema | tgi.ErrorResponse,
    ),
    _route(
        "POST /detokenize",
        tokens.detokenize,
        "Turn token ids into text",
        _AND_AT_THE_ROOT,
        request=tokens.DetokenizeRequest,
        response=tokens.Detokenized,
    ),
    _route(
        "GET /tokenizer_info",
        tokens.tokenizer_info,
        "Describe the tokenizer",
        _AND_AT_THE_ROOT,
        response=tokens.TokenizerInfo,
    ),
]
