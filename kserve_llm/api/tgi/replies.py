"""Chunks and replies in TGI's shapes. They are plain dicts, as a model for each token would cost more than it."""

from collections.abc import AsyncIterator
from typing import Any

import orjson

from kserve_llm.api.http.sse import event
from kserve_llm.api.tgi.schemas import GenerateParameters, GenerateRequest
from kserve_llm.service.generation import Generation, reply_of
from kserve_llm.service.request import Chunk, Reply, Token
from kserve_llm.types import FinishReason

Json = dict[str, Any]


def response(generation: Generation, body: GenerateRequest, choices: list[list[Chunk]]) -> Json:
    options, echo = body.parameters, body.inputs if body.parameters.return_full_text else ""
    best, *others = sorted(map(reply_of, choices), key=lambda reply: -reply.logprob / len(reply.tokens))
    answer: Json = {"generated_text": echo + best.text}
    if options.details or options.decoder_input_details:
        answer["details"] = _details(generation, best, options)
        if others:
            rivals = ({"generated_text": echo + reply.text, **_details(generation, reply, options)} for reply in others)
            # orjson keeps the GIL until it returns, so it gets one reply at a time.
            answer["details"]["best_of_sequences"] = [orjson.Fragment(orjson.dumps(each)) for each in rivals]
    return answer


async def events(generation: Generation, body: GenerateRequest) -> AsyncIterator[bytes]:
    options, echo = body.parameters, body.inputs if body.parameters.return_full_text else ""
    index, sent, pieces = 0, 0, []
    async for chunks in generation:
        writes = []
        for chunk in chunks:
            assert chunk.token is not None  # max_new_tokens is at least 1
            index += 1
            pieces.append(chunk.text)
            # A stop string stays in the text, so a token need not wait to see whether it starts one.
            text = "" if chunk.token.special else chunk.token.text
            payload: Json = {"index": index, "generated_text": None, "details": None}
            if chunk.finish is not None:
                reply = "".join(pieces)
                text, payload["generated_text"] = reply[sent:], echo + reply
                if options.details:
                    outcome = _outcome(generation, chunk.finish, index)
                    payload["details"] = outcome | {"input_length": generation.prompt_tokens}
            sent += len(text)
            payload["token"] = _generated(chunk.token, options) | {"text": text}
            if options.top_n_tokens:
                payload["top_tokens"] = _top(chunk.token, options)
            writes.append(event(payload))
        yield b"".join(writes)


def headers(generation: Generation, body: GenerateRequest) -> dict[str, str]:
    timings = generation.timings()
    seconds = {
        "x-total-time": timings.total,
        "x-validation-time": timings.validation,
        "x-queue-time": timings.queue,
        "x-inference-time": timings.inference,
        "x-time-per-token": timings.per_token,
    }
    return {name: str(int(value * 1000)) for name, value in seconds.items()} | {
        "x-compute-time": f"{timings.total:.6f}",
        "x-compute-characters": str(len(body.inputs)),
        "x-prompt-tokens": str(generation.prompt_tokens),
        "x-generated-tokens": str(generation.completion_tokens),
    }


def _details(generation: Generation, reply: Reply, options: GenerateParameters) -> Json:
    details = _outcome(generation, reply.finish, len(reply.tokens))
    prompt = reply.prompt.tokens if reply.prompt and options.decoder_input_details else ()
    details["prefill"] = [_scored(token) for token in prompt]
    details["tokens"] = [_generated(token, options) for token in reply.tokens]
    if options.top_n_tokens:
        details["top_tokens"] = [_top(token, options) for token in reply.tokens]
    return details


def _outcome(generation: Generation, finish: FinishReason, tokens: int) -> Json:
    return {
        "finish_reason": finish,
        "generated_tokens": tokens,
        "prompt_tokens": generation.prompt_tokens,
        "skipped_tokens": 0,
        "seed": generation.seed if generation.parameters.temperature else None,
    }


def _scored(token: Token) -> Json:
    return {"id": token.id, "text": token.text, "logprob": token.logprob}


def _generated(token: Token, options: GenerateParameters) -> Json:
    fields = _scored(token) | {"special": token.special, "skipped": False}
    if options.return_k_alternatives:
        fields["alternative_tokens"] = [_scored(other) for other in token.top[: options.return_k_alternatives]]
    return fields


def _top(token: Token, options: GenerateParameters) -> list[Json]:
    return [_scored(other) | {"special": other.special} for other in token.top[: options.top_n_tokens]]
