"""Spare Triton's interpreter the work that changes no result, which is about half of its time, and mend its FP8."""

import dataclasses
import functools


@functools.cache
def quicken_interpreter():
    from triton.runtime import interpreter

    # It computes an overflow check for each integer operation, and then drops it, since it is not in debug mode.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)
    _mend_fp8(interpreter)

    # It patches the whole language again at each call of a device function. Once a module in each launch is enough.
    patched, patch_language, restore = set(), interpreter._patch_lang, interpreter._LangPatchScope.restore

    def patch_once(function):
        if function.__module__ in patched:
            return None
        patched.add(function.__module__)
        return patch_language(function)

    def end_launch(scope):
        patched.clear()
        restore(scope)

    interpreter._patch_lang, interpreter._LangPatchScope.restore = patch_once, end_launch


def _mend_fp8(interpreter):
    """Its own casts round ties up, and lose carries, subnormals and NaN. torch's are those of the hardware."""
    import numpy as np
    import torch
    import triton.language as tl

    def cast(builder, source, target, rounding_mode=None, own=interpreter.InterpreterBuilder.create_fp_to_fp):
        if source.dtype.scalar == tl.float8e4nv:
            values = torch.tensor(source.data).view(torch.float8_e4m3fn).float().numpy()
            return interpreter.TensorHandle(values.astype(interpreter._get_np_dtype(target.scalar)), target.scalar)
        if target.scalar == tl.float8e4nv:
            codes = torch.tensor(source.data.astype(np.float32)).to(torch.float8_e4m3fn).view(torch.uint8)
            return interpreter.TensorHandle(codes.numpy(), target.scalar)
        return own(builder, source, target, rounding_mode)

    interpreter.InterpreterBuilder.create_fp_to_fp = cast
