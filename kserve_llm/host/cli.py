"""The `kserve-llm` program and its commands."""

import logging
import os
import shlex
import signal
import sys
import threading
from collections.abc import Callable

from kserve_llm.config import Config
from kserve_llm.errors import StartupError
from kserve_llm.host.flags import CommandLine, for_kserve, normalized, parse
from kserve_llm.host.logs import configure_logging

logger = logging.getLogger(__name__)
_MORE_WORDS = "VLLM_ADDITIONAL_ARGS"  # where an LLMInferenceService keeps its flags


def serve(line: CommandLine) -> None:
    from kserve import ModelServer
    from kserve.model_server import app

    from kserve_llm.api.openapi import document
    from kserve_llm.api.routes import ROUTES
    from kserve_llm.host.model import LLMModel
    from kserve_llm.host.server import fail, mount

    try:
        model = LLMModel(line.name, **line.settings)
    except StartupError as error:
        fail(error)
    app.openapi = lambda: document("kserve-llm", ROUTES)
    port = {} if line.flags.http_port is None else {"http_port": line.flags.http_port}
    try:
        server = ModelServer(grace_period=0, **port)  # it has no other models to wait for
    except Exception as error:  # the only file that it reads, in any of three formats
        fail(StartupError(f"cannot use --log_config_file: {error}".splitlines()[0]))
    for note in line.notes:
        logger.info("%s", note)
    mount(server, host=line.flags.host)
    code = 1
    try:
        server.start([model])
        code = 0
    finally:
        # Python waits for its threads, and one may be in the middle of a download.
        last_resort = threading.Timer(3, os._exit, [code])
        last_resort.daemon = True
        last_resort.start()


def check(line: CommandLine) -> None:
    from huggingface_hub.utils.tqdm import disable_progress_bars

    from kserve_llm.service.check import check

    disable_progress_bars()  # the files are small, and the bars would bury the answer
    for note in line.notes:
        logger.info("%s", note)
    try:
        lines = check(Config(**line.settings))
    except StartupError as error:
        sys.exit(f"{line.name} would not start here: {error}")
    print(f"{line.name} would start here", *(f"  {heading:8} {text}" for heading, text in lines.items()), sep="\n")


# Each takes MODEL and the same flags. With no command, as a runtime starts it, the program serves.
_COMMANDS: dict[str, Callable[[CommandLine], None]] = {"serve": serve, "check": check}


def main() -> None:
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")  # the engine's process never uses gRPC
    command = _COMMANDS.get(sys.argv[1]) if sys.argv[1:] else None
    for early in (
        signal.SIGTERM,
        signal.SIGINT,
    ):  # nothing has started yet, but a check that is cut short has not passed
        signal.signal(early, lambda *_: os._exit(1 if command is check else 0))
    try:
        words = shlex.split(os.path.expandvars(os.environ.get(_MORE_WORDS, "")))
    except ValueError:
        sys.exit(f"kserve-llm: {_MORE_WORDS} has a quote that is not closed")
    typed = sys.argv[2 if command else 1 :]
    model = typed[:1] if typed and not typed[0].startswith("-") else []  # or a list among `words` would take it
    words = normalized([*model, *words, *typed[len(model) :]])
    sys.argv[1:] = for_kserve(words)  # importing kserve reads its own flags from there
    line = parse(words, takes_model=command is not None)
    if line.flags.configure_logging and not line.flags.log_config_file:
        configure_logging(bool(line.flags.log_json))
    (command or serve)(line)
