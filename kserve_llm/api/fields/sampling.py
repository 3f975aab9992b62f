"""The sampling parameters as request fields, made from their declarations in `parameters.py`."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, get_args

from pydantic import Field, create_model

from kserve_llm.api.fields.base import Float, Int
from kserve_llm.api.fields.constraints import ConstraintFields
from kserve_llm.config import Config
from kserve_llm.parameters import PARAMETERS, Parameters
from kserve_llm.service.request import Request

_WIRE_TYPES: dict[Any, Any] = {int: Int, float: Float, bool: bool, Sequence[str]: str | list[str]}
_WIRE_TYPES |= {frozenset[int]: frozenset[Int], Mapping[int, float]: dict[Int, Float]}
_NAMED_BY_EACH_DIALECT = ("max_tokens", "truncate", "top_logprobs", "prompt_logprobs")


def parameter_field(name: str, **options: Any) -> Any:
    """A field that sets the parameter `name`. Its bounds are only shown here: the service checks them."""
    declared, shown = PARAMETERS[name].metadata, dict[str, Any]()
    if declared["bounds"]:
        shown = {"minimum": options.get("ge", declared["bounds"][0]), "maximum": declared["bounds"][1]}
    if isinstance(declared["default"], Mapping):  # the bounds are those of its values
        shown = {"additionalProperties": shown}
    return Field(None, json_schema_extra=shown, **{"description": declared["help"], **options})


_SHARED: dict[str, Any] = {
    name: (_WIRE_TYPES[get_args(declaration.type)[0]] | None, parameter_field(name))
    for name, declaration in PARAMETERS.items()
    if name not in _NAMED_BY_EACH_DIALECT
}
if TYPE_CHECKING:  # mypy cannot follow a base class that is made at run time
    _SharedFields = ConstraintFields
else:
    _SharedFields = create_model("SharedFields", __base__=ConstraintFields, **_SHARED)


class SamplingFields(_SharedFields):
    """The fields that have one name in every dialect: the sampling parameters, the constraint, salt and priority."""

    cache_salt: str | None = None
    """Cached prefixes are shared only between requests with the same salt."""
    priority: Int = 0
    """Among a tenant's requests, the lower the more urgent. From 0, or the tenant's `min_priority`, to 10."""

    def to_parameters(self, **own: Any) -> Parameters:
        """These parameters, and those that the dialect has under names of its `own`."""
        return Parameters(**{name: getattr(self, name, None) for name in PARAMETERS} | own)


class VllmFields(SamplingFields):
    """Those fields, and vLLM's options for turning text into tokens and back."""

    add_special_tokens: bool | None = None
    """Let the tokenizer add its BOS. By default it does for text, and not for chats."""
    skip_special_tokens: bool = True
    """Leave special tokens out of the text."""
    include_stop_str_in_output: bool = False
    """Keep the stop string in the text."""

    def to_request(self, config: Config, **own: Any) -> Request:
        """What these fields ask for, with the fields of `Request` that the dialect fills on its `own`."""
        own |= {"constraint": self.constraint(config), "processors": self.processors(), "cache_salt": self.cache_salt}
        own |= {"add_special_tokens": self.add_special_tokens, "skip_special_tokens": self.skip_special_tokens}
        return Request(keep_stop_text=self.include_stop_str_in_output, priority=self.priority, **own)
