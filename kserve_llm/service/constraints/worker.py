"""The process that compiles constraints.

llguidance cannot be interrupted, and a long chain of references overflows its stack, which ends the process. So this
module runs as a process that loads the vocabulary once, and forks for each socket that the server passes to it.
"""

import contextlib
import os
import pickle
import resource
import signal
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

from kserve_llm.errors import InvalidRequest
from kserve_llm.sampling.grammar import STACK_BYTES
from kserve_llm.service.constraints.compiler import Compiler

_MEMORY_BYTES = 2 * 2**30


def _answer(compiler: Compiler | None, channel: socket.socket) -> None:
    """In the fork. It sends one byte as it starts, then the grammar or the error, or it dies."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # a crash's message may quote the request
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(ValueError):  # there is a lower limit already
        resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
    channel.sendall(b".")
    seconds, order = pickle.load(channel.makefile("rb"))
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    threading.stack_size(STACK_BYTES // 8)  # what passes here has room to spare in the engine
    result: str | InvalidRequest
    try:
        if compiler is None:
            raise InvalidRequest("constraints and tools need a byte-level or byte-fallback tokenizer, and an EOS token")
        result = ThreadPoolExecutor(1).submit(compiler.compile, *order).result()
    except InvalidRequest as error:
        result = error
    signal.setitimer(signal.ITIMER_REAL, 0)  # half an answer would be worse than none
    channel.sendall(pickle.dumps(result))


def main() -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGCHLD):  # the server drains first; forks need no reaping
        signal.signal(number, signal.SIG_IGN)
    control = socket.socket(fileno=int(sys.argv[1]))
    model = pickle.load(sys.stdin.buffer)
    try:
        compiler = Compiler(*model)
    except ValueError:
        compiler = None
    while descriptors := socket.recv_fds(control, 1, 1)[1]:  # none once the server has gone
        with socket.socket(fileno=descriptors[0]) as channel:
            if os.fork() == 0:
                try:
                    control.close()
                    channel.setblocking(True)
                    _answer(compiler, channel)
                finally:
                    os._exit(0)


if __name__ == "__main__":
    main()
