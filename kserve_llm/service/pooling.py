"""The text side of an embedder or a classifier: texts to tokens, and the engine's vectors to answers."""

from collections.abc import Callable, Sequence
from itertools import groupby, product
from pathlib import Path
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from kserve_llm.config import Config
from kserve_llm.errors import InvalidRequest, StartupError, excerpt
from kserve_llm.service.generation import Generation
from kserve_llm.service.request import Pooling, Request
from kserve_llm.service.text.prompt import Encoded, Prompts
from kserve_llm.storage.model import read_json
from kserve_llm.storage.sentence import read_sentence_config
from kserve_llm.types import ModelInfo, Task

Floats = NDArray[np.float32]
_CHARACTERS_PER_TOKEN = 64  # on average at most, even in a text that is mostly spaces
_PROMPTS_FOR = {"query": ("query",), "document": ("document", "passage", "corpus")}


def _sigmoid(logits: Floats) -> Floats:
    values: Floats = np.exp(-np.logaddexp(0, -logits))
    return values


_ACTIVATIONS: dict[str, Callable[[Floats], Floats]] = {
    "Identity": lambda logits: logits,
    "Sigmoid": _sigmoid,
    "Tanh": np.tanh,
}


class _Frame:
    """The special tokens and the token types that a tokenizer puts around one text, or around a pair.

    The tokenizer's own truncation is a setting that threads cannot share, so texts are cut first and framed here.
    """

    def __init__(self, tokenizer: Any, special: bool, pair: bool) -> None:
        sample = tokenizer.encode("a", "a" if pair else None, add_special_tokens=special)
        tokens = zip(sample.sequence_ids, sample.type_ids, sample.ids, strict=True)
        # Each run is a text by its number, or else some special tokens.
        runs = groupby(tokens, lambda each: each[:2])
        self._runs = [(text, kind, [token for _, _, token in run]) for (text, kind), run in runs]
        self.size: int = sample.sequence_ids.count(None)
        self.leading: int = sample.sequence_ids.index(0)

    def around(self, texts: Sequence[list[int]]) -> tuple[list[int], list[int]]:
        """The tokens, and their types unless all are 0."""
        ids, types = list[int](), list[int]()
        for text, kind, tokens in self._runs:
            ids += tokens if text is None else texts[text]
            types += [kind] * (len(ids) - len(types))
        return ids, types if any(types) else []


def _cut_pair(first: list[int], second: list[int], room: int | None) -> list[list[int]]:
    """As in transformers, tokens are taken from the longer of the two, which gets the odd one."""
    if room is not None:
        first = first[: max(room - len(second), (room + (len(first) > len(second))) // 2)]
        second = second[: room - len(first)]
    return [first, second]


class Pooler:
    """Follows sentence-transformers, where the model has its files."""

    def __init__(self, prompts: Prompts, config: Config, info: ModelInfo) -> None:
        if not prompts.tokenizer.is_fast:
            raise StartupError(f"{config.shown_source} needs a tokenizer.json to be served for {info.task}")
        for flag in ("generation_defaults", "chat_template"):
            if getattr(config, flag):
                raise StartupError(
                    f"--{flag} is for text generation, but the task of {config.shown_source} is {info.task}"
                )
        self._prompts, self._tokenizer = prompts, prompts.tokenizer.backend_tokenizer
        self._config, self._info, self._sentence = config, info, read_sentence_config(Path(info.folder))
        self._frames = {kind: _Frame(self._tokenizer, *kind) for kind in product((False, True), repeat=2)}
        self._multi_label = (
            read_json(Path(info.folder, "config.json")).get("problem_type") == "multi_label_classification"
        )
        self._activation = (self._sentence.activation or "Sigmoid").rpartition(".")[2]
        if info.task is Task.CLASSIFICATION and self._activation not in _ACTIVATIONS:
            raise StartupError(
                f"a reranker's activation must be among {', '.join(_ACTIVATIONS)}, got {self._activation}"
            )

    def encode(self, request: Request) -> list[Encoded]:
        asked, special = request.pooling, request.add_special_tokens
        assert asked is not None
        special = not self._config.disable_special_tokens if special is None else special
        width = self._info.vector_size
        if asked.dimensions is not None and not 0 < asked.dimensions <= width:
            raise InvalidRequest(f"must be from 1 to the model's {width}, got {asked.dimensions}", field="dimensions")
        frame = self._frames[special, asked.query is not None]
        keep, prefix = self._kept(asked, frame), self._prefix(asked)
        if not all(isinstance(prompt, str) for prompt in request.prompts):
            if asked.prompt_name is not None:
                raise InvalidRequest("needs texts, not token ids", field="prompt_name")
            given = cast(Sequence[Sequence[int]], request.prompts)
            return [Encoded(self._fitting(list(ids[:keep]), index), None) for index, ids in enumerate(given)]
        texts, room = cast(list[str], request.prompts), keep and keep - frame.size
        if asked.query is not None:
            (query,) = self._tokenized([prefix + asked.query], bool(keep), "query")
            if not keep and (size := len(query) + frame.size) > self._info.max_model_len:
                raise self._too_long(f"{size} tokens", 0, "query")
            if (repeated := len(query[:room]) * len(texts)) > (most := self._config.max_reply_tokens):
                problem = f"must have at most {most} tokens (--max_reply_tokens), counted once for each document"
                raise InvalidRequest(f"{problem}, got {repeated}", field="query")
            documents = self._tokenized(texts, bool(keep or asked.document_tokens))
            parts = [_cut_pair(query, document[: asked.document_tokens], room) for document in documents]
        else:
            parts = [[ids[:room]] for ids in self._tokenized([prefix + text for text in texts], bool(keep))]
        skipped, encoded = 0, []
        if prefix and not self._sentence.pools_prompt:
            skipped = frame.leading + len(self._tokenized([prefix], cut=True)[0])
        for index, text in enumerate(texts):
            ids, types = frame.around(parts[index])
            encoded.append(
                Encoded(self._fitting(ids, index), text, token_types=types, unpooled=min(skipped, len(ids) - 1))
            )
        return encoded

    def _tokenized(self, texts: list[str], cut: bool, field: str = "prompt") -> list[list[int]]:
        """Tokenizing takes a hundred times a text's memory, so what cannot fit is not read."""
        context = self._info.max_model_len
        limit = (context + 64) * _CHARACTERS_PER_TOKEN
        for index, text in enumerate(texts):
            if len(text) > limit and not cut:
                raise self._too_long(f"{len(text)} characters", index, field)
        texts = [text[:limit].lower() if self._sentence.lower_case else text[:limit] for text in texts]
        return [each.ids for each in self._tokenizer.encode_batch_fast(texts, add_special_tokens=False)]

    def _fitting(self, ids: list[int], index: int) -> list[int]:
        if not ids:
            raise InvalidRequest(f"must not be empty, but item {index} has no tokens", field="prompt")
        if len(ids) > self._info.max_model_len:
            raise self._too_long(f"{len(ids)} tokens", index, "prompt")
        return ids if min(ids) >= 0 and max(ids) < self._info.vocab_size else self._prompts.checked(ids)

    def _too_long(self, size: str, index: int, field: str) -> InvalidRequest:
        message = f"must have at most {self._info.max_model_len} tokens in an item, but item {index} has {size}"
        remedy = 'send "truncate_prompt_tokens": -1 to cut it'
        return InvalidRequest(f"{message}; {remedy}", field=field, code="context_length_exceeded")

    def _kept(self, asked: Pooling, frame: _Frame) -> int | None:
        """How many tokens an input is cut to, if it is cut at all."""
        most, least = self._info.max_model_len, frame.size + 1
        if asked.truncate is None:
            return most if self._config.backend == "huggingface" else None
        if asked.truncate not in (0, -1) and not least <= asked.truncate <= most:
            problem = f"must be from {least} to {most}, or -1 for as many tokens as fit, got {asked.truncate}"
            raise InvalidRequest(problem, field="truncate_prompt_tokens")
        return most if asked.truncate == -1 else asked.truncate or None

    def _prefix(self, asked: Pooling) -> str:
        prompts = self._sentence.prompts
        if asked.prompt_name is None:
            fitting = (prompts[name] for name in _PROMPTS_FOR.get(asked.input_type or "", ()) if name in prompts)
            return next(fitting, self._sentence.default_prompt)
        if asked.prompt_name not in prompts:
            known = f"among the model's prompts, {', '.join(prompts)}" if prompts else "left out: the model has none"
            raise InvalidRequest(f"must be {known}, got {excerpt(asked.prompt_name)}", field="prompt_name")
        return prompts[asked.prompt_name]

    @property
    def dimensions(self) -> int:
        """The width of an embedding, unless a request asks for another."""
        return min(self._info.vector_size, self._sentence.dimensions or self._info.vector_size)

    def embeddings(self, vectors: Floats, request: Request) -> Floats:
        asked = request.pooling
        assert asked is not None
        vectors = vectors[:, : asked.dimensions or self.dimensions]
        if self._sentence.normalizes if asked.normalize is None else asked.normalize:
            vectors = vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), np.float32(1e-12))
        return np.ascontiguousarray(vectors)

    def scores(self, logits: Floats, activated: bool) -> list[float]:
        return [float(score) for score in _ACTIVATIONS[self._activation if activated else "Identity"](logits[:, 0])]

    def classes(self, logits: Floats) -> list[int] | list[dict[int, float]]:
        """Each text's class, or by the operator's flags a number for every class."""
        if self._config.return_raw_logits:
            return [dict(enumerate(row)) for row in logits.tolist()]
        if not self._config.return_probabilities:
            return [int(best) for best in logits.argmax(1)]
        independent = self._multi_label or logits.shape[1] == 1
        values = _sigmoid(logits) if independent else np.exp(logits - np.logaddexp.reduce(logits, 1, keepdims=True))
        return [{label: round(value, 4) for label, value in enumerate(row)} for row in values.tolist()]


async def collect_vectors(generation: Generation) -> Floats:
    """A row for each input, once all have come."""
    async for _ in generation:
        pass
    joined = b"".join(choice.vector for choice in generation.choices)
    return np.frombuffer(joined, np.float32).reshape(len(generation.choices), -1)
