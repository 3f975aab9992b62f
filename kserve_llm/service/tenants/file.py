"""Parse --tenants_file. No message quotes a value, since any of them may be a key."""

import re
from typing import Annotated, Any, ClassVar

import yaml
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from kserve_llm.tenant import DEFAULT_TENANT, PRIORITY_RANGE, Tenant

_NAME = r"[A-Za-z0-9][A-Za-z0-9_.-]{0,62}"
_ADVICE = {  # for a file that does not parse, by what it holds
    "```": "remove the lines of backticks",
    "//": "begin a comment with #",
    "\t": "indent with spaces, not tabs",
    "": "check its indents and brackets, and quote a value that begins with a symbol",
}
_Strings = Annotated[
    tuple[Annotated[str, Field(min_length=1)], ...],
    BeforeValidator(lambda given: [given] if isinstance(given, str) else given),
]


class _Entry(BaseModel):
    """One tenant, as the file has it."""

    model_config = ConfigDict(extra="forbid", str_strip_whitespace=True)

    keys: _Strings = ()
    weight: float = Field(1.0, ge=0.001, le=1000)
    min_priority: int = Field(0, ge=-PRIORITY_RANGE, le=0)
    max_concurrent_requests: int | None = Field(None, ge=1)
    tokens_per_minute: int | None = Field(None, ge=1, le=10**12)
    adapters: _Strings | None = None
    manage_adapters: bool = False
    cache_group: str | None = Field(None, pattern=f"^{_NAME}$")


class _Loader(yaml.SafeLoader):
    """Leaves scalars as text, so that the key 0123 and the tenant `no` stay as written, and refuses repeated names."""

    yaml_implicit_resolvers: ClassVar[Any] = {  # type: ignore[misc]
        first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        seen = set()
        for name, value in node.value:
            if str(name.value) in seen:
                raise _Unclear(f"repeats a name in line {name.start_mark.line + 1}")
            if name.value == "adapters" and value.value == "":  # as when its last item is commented out
                raise _Unclear(f"has an empty `adapters` in line {name.start_mark.line + 1}: write [] or ['*']")
            seen.add(str(name.value))
        return super().construct_mapping(node, deep)


class _Unclear(Exception):
    """The file is YAML, but may not mean what its writer thinks."""


def parse_tenants(text: str) -> dict[str, Tenant]:
    """Each key's tenant. Raises `ValueError`, with a message that continues the file's name."""
    if (content := _load(text)) is None:
        return {}
    if not isinstance(content, dict) or content.keys() != {"tenants"} or not isinstance(content["tenants"], dict):
        raise ValueError("must hold only `tenants`, a mapping from each tenant's name to its settings")
    found: dict[str, Tenant] = {}
    for number, (name, settings) in enumerate(content["tenants"].items(), 1):
        if not isinstance(name, str) or not re.fullmatch(_NAME, name):
            raise ValueError(f"must name tenant number {number} with at most 63 ASCII letters, digits, _, . and -")
        if name == DEFAULT_TENANT.name:
            raise ValueError(f"must not name a tenant {name}, which stands for the keys outside this file")
        entry = _entry(name, settings or {})
        tenant = Tenant(name, **entry.model_dump(exclude={"keys"}))
        for listed in ("keys", "adapters"):
            if any(re.search(r"[,;]|^-\s|\s-\s", each) for each in getattr(entry, listed) or ()):
                raise ValueError(f"has several items run together in {name}.{listed}: write a list, as [one, two]")
        for key in entry.keys:
            if " " in key:
                raise ValueError(f"has a space inside one of {name}.keys: write a list, as [one, two]")
            if found.setdefault(key, tenant) is not tenant:
                raise ValueError(f"gives one key to both {found[key].name} and {name}")
    return found


def _load(text: str) -> Any:
    try:
        # YAML has no tabs in indents, but JSON may. No-break spaces come with text from a web page.
        return yaml.load(text.expandtabs().replace("\xa0", " "), _Loader)
    except _Unclear as error:
        raise ValueError(str(error)) from None
    except Exception as error:  # an explicit tag, such as !!int, raises whatever its type does
        mark = getattr(error, "problem_mark", None)
        place = f" in line {mark.line + 1}, column {mark.column + 1}" if mark else ""
        advice = next(advice for sign, advice in _ADVICE.items() if sign in text)
        raise ValueError(f"is not valid YAML or JSON{place}; {advice}") from None


def _entry(name: str, settings: Any) -> _Entry:
    known = ", ".join(_Entry.model_fields)
    if not isinstance(settings, dict) or not settings.keys() <= _Entry.model_fields.keys():
        raise ValueError(f"must give {name} a mapping with no other settings than {known}")
    for setting in ("max_concurrent_requests", "tokens_per_minute"):
        if re.fullmatch(r"\d+\.000", str(settings.get(setting))):  # pydantic would read 20.000 as 20
            raise ValueError(f"has a dot in {name}.{setting}: write the number with digits only")
    try:
        return _Entry(**{setting: value for setting, value in settings.items() if value is not None})
    except ValidationError as error:
        first = error.errors()[0]
        problem = first["msg"].replace("valid tuple", "list")
        raise ValueError(f"has an invalid {name}.{'.'.join(map(str, first['loc']))}: {problem}") from None
