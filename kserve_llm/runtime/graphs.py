"""Capture a set of CUDA graphs, all of them or none, alike on every rank."""

import logging
from collections.abc import Callable, Iterable
from functools import partial
from typing import TypeVar

from kserve_llm.errors import StartupError
from kserve_llm.kernels.reference import Kernels
from kserve_llm.models.ranks import Rank
from kserve_llm.storage.model import one_line

logger = logging.getLogger(__name__)

Key = TypeVar("Key")
Run = Callable[[], None]


def capture_graphs(
    kernels: Kernels,
    purpose: str,
    keys: Iterable[Key],
    prepare: Callable[[Key], Run],
    check: Callable[[dict[Key, Run]], bool],
    rank: Rank = Rank(),  # noqa: B008
) -> dict[Key, Run]:
    """A replay for each key, or none after a warning. The largest should come first, since it sizes their memory.

    `prepare` fills the buffers and returns the work to capture. `check` says whether replays match plain runs.
    """
    replays: dict[Key, Run] = {}
    in_step = True  # whether this rank has joined every all-reduce that the others have begun

    def capture(key: Key) -> str | None:
        run = prepare(key)

        def watched() -> None:
            nonlocal in_step
            run()
            in_step = True  # the warm-up is over, and to record an all-reduce waits for no one

        replays[key] = kernels.capture(watched)
        return None if kernels.captures else "a kernel failed its check"

    def vote(attempt: Callable[[], str | None]) -> bool:
        nonlocal in_step
        in_step = False
        try:
            fault = attempt()
        except StartupError:
            raise
        except Exception as error:  # torch, Triton and NCCL each have their own kinds
            fault = one_line(error)
            if rank.count > 1 and not in_step:  # the others wait in an all-reduce, and only our exit ends that
                raise StartupError(f"rank {rank.index} failed in a trial step: {fault}") from error
        if rank.all_reduce_min(fault is None, kernels.device):
            return True
        logger.warning("CUDA GRAPHS ARE OFF for %s, which is slower: %s", purpose, fault or "another rank failed")
        return False

    # A vote follows each graph, or a rank that failed would wait for it while the others were in the next warm-up.
    captured = all(vote(partial(capture, key)) for key in keys)
    faithful = captured and vote(lambda: None if check(replays) else "a replay differs from a plain run")
    return replays if faithful else {}
