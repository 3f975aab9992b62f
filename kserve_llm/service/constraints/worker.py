"""The process that compiles constraints, and checks the calls of strict tools.

llguidance cannot be interrupted, and a long chain of references overflows its stack, which ends the process. So this
module runs as a process that loads the vocabulary once, and forks for each socket that the server passes to it.
"""

import os
import signal
import socket
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

from kserve_llm.errors import InvalidRequest
from kserve_llm.sampling.grammar import STACK_BYTES
from kserve_llm.service.constraints.compiler import Compiler
from kserve_llm.service.constraints.tools.check import misfit
from kserve_llm.system.hardware import return_freed_memory
from kserve_llm.system.process import Channel, attach, limit_memory

_MEMORY_BYTES = 2 * 2**30


def _answer(compiler: Compiler | None, channel: Channel) -> None:
    """In the fork. It gives its id, then sends its result or an error, or it dies."""
    limit_memory(_MEMORY_BYTES)
    channel.send(os.getpid())
    seconds, niceness, (task, *arguments) = channel.receive()
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    os.nice(niceness)
    threading.stack_size(STACK_BYTES // 8)  # what passes here has room to spare in the engine
    try:
        if task == "check":
            return channel.send(misfit(*arguments))
        if compiler is None:
            raise InvalidRequest("constraints and tools need a byte-level or byte-fallback tokenizer, and an EOS token")
        channel.send(ThreadPoolExecutor(1).submit(compiler.compile, *arguments).result())
    except InvalidRequest as error:
        channel.send(error)


def main() -> None:
    setup, control = attach()
    warnings.filterwarnings("ignore", ".*multi-threaded")  # the thread of `attach` holds no lock, so forking is safe
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # forks then need no reaping
    try:
        compiler = Compiler(*setup.receive())
    except ValueError:
        compiler = None
    return_freed_memory()
    while descriptors := socket.recv_fds(control.socket, 1, 1)[1]:
        with socket.socket(fileno=descriptors[0]) as end:
            if os.fork() == 0:
                try:
                    os.close(control.socket.fileno())
                    _answer(compiler, Channel(end))
                finally:
                    os._exit(0)


if __name__ == "__main__":
    main()
