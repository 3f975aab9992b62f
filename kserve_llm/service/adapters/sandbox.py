"""Runs an adapter's chat template, and first reads its tokenizer, in a process with limits on time and memory.

Jinja's own sandbox keeps a template from files and from Python, but not from looping for ever or filling the memory.
"""

import pickle
import signal
import sys
import threading
from collections.abc import Callable
from typing import Any

from kserve_llm.system.process import NO_THREADS, Child, attach, limit_memory

_MEMORY_BYTES = 2**30
_SECONDS, _MOST_SECONDS, _BYTES_PER_SECOND = 1, 20, 100_000  # of CPU time, which grows with the input
_MOST_GROWTH, _MOST_ADDED = 16, 128 * 1024  # of a result over its input: a factor, and characters
_children = threading.local()  # each thread that calls has a process of its own


class OverLimit(BaseException):
    """The work took too much time or memory. It is no `Exception`, since callers try a template again after those."""


def render(template: str, messages: Any, tools: Any, variables: dict[str, Any]) -> str:
    return _call("render", template, messages, tools, variables)


def normalize_tokenizer(layout: str, vocab_size: int) -> str:
    """A tokenizer.json as this version of tokenizers writes it, without the padding and truncation of training."""
    return _call("normalize_tokenizer", layout, vocab_size)


def _call(task: str, *arguments: Any) -> str:
    """Blocks. What the task raises becomes a `ValueError`."""
    child = getattr(_children, "child", None)
    if child is None or child.poll() is not None:
        try:
            child = _children.child = Child(__name__, 1, **NO_THREADS, TRANSFORMERS_VERBOSITY="error")
        except OSError as error:  # or a caller would take it for the template's own refusal, and remember that
            raise OverLimit("of the system's resources") from error
    child.channels[0].send((task, pickle.dumps(arguments)))
    for result in child.channels[0]:
        if isinstance(result, ValueError):
            raise result
        return str(result)
    raise OverLimit("time" if child.wait() == -signal.SIGPROF else "memory")


def _tasks() -> dict[str, Callable[..., str]]:
    sys.modules["torch"] = None  # type: ignore[assignment]  # transformers then starts in a fraction of the time
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    renderer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE()))

    def render(template: str, messages: Any, tools: Any, variables: dict[str, Any]) -> str:
        return str(renderer.apply_chat_template(messages, tools, chat_template=template, tokenize=False, **variables))

    def normalize_tokenizer(layout: str, vocab_size: int) -> str:
        tokenizer = Tokenizer.from_str(layout)
        tokenizer.no_padding()
        tokenizer.no_truncation()
        # Training may add a few tokens, such as one for padding, that the model never sees.
        if (size := max(tokenizer.get_vocab().values(), default=0) + 1) > vocab_size + 256:
            raise ValueError(f"it has {size} tokens and the model has {vocab_size}, so it is for another base model")
        if not tokenizer.encode("a", add_special_tokens=False).ids:
            raise ValueError("it gives no tokens for plain text")
        return str(tokenizer.to_str())

    return {"render": render, "normalize_tokenizer": normalize_tokenizer}


def main() -> None:
    (channel,) = attach()
    tasks = _tasks()
    limit_memory(_MEMORY_BYTES)
    for task, arguments in channel:
        signal.setitimer(signal.ITIMER_PROF, min(_SECONDS + len(arguments) / _BYTES_PER_SECOND, _MOST_SECONDS))
        try:
            result = tasks[task](*pickle.loads(arguments))
            if len(result) > (most := _MOST_GROWTH * len(arguments) + _MOST_ADDED):
                raise ValueError(f"it may write {most} characters for this input, but wrote {len(result)}")
            channel.send(result)
        except MemoryError:
            return
        except Exception as error:
            line = getattr(error, "lineno", None)
            channel.send(ValueError(f"invalid Jinja in line {line}: {error}" if line else str(error)[:1000]))
        signal.setitimer(signal.ITIMER_PROF, 0)


if __name__ == "__main__":
    main()
