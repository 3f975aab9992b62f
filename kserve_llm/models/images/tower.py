"""transformers' own vision towers, loaded without their text models."""

import logging
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

import torch
from PIL import Image as Pillow
from torch import Tensor, nn

from kserve_llm.errors import StartupError, is_out_of_memory
from kserve_llm.kernels.reference import Kernels
from kserve_llm.models.fused.families import Architecture
from kserve_llm.models.weights.checkpoint import Checkpoint
from kserve_llm.storage.images.files import decode_image
from kserve_llm.storage.images.processors import PROCESSORS, ImageProcessor, Patches, read_image_processor
from kserve_llm.storage.model import one_line
from kserve_llm.types import Image

logger = logging.getLogger(__name__)
# The default --max_image_tokens. Attention over Qwen's own 16,384 is hundreds of TFLOP, too much for a CPU.
IMAGE_TOKENS = {"cpu": 2048, "cuda": 16384}
_LARGEST_SIDE = 4096  # pixels: no processor's own limit is above a square of this


class Tower(ABC):
    """Turns images into features. One thread at a time may use it, while another runs steps."""

    def __init__(
        self,
        hf_config: Any,
        processor: ImageProcessor,
        checkpoint: Checkpoint,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        from transformers.initialization import no_init_weights

        self._processor, self._device, self._dtype = processor, device, dtype
        with no_init_weights():
            self._modules = nn.ModuleDict(self._build(hf_config)).eval().requires_grad_(False)
        for name, weight in self._modules.named_parameters():  # buffers, such as RoPE's frequencies, stay float32
            weight.data = checkpoint.read(f"model.{name}", *weight.shape).to(dtype, copy=True)
        self._modules.to(device)
        self.nbytes = sum(weight.nbytes for weight in self._modules.parameters())
        # With a stream of its own, no step queues behind an image.
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    @abstractmethod
    def _build(self, hf_config: Any) -> dict[str, nn.Module]:
        """The modules, by their names in the checkpoint."""

    @abstractmethod
    def _run(self, inputs: Any) -> Tensor: ...

    def encode(self, image: Image) -> Tensor:
        """The image's `ImageRows.features`."""
        features = self._features(decode_image(image.file), image.max_tokens)
        if len(features) != len(image.places):
            raise ValueError(f"the tower gave {len(features)} tokens for an image that has {len(image.places)}")
        return features

    def peak_bytes(self, max_tokens: int) -> int:
        """What the largest image takes of a GPU, found by encoding it."""
        torch.cuda.reset_peak_memory_stats(self._device)
        self._features(Pillow.new("RGB", (_LARGEST_SIDE, _LARGEST_SIDE)), max_tokens)
        return torch.cuda.max_memory_allocated(self._device) - torch.cuda.memory_allocated(self._device)

    @torch.inference_mode()
    def _features(self, pixels: Pillow.Image, max_tokens: int) -> Tensor:
        inputs = self._processor.pixels(pixels, max_tokens)
        if self._stream is None:
            return self._run(inputs)
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            return self._run(inputs).cpu()


class _TileTower(Tower):
    """SmolVLM's. It takes a tile at a time, so its memory does not grow with the image."""

    def _build(self, hf_config: Any) -> dict[str, nn.Module]:
        from transformers.models.idefics3.modeling_idefics3 import Idefics3Connector

        return {"vision_model": _vision_model(hf_config), "connector": Idefics3Connector(hf_config)}

    def _run(self, inputs: Any) -> Tensor:
        vision, connector = self._modules.values()
        tiles = inputs["pixel_values"][0].to(self._device, self._dtype).split(1)
        return torch.cat([connector(vision(pixel_values=tile).last_hidden_state)[0] for tile in tiles])[:, None]


class _PatchTower(Tower):
    """Qwen's. That of Qwen3-VL gives features from some of its inner layers too (deepstack)."""

    def _build(self, hf_config: Any) -> dict[str, nn.Module]:
        return {"visual": _vision_model(hf_config)}

    def _run(self, inputs: Any) -> Tensor:
        patches, grid = inputs["pixel_values"].to(self._device, self._dtype), inputs["image_grid_thw"].to(self._device)
        output = self._modules["visual"](patches, grid_thw=grid, return_dict=True)
        return torch.stack([output.pooler_output, *output.get("deepstack_features", ())], dim=1)


def _vision_model(hf_config: Any) -> Any:
    from transformers import AutoModel

    return AutoModel.from_config(hf_config.vision_config, attn_implementation="sdpa", dtype=torch.float32)


def load_tower(
    folder: Path, hf_config: Any, model: Architecture | None, checkpoint: Checkpoint, kernels: Kernels
) -> Tower | None:
    """None where there is no tower, or one that cannot run. The model is then served as text."""
    if getattr(hf_config, "vision_config", None) is None:
        return None
    try:
        if hf_config.model_type not in PROCESSORS:
            raise StartupError(f"the vision tower of {hf_config.model_type} is not supported")
        if model is None:
            raise StartupError("only the fused decoder reads images")
        processor = read_image_processor(str(folder))
        has_grid = isinstance(processor, Patches)
        if model.embedding_scale != 1 or (has_grid and not all(rope.sections for rope in model.ropes if rope)):
            raise StartupError("its text model scales the embeddings, or has no mrope_section that can be used")
        # Few CPUs multiply 16-bit floats as fast as float32.
        dtype = torch.float32 if kernels.device.type == "cpu" else kernels.dtype
        return (_PatchTower if has_grid else _TileTower)(hf_config, processor, checkpoint, kernels.device, dtype)
    except Exception as error:  # such as a missing processor, or a tower that is quantized
        if is_out_of_memory(error):
            raise
        logger.warning("The model is served as text, and refuses images: %s", one_line(error))
        return None
