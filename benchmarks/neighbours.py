"""How fast is one stream when the server does not have its cores to itself, beside each way that OpenMP can wait?

python -m benchmarks.neighbours [--tokens 64] [--rounds 5] [server flags]

It exits with 1 unless the server's own setting is within 1.3 times of the best under a neighbour and under a quota, and
within 5% on a quiet machine. The quota is played by stopping the server's processes, since a cgroup needs root.
"""

import argparse
import asyncio
import contextlib
import os
import signal
import statistics
import threading
import time
from collections.abc import Iterator

import psutil

from benchmarks.support import load, servers
from benchmarks.support.faults import busy_core
from tests.support.server import SMOL, Server

SETTINGS = {
    "ours": {},
    "passive": {"OMP_WAIT_POLICY": "passive"},
    "active": {"OMP_WAIT_POLICY": "active"},
    "libgomp's": {"GOMP_SPINCOUNT": "300000"},
}
PERIOD = 0.1  # seconds, as Kubernetes sets a cgroup's


@contextlib.contextmanager
def quota(server: Server) -> Iterator[None]:
    """Three quarters of the cores. What a period overdraws, the next one pays."""
    root, done = psutil.Process(server.process.pid), threading.Event()
    processes, cores = [root, *root.children()], 0.75 * len(os.sched_getaffinity(0))

    def used() -> float:
        return sum(sum(each.cpu_times()[:2]) for each in processes)

    def throttle() -> None:
        allowed = used()
        while not done.is_set():
            end, allowed = time.monotonic() + PERIOD, min(allowed, used()) + cores * PERIOD
            while (left := end - time.monotonic()) > 0 and (budget := allowed - used()) > 0:
                time.sleep(min(left, max(0.01, 0.75 * budget / cores)))
            if left > 0:
                os.killpg(root.pid, signal.SIGSTOP)
                time.sleep(left)
                os.killpg(root.pid, signal.SIGCONT)

    (thread := threading.Thread(target=throttle)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()


CONDITIONS = {
    "quiet": (contextlib.nullcontext, 1.05),
    "a busy core": (lambda _: busy_core(), 1.3),
    "a quota": (quota, 1.3),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=5)
    args, flags = parser.parse_known_args()
    for name in ("OMP_WAIT_POLICY", "GOMP_SPINCOUNT"):
        os.environ.pop(name, None)
    body = {"prompt": "Once upon a time", "max_tokens": args.tokens, "ignore_eos": True, "temperature": 0}
    speeds = {condition: {setting: [] for setting in SETTINGS} for condition in CONDITIONS}
    flags += ["--kv_cache_size", "64Mi", "--no_speculation"]
    with contextlib.ExitStack() as stack:
        running = {}
        for setting, env in SETTINGS.items():
            running[setting] = stack.enter_context(servers.ours(*flags, model=args.model, env=env))
            os.killpg(running[setting].process.pid, signal.SIGSTOP)  # an idle server may spin
        for _ in range(args.rounds):  # in turns, so that a slow minute hits all alike
            for setting, server in running.items():
                os.killpg(server.process.pid, signal.SIGCONT)
                for condition, (under, _) in CONDITIONS.items():
                    with under(server):
                        figures = asyncio.run(load.drive(server.url, 1, [body]))
                    speeds[condition][setting].append(figures["tokens_per_s"])
                os.killpg(server.process.pid, signal.SIGSTOP)
    failed = False
    for condition, (_, most) in CONDITIONS.items():
        medians = {setting: statistics.median(each) for setting, each in speeds[condition].items()}
        ratio = max(medians.values()) / medians["ours"]
        listed = ", ".join(f"{setting} {speed:.1f}" for setting, speed in medians.items())
        print(f"{condition}: {listed} tokens a second; the best is {ratio:.2f} times ours (at most {most})")
        failed |= ratio > most
    raise SystemExit(failed)


if __name__ == "__main__":
    main()
