"""POST /v1/completions."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal, NotRequired

from starlette.responses import Response

from kserve_llm.api.fields.base import Int, Kind, ResponseDict
from kserve_llm.api.fields.sampling import parameter_field
from kserve_llm.api.http.routing import Call
from kserve_llm.api.http.sse import EventStream
from kserve_llm.api.openai import replies
from kserve_llm.api.openai.fields import ChoiceFields
from kserve_llm.api.openai.replies import PromptLogprobs, token_name
from kserve_llm.parameters import Parameters
from kserve_llm.service.request import Chunk, Prompt, Reply, Token


class CompletionRequest(ChoiceFields):
    """Continue one or more prompts. Choice j of prompt i has the index i * n + j."""

    prompt: str | list[str] | list[Int] | list[list[Int]]
    """A text, token ids, or a list of either. Token ids get no BOS."""
    max_tokens: Int | None = parameter_field("max_tokens", description="By default 16. 0 only scores the prompt.")
    echo: bool = False
    """Start each choice with its prompt, and with `logprobs` score the prompt too."""
    logprobs: Int | None = None
    """Give each token's logprob, and this many alternatives."""
    suffix: Literal[""] = ""
    """Not supported."""

    def prompts(self) -> list[Prompt]:
        if isinstance(self.prompt, str) or (self.prompt and isinstance(self.prompt[0], int)):
            return [self.prompt]
        return list(self.prompt)  # type: ignore[arg-type]


class CompletionLogprobs(ResponseDict):
    """The logprobs of a choice's tokens, as parallel lists."""

    tokens: list[str]
    """Each token's text, or `bytes:` and escapes where it is part of a character."""
    token_logprobs: list[float | None]
    """The model's own, before temperature, penalties and masks. Null for a prompt's first token."""
    top_logprobs: list[dict[str, float] | None]
    """The likeliest tokens in each place, and the one that is there."""
    text_offset: list[int]
    """Where each token starts in the choice's text, in characters."""


class CompletionChoice(ResponseDict):
    """One continuation of a prompt, or in a stream a piece of one."""

    index: int
    """Choice j of prompt i has the index i * n + j."""
    text: str
    """The text, or in a stream its next piece."""
    logprobs: CompletionLogprobs | None
    """Null unless asked for."""
    finish_reason: Literal["stop", "length"] | None
    """In a stream, null until the choice's last event."""
    prompt_logprobs: NotRequired[PromptLogprobs]
    """For each of the prompt's tokens but the first, it and its alternatives by id."""


class Completion(replies.Envelope):
    """A reply, or one event of a stream."""

    object: Kind[Literal["text_completion"]]
    choices: list[CompletionChoice]
    """In a stream, one; none in the event that has the usage."""


class _ChoiceWriter:
    """Writes finished choices, or a stream's deltas in order."""

    def __init__(self, body: CompletionRequest) -> None:
        self.body = body
        self.offsets: dict[int, int] = {}

    def delta(self, chunk: Chunk) -> CompletionChoice:
        return self._choice(chunk, () if chunk.token is None else (chunk.token,))

    def choice(self, reply: Reply) -> CompletionChoice:
        choice = self._choice(reply, reply.tokens)
        if self.body.prompt_logprobs is not None and reply.prompt:
            choice["prompt_logprobs"] = replies.prompt_logprobs(reply.prompt.tokens, self.body.prompt_logprobs)
        return choice

    def _choice(self, part: Chunk | Reply, tokens: Sequence[Token]) -> CompletionChoice:
        echoed = part.prompt if self.body.echo else None
        logprobs = None
        if self.body.logprobs is not None:
            offset, offsets = self.offsets.get(part.index, 0), []
            if echoed:
                for token in echoed.tokens:
                    offsets.append(offset)
                    if not token.special or echoed.text.startswith(token.text, offset):  # an added BOS is not there
                        offset += len(token.text)
                offset = len(echoed.text)
            for token in tokens:
                offsets.append(offset)
                offset += 0 if token.special and self.body.skip_special_tokens else len(token.text)
            self.offsets[part.index] = offset
            logprobs = _logprobs([*echoed.tokens, *tokens] if echoed else tokens, offsets, self.body.logprobs)
        return {
            "index": part.index,
            "text": echoed.text + part.text if echoed else part.text,
            "logprobs": logprobs,
            "finish_reason": None if part.finish is None else replies.finish_reason(part.finish),
        }


def _logprobs(tokens: Sequence[Token], offsets: list[int], alternatives: int) -> CompletionLogprobs:
    def top(token: Token) -> dict[str, float]:
        named: dict[str, float] = {}
        for each in (*token.top[:alternatives], token):
            named.setdefault(token_name(each), each.logprob or 0.0)  # of two tokens with one text, the likelier
        return named

    return {
        "tokens": [token_name(token) for token in tokens],
        "token_logprobs": [token.logprob for token in tokens],
        "top_logprobs": [None if token.logprob is None else top(token) for token in tokens],
        "text_offset": offsets,
    }


async def complete(call: Call) -> Response | EventStream:
    """Continue or score prompts."""
    body = await call.body(CompletionRequest)
    body.check(call)
    target = await call.find(body.model)
    scored = body.prompt_logprobs
    if body.echo and body.logprobs is not None and (scored is None or 0 <= scored < body.logprobs):
        scored = body.logprobs
    own = {"top_logprobs": body.logprobs, "prompt_logprobs": scored}
    request = await call.parse(lambda: body.request(target, body.prompts(), own, {"top_logprobs": "logprobs"}, body.n))
    request = replace(request, fallbacks=Parameters(temperature=1.0, max_tokens=16), describe_prompt=body.echo)
    generation = await call.generate(target.service, request)
    head, writer = replies.envelope("cmpl-", "text_completion", target.name), _ChoiceWriter(body)
    if body.stream:
        return replies.stream_choices(generation, head, writer.delta, body.stream_options)
    return await replies.collect_choices(generation, target.service.config, head, writer.choice)
