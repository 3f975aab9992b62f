"""A tiny random Llama with a SentencePiece-style tokenizer: BOS, byte fallback, two EOS ids and a chat template."""

import json
import string

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

BOS, EOS, SECOND_EOS = 1, 2, 3
SPECIALS = ["<unk>", "<s>", "</s>", "<|end|>", "<|user|>", "<|assistant|>", "<|system|>", "<|tool|>"]
WORDS = ["the", "a", "is", "test", "this", "hello", "world", "fox", "one", "two", "three", "stop", "say", "of", "and"]
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}<|{{ message.role }}|>{{ message.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)


def tiny_tokenizer():
    pieces = [*SPECIALS, *(f"<0x{byte:02X}>" for byte in range(256)), "▁", *string.ascii_letters, *string.digits]
    pieces += string.punctuation
    merges = []
    for word in WORDS:
        for end in range(len(word)):
            if "▁" + word[: end + 1] not in pieces:
                pieces.append("▁" + word[: end + 1])
                merges.append(("▁" + word[:end], word[end]))
    vocab = {piece: index for index, piece in enumerate(pieces)}
    core = Tokenizer(models.BPE(vocab, merges, unk_token="<unk>", byte_fallback=True))
    core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    core.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    core.add_special_tokens(SPECIALS)
    return PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", unk_token="<unk>", chat_template=CHAT_TEMPLATE
    )


def save_tiny_model(folder, model_type="llama", *, dtype=torch.float32, seed=0, **settings):
    """Write a model and the tokenizer to `folder`, and return the folder as a string."""
    tokenizer = tiny_tokenizer()
    shape = {
        "vocab_size": len(tokenizer),
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 2048,
        "initializer_range": 0.15,  # large enough that the output depends on the context
        "bos_token_id": BOS,
        "eos_token_id": EOS,
        "pad_token_id": None,
    }
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **shape | settings))
    model.to(dtype).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    with open(f"{folder}/generation_config.json", "w") as file:
        json.dump({"bos_token_id": BOS, "eos_token_id": [EOS, SECOND_EOS]}, file)
    return str(folder)
