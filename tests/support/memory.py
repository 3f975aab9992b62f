"""How much memory some work leaves behind in this process."""

import random
import string

import psutil

from kserve_llm.system.hardware import return_freed_memory


def held_bytes():
    return_freed_memory()
    memory = psutil.Process().memory_info()
    return memory.rss - memory.shared


def long_words():
    """All differ, and each is short enough for a tokenizer's cache of words, where they would take 20 MB or more."""
    rng = random.Random(0)
    return ["".join(rng.choices(string.ascii_letters, k=240)) for _ in range(4000)]
