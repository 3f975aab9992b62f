# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"
"""What the kernels share.

Whatever changes from step to step is listed in `do_not_specialize`, or Triton would compile a kernel again for a
count of 1, a multiple of 16, or a buffer that starts elsewhere.
"""

import torch
import triton
import triton.language as tl

BAND = tl.constexpr(8)  # row tiles that run together, and so share each weight tile in the L2 cache


def padded(size: int, minimum: int = 1) -> int:
    """A block's sides are powers of two, and at least 16 in `tl.dot`."""
    return max(minimum, 1 << (size - 1).bit_length())


def triton_type(dtype: torch.dtype) -> tl.dtype:
    return getattr(tl, str(dtype).removeprefix("torch."))


def cdiv(size: int, step: int) -> int:
    return -(-size // step)


def count_tiles(tokens: int, sequences: int, rows: int) -> int:
    """Enough programs for `find_tile`, however the tokens are shared out."""
    return tokens // rows + sequences


@triton.jit
def find_tile(starts, sequences, tile, ROWS: tl.constexpr):
    """A tile's sequence, and its first row within it. Sequence i's tiles begin at `starts[i] // ROWS + i`."""
    sequence, first = -1, 0
    while first < sequences:  # after a `for` here, Triton 3.9 no longer vectorizes the caller's loads
        index = first + tl.arange(0, 256)
        start = tl.load(starts + index, index < sequences, 0)
        sequence += tl.sum(((index < sequences) & (start // ROWS + index <= tile)).to(tl.int32))
        first += 256
    return sequence, (tile - tl.load(starts + sequence) // ROWS - sequence) * ROWS


@triton.jit
def locate_tile(rows, columns, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr):
    """The rows and the columns of a product that this program computes."""
    band_size = BAND * tl.cdiv(columns, BLOCK_N)
    band, within = tl.program_id(0) // band_size, tl.program_id(0) % band_size
    height = tl.minimum(tl.cdiv(rows, BLOCK_M) - band * BAND, BAND)
    row = (band * BAND + within % height) * BLOCK_M + tl.arange(0, BLOCK_M)
    return row, within // height * BLOCK_N + tl.arange(0, BLOCK_N)
