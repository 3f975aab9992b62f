"""From an adapter's names for modules to the model's, where the two were made with different classes of one model.

The text layers of a multimodal model lie under `model.language_model`, before transformers 4.52 under
`language_model.model`, and under `model` when they are loaded alone.
"""

from collections.abc import Collection
from typing import NamedTuple

from kserve_llm.models.network import Network


class Spelling(NamedTuple):
    """What one class of a model calls its text layers and its output head."""

    body: str
    head: str

    def translate(self, name: str, into: "Spelling") -> str:
        """For the name of a module or a tensor. One that lies elsewhere stays as it is."""
        for ours, theirs in ((self.head, into.head), (self.body, into.body)):
            if f"{name}.".startswith(f"{ours}."):
                return theirs + name.removeprefix(ours)
        return name


_KNOWN = (
    Spelling("language_model.model", "language_model.lm_head"),
    Spelling("model.language_model", "lm_head"),
    Spelling("model", "lm_head"),
)


def spelling_of(network: Network) -> Spelling:
    return Spelling(network.embedding_name.rpartition(".")[0], network.head_name)


def possible_spellings(network: Network, tensor_names: Collection[str]) -> list[Spelling]:
    """First the one that the tensors have. A config may have another, as peft renames only tensors when it loads."""
    if (own := spelling_of(network)) not in _KNOWN:
        return [own]

    def is_unused(spelling: Spelling) -> bool:
        prefixes = (f"{spelling.body}.", *([f"{spelling.head}."] if "." in spelling.head else []))
        return not any(name.startswith(prefixes) for name in tensor_names)

    return sorted(_KNOWN, key=is_unused)
