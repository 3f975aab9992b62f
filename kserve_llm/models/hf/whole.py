"""A transformers model that runs whole, from its own embeddings on: reading it, and making its matmuls quick."""

from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from kserve_llm.config import EngineConfig
from kserve_llm.errors import StartupError
from kserve_llm.kernels.reference import Kernels, Linear
from kserve_llm.kernels.weight import FLOAT, Format, Weight
from kserve_llm.models.config import quantization
from kserve_llm.models.hf.general import check_report
from kserve_llm.models.hf.hub_kernels import allow_hub_kernels


def read_whole(
    kind: Any, folder: Path, hf_config: Any, config: EngineConfig, device: torch.device, dtype: torch.dtype
) -> Any:
    """`kind` is one of transformers' Auto classes."""
    if quantization(hf_config):
        raise StartupError("a quantized checkpoint is served only as a causal language model: take the original")
    allow_hub_kernels(config.trust_remote_code)
    options = {"dtype": dtype, "trust_remote_code": config.trust_remote_code}
    if config.random_weights:
        torch.manual_seed(0)
        return kind.from_config(hf_config, **options).to(device).eval().requires_grad_(False)
    options |= {"use_safetensors": None if config.allow_pickle else True, "ignore_mismatched_sizes": True}
    model, report = kind.from_pretrained(
        folder, config=hf_config, device_map=device, output_loading_info=True, **options
    )
    # A bare encoder is built with a pooler, which no embedding uses and many checkpoints lack.
    report["missing_keys"] = [key for key in report["missing_keys"] if not key.startswith("pooler.")]
    check_report(report, config)
    return model.eval().requires_grad_(False)


def needs_kernels(device: torch.device, format: Format) -> bool:
    """On a GPU, torch's own matmul is as quick as ours, but for quantized weights."""
    return device.type == "cpu" or format is not FLOAT


def trial_tolerance(dtype: torch.dtype, format: Format) -> float:
    """How far a start-up trial may be from the model's own result, as a share of that."""
    return 2e-3 if dtype == torch.float32 and format is FLOAT else 0.1


def speed_up(model: Any, kernels: Kernels | None, format: Format, keep: nn.Module | None = None) -> int:
    """Give its linear layers but `keep` to `kernels`, if there are any. Returns the bytes of all its weights."""
    on_cpu, nbytes = model.device.type == "cpu", 0
    for module in model.modules():
        if kernels and type(module) is nn.Linear and module is not keep and module.weight.dtype == kernels.dtype:
            # A classifier's few outputs cost nothing, and decide the answer.
            weight = Weight(module.weight.data, format if module.out_features >= 64 else FLOAT)
            bias = None if module.bias is None else module.bias.data  # widening the model must not reach it
            linear = kernels.linear(weight.for_kernels(kernels.device), bias)
            module.weight = nn.Parameter(module.weight.new_empty(0), requires_grad=False)
            module.forward = partial(_project, linear)  # type: ignore[method-assign]
            nbytes += linear.nbytes
    if on_cpu:
        model.float()  # as in the fused decoder, only the matrices are narrow
    return nbytes + sum(int(tensor.nbytes) for tensor in model.parameters())


def _project(linear: Linear, x: Tensor) -> Tensor:
    return linear.apply(x.reshape(-1, x.shape[-1])).view(*x.shape[:-1], linear.out_features)
