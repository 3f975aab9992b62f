"""Fetches and checks a request's images, before its prompts are tokenized."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from cachetools import LRUCache

from kserve_llm.config import Config
from kserve_llm.errors import InvalidRequest
from kserve_llm.service.images.fetch import ImageFetcher, is_data_url
from kserve_llm.service.images.marks import LOW_DETAIL, MARK, count_images
from kserve_llm.service.images.placing import ReadImage
from kserve_llm.service.request import Chat, Prompt
from kserve_llm.storage.images.files import count_pixels, decode_image
from kserve_llm.storage.images.processors import read_image_processor
from kserve_llm.system.threads import Pool
from kserve_llm.types import Image, ModelInfo

_LOW_DETAIL_TOKENS = 256  # about what OpenAI's 512 x 512 pixels come to
_REMEMBERED_FILES = 16384
_THREADS = Pool("images", 2, huge=2**24)  # in pixels


class ImageReader:
    """One model's way in for images. It refuses them if the model cannot see."""

    def __init__(self, config: Config, info: ModelInfo) -> None:
        self._config, self._fetcher = config, ImageFetcher(config)
        self._processor = read_image_processor(info.folder) if info.image_tokens else None
        self._tokens = info.image_tokens
        # A chat sends its images again with each turn. Only the event loop's thread uses this.
        self._decoded = LRUCache[tuple[str, bytes], tuple[int, int, bytes]](_REMEMBERED_FILES)

    async def read(self, prompts: Sequence[Prompt], salt: str = "") -> tuple[Sequence[Prompt], list[ReadImage]]:
        """The prompts with a number in each image's mark, and the images of those numbers."""
        field = "messages" if isinstance(prompts[0], Chat) else "prompt"
        if not (count := sum(map(count_images, prompts))):
            return prompts, []
        config, processor = self._config, self._processor
        if processor is None:
            raise InvalidRequest("must hold no image: this model takes only text", field=field)
        if count > config.max_images:
            raise InvalidRequest(f"must hold at most {config.max_images} images (--max_images)", field=field)

        sources: list[str] = []
        prompts = [_rewritten(prompt, lambda text: _numbered(text, sources)) for prompt in prompts]
        files, room = [], config.max_image_bytes
        for number, source in enumerate(sources, 1):  # every limit comes before any decoding
            with _naming(field, number, count):
                file = await self._file(source.partition(" ")[2].strip(), room)
                files.append((file, await _THREADS.run(count_pixels, file, config.max_image_pixels)))
                room -= len(file)
        images = []
        for number, (source, (file, pixels)) in enumerate(zip(sources, files, strict=True), 1):
            with _naming(field, number, count):
                width, height, digest = await self._describe(file, pixels, salt)
            most = min(self._tokens, _LOW_DETAIL_TOKENS) if source.startswith(LOW_DETAIL) else self._tokens
            layout = processor.layout(width, height, most)
            digest = hashlib.sha256(digest + ascii((width, height, most)).encode()).digest()
            images.append(ReadImage(Image(file, digest, most, layout.columns), layout, processor))
        return prompts, images

    async def _file(self, url: str, room: int) -> bytes:
        if is_data_url(url):
            return await _THREADS.run(self._fetcher.read_data, url, room)
        return await self._fetcher.download(url, room)

    async def _describe(self, file: bytes, pixels: int, salt: str) -> tuple[int, int, bytes]:
        """The width, the height and a digest of the pixels. Decoding them is what finds a corrupt file."""

        def decode() -> tuple[int, int, bytes]:
            image = decode_image(file)
            return image.width, image.height, hashlib.sha256(image.tobytes()).digest()

        key = salt, await _THREADS.run(lambda: hashlib.sha256(file).digest())
        if key not in self._decoded:
            self._decoded[key] = await _THREADS.run(decode, size=pixels)
        return self._decoded[key]


def _rewritten(prompt: Prompt, rewrite: Callable[[str], str]) -> Prompt:
    if isinstance(prompt, Chat):
        return replace(prompt, messages=[replace(each, content=rewrite(each.content)) for each in prompt.messages])
    return rewrite(prompt) if isinstance(prompt, str) else prompt


def _numbered(text: str, sources: list[str]) -> str:
    pieces = text.split(MARK)
    for index in range(1, len(pieces), 2):
        sources.append(pieces[index])
        pieces[index] = f" {len(sources) - 1} "
    return MARK.join(pieces)


@contextmanager
def _naming(field: str, number: int, count: int) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        which = f" (number {number} of {count})" if count > 1 else ""
        raise InvalidRequest(f"holds an image{which} that {error}", field=field, code="invalid_image") from None
