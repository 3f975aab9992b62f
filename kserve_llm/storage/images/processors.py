"""What a model makes of an image: the server asks for its tokens, and the engine for its pixels."""

import functools
import math
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

from PIL.Image import Image


class ImageLayout(NamedTuple):
    """How an image is written in a prompt."""

    text: str  # takes the place of one placeholder, and holds one for each of the image's tokens
    tokens: int
    columns: int = 0  # tokens in a row, where positions have rows and columns


class ImageProcessor(ABC):
    """transformers' own image processor, with a limit on an image's tokens."""

    placeholder: str  # what a chat template writes for an image
    bare: str  # the same with the markers around it, for a prompt that has no template

    def __init__(self, processor: Any, hf_config: Any) -> None:
        self._processor, self._config = processor, hf_config

    @abstractmethod
    def layout(self, width: int, height: int, max_tokens: int) -> ImageLayout: ...

    @abstractmethod
    def _size(self, max_tokens: int) -> dict[str, int]: ...

    def pixels(self, image: Image, max_tokens: int) -> Any:
        """The tower's inputs. It takes only a decoded image: given a string, it would open that path or URL."""
        return self._processor(images=[image], size=self._size(max_tokens), return_tensors="pt")


class Tiles(ImageProcessor):
    """SmolVLM's: a grid of square tiles, and then the whole image as one more."""

    placeholder = bare = "<image>"

    @property
    def _tile_tokens(self) -> int:
        vision = self._config.vision_config
        return int((vision.image_size // vision.patch_size // self._config.scale_factor) ** 2)

    def _size(self, max_tokens: int) -> dict[str, int]:
        across = math.isqrt(max(1, max_tokens // self._tile_tokens - 1))
        own, tile = self._processor.size["longest_edge"], self._processor.max_image_size["longest_edge"]
        return {"longest_edge": min(own, across * tile)}

    def layout(self, width: int, height: int, max_tokens: int) -> ImageLayout:
        _, rows, columns = self._processor.get_number_of_image_patches(height, width, {"size": self._size(max_tokens)})
        edge, tile = "<fake_token_around_image>", self.placeholder * self._tile_tokens
        lines = ["".join(f"{edge}<row_{y + 1}_col_{x + 1}>{tile}" for x in range(columns)) for y in range(rows)]
        grid = "\n".join(lines) + "\n\n" if lines else ""
        return ImageLayout(f"{grid}{edge}<global-img>{tile}{edge}", (rows * columns + 1) * self._tile_tokens)


class Patches(ImageProcessor):
    """Qwen's: the image keeps its shape, and each small square of it is a token."""

    placeholder = "<|image_pad|>"
    bare = f"<|vision_start|>{placeholder}<|vision_end|>"

    @property
    def _side(self) -> int:
        return int(self._processor.patch_size * self._processor.merge_size)

    def _size(self, max_tokens: int) -> dict[str, int]:
        """The two edges are named so in transformers, but count pixels."""
        most = max_tokens * self._side**2
        return {edge: min(self._processor.size[edge], most) for edge in ("shortest_edge", "longest_edge")}

    def layout(self, width: int, height: int, max_tokens: int) -> ImageLayout:
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

        resized = smart_resize(height, width, self._side, *self._size(max_tokens).values())
        rows, columns = (length // self._side for length in resized)
        return ImageLayout(self.placeholder * rows * columns, rows * columns, columns)


# By model_type. Pillow's processors need no torchvision, and give the same pixels wherever the server runs.
PROCESSORS: dict[str, tuple[type[ImageProcessor], str]] = {
    "idefics3": (Tiles, "Idefics3ImageProcessorPil"),
    "smolvlm": (Tiles, "SmolVLMImageProcessorPil"),
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), (Patches, "Qwen2VLImageProcessorPil")),
}


@functools.lru_cache(8)
def read_image_processor(folder: str) -> ImageProcessor:
    import transformers  # slow to import, so not before the probes answer

    hf_config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    kind, name = PROCESSORS[hf_config.model_type]
    return kind(getattr(transformers, name).from_pretrained(folder), hf_config)
