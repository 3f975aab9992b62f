"""A real server whose tiny model writes what its prompt tells it to, in Qwen3's format.

Only the choice of tokens is scripted: the template, the grammar, the reply's parser and the cache all run as usual.
Agents cannot name a logits processor, so `python -m tests.support.scripted` is the server with one on every request.
"""

import contextlib
import functools
import itertools
import json
import re
import secrets
from dataclasses import replace
from pathlib import Path

from kserve_llm import LogitsProcessor
from tests.support.server import SMOL, serve, wait_for

CONTEXT, KEY = 65536, "scripted-key"
FAIL = "\0"  # where a script has this, the processor raises
TEMPLATE = (
    "{% if tools %}<|im_start|>system\nYou may call these functions:\n<tools>\n"
    "{% for tool in tools %}{{ tool | tojson }}\n{% endfor %}</tools><|im_end|>\n{% endif %}"
    "{% for message in messages %}"
    "{% if message.role == 'tool' %}<|im_start|>user\n<tool_response>\n{{ message.content }}\n</tool_response>"
    "{% else %}<|im_start|>{{ message.role }}\n"
    "{% if message.reasoning_content %}<think>\n{{ message.reasoning_content }}\n</think>\n\n{% endif %}"
    "{{ message.content }}{% for call in message.tool_calls %}"
    "{% if message.content or not loop.first %}{{ '\\n' }}{% endif %}"
    '<tool_call>\n{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}'
    "\n</tool_call>{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}{% endif %}"
)
_MARKERS = [f"<{slash}{name}>" for name in ("think", "tool_call", "tool_response") for slash in ("", "/")]
_CLUE = r"clue-[0-9a-f]{12}"


def script(*replies):
    """A message that makes the model write `replies`, moving to the next with each tool result that follows it.

    `CLUE` in a reply stands for the last clue in the last result. The script is in hex, so no template acts on it.
    """
    return f"script:{json.dumps(replies).encode().hex()}."


def call_text(name, arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}\n</tool_call>"


class Actor(LogitsProcessor):
    """Favours the longest token that goes on with the script. Where a grammar forbids that, it tries to finish."""

    def __init__(self, tokenizer):
        self.tokenizer, self.left = tokenizer, b""

    def start(self, prompt):
        text = self.tokenizer.decode(prompt)
        if not (scripts := list(re.finditer(r"script:([0-9a-f]+)\.", text))):
            return
        replies = json.loads(bytes.fromhex(scripts[-1][1]))
        results = re.findall("<tool_response>(.*?)</tool_response>", text[scripts[-1].end() :], re.DOTALL)
        clues = re.findall(_CLUE, results[-1]) if results else []
        reply = replies[min(len(results), len(replies) - 1)]
        self.left = reply.replace("CLUE", clues[-1] if clues else "nothing").encode()

    def accept(self, token):
        piece = _pieces(self.tokenizer)[0][token]
        self.left = self.left.removeprefix(piece) if self.left.startswith(piece) else b""

    def apply(self, logits):
        if self.left.startswith(FAIL.encode()):
            raise RuntimeError("the script says to fail")
        ids, scores = _pieces(self.tokenizer)[1], logits * 0
        for rank, closer in enumerate((b"\n", b"0", b'"', b"]", b"}", b"<tool_call>", b"</think>", b"<|im_end|>"), 1):
            scores[ids[closer]] = 100 * rank
        for size in range(1, min(len(self.left), 32) + 1):
            if self.left[:size] in ids:
                scores[ids[self.left[:size]]] = 1000 * size
        return scores


@functools.cache
def _pieces(tokenizer):
    """Each token's bytes, and each piece's token."""
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    byte_of = {letter: byte for byte, letter in bytes_to_unicode().items()}
    pieces = [bytes(map(byte_of.get, name)) for name in tokenizer.convert_ids_to_tokens(range(len(tokenizer)))]
    return pieces, {piece: token for token, piece in enumerate(pieces)}


@contextlib.contextmanager
def serve_scripted(folder):
    """The tokenizer is SmolLM2's, so that a prompt has about as many tokens as with a real model."""
    from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

    tokenizer = AutoTokenizer.from_pretrained(SMOL, chat_template=TEMPLATE)
    tokenizer.add_tokens(_MARKERS)
    tokenizer.save_pretrained(folder)
    shape = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = LlamaConfig(
        **shape, vocab_size=len(tokenizer), max_position_embeddings=CONTEXT, eos_token_id=tokenizer.eos_token_id
    )
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    flags = ["--logits_processors", f"{__name__}:Actor", "--model_alias", "gpt-5.5", "--log_text", "--log_json"]
    flags += ["--kv_cache_size", "64Mi", "--threads", 1]
    with serve(folder, *flags, name="scripted", env={"KSERVE_LLM_API_KEYS": KEY}, program=("-m", __name__)) as server:
        yield server


def logged_requests(server):
    """The log's record of each request that reached the model."""
    records = (json.loads(line) for line in server.log().splitlines(keepends=True) if line.endswith("}\n"))
    return [record for record in records if "prompts" in record]


def logged_request(server, response):
    def find():
        return [each for each in logged_requests(server) if each["request_id"] == response.headers["x-request-id"]]

    return wait_for(find, "the request's line in the log", seconds=10)[0]


class Hunt:
    """A task of two tool calls. The file `start` names a second file, which holds the answer.

    The names are random and are not in the script, so the model can only have them from the tools' results.
    """

    def __init__(self, server, folder: Path):
        self.server, self.folder = server, folder
        self.clues = [f"clue-{secrets.token_hex(6)}" for _ in range(2)]
        self.instructions = "".join(f"Rule {number}: read a file before you speak of it.\n" for number in range(800))
        folder.mkdir()
        (folder / "start").write_text(self.clues[0])
        (folder / self.clues[0]).write_text(self.clues[1])
        (folder / "instructions.txt").write_text(self.instructions)

    def task(self, first_call, second_call):
        self.text = script(
            f"<think>\nIt begins at the start.\n</think>\n\nI will look.\n{call_text(*first_call)}",
            f"<think>\nThat leads on.\n</think>\n\n{call_text(*second_call)}",
            f"<think>\nThat is all.\n</think>\n\nThe answer to {secrets.token_hex(4)} is CLUE.",
        )
        return self.text

    def check(self, answer, last_clue=None):
        """The client has the answer, after three requests that each began with the one before."""
        assert f" is {last_clue or self.clues[1]}." in answer
        requests = wait_for(self._requests, "the log of three requests", seconds=10)
        assert len(requests) == 3
        assert requests[0]["prompt_tokens"] > 10_000
        for earlier, later in itertools.pairwise(requests):
            assert later["cached_tokens"] >= 0.9 * earlier["prompt_tokens"]
        last = requests[-1]["prompts"][0]
        assert "It begins at the start.\n</think>\n\nI will look.\n<tool_call>" in last
        assert self.clues[0] in last

    def _requests(self):
        found = [record for record in logged_requests(self.server) if self.text in record["prompts"][0]]
        return found if len(found) >= 3 else None


if __name__ == "__main__":
    from kserve_llm.host.cli import main
    from kserve_llm.service.generate import Service
    from kserve_llm.types import ProcessorSpec

    generate = Service.generate
    Service.generate = lambda self, request: generate(self, replace(request, processors=[ProcessorSpec("Actor", {})]))
    main()
