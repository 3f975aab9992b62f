"""Random requests in every dialect, for the soak, and how to read their replies."""

import json
import random
from collections.abc import Callable
from dataclasses import dataclass

from benchmarks.support.servers import NAME
from benchmarks.support.workloads import WORDS

BAD_BODIES = [
    b"",
    b"{",
    b"[" * 5000,
    b"\xff\xfe\xfd",
    b'{"text_input": 1, "inputs": {}, "prompt": [[-1]], "messages": 7, "input": 7}',
    b'{"text_input": "a", "parameters": {"max_tokens": 1e30}}',
    b'{"inputs": "a", "parameters": {"grammar": {"type": "json", "value": {"abc": "def"}}}}',
    b'{"inputs": "a", "parameters": {"adapter_id": "../../elsewhere"}}',
    json.dumps({"prompt": "word " * 100_000}).encode(),
]


@dataclass(frozen=True)
class Case:
    path: str
    body: dict
    streamed: bool
    choices: int
    read: Callable[
        [dict], list[tuple[int, str, bool]]
    ]  # a reply or event: each choice's index, text, and whether it ends


def _read_v2(reply: dict) -> list[tuple[int, str, bool]]:
    tokens = [reply["token"]] if "token" in reply else reply["details"]["logprobs"]
    return [(0, reply["text_output"] + repr(tokens), "details" in reply)]


def _read_tgi(reply: dict) -> list[tuple[int, str, bool]]:
    return [(0, repr(reply.get("token") or reply["details"]["tokens"]), reply["generated_text"] is not None)]


def _read_openai(reply: dict) -> list[tuple[int, str, bool]]:
    def text(choice: dict) -> str:
        return choice["text"] if "text" in choice else (choice.get("delta") or choice["message"]).get("content") or ""

    return [(choice["index"], text(choice), choice["finish_reason"] is not None) for choice in reply["choices"]]


def _read_response(reply: dict) -> list[tuple[int, str, bool]]:
    if reply.get("type", "response.completed") != "response.completed":
        return [(0, reply.get("delta", ""), False)]
    return [(0, repr([item["content"] for item in reply.get("response", reply)["output"]]), True)]


def random_case(rng: random.Random, adapters: list[str]) -> Case:
    opening = random.Random(rng.randrange(8)).choices(WORDS, k=rng.choice([0, 20]))
    prompt = " ".join(opening + rng.choices(WORDS, k=rng.randrange(1, 30)))
    model = rng.choice(adapters) if rng.random() < 0.3 else NAME
    tokens, streamed, n = rng.choice([1, 8, 40, 200]), rng.random() < 0.6, rng.choice([1, 1, 3])
    sampling = {"seed": rng.getrandbits(32), "temperature": rng.choice([0, 0.7, 1]), "top_p": rng.choice([0.9, 1])}
    schema = None
    if rng.random() < 0.2:  # most are new, so that the grammar caches turn over
        fields = {name: {"type": rng.choice(["boolean", "integer", "string"])} for name in rng.sample(WORDS, 2)}
        schema = {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}
    grammar = {"grammar": schema and {"type": "json", "value": schema}, "details": True}
    route = "generate_stream" if streamed else "generate"
    openai = {"model": model, "stream": streamed, **sampling}
    formatted = {"response_format": schema and {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}}
    match rng.randrange(5):
        case 0:
            body = {"text_input": prompt, "parameters": {"max_tokens": tokens, **sampling, **grammar}}
            return Case(f"/v2/models/{model}/{route}", body, streamed, 1, _read_v2)
        case 1:
            parameters = {"max_new_tokens": tokens, "adapter_id": model, **sampling, **grammar}
            return Case(f"/{route}", {"inputs": prompt, "parameters": parameters}, streamed, 1, _read_tgi)
        case 2:
            body = {"prompt": prompt, "max_tokens": tokens, "n": n, "stop": ["the"], **openai, **formatted}
            return Case("/v1/completions", body, streamed, n, _read_openai)
        case 3:
            body = {"messages": [{"role": "user", "content": prompt}], "max_tokens": tokens, **openai, **formatted}
            return Case("/v1/chat/completions", body, streamed, 1, _read_openai)
        case _:
            body = {"input": prompt, "max_output_tokens": tokens, "model": model, "stream": streamed, "temperature": 0}
            return Case("/v1/responses", body, streamed, 1, _read_response)
