"""One choice of a reply: the engine's outputs in, chunks out."""

from kserve_llm.parameters import Parameters
from kserve_llm.service.request import Chunk, Request
from kserve_llm.service.text.detokenize import Detokenizer, StopStrings
from kserve_llm.service.text.prompt import Encoded
from kserve_llm.service.text.reply import ReplyReader
from kserve_llm.service.text.vocabulary import Vocabulary
from kserve_llm.types import FinishReason, Job, Output, ScoredToken


class Choice:
    """One sequence of a request. It detokenizes, applies stop strings, and parses a chat's reply."""

    def __init__(
        self, index: int, job: Job, prompt: Encoded, request: Request, parameters: Parameters, vocabulary: Vocabulary
    ) -> None:
        self.index, self.job, self.prompt = index, job, prompt
        self.tokens = 0
        self.finish: FinishReason | None = None
        self._request = request
        self._detokenizer = Detokenizer(vocabulary, prompt.ids, verbatim=job.grammar is not None)
        self._stops = StopStrings(parameters.stop, request.keep_stop_text) if parameters.stop else None
        self._reader = None
        if prompt.chat is not None:
            self._reader = ReplyReader(prompt.plan, prompt.reasoning, request.constraint is not None)

    def read(self, output: Output) -> list[Chunk]:
        """Tokens that the engine drew past a stop string are dropped."""
        if not output.tokens and output.finish is not None:
            self.finish = output.finish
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
        text = token.text
        ends = finish is FinishReason.EOS_TOKEN or (finish is FinishReason.STOP_SEQUENCE and not request.keep_stop_text)
        if ends or (token.special and request.skip_special_tokens and not (reader and text in reader.markers)):
            text = ""
        if self._stops is not None:
            text = self._stops.feed(text, self.tokens >= self.job.sampling.min_tokens, finish is not None)
            if self._stops.matched:
                finish = FinishReason.STOP_SEQUENCE
        chunk = Chunk(self.index, token, text)
        if reader is not None:
            chunk.text, chunk.reasoning, chunk.tool_deltas = reader.feed(text, finish is not None)
        if finish is not None:
            cut_short = reader.constrained if reader else request.constraint is not None
            if finish is FinishReason.STOP_SEQUENCE and cut_short:  # it must not claim to be complete
                finish = FinishReason.LENGTH
            chunk.finish = self.finish = finish
            chunk.called_tools = reader is not None and reader.called_tools and finish is not FinishReason.LENGTH
        return chunk
