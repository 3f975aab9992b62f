"""The policy for fields that we do not know, in the dialects whose clients add them faster than we release.

Such a field is dropped, and reported to the client and the log. It is still refused where dropping it would most
likely give a reply that the client did not ask for: a misspelling, or a demand that some other API or server takes.
"""

import difflib
import re
from collections.abc import Iterator
from functools import cache
from typing import Any

from pydantic import BaseModel

from kserve_llm.api.fields import base
from kserve_llm.api.fields.base import Model, PlainObject, RequestSchema, UnknownField, validated
from kserve_llm.errors import InvalidRequest
from kserve_llm.parameters import PARAMETERS

_MOST_UNKNOWN = 256  # different names in one request
_NAME_LENGTH = 64
_LIKENESS = 0.85  # difflib's ratio: `max_token` and `temprature` pass it, but `score` is no `store`
_MOST_ODD_LETTERS = 3  # in both names together: `reasoning_format` is no `reasoning_effort`
_ADVICE = {
    " ".join(PARAMETERS): "is not a parameter of this route",
    "max_tokens max_new_tokens max_completion_tokens max_output_tokens": "is not this route's name for the token limit",
    "stop_sequences stop_words": "is not supported on this route: use `stop`",
    "adapter_id lora_name lora_path lora_request merged_adapters": "is not supported here: name the adapter in `model`",
    "thinking_budget thinking_budget_tokens reasoning_budget": "is not this route's name for the thinking budget",
    "grammar_string json_schema regex ebnf structural_tag": "is not supported: use `structured_outputs`",
    "functions function_call": "is not supported: use `tools` and `tool_choice`",
    "conversation": "is not supported: use `previous_response_id`",
    "chat_template": "cannot be set by a request: the operator has --chat_template",
    "num_beams beam_width length_penalty": "is not supported: there is no beam search",
    "audio prompt_embeds allowed_token_ids documents moderation watermark": "is not supported",
    "prompt input messages system instructions previous_response_id tools n logprobs": "is not a field of this route",
}
_DEMANDS = {name: advice for names, advice in _ADVICE.items() for name in names.split()}


def validated_leniently(schema: type[Model], value: Any) -> tuple[Model, list[str]]:
    """The request without its unknown fields, and their paths, with `*` for each index."""
    try:
        request, objects = validated(schema, value), list[PlainObject]()
    except UnknownField:
        request = validated(schema, value, keep_unknown=True)
        objects = list(_objects_with_extras(request, ""))
    if isinstance(request, RequestSchema):
        objects += request.plain_objects()
    dropped: dict[str, None] = {}
    for path, known, fields in objects:
        for name in [name for name in fields if name not in known]:
            given, field = fields.pop(name), path + name[:_NAME_LENGTH]
            if field not in dropped and given is not None:
                _refuse_if_it_matters(field, name, given, known)
                dropped[field] = None
            if len(dropped) > _MOST_UNKNOWN:
                raise InvalidRequest(f"the body must have at most {_MOST_UNKNOWN} different unknown fields")
    return request, list(dropped)


def near_miss(name: str, known: frozenset[str]) -> str | None:
    """The known name that this one most likely misspells, whatever its case and its separators."""
    plain = {_letters(each): each for each in known}
    name = _letters(name[:_NAME_LENGTH])
    swapped = [name[:at] + name[at + 1] + name[at] + name[at + 2 :] for at in range(len(name) - 1)]
    likeness = max(_LIKENESS, 1 - _MOST_ODD_LETTERS / (2 * len(name) + 1))
    matches = difflib.get_close_matches(name, plain, 1, likeness) or [each for each in swapped if each in plain]
    return plain[matches[0]] if matches else None


def _refuse_if_it_matters(field: str, name: str, value: Any, known: frozenset[str]) -> None:
    if meant := near_miss(name, known):
        raise InvalidRequest(f"is not a field that this server supports; did you mean `{meant}`?", field=field)
    if field in _DEMANDS and not base.asks_for_nothing(value):
        raise InvalidRequest(_DEMANDS[field], field=field)


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def _objects_with_extras(value: Any, path: str) -> Iterator[PlainObject]:
    if isinstance(value, BaseModel):
        if value.model_extra:
            value.model_fields_set.difference_update(value.model_extra)
            yield path, _names_that_matter(type(value)), value.model_extra
        for name in value.model_fields_set:
            yield from _objects_with_extras(vars(value).get(name), f"{path}{name}.")
    elif isinstance(value, list) and value and isinstance(value[0], BaseModel):
        for item in value:
            yield from _objects_with_extras(item, f"{path}*.")


@cache
def _names_that_matter(schema: type[BaseModel]) -> frozenset[str]:
    """Misspelling a field that has no effect does no harm, so those are left out."""
    return frozenset(field.alias or name for name, field in schema.model_fields.items() if not base.is_ignored(field))
