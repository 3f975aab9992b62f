"""Adapters with non-zero weights, written by peft, and what peft computes with them."""

import hashlib
import json
import warnings
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from kserve_llm.types import AdapterPart, AdapterSpec

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
CHATML = (
    "{{ bos_token }}{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}{{ eos_token }}"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def _base(model, dtype=torch.float32):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(model, dtype=dtype, attn_implementation="eager")


def save_adapter(model, folder, *, seed=0, spread=0.08, **options):
    """By default of rank 4, on every linear layer. Whatever peft would train is disturbed. Returns the folder."""
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(seed)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        config = LoraConfig(**{"r": 4, "target_modules": "all-linear", "task_type": "CAUSAL_LM"} | options)
        adapted = get_peft_model(_base(model), config)
        for weight in adapted.parameters():
            if weight.requires_grad:
                weight += spread * torch.randn_like(weight)
        adapted.save_pretrained(folder)
    return Path(folder)


def save_variant(adapter, folder, seed):
    """Another adapter of the same shape, far quicker than through peft."""
    generator, folder = torch.Generator().manual_seed(seed), Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / CONFIG).write_bytes((adapter / CONFIG).read_bytes())
    tensors = load_file(adapter / WEIGHTS)
    varied = {name: tensor.std() * torch.randn(tensor.shape, generator=generator) for name, tensor in tensors.items()}
    save_file(varied, folder / WEIGHTS)
    return folder


def save_chatml_tokenizer(folder, swapped=""):
    """The tiny tokenizer with two tokens respelled, as Unsloth does it: 4 opens a turn, and 7 ends it and a reply.

    Two letters in `swapped` trade their ids.
    """
    from tests.support.tiny import tiny_tokenizer

    tokenizer = tiny_tokenizer()
    tokenizer.chat_template, tokenizer.eos_token = CHATML, "<|tool|>"
    tokenizer.save_pretrained(folder)
    for file in Path(folder).glob("tokenizer*.json"):
        file.write_text(file.read_text().replace("<|user|>", "<|im_start|>").replace("<|tool|>", "<|im_end|>"))
    if swapped:
        layout, (one, other) = json.loads((folder / "tokenizer.json").read_bytes()), swapped
        vocabulary = layout["model"]["vocab"]
        vocabulary[one], vocabulary[other] = vocabulary[other], vocabulary[one]
        (folder / "tokenizer.json").write_text(json.dumps(layout))
    return folder


def edit_config(folder, **options):
    (folder / CONFIG).write_text(json.dumps(json.loads((folder / CONFIG).read_bytes()) | options))


def peft_model(model, *folders, weights=None):
    """With `weights`, the adapters' linear merge."""
    from peft import PeftModel

    names = [f"adapter{index}" for index in range(len(folders))]
    with warnings.catch_warnings(action="ignore"):
        adapted = PeftModel.from_pretrained(_base(model), folders[0], names[0])
        for name, folder in zip(names[1:], folders[1:], strict=True):
            adapted.load_adapter(folder, name)
    if weights:
        adapted.add_weighted_adapter(names, weights, "merged", combination_type="linear")
        adapted.set_adapter("merged")
    return adapted.eval()


def adapter_spec(*folders, weights=None):
    """What the server would send to the engine, made without the web stack."""
    parts = []
    for folder, weight in zip(map(Path, folders), weights or [1.0] * len(folders), strict=True):
        digest = hashlib.sha256((folder / WEIGHTS).read_bytes()).hexdigest()
        parts.append(AdapterPart(str(folder), json.loads((folder / CONFIG).read_bytes()), digest, weight))
    return AdapterSpec(hashlib.sha256(repr(parts).encode()).hexdigest(), tuple(parts))


def install(runner, *folders, weights=None):
    """Make an adapter resident in a runner that serves adapters, and return its key."""
    spec = adapter_spec(*folders, weights=weights)
    runner.install_adapter(spec.key, runner.prepare_adapter(spec)[0])
    return spec.key
