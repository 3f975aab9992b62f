"""The compiler and the masks over the tiny tokenizer, without a model."""

import numpy as np

from kserve_llm.sampling.grammar import Grammars
from kserve_llm.service.constraints.compiler import Compiler
from kserve_llm.service.request import Chat, Constraint
from kserve_llm.service.text.formats.base import MARKER
from kserve_llm.service.text.formats.choose import choose_format
from kserve_llm.service.text.formats.families import FORMATS, MISTRAL_THINK, THINK
from kserve_llm.service.text.formats.plan import ReplyPlan, Stage, plan_tools
from tests.support.tiny import EOS, SECOND_EOS, tiny_tokenizer

ENDS = frozenset([EOS, SECOND_EOS])
_PATTERNS = repr([THINK, MISTRAL_THINK, *((row.calls, row.thinking, row.answer) for row in FORMATS.values())])
# The markers that are tokens in their families' tokenizers.
MARKERS = sorted(set(MARKER.findall(_PATTERNS)) - {"</parameter>", "</function>"})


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

    def plan(self, name="hermes", stage=Stage.START, budget=None, **chat):
        """The plan of a chat with these fields, under a format that can think."""
        reply_format = choose_format("[THINK]" if "mistral" in name else "<think>", self.tokenizer, name)
        return ReplyPlan(reply_format, stage, plan_tools(Chat(messages=[], **chat), reply_format), budget)

    def enforcement(self, kind=None, value=None, plan=None):
        return self.compiler.compile(Constraint(kind, value) if kind else None, plan)

    def spec(self, kind=None, value=None, plan=None):
        return self.enforcement(kind, value, plan).grammar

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
        """The tokens of a random reply, or None if it does not end. It leans to `phrases`, and to closing things.

        A phrase is text or tokens. It is followed as far as the grammar allows, and now and then broken off.
        """
        guide, tokens, script = self.grammars.compile(spec).result(), [], []
        closers = [*(self.id(piece) for piece in '"}],'), *self.vocabulary.eos_tokens]
        added = self.tokenizer.get_added_vocab()
        scripts = [self.spell(phrase) if isinstance(phrase, str) else phrase for phrase in phrases]
        scripts += [[added[phrase]] for phrase in phrases if isinstance(phrase, str) and phrase in added]
        while len(tokens) < limit:
            options = allowed(guide.masks([])[0])
            if not script and scripts and random.random() < 0.6:
                script = list(random.choice([one for one in scripts if one[0] in options] or [[]]))
            if script and script[0] in options and random.random() < 0.985:
                token = script.pop(0)
            else:
                script, near = [], [token for token in closers if token in options]
                token = random.choice(near if near and random.random() < (0.4 if scripts else 0.25) else options)
            if token in self.vocabulary.eos_tokens:
                return tokens
            guide.accept(token)
            tokens.append(token)
        return None
