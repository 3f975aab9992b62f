"""An encoder-decoder model, such as T5 or BART, one sequence a forward pass.

To the engine a sequence is its prompt and then its reply, as for any model. The prompt's rows are only gathered until
the last, which runs the encoder and starts the decoder.
"""

import inspect
import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING, AutoModelForSeq2SeqLM

from kserve_llm.config import EngineConfig
from kserve_llm.errors import StartupError
from kserve_llm.kernels.reference import Kernels
from kserve_llm.kernels.weight import Format, Weight
from kserve_llm.models.batch import Batch
from kserve_llm.models.config import architecture_name, read_generation_config
from kserve_llm.models.hf.fallback import CACHE_ARGUMENTS, bytes_in
from kserve_llm.models.hf.general import loading_errors
from kserve_llm.models.hf.whole import needs_kernels, read_whole, speed_up, trial_tolerance
from kserve_llm.models.hf.wrapped import Unsupported
from kserve_llm.models.network import Inputs, Network
from kserve_llm.storage.model import read_json
from kserve_llm.types import CacheGroup

logger = logging.getLogger(__name__)
_NOT_APPLIED = {"num_beams": 1, "no_repeat_ngram_size": 0, "min_length": 0}  # with the values that do nothing
_TRIAL_PROMPT, _TRIAL_REPLY = [11, 12, 13, 14, 15], [16, 17]


@dataclass(slots=True)
class _Sequence:
    """What one sequence keeps between passes."""

    prompt: list[int] = field(default_factory=list)
    encoded: Any = None
    cache: Any = None


class EncoderDecoder(Network):
    """Its blocks only count memory, as on the fallback path."""

    path = "fallback"
    rope_switch = None
    embedding_name, head_name, embedding_scale = "", "", 1.0  # only adapters ask, and it takes none

    def __init__(self, model: Any, opening: list[int], kernels: Kernels, format: Format) -> None:
        """`opening` is what the decoder reads before a reply."""
        self._model, self._opening, self._device = model, opening, kernels.device
        self._dtype, self._sequences, self.targets = kernels.activation_dtype, dict[int, _Sequence](), {}
        self._cache_argument = next(
            name for name in CACHE_ARGUMENTS if name in inspect.signature(model.forward).parameters
        )
        if type(head := model.get_output_embeddings()) is not nn.Linear:
            raise Unsupported("it has no plain linear head")
        bias = model.final_logits_bias[0] if hasattr(model, "final_logits_bias") else head.bias
        bias = None if bias is None else bias.data
        self.head = kernels.linear(Weight(head.weight.data, format).as_head().for_kernels(kernels.device), bias)
        self.vocab_size, self.hidden_size = self.head.out_features, self.head.in_features
        ours = kernels if needs_kernels(kernels.device, format) else None
        self.weight_bytes = speed_up(model, ours, format, keep=head) + self.head.nbytes
        own = model(input_ids=self._row(_TRIAL_PROMPT), decoder_input_ids=self._row(opening + _TRIAL_REPLY))
        head.forward = self._keep_states  # type: ignore[method-assign, assignment]
        self._token_bytes = self._try(own.logits[0, -1].float(), trial_tolerance(kernels.dtype, format))

    def _try(self, expected: Tensor, tolerance: float) -> int:
        """Compare a short reply's logits with the model's own. Returns what a token of its prompt takes in memory."""
        sequence = _Sequence(_TRIAL_PROMPT)
        for tokens in ([], _TRIAL_REPLY[:1], _TRIAL_REPLY[1:]):
            states = self._decode(sequence, tokens)
        error = float((self.head.apply(states.to(self._dtype), torch.float32)[0] - expected).std() / expected.std())
        if not error <= tolerance:
            raise Unsupported(f"a trial run was off by {error:.1%}")
        tokens_held = len(_TRIAL_PROMPT) + len(self._opening) + len(_TRIAL_REPLY)
        return bytes_in(sequence.cache, set()) // tokens_held + sequence.encoded[0][0, 0].nbytes  # type: ignore[no-any-return]

    def cache_groups(self) -> tuple[CacheGroup, ...]:
        return (CacheGroup(self._token_bytes, False),)

    def allocate(self, *sizes: Any, **more: Any) -> None:
        self._sequences.clear()

    def release(self, sequence_id: int) -> None:
        self._sequences.pop(sequence_id, None)

    def embed(self, tokens: Tensor, out: Tensor) -> None:
        """The model looks its tokens up itself."""

    def run(self, hidden: Tensor, inputs: Inputs, batch: Batch) -> Tensor:
        for index, sequence_id in enumerate(batch.sequence_ids):
            first, end = batch.starts[index : index + 2].tolist()
            if batch.positions[first] == 0:
                self._sequences[sequence_id] = _Sequence()
            sequence, tokens = self._sequences[sequence_id], batch.tokens[first:end].tolist()
            missing = (batch.prompt_lengths[index] or len(tokens)) - len(sequence.prompt)
            sequence.prompt += tokens[:missing]
            if missing <= len(tokens):
                hidden[end - 1] = self._decode(sequence, tokens[missing:])[0]
        return hidden

    def _decode(self, sequence: _Sequence, tokens: list[int]) -> Tensor:
        """The head's input after these tokens of the reply."""
        if sequence.encoded is None:
            sequence.encoded = self._model.get_encoder()(input_ids=self._row(sequence.prompt))
            tokens = self._opening + tokens
        past = {"encoder_outputs": sequence.encoded, self._cache_argument: sequence.cache}
        output = self._model(decoder_input_ids=self._row(tokens), use_cache=True, **past)
        sequence.cache = output[self._cache_argument]
        return self._states

    def _keep_states(self, states: Tensor) -> Tensor:
        self._states = states[0, -1:]
        return states[..., :1]

    def _row(self, tokens: list[int]) -> Tensor:
        return torch.tensor([tokens], device=self._device)


def check_seq2seq(hf_config: Any, config: EngineConfig) -> None:
    name = architecture_name(hf_config)
    if type(hf_config) not in MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING and not config.trust_remote_code:
        raise StartupError(f"{name} is an encoder-decoder model, but not one from text to text")
    if config.serves_adapters or config.model_path == "packed":
        what = "adapters" if config.serves_adapters else "--model_path packed"
        raise StartupError(f"{name} is an encoder-decoder model, which cannot be served with {what}")


def load_seq2seq(folder: Path, hf_config: Any, config: EngineConfig, kernels: Kernels, format: Format) -> Network:
    stated = {key: value for key, value in read_json(folder / "config.json").items() if value is not None}
    opening = _opening(settings := stated | read_generation_config(folder))
    if unused := [key for key, neutral in _NOT_APPLIED.items() if settings.get(key) not in (None, neutral)]:
        logger.warning("Replies may differ from transformers', as these are not applied: %s", ", ".join(unused))
    with loading_errors(architecture_name(hf_config)), torch.no_grad():
        model = read_whole(AutoModelForSeq2SeqLM, folder, hf_config, config, kernels.device, kernels.dtype)
        return EncoderDecoder(model, opening, kernels, format)


def _opening(settings: Mapping[str, Any]) -> list[int]:
    start = settings.get("decoder_start_token_id", settings.get("bos_token_id"))
    if start is None:
        raise StartupError("an encoder-decoder model needs decoder_start_token_id in its generation_config.json")
    forced = settings.get("forced_bos_token_id")
    return [start] if forced is None else [start, forced]
