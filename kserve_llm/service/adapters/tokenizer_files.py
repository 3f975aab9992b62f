"""What an adapter's files say of its tokenizer, chat template and end tokens.

Only these few facts are taken. transformers would also follow the paths and the code that the files may name.
"""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from kserve_llm.errors import InvalidRequest, excerpt
from kserve_llm.storage.adapter import TOKENIZER, TOKENIZER_FILES, naming_file
from kserve_llm.storage.text import decode_lines, json_object

_LONGEST_TEMPLATE = 128 * 1024  # characters
_LONGEST_TOKEN, _MOST_END_TOKENS = 256, 64
_TEMPLATE_FILES = {"default": "chat_template.jinja", "tool_use": "additional_chat_templates/tool_use.jinja"}


class TokenizerFiles(NamedTuple):
    """Each part is empty where the adapter leaves it to the model. Adapters that agree have equal values."""

    digest: str | None = None  # of tokenizer.json
    named_tokens: tuple[tuple[str, str], ...] = ()  # bos_token, eos_token, and those that the templates use
    templates: tuple[tuple[str, str], ...] = ()  # default, and maybe tool_use
    eos_token_ids: frozenset[int] = frozenset()  # from generation_config.json


def read_tokenizer_files(folder: Path) -> TokenizerFiles:
    """Blocks. The caller has checked each file's place and size."""
    raw = {name: (folder / name).read_bytes() for name in TOKENIZER_FILES if (folder / name).exists()}

    def settings(name: str) -> dict[str, Any]:
        with naming_file(name):
            given = json_object(raw[name]) if name in raw else {}
        return {key: value for key, value in given.items() if value is not None}

    stated = settings("special_tokens_map.json") | settings("chat_template.json") | settings("tokenizer_config.json")
    templates = _templates(raw, stated.get("chat_template"))
    used = "bos_token eos_token " + " ".join(templates.values())
    names = sorted(name for name in stated if name.endswith("_token") and not name.startswith("add_") and name in used)
    return TokenizerFiles(
        hashlib.sha256(raw[TOKENIZER]).hexdigest() if TOKENIZER in raw else None,
        tuple((name, _token(name, stated[name])) for name in names[:_MOST_END_TOKENS]),
        tuple(templates.items()),
        _end_tokens(settings("generation_config.json").get("eos_token_id", [])),
    )


def _templates(raw: Mapping[str, bytes], stated: Any) -> dict[str, str]:
    """As in transformers, files of their own come before the entry in tokenizer_config.json."""
    if isinstance(stated, list) and all(isinstance(entry, dict) for entry in stated):
        stated = {str(entry.get("name")): entry.get("template") for entry in stated}
    found = stated if isinstance(stated, dict) else {"default": stated}
    for kind, name in _TEMPLATE_FILES.items():
        if name in raw:
            with naming_file(name):
                found[kind] = decode_lines(raw[name])
    templates = {kind: found[kind] for kind in _TEMPLATE_FILES if found.get(kind) is not None}
    for template in templates.values():
        if not isinstance(template, str) or "messages" not in template:  # any text is valid Jinja
            raise InvalidRequest(f"its chat template must be Jinja that reads `messages`, got {excerpt(template)}")
        if len(template) > _LONGEST_TEMPLATE:
            problem = f"must be at most {_LONGEST_TEMPLATE} characters, got {len(template)}"
            raise InvalidRequest(f"its chat template {problem}")
    return templates


def _token(name: str, stated: Any) -> str:
    token = stated.get("content") if isinstance(stated, dict) else stated
    if not isinstance(token, str) or len(token) > _LONGEST_TOKEN:
        raise InvalidRequest(f"its {excerpt(name)} must be the text of one token, got {excerpt(stated)}")
    return token


def _end_tokens(stated: Any) -> frozenset[int]:
    ids = stated if isinstance(stated, list) else [stated]
    if len(ids) > _MOST_END_TOKENS or any(type(token) is not int for token in ids):
        rule = f"an integer, or a list of at most {_MOST_END_TOKENS}"
        raise InvalidRequest(f"generation_config.json has an invalid eos_token_id: {excerpt(stated)}; give {rule}")
    return frozenset(ids)
