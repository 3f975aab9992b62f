"""Image files as people have them, and the limits on them."""

import base64
import random
import tracemalloc
import urllib.parse
import zlib

import numpy as np
import pytest
from PIL import Image, ImageFile

from kserve_llm.config import Config
from kserve_llm.errors import InvalidRequest
from kserve_llm.service.images.fetch import ImageFetcher
from kserve_llm.storage.images.files import decode_image
from tests.support.images import data_url, file_of, picture

PICTURE = picture()
PNG, JPEG = file_of(PICTURE), file_of(PICTURE, "JPEG", progressive=True)
KINDS = ["PNG", "JPEG", "WEBP", "GIF"]
# By EXIF's orientation: from the stored pixels to those that a viewer shows.
UPRIGHT = {1: np.asarray, 2: np.fliplr, 3: lambda a: np.rot90(a, 2), 4: np.flipud, 5: lambda a: a.swapaxes(0, 1)}
UPRIGHT |= {6: lambda a: np.rot90(a, -1), 7: lambda a: np.rot90(a, 2).swapaxes(0, 1), 8: np.rot90}


@pytest.mark.parametrize("orientation", UPRIGHT)
async def test_a_photo_is_turned_as_its_exif_says(read, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    upright = Image.fromarray(UPRIGHT[orientation](np.asarray(decode_image(file_of(PICTURE, "JPEG")))))
    tagged, plain = await read(data_url(file_of(PICTURE, "JPEG", exif=exif)), data_url(upright))
    assert (tagged.image.digest, tagged.layout) == (plain.image.digest, plain.layout)


def test_a_photo_with_broken_exif_is_still_read():
    assert decode_image(file_of(PICTURE, exif=b"Exif\0\0no tags")).tobytes() == PICTURE.tobytes()


@pytest.mark.parametrize(
    ("mode", "colour", "kind", "seen"),
    [
        ("RGBA", (0, 0, 0, 0), "PNG", (255, 255, 255)),
        ("LA", (0, 0), "PNG", (255, 255, 255)),
        ("I;16", 0x8000, "PNG", (128, 128, 128)),
        ("1", 1, "PNG", (255, 255, 255)),
        ("CMYK", (0, 255, 255, 0), "JPEG", (255, 0, 0)),
        ("RGB", (0, 0, 255), "GIF", (0, 0, 255)),
    ],
)
def test_every_mode_becomes_the_colour_that_a_viewer_shows(mode, colour, kind, seen):
    assert decode_image(file_of(Image.new(mode, (8, 8), colour), kind)).getpixel((0, 0)) == seen


async def test_a_digest_follows_the_pixels_and_not_the_file(read):
    text = base64.b64encode(PNG).decode()
    spellings = [text.rstrip("="), base64.urlsafe_b64encode(PNG).decode(), base64.encodebytes(PNG).decode()]
    urls = [f"data:image/jpeg;base64,{each}" for each in (*spellings, urllib.parse.quote(text, safe=""))]
    same = await read(*urls, data_url(file_of(PICTURE, "WEBP", lossless=True)))
    assert len({each.image.digest for each in same}) == 1
    changed = PICTURE.copy()
    changed.putpixel((3, 3), (1, 2, 3))
    others = await read(data_url(changed), data_url(Image.frombytes("RGB", PICTURE.size[::-1], PICTURE.tobytes())))
    assert len({each.image.digest for each in (same[0], *others)}) == 3


async def test_a_large_image_is_scaled_down_and_further_at_low_detail(read):
    url = data_url(Image.new("RGB", (800, 600)))
    (usual,), (low,) = await read(url), await read(url, detail="low")
    assert 200 < low.layout.tokens <= 256 < 500 < usual.layout.tokens <= 600
    assert low.image.digest != usual.image.digest


@pytest.mark.parametrize(
    ("urls", "settings", "words"),
    [
        ([data_url(PNG)] * 3, {"max_images": 2}, r"at most 2 images \(--max_images\)"),
        ([data_url(PNG)] * 2, {"max_image_bytes": 2 * len(PNG) - 1}, "number 2 of 2.*--max_image_bytes"),
        ([data_url(picture(8, 8)), data_url(PNG)], {"max_image_pixels": 959}, "--max_image_pixels.*40 x 24"),
        ([data_url(picture(402, 2))], {}, "at most 200 times as long"),
        ([data_url(JPEG[:-2] + JPEG[JPEG.rindex(b"\xff\xda") : -2] * 300 + JPEG[-2:])], {}, "at most 256 scans"),
        ([data_url(file_of(PICTURE, "TIFF"))], {}, "not a JPEG, PNG, WebP or GIF"),
        ([data_url(b"")], {}, "is corrupt"),
        (["data:image/png;base64,AAAAA"], {}, "base64 is cut short"),
        (["data:image/png;base64,AA%A"], {}, "holds a stray %"),
        (["data:image/svg+xml,<svg/>"], {}, "must be in base64"),
    ],
)
async def test_limits_are_checked_before_anything_is_decoded(read, monkeypatch, urls, settings, words):
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda _: pytest.fail("an image was decoded"))
    with pytest.raises(InvalidRequest, match=words):
        await read(*urls, **settings)


@pytest.mark.parametrize("piece", ["%", "%2b"])
def test_percent_signs_take_no_more_memory_than_other_text(piece):
    fetcher, url = ImageFetcher(Config()), "data:image/png;base64," + piece * 2**18
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=r"stray %|--max_image_bytes"):
            fetcher.read_data(url, 1)
        assert tracemalloc.get_traced_memory()[1] < 4 * len(url)
    finally:
        tracemalloc.stop()


def png_ending_with(kind, data, count=1):
    chunk = len(data).to_bytes(4) + kind + data + zlib.crc32(kind + data).to_bytes(4)
    return PNG[:-12] + chunk * count + PNG[-12:]


SLOW_TO_WALK = {
    "JPEG padding": lambda: JPEG[:2] + b"\xff" * 2**17 + JPEG[2:],
    "PNG chunks": lambda: png_ending_with(b"abCd", b"", 2**15),
    "JPEG EXIF": lambda: JPEG[:2] + (b"\xff\xe1\xff\xffExif" + bytes(65529)) * 5 + JPEG[2:],
    "PNG EXIF": lambda: png_ending_with(b"eXIf", bytes(2**18 + 1)),
    "PNG text EXIF": lambda: png_ending_with(b"tEXt", b"Raw profile type exif\0" + b"0" * (2**18 + 1)),
    "WebP EXIF": lambda: file_of(PICTURE, "WEBP", exif=bytes(2**18 + 1)),
}


@pytest.mark.parametrize("name", SLOW_TO_WALK)
async def test_a_file_that_would_keep_pillow_busy_in_python_is_refused(read, name):
    with pytest.raises(InvalidRequest, match="at most 262144 bytes of EXIF" if "EXIF" in name else "65536 pieces"):
        await read(data_url(SLOW_TO_WALK[name]()))


async def test_what_is_just_within_the_limits_is_read(read):
    assert len(await read(*[data_url(PNG)] * 2, max_images=2, max_image_bytes=2 * len(PNG), max_image_pixels=960)) == 2


@pytest.mark.parametrize("kind", KINDS)
async def test_a_damaged_file_is_read_or_refused_and_a_cut_one_is_refused(read, kind):
    file, generator = file_of(PICTURE, kind), random.Random(0)
    with pytest.raises(InvalidRequest, match="is corrupt"):
        await read(data_url(file[: len(file) // 2]))
    refused = 0
    for _ in range(40):
        damaged = bytearray(file)
        damaged[generator.randrange(generator.choice([30, len(file)]))] ^= generator.randrange(1, 256)
        try:
            await read(data_url(bytes(damaged)), max_image_pixels=10**5)
        except InvalidRequest:
            refused += 1
    assert refused
