"""Tiny random embedders, classifiers and encoder-decoders."""

import json
from pathlib import Path

import torch
import transformers
from tokenizers import processors

from tests.support.tiny import BOS, EOS, tiny_tokenizer

_SHAPES = {
    "t5": {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4, "n_positions": 64},
    "bart": {"d_model": 32, "encoder_layers": 1, "decoder_layers": 2, "encoder_ffn_dim": 48, "decoder_ffn_dim": 48},
    "distilbert": {"dim": 32, "hidden_dim": 48, "n_layers": 2, "n_heads": 4},
}
_SHAPE = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}


def save_model(folder, kind, **settings):
    """`kind` names a class of transformers. Returns the model."""
    kind, tokenizer = getattr(transformers, kind), tiny_tokenizer()
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A </s>", pair="<s> $A </s> $B:1 </s>:1", special_tokens=[("<s>", BOS), ("</s>", EOS)]
    )
    tokenizer.pad_token, tokenizer.chat_template = "<unk>", None
    shape = {"vocab_size": len(tokenizer), "max_position_embeddings": 64, "initializer_range": 0.2}
    shape |= {"bos_token_id": BOS, "eos_token_id": EOS, "pad_token_id": 0}
    torch.manual_seed(0)
    model = kind(kind.config_class(**shape | _SHAPES.get(kind.config_class.model_type, _SHAPE) | settings)).eval()
    for values in model.parameters():
        if values.dim() == 1:  # biases and norms start as zeros and ones, which hide faults
            values.data += 0.1 * torch.randn_like(values)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model.requires_grad_(False)


def add_modules(folder, pooling, *later, **settings):
    """Write sentence-transformers' files. `settings` are those of config_sentence_transformers.json."""
    kinds, folder = ["Transformer", "Pooling", *later], Path(folder)
    modules = [
        {"type": f"sentence_transformers.models.{kind}", "name": str(index), "path": f"{index}_{kind}" if index else ""}
        for index, kind in enumerate(kinds)
    ]
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text(json.dumps(pooling))
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "config_sentence_transformers.json").write_text(json.dumps(settings))
