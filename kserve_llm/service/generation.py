"""A request that was accepted: its stream of chunks, and what it cost. It ends exactly once."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from kserve_llm.config import Config
from kserve_llm.errors import GenerationFailed, RequestError
from kserve_llm.parameters import Parameters
from kserve_llm.service.choice import Choice
from kserve_llm.service.metrics import Metrics
from kserve_llm.service.pipeline import TextPipeline
from kserve_llm.service.request import Chunk, PromptDetails, Reply, Request, ToolCall
from kserve_llm.service.tenants.accounts import Account
from kserve_llm.service.text.detokenize import describe
from kserve_llm.system.threads import SHARED
from kserve_llm.types import Output, Start

_CHUNKS_A_TURN = 256  # a reader that is far behind catches up without holding the event loop


@dataclass(slots=True)
class Timings:
    """Where a request's time went, in seconds. The first three add up to the total."""

    validation: float
    queue: float
    inference: float
    total: float
    per_token: float


class Generation:
    """A running request. Iterating gives lists of the chunks that are ready, and raises `RequestError` if it fails."""

    def __init__(
        self,
        request: Request,
        parameters: Parameters,
        choices: list[Choice],
        pipeline: TextPipeline,
        config: Config,
        metrics: Metrics,
        account: Account,
        arrived: float,
        release: Callable[[list[int]], None],
    ) -> None:
        self.model, self.request, self.choices = metrics.model, request, choices
        self.parameters = parameters  # with the defaults and the seed filled in
        self.prompt_tokens = sum(len(choice.prompt.ids) for choice in choices[:: request.n])
        self.cached_tokens, self.account = 0, account
        self.error: RequestError | None = None
        self.outputs = [""] * len(choices) if config.log_text else None  # each choice's text, for the log
        self.ended = asyncio.get_running_loop().create_future()  # the engine has nothing more to do for it
        self._pipeline = pipeline  # while this holds it, an adapter's tokenizer keeps the file that the engine reads
        self._metrics, self._release = metrics, release
        self._live = {choice.job.id: choice for choice in choices}
        self._chunks: list[Chunk] = []
        self._max_unread = config.max_unread_tokens * len(choices)
        self._news = asyncio.Event()
        self._describes = request.describe_prompt or parameters.prompt_logprobs is not None
        self._starts: dict[int, Start] = {}  # by prompt
        self._details: dict[int, PromptDetails] = {}
        self._opened: set[int] = set()  # choices whose first chunk was read
        self._arrived, self._queued, self._ended_at = arrived, time.monotonic(), 0.0
        self._last_token: dict[int, float] = {}
        self._first_token: dict[int, tuple[float, float]] = {}  # when it came, and how long the prompt took

    @property
    def seed(self) -> int:
        return self.choices[0].job.sampling.seed

    @property
    def completion_tokens(self) -> int:
        return sum(choice.tokens for choice in self.choices)

    @property
    def reasoning_tokens(self) -> int:
        return sum(choice.reasoning_tokens for choice in self.choices)

    @property
    def unenforced(self) -> list[str]:
        """The keywords of tools' schemas that are not enforced, each as "tool:keyword"."""
        tools = self.choices[0].enforcement.unenforced
        return [f"{name}:{keyword}" for name, keywords in tools.items() for keyword in keywords]

    def timings(self) -> Timings:
        end = self._ended_at or time.monotonic()
        spent = end - self._queued
        queue = min([spent, *(start.queue_seconds for start in self._starts.values())])
        per_token = (spent - queue) / max(1, *(choice.tokens for choice in self.choices))
        return Timings(self._queued - self._arrived, queue, spent - queue, end - self._arrived, per_token)

    def deliver(self, output: Output, now: float) -> None:
        choice = self._live[output.id]
        if output.error is not None:
            return self.close(GenerationFailed(output.error))
        if output.start is not None:
            self._metrics.queue_seconds.observe(output.start.queue_seconds)
            self._metrics.first_token_seconds.observe(now - self._arrived)
            self._first_token[output.id] = now, max(0, now - self._queued - output.start.queue_seconds)
            if choice.job.choice == 0:
                self._starts[choice.index // self.request.n] = output.start
                self.cached_tokens += output.start.cached_tokens
                self.account.cached_tokens.inc(output.start.cached_tokens)
        chunks = choice.read(output)
        if output.tokens:
            self._metrics.generated_tokens += len(chunks)
            self.account.charge_reply(len(chunks))
        if output.id in self._last_token:
            self._metrics.gap_seconds.observe(now - self._last_token[output.id])
        self._last_token[output.id] = now
        self._chunks += chunks
        if self.outputs is not None:
            self.outputs[choice.index] += "".join(chunk.reasoning + chunk.text for chunk in chunks)
        if choice.finish is not None:
            self._metrics.finished(choice.finish)
            first, prefill = self._first_token.pop(output.id, (now, 0))
            self._metrics.vllm.measure(len(choice.prompt.ids), choice.tokens, prefill, now - first)
            del self._live[output.id]
            self._release([output.id])
            if not self._live:
                self.close()
        elif len(self._chunks) > self._max_unread:
            self._chunks = []
            self.close(GenerationFailed(f"the client fell {self._max_unread} tokens behind (--max_unread_tokens)"))
        self._news.set()

    def close(self, error: RequestError | None = None) -> None:
        """Stop whatever still runs. Chunks that were made stay readable, and `error` follows them."""
        if self.ended.done():
            return
        self._ended_at = time.monotonic()
        if self._live:
            self.error = error or GenerationFailed("the request was cancelled")
            for _ in self._live:
                self._metrics.finished("error" if error else "cancelled")
            self._release(list(self._live))
            self._live = {}
        self._metrics.prompt_tokens.inc(self.prompt_tokens)
        self._metrics.request_seconds.observe(self._ended_at - self._arrived)
        self._metrics.vllm.longest_reply.observe(max(choice.tokens for choice in self.choices))
        self.ended.set_result(None)
        self._news.set()

    def __aiter__(self) -> "Generation":
        return self

    async def __anext__(self) -> list[Chunk]:
        if len(self._chunks) > _CHUNKS_A_TURN:
            await asyncio.sleep(0)
        while not (chunks := self._take()):
            if self.ended.done():
                raise self.error or StopAsyncIteration
            self._news.clear()
            await self._news.wait()
        for chunk in chunks:
            for call in chunk.finished_calls:
                await self._check(self.choices[chunk.index], call)
        if self._describes:
            for chunk in chunks:
                if chunk.index not in self._opened:
                    self._opened.add(chunk.index)
                    chunk.prompt = await SHARED.run(self._prompt_details, chunk.index // self.request.n)
        return chunks

    async def _check(self, choice: Choice, call: ToolCall) -> None:
        """A strict tool's call must fit even what its grammar left out, before the client gets the end of it."""
        if not (tool := choice.strict_tools.get(call.name)):
            return
        try:
            await self._pipeline.constraints.check_call(tool, call.arguments)
        except RequestError as error:
            self.close(error)
            self.error, self._chunks = error, []
            raise

    def _take(self) -> list[Chunk]:
        ready, held = self._chunks, []
        if self._describes and len(self._starts) < len(self.request.prompts):
            # Only a prompt's first choice scores it, so the others' chunks wait for that.
            held = [chunk for chunk in ready if chunk.index // self.request.n not in self._starts]
            ready = [chunk for chunk in ready if chunk.index // self.request.n in self._starts]
        self._chunks = ready[_CHUNKS_A_TURN:] + held
        return ready[:_CHUNKS_A_TURN]

    def _prompt_details(self, number: int) -> PromptDetails:
        if number not in self._details:
            prompt = self.choices[number * self.request.n].prompt
            tokens = describe(self._pipeline.prompts.vocabulary, prompt.ids, self._starts[number].prompt)
            text = "".join(each.text for each in tokens) if prompt.text is None else prompt.text
            self._details[number] = PromptDetails(text, tokens)
        return self._details[number]


def reply_of(chunks: list[Chunk]) -> Reply:
    """One choice's chunks, from its first to its last."""
    last = chunks[-1]
    assert last.finish is not None
    deltas = [delta for chunk in chunks for delta in chunk.tool_deltas]
    arguments = defaultdict[int, list[str]](list)
    for delta in deltas:
        arguments[delta.index].append(delta.arguments)
    calls = [
        ToolCall(first.id, first.name, "".join(arguments[first.index]))
        for first in deltas
        if first.id is not None and first.name is not None
    ]
    text, reasoning = "".join(chunk.text for chunk in chunks), "".join(chunk.reasoning for chunk in chunks)
    tokens = [chunk.token for chunk in chunks if chunk.token is not None]
    return Reply(
        last.index, text, reasoning, calls, tokens, last.finish, last.called_tools, chunks[0].prompt, last.stop
    )
