"""Choose the class that reads a model's weights."""

from pathlib import Path
from typing import Any

from kserve_llm.config import EngineConfig
from kserve_llm.kernels.weight import FORMATS
from kserve_llm.models.config import runs_own_code
from kserve_llm.models.weights.checkpoint import Checkpoint
from kserve_llm.models.weights.gguf.checkpoint import GGUFCheckpoint
from kserve_llm.models.weights.mxfp4 import Mxfp4Checkpoint
from kserve_llm.models.weights.quantized import QuantizedCheckpoint
from kserve_llm.models.weights.schemes import scheme_of
from kserve_llm.storage.gguf import is_gguf
from kserve_llm.storage.model import weight_files


def open_checkpoint(folder: Path, hf_config: Any, config: EngineConfig) -> Checkpoint:
    """This reads only the files' headers. With --random_weights, the checkpoint is empty."""
    format = FORMATS[config.quantize]
    if config.random_weights:
        return Checkpoint([], format)
    if is_gguf(folder):
        return GGUFCheckpoint(folder, hf_config, format)
    files, scheme = weight_files(folder, config.allow_pickle), scheme_of(hf_config)
    if scheme and scheme.layout == "mxfp4":
        return Mxfp4Checkpoint(files)
    if scheme:
        return QuantizedCheckpoint(files, scheme)
    checkpoint = Checkpoint(files, format)
    if not runs_own_code(hf_config, config):  # which may quantize in a way of its own
        checkpoint.refuse_codes()
    return checkpoint
