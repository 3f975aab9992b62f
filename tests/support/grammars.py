"""The compiler and the masks over the tiny tokenizer, without a model."""

import numpy as np

from kserve_llm.sampling.grammar import Grammars
from kserve_llm.service.constraints.compiler import Compiler
from kserve_llm.service.request import Constraint
from kserve_llm.service.text.reply import Reasoning
from kserve_llm.types import GrammarSpec
from tests.support.tiny import EOS, SECOND_EOS, tiny_tokenizer

ENDS = frozenset([EOS, SECOND_EOS])
MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<|python_tag|>", "[TOOL_CALLS]", "[ARGS]"]


def allowed(mask):
    return np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little")).tolist()


class Kit:
    """`markers` says what the models' markers are here: "special" tokens, "added" tokens, or plain "text"."""

    def __init__(self, folder, markers="text", eos=ENDS, vocab_size=None):
        self.tokenizer = tiny_tokenizer()
        if markers != "text":
            self.tokenizer.add_tokens(MARKERS, special_tokens=markers == "special")
        self.tokenizer.save_pretrained(folder)
        size = vocab_size or len(self.tokenizer)
        self.compiler = Compiler(self.tokenizer.backend_tokenizer.to_str(), size, eos)
        self.grammars = Grammars(str(folder), size, eos, False)
        self.vocabulary = self.compiler.vocabulary

    def spec(self, kind=None, value=None, plan=None, reasoning=Reasoning.NONE):
        return GrammarSpec(self.compiler.compile(Constraint(kind, value) if kind else None, plan, reasoning))

    def guide(self, *args, **options):
        return self.grammars.compile(self.spec(*args, **options)).result()

    def id(self, piece):
        return self.tokenizer.convert_tokens_to_ids(piece)

    def spell(self, text):
        return self.vocabulary.tokenize_str(text)

    def raw(self, token):
        if self.vocabulary.is_special_token(token):
            return self.tokenizer.convert_ids_to_tokens(token).encode()
        return self.vocabulary.decode_bytes([token])

    def text(self, tokens):
        return b"".join(map(self.raw, tokens)).decode()

    def accepts(self, spec, reply):
        guide = self.grammars.compile(spec).result()
        for token in self.spell(reply) if isinstance(reply, str) else reply:
            if token not in allowed(guide.masks([])[0]):
                return False
            guide.accept(token)
        return EOS in allowed(guide.masks([])[0])

    def wander(self, spec, random, phrases=(), limit=400):
        """The tokens of a random reply, or None if it does not end. It leans to `phrases`, and to closing things."""
        guide, tokens, script = self.grammars.compile(spec).result(), [], []
        closers = [*(self.id(piece) for piece in '"}],'), EOS]
        while len(tokens) < limit:
            options = allowed(guide.masks([])[0])
            if not script and phrases and random.random() < 0.4:
                phrase = random.choice(phrases)
                whole = phrase in self.tokenizer.get_added_vocab() and random.random() < 0.5
                script = [self.id(phrase)] if whole else self.spell(phrase)
            if script and script[0] in options:
                token = script.pop(0)
            else:
                script, near = [], [token for token in closers if token in options]
                token = random.choice(near if near and random.random() < 0.25 else options)
            if token in ENDS:
                return tokens
            guide.accept(token)
            tokens.append(token)
        return None
