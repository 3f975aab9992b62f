"""The sampling parameters as request fields, made from their declarations in `parameters.py`."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, get_args

from pydantic import Field, create_model

from kserve_llm.api.fields.base import Float, Int, RequestSchema
from kserve_llm.parameters import PARAMETERS, Parameters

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
    _SharedFields = RequestSchema
else:
    _SharedFields = create_model("SharedFields", __base__=RequestSchema, **_SHARED)


class SamplingFields(_SharedFields):
    """The sampling parameters that have one name in every dialect."""

    def to_parameters(self, **own: Any) -> Parameters:
        """These parameters, and those that the dialect has under names of its `own`."""
        return Parameters(**{name: getattr(self, name, None) for name in PARAMETERS} | own)


class TokenizerFields(RequestSchema):
    """vLLM's options for turning text into tokens and back."""

    add_special_tokens: bool | None = None
    """Let the tokenizer add its BOS. By default it does for text, and not for chats."""
    skip_special_tokens: bool = True
    """Leave special tokens out of the text."""
    include_stop_str_in_output: bool = False
    """Keep the stop string in the text."""
