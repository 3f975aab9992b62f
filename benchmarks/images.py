"""What a picture costs: its first token beside transformers', a repeat, and a stream that runs while it is encoded.

python -m benchmarks.images [MODEL] [--side 1024]

The model is a SmolVLM, whose processor needs no torchvision. The pictures are noise, which costs the same as a photo.
"""

import argparse
import asyncio
import base64
import io
import itertools
import time

import numpy as np
import torch
from PIL import Image

from kserve_llm.config import Config
from kserve_llm.engine.loop import Engine
from kserve_llm.parameters import Sampling
from kserve_llm.runtime.start import load_runner
from kserve_llm.service.images.marks import image_mark
from kserve_llm.service.images.reader import ImageReader
from kserve_llm.service.request import Chat, Message
from kserve_llm.service.text.prompt import Prompts, load_tokenizer
from kserve_llm.types import Job

QUESTION, STEPS = "What is in this picture?", 100


def noise(side, seed):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (side * 3 // 4, side, 3), np.uint8))


def mark_of(picture):
    picture.save(file := io.BytesIO(), "JPEG")
    return image_mark(f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}")


def seconds(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def transformers_seconds(info, picture):
    from transformers import AutoModelForImageTextToText, AutoProcessor

    processor = AutoProcessor.from_pretrained(info.folder, backend="pil")
    dtype = torch.float32 if info.device == "cpu" else getattr(torch, info.dtype)  # the faster on each
    model = AutoModelForImageTextToText.from_pretrained(info.folder, dtype=dtype).to(info.device)
    chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": QUESTION}]}]
    text = processor.apply_chat_template(chat, add_generation_prompt=True)

    def first_token(**options):
        inputs = processor(text=text, images=[picture], return_tensors="pt", **options).to(info.device)
        model.generate(**inputs, max_new_tokens=1).tolist()

    first_token(do_image_splitting=False)
    return seconds(first_token)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--side", type=int, default=1024, help="the pictures' width; their height is 3/4 of it")
    parser.add_argument("--max_image_tokens", type=int, help="for a quick run; transformers is then left out")
    options = parser.parse_args(arguments)
    settings = {"max_image_tokens": options.max_image_tokens, "kv_cache_size": "512Mi", "speculation": False}
    config = Config(model_id=options.model, **settings)
    engine = Engine(load_runner(config), config)
    info, ids = engine.info, itertools.count()
    prompts, reader = Prompts(load_tokenizer(info.folder, config), config, info), ImageReader(config, info)

    def job(text, max_tokens=1):
        (chat,), images = asyncio.run(reader.read([Chat(messages=[Message("user", text)])]))
        prompt = prompts.encode(chat, None, None, images)
        return Job(next(ids), prompt.ids, Sampling(max_tokens=max_tokens, ignore_eos=True), images=prompt.images)

    def gaps(*beside):
        """Between a stream's tokens, until the other jobs' images are encoded."""
        stream, encoded = job("Tell a story.", info.max_model_len - 100), engine.stats().encoded_images
        engine.submit([stream])
        engine.step()
        engine.submit(list(beside))
        found = []
        while engine.stats().encoded_images == encoded if beside else len(found) < STEPS:
            found.append(seconds(engine.step))
        engine.cancel([each.id for each in (stream, *beside)])
        return np.array(found[:-1])  # the last step reads the picture's first tokens

    gaps()
    before = gaps()
    first, second = (mark_of(noise(options.side, seed)) for seed in range(2))
    new = seconds(lambda: engine.generate([job(first + QUESTION)]))
    moved = seconds(lambda: engine.generate([job(QUESTION + first)]))
    again = seconds(lambda: engine.generate([job(f"{first}Describe it.")]))
    during, after = gaps(job(second + QUESTION)), gaps()
    print(f"{options.model} on {info.device}, {info.threads} threads: {len(job(first).prompt)} tokens in the prompt")
    print(f"first token: {new:.2f} s; the picture at another place {moved:.2f} s; a new question {again:.2f} s")
    for name, each in (("alone", before), ("beside the tower", during), ("afterwards", after)):
        share = before.mean() / each.mean()
        print(f"a stream {name}: {1 / each.mean():.1f} tokens/s ({share:.0%}), longest gap {each.max() * 1000:.0f} ms")
    print(f"encoding beside the stream: {during.sum():.2f} s")
    if not options.max_image_tokens:
        theirs = transformers_seconds(info, noise(options.side, 0))
        print(f"transformers' first token: {theirs:.2f} s, which is {theirs / new:.2f} times ours")


if __name__ == "__main__":
    main()
