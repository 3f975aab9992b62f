"""From a command line to settings: KServe's flags, one for each field of `Config`, and other servers' flags."""

import argparse
import difflib
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import Any, NoReturn

from kserve_llm.config import Config
from kserve_llm.host import foreign

_DASHED = ("--event-loop", "--timeout-keep-alive")  # KServe's other flags have underscores


@dataclass(frozen=True)
class CommandLine:
    """What the operator asked for."""

    name: str
    settings: dict[str, Any]  # the keywords of `Config`
    flags: argparse.Namespace  # these have the server's own flags too
    notes: list[str]  # a line for the log about each flag that has no effect


class _Parser(argparse.ArgumentParser):
    """An argument parser whose errors are one line, without the usage."""

    def error(self, message: str) -> NoReturn:
        message = re.sub(r"ignored explicit argument .*", "takes no value", message, flags=re.DOTALL)
        self.exit(2, f"{self.prog}: {message}; see --help\n")


class _Foreign(argparse.Action):
    """Gives another server's flag its effect, which is the `const`."""

    def __call__(self, parser: Any, flags: argparse.Namespace, values: Any, name: str | None = None) -> None:
        values = foreign.unquoted(values) if isinstance(values, str) else [*map(foreign.unquoted, values)]
        try:
            if note := self.const(flags, values):
                flags.notes[self.metavar] = note
        except ValueError as error:
            parser.error(f"{self.metavar} {error}")


def _reading(read: Callable[[str], Any]) -> Callable[[str], Any]:
    """argparse shows the message of only one kind of error, and for the others it shows the value."""

    def value_of(word: str) -> Any:
        try:
            return read(word)
        except ValueError as error:
            raise argparse.ArgumentTypeError(error) from None

    return value_of


def build_parser() -> argparse.ArgumentParser:
    from kserve.model_server import parser as kserve_parser

    more = "The flags of KServe's Hugging Face runtime and of vLLM are taken too: see docs/migrating.md."
    usage = "%(prog)s serve MODEL [options]\n       %(prog)s check MODEL [options], to see how it would run"
    parser = _Parser("kserve-llm", usage, epilog=more, parents=[kserve_parser], allow_abbrev=False)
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
        if setting.name in foreign.READERS:
            options["type"] = _reading(foreign.READERS[setting.name])
        if default not in (None, (), {}) and not isinstance(default, bool):
            text += f" Default: {default}."
        text = argparse.SUPPRESS if setting.metadata.get("hidden") else text.replace("%", "%%")
        group.add_argument(flag, dest=setting.name, help=text, **options)
    for row in foreign.ROWS:
        for name in row.names.split():
            hidden: dict[str, Any] = {"help": argparse.SUPPRESS, "default": argparse.SUPPRESS, "nargs": row.nargs}
            group.add_argument(_spelling(name), action=_Foreign, const=row.effect, metavar=name, **hidden)
    return parser


def _spelling(flag: str) -> str:
    """Flags may be written with dashes or with underscores."""
    dashed = flag.replace("_", "-")
    return dashed if dashed in _DASHED else flag[:2] + flag[2:].replace("-", "_")


def normalized(words: Sequence[str]) -> list[str]:
    """Each flag in one spelling. A manifest may have a flag and its value in one word, as `--block-size 16`."""

    def respelled(match: re.Match[str]) -> str:
        return _spelling(match[1]) + ("=" if match[2] else "")

    return [re.sub(r"^(--[\w-]+)(?:\s*$|(=|\s+))", respelled, word) for word in words]


def for_kserve(words: Sequence[str]) -> list[str]:
    """What KServe's own parser may see. It reads `--config` as short for a flag of its own, and shows `=value`."""
    others = {_spelling(name) for row in foreign.ROWS for name in row.names.split()}
    apart = (word.split("=", 1) if word.startswith("--") and "=-" not in word else [word] for word in words)
    return [part for parts in apart if parts[0].partition("=")[0] not in others for part in parts]


def parse(words: Sequence[str], takes_model: bool = True) -> CommandLine:
    """`words` are normalized. A mistake exits, with a line that never repeats what may be a secret."""
    parser = build_parser()
    if takes_model:
        parser.add_argument("positional", nargs="?", metavar="MODEL", help="The same as --model_id.")
    start = argparse.Namespace(notes={}, fallbacks={}, served_names=[], positional=None, http_port=None)
    flags, unknown = parser.parse_known_args(words, start)
    if unknown:
        parser.error(_describe_unknown(unknown, parser))
    if flags.positional is not None:
        if flags.model_id is not None:
            parser.error("the model is given twice: as MODEL, which is any word that follows no flag, and --model_id")
        flags.model_id = flags.positional
    notes = [f"{name} has no effect: {note}" for name, note in flags.notes.items()]
    for name, value in flags.fallbacks.items():
        if getattr(flags, name) is None:
            setattr(flags, name, value)
        elif getattr(flags, name) != value:
            notes.append(f"--{name} is given, so vLLM's flag for the same has no effect")
    if flags.predictor_host:
        notes.append("--predictor_host has no effect: this server runs the model itself")
    # A runtime always passes --model_name, which then becomes one more name.
    name, *more = dict.fromkeys(filter(None, [*flags.served_names, flags.model_name])) or [default_name(flags.model_id)]
    flags.model_alias = [*(flags.model_alias or ()), *more]
    return CommandLine(name, {setting.name: getattr(flags, setting.name) for setting in fields(Config)}, flags, notes)


def _describe_unknown(words: list[str], parser: argparse.ArgumentParser) -> str:
    names = [match[0] for word in words if (match := re.match(r"--[\w-]{1,64}", word))]
    if dotted := [match[1] for word in words if (match := re.match(r"(--[\w-]{1,64})\.\w", word))]:
        return f"{dotted[0]} cannot be given key by key, after a dot: give it one JSON object"
    if not names and words[0].lower() in ("true", "false"):
        return f"a switch takes no value, so leave out the word {words[0]}"
    if not names:
        return "a word follows no flag that takes it; to name a model, write `kserve-llm serve MODEL`"
    close = difflib.get_close_matches(names[0], parser._option_string_actions, 1, 0.8)
    return f"unrecognized arguments: {' '.join(names)}" + "".join(f" (is it {name}?)" for name in close)


def default_name(model_id: str | None) -> str:
    """An address's query may hold a signature, which must not become the name."""
    return (os.path.basename(os.path.abspath(model_id.partition("?")[0])) if model_id else "") or "model"
