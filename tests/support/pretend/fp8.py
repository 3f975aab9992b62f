"""torch's FP8 matmul, which refuses here what `ScaledBlas.cpp` and cuBLAS refuse on a GPU."""

import torch

FP8 = torch.float8_e4m3fn


def scaled_mm(a, b, scale_a, scale_b, bias=None, scale_result=None, out_dtype=None, use_fast_accum=False, *, out):
    """With a scale for each row and each column, or for each 128 inputs of those."""
    (rows, depth), columns, groups = a.shape, b.shape[1], scale_a.shape[1]
    capability = torch.cuda.get_device_capability()
    rules = {
        "compute capability 8.9": capability >= (8, 9),
        "FP8 operands": a.dtype == b.dtype == FP8,
        "a row-major and a column-major operand": a.is_contiguous() and b.T.is_contiguous(),
        "sides that 16 divides": depth % 16 == columns % 16 == 0,
        "a dense result of the stated type": (out.shape, out.dtype) == ((rows, columns), out_dtype)
        and out.is_contiguous(),
        "float32 scales": scale_a.dtype == scale_b.dtype == torch.float32,
        "scales for each row and column": (len(scale_a), scale_b.shape) == (rows, (groups, columns)),
        "the scales of one group side by side": scale_a.T.is_contiguous() and scale_b.is_contiguous(),
        "groups of 128 on sm_90, with rows in fours": groups == 1
        or (groups * 128 == depth and capability[0] == 9 and rows % 4 == 0),
        "no option that is not emulated": bias is None and scale_result is None and not use_fast_accum,
    }
    if broken := [rule for rule, holds in rules.items() if not holds]:
        raise RuntimeError(f"_scaled_mm needs {broken[0]}")
    width = depth // groups
    left, right = a.float() * scale_a.repeat_interleave(width, 1), b.float() * scale_b.repeat_interleave(width, 0)
    return out.copy_(left @ right)
