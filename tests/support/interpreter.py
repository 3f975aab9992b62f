"""Spare Triton's interpreter the work that changes no result, which is about half of its time."""

import dataclasses
import functools


@functools.cache
def quicken_interpreter():
    from triton.runtime import interpreter

    # It computes an overflow check for each integer operation, and then drops it, since it is not in debug mode.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)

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
