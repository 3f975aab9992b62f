"""Tiny quantized checkpoints, each beside a copy in float32 that holds the same values.

compressed-tensors writes and widens its own files. AWQ, GPTQ and FP8 are written here, from their descriptions.
"""

import json
import shutil
import zlib
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from tests.support.checkpoints.families import save_family

SHAPE = {"hidden_size": 128, "intermediate_size": 192, "initializer_range": 0.08}
LEFT_OUT = "model.layers.1.self_attn.k_proj"  # so that one joined layer holds both floats and codes


def edit_weights(folder, change):
    file = Path(folder, "model.safetensors")
    weights = {name: tensor.clone() for name, tensor in load_file(file).items()}
    changed = {name: tensor.contiguous() for name, tensor in change(weights).items() if tensor is not None}
    save_file(changed, file, {"format": "pt"})


def edit_scheme(folder, **settings):
    file = Path(folder, "config.json")
    config = json.loads(file.read_text())
    file.write_text(json.dumps(config | {"quantization_config": config.get("quantization_config", {}) | settings}))


def _words(codes, bits, places=None):
    """Pack along the last axis. Field i of a word, from the lowest, holds the code at `places[i]`."""
    fields = codes.long().unflatten(-1, (-1, 32 // bits))[..., places or slice(None)]
    return (fields << torch.arange(0, 32, bits)).sum(-1).int()


def _integers(weight, bits, groups, symmetric):
    """Codes, scales and zeros for each input's group, and the values that they stand for."""
    members = [weight[:, groups == group] for group in range(groups.max() + 1)]
    scales = torch.stack([each.abs().amax(1) for each in members], dim=1).div(2 ** (bits - 1)).half()
    zeros = torch.full(scales.shape, 2 ** (bits - 1))
    if not symmetric:
        zeros += torch.randint(-2, 3, scales.shape, generator=torch.Generator().manual_seed(0))
        zeros[0, 0], zeros[1, 0] = 0, 2**bits - 1
    codes = (weight / scales[:, groups] + zeros[:, groups]).round().clamp(0, 2**bits - 1)
    return codes, scales, zeros, (codes - zeros[:, groups]) * scales[:, groups]


def _awq(name, weight, settings):
    codes, scales, zeros, values = _integers(weight, 4, torch.arange(weight.shape[1]) // settings["group_size"], False)
    qweight, qzeros = (_words(each.T, 4, [0, 2, 4, 6, 1, 3, 5, 7]) for each in (codes, zeros))
    return {"qweight": qweight, "qzeros": qzeros, "scales": scales.T}, values


def _gptq(name, weight, settings):
    if "mlp" in name:
        settings = settings | settings.get("dynamic", {}).get("+:.*mlp.*", {})
    bits, columns = settings["bits"], weight.shape[1]
    groups = torch.arange(columns) // (columns if settings["group_size"] == -1 else settings["group_size"])
    if settings.get("desc_act"):  # modules that read the same input share an order
        seed = zlib.crc32(name.rpartition(".")[0].encode()) + name.endswith(("o_proj", "down_proj", "w2"))
        groups = groups[torch.randperm(columns, generator=torch.Generator().manual_seed(seed))]
    codes, scales, zeros, values = _integers(weight, bits, groups, settings["sym"])
    stored = zeros if settings.get("checkpoint_format") == "gptq_v2" else (zeros - 1) % 2**bits
    tensors = {"qweight": _words(codes, bits).T, "qzeros": _words(stored.T, bits), "scales": scales.T}
    return tensors | {"g_idx": groups.int()}, values


def _fp8(name, weight, settings):
    height, width = settings.get("weight_block_size") or weight.shape
    scales = torch.tensor([[part.abs().max() / 448 for part in band.split(width, 1)] for band in weight.split(height)])
    spread = torch.kron(scales, torch.ones(height, width))[: len(weight), : weight.shape[1]]
    codes = (weight / spread).to(torch.float8_e4m3fn)
    if settings.get("weight_block_size"):
        return {"weight": codes, "weight_scale_inv": scales}, codes.float() * spread
    return {"weight": codes, "weight_scale": scales.view(()), "input_scale": torch.ones(())}, codes.float() * spread


def _write(quantize, settings, folder, wide):
    stored, widened = {}, {}
    for name, weight in load_file(wide / "model.safetensors").items():
        module = name.removesuffix(".weight")
        is_projection = name.endswith(".weight") and module.endswith(("_proj", "_proj_with_mqa", ".w1", ".w2", ".w3"))
        if (is_projection and module != LEFT_OUT) or (module == "lm_head" and settings.get("lm_head")):
            tensors, widened[name] = quantize(module, weight, settings)
            stored |= {name: None} | {f"{module}.{part}": tensor for part, tensor in tensors.items()}
    edit_weights(folder, lambda weights: weights | stored)
    edit_weights(wide, lambda weights: weights | widened)
    edit_scheme(folder, **settings)


def write_compressed(groups, folder, wide, ignore=("lm_head", r"re:.*1\.self_attn\.k_proj")):
    """`groups` gives each pattern of modules a preset scheme, and changes to its settings for weights."""
    from compressed_tensors import ModelCompressor, QuantizationConfig
    from compressed_tensors.quantization import QuantizationArgs, apply_quantization_config, preset_name_to_scheme
    from compressed_tensors.quantization.utils import calculate_qparams
    from transformers import AutoModelForCausalLM

    schemes = {}
    for target, (preset, changes) in groups.items():
        scheme = schemes[f"group_{len(schemes)}"] = preset_name_to_scheme(preset, [target])
        scheme.weights = QuantizationArgs(**scheme.weights.model_dump() | changes)
    model = AutoModelForCausalLM.from_pretrained(wide).requires_grad_(False)
    apply_quantization_config(model, QuantizationConfig(config_groups=schemes, ignore=list(ignore)))
    modules = {name: module for name, module in model.named_modules() if hasattr(module, "weight_scale")}
    for module in modules.values():
        down, across = (*module.weight_scale.shape, 1)[:2]
        blocks = module.weight.unflatten(1, (across, -1)).unflatten(0, (down, -1))
        found = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), module.quantization_scheme.weights)
        for name, values in zip(("weight_scale", "weight_zero_point"), found, strict=True):
            getattr(module, name).copy_(values.view(module.weight_scale.shape))
        for name in {"input_scale", "weight_global_scale"} & module._parameters.keys():
            getattr(module, name).fill_(1)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    compressor.decompress_model(model)
    edit_weights(wide, lambda weights: weights | {f"{name}.weight": each.weight.data for name, each in modules.items()})


def _compressed_in_order(folder, wide):
    """The library no longer writes activation order, so shuffle what it wrote."""
    write_compressed({"Linear": ("W4A16", {"group_size": 32})}, folder, wide)
    shuffled, widened = {}, load_file(wide / "model.safetensors")
    for name, words in load_file(folder / "model.safetensors").items():
        if name.endswith("_packed"):
            codes, name = (words[..., None] >> torch.arange(0, 32, 4) & 15).flatten(1), name.removesuffix("_packed")
            order = torch.randperm(codes.shape[1], generator=torch.Generator().manual_seed(0))
            shuffled |= {f"{name}_packed": _words(codes[:, order], 4), f"{name}_g_idx": order.int() // 32}
            widened[name] = widened[name][:, order]
    edit_weights(folder, lambda weights: weights | shuffled)
    edit_weights(wide, lambda _: {name: tensor.clone() for name, tensor in widened.items()})
    (group,) = json.loads((folder / "config.json").read_text())["quantization_config"]["config_groups"].values()
    edit_scheme(folder, config_groups={"group_0": group | {"weights": group["weights"] | {"actorder": "group"}}})


def _compressed(preset, **changes):
    return partial(write_compressed, {"Linear": (preset, changes)})


def _gptq_with(**settings):
    return partial(_write, _gptq, {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": False} | settings)


WRITERS = {
    "awq": partial(_write, _awq, {"quant_method": "awq", "bits": 4, "group_size": 64, "version": "GEMM"}),
    "gptq": _gptq_with(sym=True, lm_head=True),
    "gptq-ordered": _gptq_with(desc_act=True),
    "gptq-v2-mixed": _gptq_with(checkpoint_format="gptq_v2", dynamic={"+:.*mlp.*": {"bits": 8, "group_size": 16}}),
    "gptq-8-bit-rows": _gptq_with(bits=8, group_size=-1),
    "fp8-blocks": partial(_write, _fp8, {"quant_method": "fp8", "weight_block_size": [128, 128]}),
    "fp8-tensors": partial(_write, _fp8, {"quant_method": "fp8", "activation_scheme": "static"}),
    "w4a16": _compressed("W4A16", group_size=64),
    "w4a16-zeros": _compressed("W4A16_ASYM", group_size=32),
    "w4a16-ordered": _compressed_in_order,
    "w8a8": _compressed("W8A8"),
    "w8a8-zeros": _compressed("W8A8", symmetric=False),
    "compressed-fp8": _compressed("FP8"),
    "compressed-mixed": partial(
        write_compressed,
        {
            "re:.*[qkv]_proj": ("FP8_DYNAMIC", {}),
            "re:.*(o|down)_proj": ("FP8_BLOCK", {"block_structure": [32, 64]}),
            "re:.*gate_proj": ("W8A16", {"group_size": 32}),
            "re:.*up_proj": ("W4A16_ASYM", {"group_size": 64}),
        },
    ),
}


def save_quantized(folder, kind, family="llama", **settings):
    """Returns the folders of the quantized model and of its copy in float32."""
    small, wide = Path(folder, "quantized"), Path(folder, "widened")
    shutil.copytree(save_family(wide, family, **SHAPE | settings), small)
    WRITERS[kind](small, wide)
    return small, wide


def save_mxfp4(folder, **settings):
    """The same for gpt-oss, with random codes. transformers widens them."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    small, wide, stored, widened = Path(folder, "quantized"), Path(folder, "widened"), {}, {}
    shutil.copytree(save_family(wide, "gpt-oss", **settings), small)
    draw = partial(torch.randint, dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    for name, stack in load_file(wide / "model.safetensors").items():
        if stack.ndim == 3:
            grid = len(stack), stack.shape[2], stack.shape[1] // 32
            blocks, scales = draw(256, (*grid, 16)), draw(120, 124, grid)
            stored |= {name: None, f"{name}_blocks": blocks, f"{name}_scales": scales}
            widened[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    edit_weights(small, lambda weights: weights | stored)
    edit_weights(wide, lambda weights: weights | widened)
    edit_scheme(small, quant_method="mxfp4")
    return small, wide
