"""Every sampling parameter, once. The dialects' schemas, the checks and the engine's settings all come from here."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Generic, Never, TypeVar, get_args

Unset = TypeVar("Unset")
_MOST = 2**31 - 1


def _parameter(default: Any, text: str, bounds: tuple[float, float] | None = None, *, from_model: bool = False) -> Any:
    """`default` holds where nobody sets it. With `from_model`, the model's generation_config.json may set it."""
    return field(default=None, metadata={"default": default, "help": text, "bounds": bounds, "from_model": from_model})


@dataclass(frozen=True)
class _Declarations(Generic[Unset]):
    """The parameters. `Unset` is None while a parameter may be left out, and `Never` once the defaults are in."""

    # The model's own lengths are not taken: they are a script's choice, and would cut replies short.
    max_tokens: int | Unset = _parameter(_MOST, "Most tokens to generate.", (0, _MOST))
    min_tokens: int | Unset = _parameter(0, "Do not end before this many tokens.", (0, _MOST))
    temperature: float | Unset = _parameter(0.0, "Divides the logits. 0 is greedy.", (0, 100), from_model=True)
    top_p: float | Unset = _parameter(
        1.0, "Draw from the likeliest tokens that together have this probability.", (0, 1), from_model=True
    )
    top_k: int | Unset = _parameter(
        0, "Draw from this many of the likeliest tokens. 0 and -1 turn it off.", (-1, _MOST), from_model=True
    )
    min_p: float | Unset = _parameter(
        0.0, "Drop tokens with less than this share of the likeliest one's probability.", (0, 1), from_model=True
    )
    typical_p: float | Unset = _parameter(
        1.0, "Draw from the most typical tokens that together have this probability.", (0, 1), from_model=True
    )
    seed: int | Unset = _parameter(0, "Makes the draws repeatable.", (-(2**63), 2**64 - 1))
    repetition_penalty: float | Unset = _parameter(
        1.0, "Above 1, makes the tokens of the prompt and the reply less likely.", (0.01, 100), from_model=True
    )
    presence_penalty: float | Unset = _parameter(0.0, "Taken from the logit of each token in the reply.", (-2, 2))
    frequency_penalty: float | Unset = _parameter(0.0, "Taken from a token's logit each time it is drawn.", (-2, 2))
    logit_bias: Mapping[int, float] | Unset = _parameter({}, "Added to the logits of these token ids.", (-100, 100))
    stop: Sequence[str] | Unset = _parameter((), "Strings that end the reply. An empty one is ignored.")
    stop_token_ids: frozenset[int] | Unset = _parameter(frozenset(), "Tokens that end the reply.")
    bad_words: Sequence[str] | Unset = _parameter((), "Words that the reply must not hold. An empty one is ignored.")
    ignore_eos: bool | Unset = _parameter(False, "Go on past end-of-sequence tokens.")
    top_logprobs: int | Unset = _parameter(0, "Give each token this many of the likeliest tokens at its position.")
    prompt_logprobs: int | None = _parameter(None, "Score the prompt's tokens, each with this many alternatives.")
    truncate: int | None = _parameter(
        None, "Keep this many of the prompt's last tokens. -1 keeps as many as fit.", (-1, _MOST)
    )


PARAMETERS = {declaration.name: declaration for declaration in fields(_Declarations)}
_LISTS_OF_STRINGS = [name for name, declaration in PARAMETERS.items() if Sequence[str] in get_args(declaration.type)]


@dataclass(frozen=True)
class Parameters(_Declarations[None]):
    """The parameters that one source sets: a request, the operator, a dialect or the model. The others are None."""

    def __post_init__(self) -> None:
        for name in _LISTS_OF_STRINGS:  # one string stands for a list of it, and empty strings count as not given
            if (given := getattr(self, name)) not in (None, [], ()):
                strings = [given] if isinstance(given, str) else given
                object.__setattr__(self, name, [string for string in strings if string] or None)


@dataclass(frozen=True)
class Sampling(_Declarations[Never]):
    """How the engine draws one sequence. Each parameter that is not given takes its declared default."""

    def __post_init__(self) -> None:
        for name, declaration in PARAMETERS.items():
            if getattr(self, name) is None:
                object.__setattr__(self, name, declaration.metadata["default"])
