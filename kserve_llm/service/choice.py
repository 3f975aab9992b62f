"""One choice of a reply: the engine's outputs in, chunks out."""

from collections.abc import Sequence

from kserve_llm.parameters import Parameters
from kserve_llm.service.request import Chunk, Request, Token, ToolDelta
from kserve_llm.service.text.detokenize import Detokenizer, StopStrings
from kserve_llm.service.text.formats.plan import Enforcement
from kserve_llm.service.text.formats.reader import ReplyReader
from kserve_llm.service.text.formats.response_template import TemplateReader
from kserve_llm.service.text.prompt import Encoded
from kserve_llm.service.text.vocabulary import Vocabulary
from kserve_llm.types import FinishReason, Job, Output, ScoredToken


class Choice:
    """One sequence of a request. It detokenizes, parses a chat's reply, and finds stop strings outside thinking."""

    def __init__(
        self,
        index: int,
        job: Job,
        prompt: Encoded,
        enforcement: Enforcement,
        request: Request,
        parameters: Parameters,
        vocabulary: Vocabulary,
        continues: bool = True,
    ) -> None:
        """An encoder-decoder's reply is a text of its own, and not one that `continues` the prompt."""
        self.index, self.job, self.prompt, self.enforcement = index, job, prompt, enforcement
        self.tokens = self.reasoning_tokens = 0
        self.finish: FinishReason | None = None
        self.vector = b""  # from a model that pools
        self._request = request
        self._detokenizer = Detokenizer(vocabulary, prompt.ids if continues else (), verbatim=job.grammar is not None)
        self._stops = StopStrings(parameters.stop or (), request.keep_stop_text)
        self._argument_stops = StopStrings(parameters.stop or (), keep=False)
        self._held_tokens = 0  # of a thought, which may turn out to be its closing marker or a call
        self._reader: ReplyReader | TemplateReader | None = None
        plan, constrained = prompt.plan, request.constraint is not None
        tools = plan.tools.tools.values() if plan and plan.tools else ()
        # Their calls need a check, since the grammar does not hold them to the whole schema.
        self.strict_tools = {tool.name: tool for tool in tools if tool.strict and tool.name in enforcement.unenforced}
        if plan and plan.format.response_template and not (plan.calls or constrained):
            self._reader = TemplateReader(plan)
        elif plan:
            self._reader = ReplyReader(plan, constrained, enforcement.types)

    def read(self, output: Output) -> list[Chunk]:
        """Tokens that the engine drew past a stop string are dropped."""
        if not output.tokens and output.finish is not None:
            self.finish, self.vector = output.finish, output.vector
            return [Chunk(self.index, None, finish=output.finish)]
        chunks = []
        for position, scored in enumerate(output.tokens, 1):
            chunks.append(self._chunk(scored, output.finish if position == len(output.tokens) else None))
            if self.finish is not None:
                break
        return chunks

    def _chunk(self, scored: ScoredToken, finish: FinishReason | None) -> Chunk:
        request, reader = self._request, self._reader
        token = self._detokenizer.token(*scored)
        self.tokens += 1
        ends = finish is FinishReason.EOS_TOKEN or (finish is FinishReason.STOP_SEQUENCE and not request.keep_stop_text)
        shown = not (ends or (token.special and request.skip_special_tokens))
        chunk = self._parse(token, shown, finish is not None)
        armed = self.tokens >= self.job.sampling.min_tokens
        chunk.text = self._stops.feed(chunk.text, armed, finish is not None or bool(chunk.tool_deltas))
        if self._stops.matched is not None:
            cut_short = request.constraint is not None
            chunk.tool_deltas = chunk.finished_calls = ()
            chunk.stop, finish = self._stops.matched, FinishReason.STOP_SEQUENCE
        elif finish is None and self._stop_in_arguments(chunk.tool_deltas, armed):
            cut_short, finish, chunk.finished_calls = True, FinishReason.STOP_SEQUENCE, ()
        else:
            cut_short = reader.unfinished if reader else request.constraint is not None
            chunk.called_tools = finish not in (None, FinishReason.LENGTH) and bool(reader and reader.called_tools)
        if finish is FinishReason.STOP_SEQUENCE and cut_short:  # it must not claim to be complete
            finish, chunk.stop = FinishReason.LENGTH, None
        chunk.finish = self.finish = finish
        return chunk

    def _parse(self, token: Token, shown: bool, last: bool) -> Chunk:
        reader = self._reader
        if reader is None:
            return Chunk(self.index, token, token.text if shown else "")
        was_thinking = reader.thinking
        parsed = reader.read(token, shown, last)
        if was_thinking and (reader.thinking or (last and shown)):
            self._held_tokens += 1
        if parsed.reasoning:
            self.reasoning_tokens = max(self.reasoning_tokens + self._held_tokens, 1)
        if parsed.reasoning or not reader.thinking:
            self._held_tokens = 0
        return Chunk(self.index, token, parsed.content, parsed.reasoning, parsed.deltas, finished_calls=parsed.finished)

    def _stop_in_arguments(self, deltas: Sequence[ToolDelta], armed: bool) -> bool:
        """Nothing is held back here, since a call that is cut is of no use anyway."""
        for delta in deltas:
            self._argument_stops.feed(delta.arguments, armed, last=False)
        return self._argument_stops.matched is not None
