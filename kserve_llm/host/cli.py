"""The command line: KServe's flags, and one for each field of `Config`."""

import argparse
import os
import signal
import sys
import threading
from dataclasses import fields
from typing import Any, NoReturn

from kserve_llm.config import Config
from kserve_llm.errors import StartupError
from kserve_llm.host.logs import configure_logging

_DASHED = ("--event-loop", "--timeout-keep-alive")  # KServe's other flags have underscores


class _Parser(argparse.ArgumentParser):
    """An argument parser whose errors are one line, without the usage."""

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}; see --help\n")


def build_parser() -> argparse.ArgumentParser:
    from kserve.model_server import parser as kserve_parser

    parser = _Parser("kserve-llm", "%(prog)s --model_id NAME [options]", parents=[kserve_parser], allow_abbrev=False)
    parser.set_defaults(model_name=None)
    group = parser.add_argument_group("kserve-llm")
    group.add_argument("--host", help="Address to listen on. By default, all.")
    for setting in fields(Config):
        default, text = setting.metadata["default"], setting.metadata["help"]
        flag, options = f"--{setting.name}", dict[str, Any]()
        if isinstance(default, bool):
            flag, options = f"--no_{setting.name}" if default else flag, {"action": "store_const", "const": not default}
        elif isinstance(default, tuple):
            options = {"action": "extend", "nargs": "+", "metavar": "ITEM"}
        elif "choices" in setting.metadata:
            options = {"choices": setting.metadata["choices"]}
        elif "minimum" in setting.metadata and not setting.metadata.get("size"):
            options = {"type": float if isinstance(default, float) else int, "metavar": "N"}
        if default not in (None, (), {}) and not isinstance(default, bool):
            text += f" Default: {default}."
        group.add_argument(flag, dest=setting.name, help=text.replace("%", "%%"), **options)
    return parser


def _normalized(word: str) -> str:
    """Flags may be written with dashes or with underscores."""
    if not word.startswith("--"):
        return word
    flag, equals, value = word.partition("=")
    dashed = flag.replace("_", "-")
    return (dashed if dashed in _DASHED else "--" + flag[2:].replace("-", "_")) + equals + value


def _default_name(model_id: str | None) -> str:
    return (os.path.basename(os.path.abspath(model_id)) if model_id else "") or "model"


def main() -> None:
    for early in (signal.SIGTERM, signal.SIGINT):
        signal.signal(early, lambda *_: os._exit(0))  # nothing has started yet
    sys.argv[1:] = map(_normalized, sys.argv[1:])
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")  # the engine's process never uses gRPC
    flags = build_parser().parse_args()  # importing kserve reads its own flags from sys.argv

    from kserve import ModelServer
    from kserve.model_server import app

    from kserve_llm.api.openapi import document
    from kserve_llm.api.routes import ROUTES
    from kserve_llm.host.model import LLMModel
    from kserve_llm.host.server import fail, mount

    if flags.configure_logging and not flags.log_config_file:
        configure_logging(bool(flags.log_json))
    settings = {setting.name: getattr(flags, setting.name) for setting in fields(Config)}
    try:
        model = LLMModel(flags.model_name or _default_name(flags.model_id), **settings)
    except StartupError as error:
        fail(error)
    app.openapi = lambda: document("kserve-llm", ROUTES)
    try:
        server = ModelServer(grace_period=0)  # it has no other models to wait for
    except Exception as error:  # the only file that it reads, in any of three formats
        fail(StartupError(f"cannot use --log_config_file: {error}".splitlines()[0]))
    mount(server, host=flags.host)
    code = 1
    try:
        server.start([model])
        code = 0
    finally:
        # Python waits for its threads, and one may be in the middle of a download.
        last_resort = threading.Timer(3, os._exit, [code])
        last_resort.daemon = True
        last_resort.start()
