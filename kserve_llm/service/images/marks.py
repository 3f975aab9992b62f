"""An image stands in a text between two private marks, so it keeps its place however the text is joined and moved.

A dialect writes the image's URL there. Once the image is read, its number in the request stands there instead.
"""

from collections.abc import Iterable
from typing import Any

from kserve_llm.service.request import Chat, Prompt
from kserve_llm.service.text.control import private_mark

MARK = private_mark()
LOW_DETAIL = "low "


def image_mark(url: str, detail: str | None = None) -> str:
    return f"{MARK}{LOW_DETAIL if detail == 'low' else 'any '}{url}{MARK}"


def count_images(prompt: Prompt) -> int:
    if isinstance(prompt, Chat):
        return sum(count_images(message.content) for message in prompt.messages)
    return prompt.count(MARK) // 2 if isinstance(prompt, str) else 0


def join_parts(parts: Iterable[str]) -> str:
    """A line break goes between two texts, and nothing beside an image, as in transformers."""
    pieces: list[str] = []
    for part in parts:
        if pieces and not (part.startswith(MARK) or pieces[-1].endswith(MARK)):
            pieces.append("\n")
        pieces.append(part)
    return "".join(pieces)


def template_parts(text: str) -> list[dict[str, Any]]:
    """The parts that a chat template reads. Each image's mark follows it, to show where the template put it."""
    parts: list[dict[str, Any]] = []
    for index, piece in enumerate(text.split(MARK)):
        if index % 2:
            parts += [{"type": "image"}, {"type": "text", "text": f"{MARK}{piece}{MARK}"}]
        elif piece:
            parts.append({"type": "text", "text": piece})
    return parts
