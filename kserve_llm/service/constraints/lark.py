"""Writes a reply's grammar: a thought, then the constrained text or tool calls. It mirrors `ReplyReader`."""

from collections.abc import Mapping

from kserve_llm.service.constraints.rules import ANY_TEXT, Rules
from kserve_llm.service.text.formats.base import MARKER, MAX_PADDING, NEWLINE, PADDING, SPACE, escape, split_space
from kserve_llm.service.text.formats.plan import ReplyPlan, Stage

_TEXT = f"/{ANY_TEXT}/"


class ReplyGrammar:
    """The grammar of one reply, given the rules of each tool's arguments, and `body` for a constrained text."""

    def __init__(self, rules: Rules, plan: ReplyPlan, arguments: Mapping[str, str], body: str | None) -> None:
        self._rules, self._plan, self._arguments, self._body = rules, plan, arguments, body
        self._markers = plan.format.markers
        self._required = bool(plan.tools and plan.tools.required)
        self._parallel = bool(plan.tools and plan.tools.parallel)
        # Lazy, or the parser could not tell these newlines from an answer that starts with one.
        self._padding = f"{rules.text(NEWLINE, lazy=True)}? " * MAX_PADDING

    def write(self) -> str:
        stage, rules = self._plan.stage, self._rules
        if self._plan.format.answer:
            return rules.source(self._messages())
        answer = rules.either(*self._answers())
        if self._plan.format.thinking is None or stage is Stage.ANSWER:
            return rules.source(answer)
        if stage is Stage.AFTER_THOUGHT:
            return rules.source(self._padding + answer)
        thought = self._thought(answer)
        return rules.source(thought if stage is Stage.THOUGHT else f"{self._thought_opener()} {thought} | {answer}")

    def _messages(self) -> str:
        """A series of messages, each with a header: thoughts, texts, and at last perhaps a call."""
        rules, plan = self._rules, self._plan
        assert plan.format.thinking
        message, close = rules.reserve(), self._markers.literal(plan.format.thinking.close)
        thought = self._thought(message)
        if self._required:
            text = f"{rules.text(close)} {message}"
        else:
            text = self._body or rules.either(_TEXT, f"{rules.through(close)} {message}")
        headers = [] if self._required else [rules.text(self._markers.regex(one)) for one in plan.format.answer]
        calls = [self._group(self._call("~"))] if plan.calls else []
        rules.define(message, f"{self._thought_opener()} {thought}", *(f"{one} {text}" for one in headers), *calls)
        starts = {Stage.THOUGHT: thought, Stage.AFTER_THOUGHT: self._padding + message, Stage.ANSWER: text}
        return starts.get(plan.stage, message)

    def _thought_opener(self) -> str:
        assert self._plan.format.thinking
        return self._rules.text(PADDING + self._markers.literal(self._plan.format.thinking.open), lazy=True)

    def _thought(self, answer: str) -> str:
        """A thought, after its opener, and what follows it."""
        rules, plan, calls = self._rules, self._plan, self._plan.calls
        assert plan.format.thinking
        close = self._markers.literal(plan.format.thinking.close)
        closed = f"{rules.through(close)} {self._padding} {answer}"
        if calls is None or not plan.calls_in_thought:
            return rules.either(closed)
        # A thought may mention a marker, where that cannot be the token that settles it as a call.
        harmless = [calls.opener, *(MARKER.findall(calls.close[0]) if calls.after_name[0] else ())]
        mentions = [rules.text(ANY_TEXT + self._regex(one)) for one in harmless if self._markers.is_token(one)]
        first = self._call(calls.opener + calls.section, within=ANY_TEXT)
        group = self._group(first) if calls.end else first
        after_calls = f"/{SPACE}/ | {rules.text(SPACE + close, lazy=True)} {self._padding} {answer}?"
        return rules.either(f"{rules.either(*mentions, group)}* ({closed} | {group} ({after_calls}))")

    def _answers(self) -> list[str]:
        rules, calls = self._rules, self._plan.calls
        answers = [] if self._required else [self._body or _TEXT]
        if calls is None:
            return answers
        if self._required or self._body:  # the reply is calls or text, and its start tells which
            opener = rules.text(self._regex("~" * self._required + calls.opener), lazy=True)
        else:
            opener = rules.through(self._regex(calls.opener))
        answers.append(f"{opener} {self._group(self._call(calls.section))}")
        if calls.bare and (self._required or not self._body):
            answers.append(self._group(self._call("~", within=None if self._required else "")))
        return answers

    def _group(self, first: str) -> str:
        """A first call, any that follow it, and their end."""
        calls = self._plan.calls
        assert calls
        more = f"{self._call(calls.again)}*" if self._parallel and calls.again is not None else ""
        # Whitespace may follow the last call, or a model that writes some would be made to call again.
        return self._rules.either(f"{first} {more} {self._rules.text(self._regex(calls.end or '~'))}")

    def _call(self, lead: str, within: str | None = None) -> str:
        """One call of any tool, after the pattern `lead`.

        Where other text may start the same way, `within` is the regex of what may stand before it. The call is then
        enforced only from its arguments on, and until there the model is free to write something else.
        """
        rules, calls = self._rules, self._plan.calls
        assert calls
        space = rules.text(self._regex(split_space(calls.after_name[0])[1]))
        tools = []
        for name, arguments in self._arguments.items():
            if within is None:
                head = self._name(name)
            else:
                heads = [
                    self._regex(before) + escape(name) + self._regex(after or "~")
                    for before, after in calls.heads(lead)
                ]
                head = rules.either(*(rules.text(within + one, lazy=bool(calls.after_name[0])) for one in heads))
            tools.append(f"{head} {space} {arguments}")
        before = self._either(tuple(lead + one for one in calls.before_name)) if within is None else ""
        return rules.either(f"{before} {rules.either(*tools)} {self._either(calls.close)}")

    def _name(self, name: str) -> str:
        """A name is one terminal with what follows it, since that may look like the rest of a longer name."""
        assert self._plan.calls
        after = tuple(split_space(one)[0] for one in self._plan.calls.after_name)
        if len(after) == 1:
            return self._rules.text(escape(name) + self._regex(after[0]))
        return f"/{escape(name)}/ {self._either(after)}"

    def _either(self, patterns: tuple[str, ...]) -> str:
        return self._rules.either(*(self._rules.text(self._regex(one)) for one in patterns))

    def _regex(self, pattern: str) -> str:
        assert self._plan.calls
        return self._markers.regex(pattern, self._plan.calls.exact)
