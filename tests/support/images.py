"""Tiny random models that see, pictures for them, and what transformers makes of the two."""

import asyncio
import base64
import io
import json
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from transformers import AutoConfig, AutoModelForImageTextToText

from kserve_llm.config import Config
from kserve_llm.service.images.marks import image_mark, join_parts
from kserve_llm.service.images.reader import ImageReader
from kserve_llm.service.request import Chat, Message
from kserve_llm.service.text.prompt import Prompts, load_tokenizer
from tests.support.checkpoints.families import disturb
from tests.support.engine import finish, job, tokens_of
from tests.support.tiny import BOS, CHAT_TEMPLATE, EOS, tiny_tokenizer

_TILE_TOKENS = ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
_TILE_TOKENS += [f"<row_{row}_col_{column}>" for row in (1, 2, 3) for column in (1, 2, 3)]
_PATCH_TOKENS = ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>", "<|video_pad|>"]
_PARTS = (
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{{ 'IMAGE' if part.type == 'image' else part.text }}{% endfor %}{% endif %}"
)
_SPREAD = {"initializer_range": 0.15}  # large enough that the output depends on the context
TEXT = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 3, "num_attention_heads": 4, **_SPREAD}
TEXT |= {"num_key_value_heads": 2, "head_dim": 16, "max_position_embeddings": 2048}
TEXT |= {"bos_token_id": BOS, "eos_token_id": EOS, "pad_token_id": 0}
_TILES = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, **_SPREAD}
_TILES |= {"image_size": 24, "patch_size": 4}
_PATCHES = {"depth": 2, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64, **_SPREAD}
_PATCHES |= {"patch_size": 4, "num_position_embeddings": 36}
_ROPE = {"rope_type": "default", "rope_theta": 50.0, "mrope_section": [4, 2, 2], "mrope_interleaved": True}
_HYBRID = {"layer_types": ["linear_attention", "full_attention", "full_attention"], "head_dim": 32}
_HYBRID |= {"rope_parameters": _ROPE | {"partial_rotary_factor": 0.5}, "linear_num_key_heads": 2}
_HYBRID |= {"linear_num_value_heads": 4, "linear_key_head_dim": 16, "linear_value_head_dim": 16}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_DEEP = _PATCHES | {"deepstack_visual_indexes": [0, 1]}
SEEING = {  # by model_type: the settings of its text model and of its tower
    "idefics3": ({"model_type": "llama"}, _TILES),
    "smolvlm": ({"model_type": "llama"}, _TILES),
    "qwen3_vl": ({"rope_parameters": _ROPE}, _DEEP),
    "qwen3_vl_moe": ({"rope_parameters": _ROPE, **_EXPERTS}, _DEEP),
    "qwen3_5": (_HYBRID, _PATCHES),
    "qwen3_5_moe": (_HYBRID | _EXPERTS | {"shared_expert_intermediate_size": 32}, _PATCHES),
}


def save_seeing_model(folder, model_type, **text_settings):
    text, vision = SEEING[model_type]
    tiled, tokenizer = vision is _TILES, tiny_tokenizer()
    markers = _TILE_TOKENS if tiled else _PATCH_TOKENS
    tokenizer.add_tokens(markers, special_tokens=True)
    written = "<image>" if tiled else "<|vision_start|><|image_pad|><|vision_end|>"
    tokenizer.chat_template = CHAT_TEMPLATE.replace("{{ message.content }}", _PARTS.replace("IMAGE", written))
    ids = tokenizer.convert_tokens_to_ids(markers)
    if tiled:
        own = {"image_token_id": ids[0], "pad_token_id": 0}
        processor = transformers.Idefics3ImageProcessorPil(
            size={"longest_edge": 48}, max_image_size={"longest_edge": 24}
        )
    else:
        own = {f"{name}_token_id": ids[at] for at, name in enumerate(["image", "vision_start", "vision_end", "video"])}
        processor = transformers.Qwen2VLImageProcessorPil(
            patch_size=4, size={"shortest_edge": 256, "longest_edge": 2**16}
        )
    text = TEXT | {"vocab_size": len(tokenizer)} | text | text_settings
    config = AutoConfig.for_model(model_type, text_config=text, vision_config=dict(vision), **own)
    torch.manual_seed(0)
    for part in (AutoModelForImageTextToText.from_config(config), tokenizer, processor):
        part.save_pretrained(folder)
    (folder / "generation_config.json").write_text(json.dumps({"bos_token_id": BOS, "eos_token_id": EOS}))
    return disturb(folder)


def picture(width=40, height=24, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def file_of(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def data_url(image):
    """Of a picture, or of a file's bytes."""
    return "data:image/png;base64," + base64.b64encode(image if isinstance(image, bytes) else file_of(image)).decode()


def chat_of(parts):
    """One user's message of texts and pictures."""
    text = join_parts(part if isinstance(part, str) else image_mark(data_url(part)) for part in parts)
    return Chat(messages=[Message("user", text)])


class Jobs:
    """Makes an engine's jobs from texts and pictures, with the server's own code."""

    def __init__(self, info, **settings):
        config = Config(model_id=info.folder, **settings)
        self.prompts = Prompts(load_tokenizer(info.folder, config), config, info)
        self._reader = ImageReader(config, info)

    def encode(self, prompt, keep=None):
        (marked,), images = asyncio.run(self._reader.read([prompt]))
        return self.prompts.encode(marked, None, keep, images)

    def __call__(self, job_id, parts, max_tokens=6, **settings):
        encoded = self.encode(chat_of(parts))
        return replace(job(job_id, encoded.ids, max_tokens, **settings), images=encoded.images)


class Reference:
    """transformers' own processor and model."""

    def __init__(self, folder):
        options = {"dtype": torch.float32, "attn_implementation": "eager"}
        self._model = AutoModelForImageTextToText.from_pretrained(folder, **options).eval()
        self._tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
        self._tiled = "<image>" in self._tokenizer.get_vocab()
        kind = transformers.Idefics3ImageProcessorPil if self._tiled else transformers.Qwen2VLImageProcessorPil
        self._processor = kind.from_pretrained(folder)

    def inputs(self, parts):
        content = [{"type": "text", "text": each} if isinstance(each, str) else {"type": "image"} for each in parts]
        chat, images = [{"role": "user", "content": content}], [each for each in parts if not isinstance(each, str)]
        text = self._tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
        options = {"add_special_tokens": False, "return_tensors": "pt"}
        if not images:
            return dict(self._tokenizer(text, **options))
        if self._tiled:
            processor = transformers.Idefics3Processor(self._processor, self._tokenizer, image_seq_len=9)
            return dict(processor(text=text, images=[images], **options))
        # Qwen's whole processor needs torchvision, for videos.
        pixels = self._processor(images=images, return_tensors="pt")
        first, *rest = text.split("<|image_pad|>")
        counts = (pixels["image_grid_thw"].prod(1) // 4).tolist()
        text = first + "".join("<|image_pad|>" * count + after for count, after in zip(counts, rest, strict=True))
        return {**self._tokenizer(text, **options), **pixels}

    @torch.no_grad()
    def logprobs(self, parts, reply):
        """The prompt's ids, and the logprob of each token but the first, in the prompt and then in the reply."""
        inputs = self.inputs(parts)
        prompt = inputs["input_ids"][0].tolist()
        ids = torch.tensor([prompt + reply])
        inputs = {name: value for name, value in inputs.items() if "pixel" in name or "grid" in name}
        if "image_grid_thw" in inputs:
            inputs["mm_token_type_ids"] = (ids == self._model.config.image_token_id).int()
        self._model.model.rope_deltas = None
        logprobs = self._model(input_ids=ids, **inputs).logits[0, :-1].log_softmax(-1)
        return prompt, logprobs.gather(1, ids[0, 1:, None])[:, 0].tolist()


FIRST, SECOND, TALL = picture(), picture(seed=1), picture(17, 60, seed=2)
QUESTION = "say one two three of this fox and the world, and say hello"
CHATS = [[FIRST, QUESTION], ["hello", TALL, "and", SECOND, FIRST, QUESTION], [QUESTION], [SECOND, QUESTION]]


def run(engine, *jobs):
    for each in jobs:
        engine.submit([each])
    outputs = finish(engine)
    assert [output.error for output in outputs if output.error] == []
    return outputs


def start_of(outputs, job_id):
    return next(output.start for output in outputs if output.id == job_id)


def assert_as_transformers(reference, parts, given, outputs, tolerance=2e-4):
    reply = tokens_of(outputs, given.id)
    scored = [*(start_of(outputs, given.id).prompt or ()), *reply]
    prompt, logprobs = reference.logprobs(parts, [token.id for token in reply])
    assert given.prompt == prompt
    assert len(reply) == given.sampling.max_tokens
    assert [token.logprob for token in scored] == pytest.approx(logprobs[-len(scored) :], abs=tolerance)
