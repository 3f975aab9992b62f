"""From an image's file to its pixels. A fault raises `ValueError`, whose message continues "an image that"."""

import contextlib
import io
import itertools
import re
import warnings
from collections.abc import Iterator

from PIL import Image, ImageOps, UnidentifiedImageError

_FORMATS = ("JPEG", "PNG", "WEBP", "GIF")  # Pillow has dozens more, and one of them runs Ghostscript
_MAX_ASPECT_RATIO = 200  # Qwen's processor takes no more
_MAX_SCANS = 256  # a progressive JPEG has about ten, and each is a pass over all its pixels, however short it is
_SCAN = re.compile(rb"\xff\xda\x00[\x08\x0a\x0c\x0e][\x01-\x04]")
# Pillow walks a file's pieces and its EXIF in Python, which holds the GIL: for most of a minute, in 32 MiB of them.
_MAX_READS, _MAX_EXIF_BYTES = 2**16, 2**18

warnings.filterwarnings("ignore", category=UserWarning, module=r"PIL\.")  # it would log a line for each bad tag


class _OverLimit(ValueError):
    """The file is refused, though it may not be corrupt."""


class _CountedFile(io.BytesIO):
    """Stops Pillow in a file that has too many pieces, or too much EXIF in a JPEG's segments."""

    def __init__(self, file: bytes) -> None:
        super().__init__(file)
        self._reads = self._exif_bytes = 0

    def read(self, size: int | None = -1, /) -> bytes:
        piece = super().read(size)
        self._reads += len(piece) < 1024
        if self._reads > _MAX_READS:
            raise _OverLimit(f"must be in at most {_MAX_READS} pieces of less than 1 KiB")
        if piece.startswith(b"Exif\0\0"):
            self._exif_bytes += len(piece)
            _check_exif(self._exif_bytes)
        return piece


def _check_exif(size: int) -> None:
    if size > _MAX_EXIF_BYTES:
        raise _OverLimit(f"must have at most {_MAX_EXIF_BYTES} bytes of EXIF")


def count_pixels(file: bytes, limit: int) -> int:
    """Checks the limits, and decodes nothing."""
    too_many = f"must have at most {limit} pixels (--max_image_pixels)"
    try:
        with _opened(file) as image:
            width, height = image.size
    except Image.DecompressionBombError:
        raise ValueError(too_many) from None
    if width * height > limit:
        raise ValueError(f"{too_many}, got {width} x {height}")
    if max(width, height) > _MAX_ASPECT_RATIO * min(width, height):
        raise ValueError(f"must be at most {_MAX_ASPECT_RATIO} times as long as it is wide, got {width} x {height}")
    if file.startswith(b"\xff\xd8") and any(itertools.islice(_SCAN.finditer(file), _MAX_SCANS, None)):
        raise ValueError(f"must have at most {_MAX_SCANS} scans")
    return width * height


def decode_image(file: bytes) -> Image.Image:
    """RGB, turned as its EXIF says, with white behind what is transparent. Of an animation, it is the first frame."""
    with _opened(file) as image:
        image.load()  # a PNG's EXIF may follow its pixels
        _check_exif(len(image.info.get("exif") or image.info.get("Raw profile type exif", "")))
        with contextlib.suppress(Exception):  # cameras write tags that Pillow cannot read, or cannot write back
            ImageOps.exif_transpose(image, in_place=True)
        if image.mode == "I;16":  # Pillow would clip it to 8 bits, and not scale it
            image = image.point(lambda value: value / 256)
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image if image.mode == "RGB" else image.convert("RGB")


@contextlib.contextmanager
def _opened(file: bytes) -> Iterator[Image.Image]:
    try:
        with Image.open(_CountedFile(file), formats=_FORMATS) as image:
            yield image
    except UnidentifiedImageError:
        raise ValueError("is corrupt, or is not a JPEG, PNG, WebP or GIF file") from None
    except (MemoryError, _OverLimit, Image.DecompressionBombError):
        raise
    except Exception as error:  # each decoder fails in its own way
        raise ValueError(f"is corrupt: {str(error)[:200]}") from None
