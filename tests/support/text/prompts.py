"""`Prompts` over a small tokenizer that has a template's markers as tokens, without a model."""

import re
from types import SimpleNamespace

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from kserve_llm.config import Config
from kserve_llm.service.request import Chat
from kserve_llm.service.text.prompt import Prompts

_SPECIAL = r'<\|[\w"]+\|?>|<\w+\|>|<｜[^｜]+｜>|<(?:start|end)_of_\w+>|\[/?[A-Z_]{4,}\]'
_NOT_SPECIAL = r"</?(?:think|tool_call|tool_response|arg_key|arg_value)>"


def byte_tokenizer():
    core = Tokenizer(models.BPE({byte: i for i, byte in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>")


def prompts_for(template, tokenizer=None, **settings):
    tokenizer = tokenizer or byte_tokenizer()
    tokenizer.chat_template = template
    known = tokenizer.get_added_vocab()
    tokenizer.add_tokens(sorted({*re.findall(_SPECIAL, template)} - {*known}), special_tokens=True)
    tokenizer.add_tokens(sorted({*re.findall(_NOT_SPECIAL, template)} - {*known}))
    info = SimpleNamespace(eos_token_ids=frozenset(), vocab_size=len(tokenizer), max_model_len=2**16)
    return Prompts(tokenizer, Config(model_id="test", **settings), info)


def encode(prompts, messages, keep=None, **options):
    return prompts.encode(Chat(messages=messages, **options), None, keep)
