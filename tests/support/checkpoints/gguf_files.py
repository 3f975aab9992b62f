"""Write a tiny model as GGUF with the gguf package, in the way of llama.cpp's converter, and read it back."""

import math

import gguf
import torch
from transformers import AutoModelForCausalLM
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from tests.support.tiny import BOS, CHAT_TEMPLATE, EOS, SPECIALS, tiny_tokenizer

Type = gguf.GGMLQuantizationType
_ARCHITECTURES = {"mistral": "llama", "gemma3_text": "gemma3"}
_INTERLEAVED = ("llama", "smollm3", "granite")


class Source:
    """A model in transformers, and the GGUF that it becomes. A test may change `metadata` and `tensors`."""

    def __init__(self, folder):
        self.model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
        self.config = config = self.model.config
        self.architecture = _ARCHITECTURES.get(config.model_type, config.model_type)
        self.head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        number = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == self.architecture)
        names = gguf.get_tensor_name_map(number, config.num_hidden_layers)
        self._parameters = {names.get_name(name, (".weight", ".bias")): p for name, p in self.model.named_parameters()}
        self.tensors = {name: self._reorder(name, p.detach(), 2, -1) for name, p in self._parameters.items()}
        self._norm_offset = float(self.architecture.startswith("gemma"))
        for name in [name for name in self.tensors if name.endswith("norm.weight")]:
            self.tensors[name] = self.tensors[name] + self._norm_offset
        self.metadata = {f"{self.architecture}.{key}": value for key, value in self._settings().items()} | _vocabulary()

    def write(self, path, types="F32", **options):
        """`types` is the matrices' type, or several, which they take in turns. Returns the first file."""
        writer, types = gguf.GGUFWriter(path, self.architecture, **options), types.split()
        for key, value in self.metadata.items():
            if value is not None:
                kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
                writer.add_key_value(key, value, kind)
        matrices = [name for name, tensor in self.tensors.items() if tensor.ndim == 2]
        for name, tensor in self.tensors.items():
            kind = Type[types[matrices.index(name) % len(types)]] if name in matrices else Type.F32
            writer.add_tensor(name, gguf.quantize(tensor.contiguous().numpy(), kind), raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return writer.format_shard_names(path)[0]

    def dequantized(self, path):
        """The model in transformers, with the file's matrices as the gguf package reads them."""
        for tensor in gguf.GGUFReader(path).tensors:
            if len(tensor.shape) == 2:
                values = torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))
                self._parameters[tensor.name].data = self._reorder(tensor.name, values, -1, 2)
        return self.model

    def _reorder(self, name, tensor, *head):
        if self.architecture not in _INTERLEAVED or name.split(".")[-2] not in ("attn_q", "attn_k"):
            return tensor
        return tensor.unflatten(0, (-1, self.head_dim)).unflatten(1, head).transpose(1, 2).reshape(tensor.shape)

    def _settings(self):
        config, ropes = self.config, self.config.rope_parameters
        rope = ropes.get("full_attention", ropes)
        settings = {
            "context_length": config.max_position_embeddings,
            "embedding_length": config.hidden_size,
            "feed_forward_length": config.intermediate_size,
            "block_count": config.num_hidden_layers,
            "attention.head_count": config.num_attention_heads,
            "attention.head_count_kv": config.num_key_value_heads,
            "attention.key_length": getattr(config, "head_dim", None),
            "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
            "attention.sliding_window": getattr(config, "sliding_window", None),
            "attn_logit_softcapping": getattr(config, "attn_logit_softcapping", None),
            "final_logit_softcapping": getattr(config, "final_logit_softcapping", None),
            "embedding_scale": getattr(config, "embedding_multiplier", None),
            "attention.scale": getattr(config, "attention_multiplier", None),
            "residual_scale": getattr(config, "residual_multiplier", None),
            "logit_scale": getattr(config, "logits_scaling", None),
            "rope.freq_base": rope["rope_theta"],
            "rope.dimension_count": int(self.head_dim * rope.get("partial_rotary_factor", 1)),
        }
        if rope["rope_type"] == "llama3":
            plain = rope["rope_theta"] ** -(torch.arange(0, self.head_dim, 2) / self.head_dim)
            self.tensors["rope_freqs.weight"] = plain / ROPE_INIT_FUNCTIONS["llama3"](config)[0]
            return settings
        settings["rope.scaling.original_context_length"] = original = rope.get("original_max_position_embeddings")
        if rope["rope_type"] == "longrope":
            for kind in ("short", "long"):
                self.tensors[f"rope_factors_{kind}.weight"] = torch.tensor(rope[f"{kind}_factor"])
            settings["rope.scaling.attn_factor"] = math.log(config.max_position_embeddings, original) ** 0.5
        elif rope["rope_type"] != "default":
            settings |= {"rope.scaling.type": rope["rope_type"], "rope.scaling.factor": rope["factor"]}
        return settings


def _vocabulary():
    vocabulary = tiny_tokenizer().get_vocab()
    tokens = sorted(vocabulary, key=vocabulary.get)
    kinds = [gguf.TokenType.UNKNOWN] + [gguf.TokenType.CONTROL] * (len(SPECIALS) - 1) + [gguf.TokenType.BYTE] * 256
    return {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.scores": [-float(index) for index in range(len(tokens))],
        "tokenizer.ggml.token_type": [*map(int, kinds), *[int(gguf.TokenType.NORMAL)] * (len(tokens) - len(kinds))],
        "tokenizer.ggml.bos_token_id": BOS,
        "tokenizer.ggml.eos_token_id": EOS,
        "tokenizer.chat_template": CHAT_TEMPLATE,
    }
