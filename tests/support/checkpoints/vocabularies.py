"""Texts that tell tokenizers apart, and what the server needs of any tokenizer."""

import io
import random

import sentencepiece

from kserve_llm.sampling.grammar import Grammars
from kserve_llm.service.constraints.compiler import Compiler
from kserve_llm.service.request import Constraint
from kserve_llm.service.text.detokenize import describe
from kserve_llm.service.text.vocabulary import Vocabulary
from kserve_llm.storage.tokenizer import read_tokenizer
from tests.support.text.grammars import allowed

_PARTS = [
    " ",
    " ",
    "  ",
    " " * 7,
    "\n",
    "\n\n",
    "\r\n",
    "\t",
    "1",
    "2026",
    "٣",
    ".",
    "...",
    "/",
    "--",
    "(",
    "'s",
    "'LL",
]
_PARTS += ["a", "the", "The", "token", "camelCase", "HTTP", "é", "e\u0301", "ﬁ", "中文", "नमस्ते", "🦙", "\xa0", "<b>"]


def texts(count=300, extra=()):
    draw = random.Random(0)
    return ["".join(draw.choices([*_PARTS, *extra], k=draw.randrange(1, 14))) for _ in range(count)]


def train_sentencepiece(**options):
    """The bytes of a small model. By default it is trained as Llama's was."""
    like_llama = {"model_type": "bpe", "byte_fallback": True, "normalization_rule_name": "identity"}
    like_llama |= {"remove_extra_whitespaces": False, "allow_whitespace_only_pieces": True, "character_coverage": 0.98}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts(600)),
        model_writer=(model := io.BytesIO()),
        **{"vocab_size": 400, "hard_vocab_limit": False, "num_threads": 1, "minloglevel": 2} | like_llama | options,
    )
    return model.getvalue()


def assert_serves(source, text="the  token\n\n    <b>a 🦙"):
    """Detokenizing gives a text back, and a grammar's tokens spell it."""
    tokenizer = read_tokenizer(source, False)
    ends, size = frozenset({tokenizer.eos_token_id}), len(tokenizer)
    vocabulary = Vocabulary(tokenizer, ends)
    assert "".join(token.text for token in describe(vocabulary, tokenizer.encode(text)) if not token.special) == text
    compiler = Compiler(tokenizer.backend_tokenizer.to_str(), size, ends)
    spec = compiler.compile(Constraint("choice", [text]), None).grammar
    guide, spelled = Grammars(str(source), size, ends, False).compile(spec).result(), b""
    while (options := allowed(guide.masks([])[0])) != [*ends]:
        guide.accept(token := max(options, key=lambda token: len(vocabulary.raw(token))))
        spelled += vocabulary.raw(token)
    assert spelled.decode() == text
