"""Writes a reply's grammar: a thought, then the constrained text or tool calls. It mirrors `ReplyReader`."""

import json
import re
from collections.abc import Mapping
from typing import Any

from kserve_llm.service.text.reply import END_THINK, MAX_PADDING, THINK, Reasoning
from kserve_llm.service.text.tools import ToolPlan

Part = dict[str, Any]  # one of the grammars in llguidance's list


class GrammarWriter:
    """Collects the Lark rules of one reply's grammar."""

    def __init__(self, special_tokens: Mapping[str, int]) -> None:
        self._special = special_tokens
        self._rules = ["TEXT: /(?s:.+)/", f"PADDING: /\\n{{1,{MAX_PADDING}}}/"]

    def write(
        self, body: Part | None, plan: ToolPlan | None, arguments: Mapping[int, Part], reasoning: Reasoning
    ) -> str:
        if plan is None and reasoning is Reasoning.NONE:
            return json.dumps({"grammars": [body]})
        parts = [part | {"name": f"tool_{index}"} for index, part in arguments.items()]
        answers = []
        if plan:
            plan = plan.beside_constraint() if body else plan
            answers.append(self._calls(plan))
        if not (plan and plan.required):
            answers.append("@body" if body else "TEXT?")
            parts += [body | {"name": "body"}] if body else []
        start = "answer"
        if reasoning is not Reasoning.NONE:
            # The padding is fixed, or the reader could not tell it from an answer that starts with a newline.
            thought = f"{self._marker(END_THINK, after='TEXT')} {json.dumps(chr(10) * MAX_PADDING)}"
            if reasoning is Reasoning.POSSIBLE:
                thought = f"({self._marker(THINK, after='PADDING')} {thought})?"
            start = f"{thought} answer"
        lark = "\n".join([f"start: {start}", f"answer: {' | '.join(answers)}", *self._rules])
        return json.dumps({"grammars": [{"lark_grammar": lark}, *parts]})

    def _calls(self, plan: ToolPlan) -> str:
        form = plan.format

        def literal(text: str) -> str:
            pieces = re.split(f"({'|'.join(map(re.escape, form.markers))})", text)
            special = {marker: f"<[{self._special[marker]}]>" for marker in form.markers if marker in self._special}
            return " ".join(special.get(piece) or json.dumps(piece) for piece in pieces if piece)

        after = None if plan.required or form.anchored else "TEXT"
        openers = [f"{self._marker(opener, after)} {literal(lead)}" for opener, lead in form.openers.items()]
        calls = [f"{json.dumps(tool.name)} middle @tool_{index}" for index, tool in plan.tools.items()]
        self._rules += [f"middle: {literal(form.middle)}", f"call: ({' | '.join(calls)}) {literal(form.close)}"]
        more = f"({literal(form.again)} call)*" if plan.parallel else ""
        return f"({' | '.join(openers)}) call {more} {literal(form.end)}"

    def _marker(self, marker: str, after: str | None) -> str:
        """The reader sees only text, so a marker counts whether it comes as its own token or is spelled out.

        A lazy rule wins as soon as it matches, over any other text that could go on.
        """
        name, before = f"marker_{len(self._rules)}", f"{after}?" if after else ""
        self._rules.append(f"{name}[lazy]: {before} {json.dumps(marker)}")
        return f"({name} | {before} <[{self._special[marker]}]>)" if marker in self._special else name
