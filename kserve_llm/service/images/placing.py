"""Writes out each image's tokens in a prompt's text, and finds them again among its token ids."""

from array import array
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from kserve_llm.errors import InvalidRequest
from kserve_llm.service.images.marks import MARK, count_images
from kserve_llm.service.request import Chat, Prompt
from kserve_llm.storage.images.processors import ImageLayout, ImageProcessor
from kserve_llm.types import Image


class ReadImage(NamedTuple):
    """An image that is known to be good, and has no place yet."""

    image: Image
    layout: ImageLayout
    processor: ImageProcessor


class ExpandedPrompt:
    """A prompt's `text`, with its images' tokens in place of their marks.

    A placeholder that belongs to no image, as one in a system message, stays an ordinary token.
    """

    def __init__(self, prompt: Prompt, text: str, images: Sequence[ReadImage]) -> None:
        """`text` is what the template made of a chat, or else the prompt itself."""
        templated = isinstance(prompt, Chat)
        self._placeholder = placeholder = images[0].processor.placeholder
        *pieces, last = text.split(MARK)
        self._found: list[tuple[ReadImage, int]] = []  # each with the number of placeholders before its own
        written, self._count = [], 0
        for piece, number in zip(pieces[::2], pieces[1::2], strict=False):
            read = images[int(number)]
            before, found, after = (piece if templated else piece + read.processor.bare).rpartition(placeholder)
            if found:
                self._count += before.count(placeholder)
                self._found.append((read, self._count))
                self._count += read.layout.tokens
                written += [before, read.layout.text, after]
        if len(self._found) != count_images(prompt):
            message = "hold an image that the chat template does not write: put it in a user's message"
            raise InvalidRequest(message, field="messages")
        self._count += last.count(placeholder)
        self.text = "".join([*written, last])

    def place(self, ids: Sequence[int], tokenizer: Any) -> tuple[Image, ...]:
        """`ids` may lack the start of the text, and whole images with it."""
        token = tokenizer.convert_tokens_to_ids(self._placeholder)
        places = array("i", [index for index, each in enumerate(ids) if each == token])
        lost, images = self._count - len(places), []
        if lost < 0 or tokenizer.encode(self._placeholder, add_special_tokens=False) != [token]:
            raise InvalidRequest(f"must hold no image: the tokenizer has no token {self._placeholder}", field="prompt")
        for read, before in self._found:
            first, stop = before - lost, before - lost + read.layout.tokens
            if first >= 0:
                images.append(replace(read.image, places=places[first:stop]))
            elif stop > 0:
                raise InvalidRequest("would be truncated inside an image: keep more tokens, or fewer", field="prompt")
        return tuple(images)
