"""A logits processor that keeps a letter out of the reply.

kserve-llm --model_id HuggingFaceTB/SmolLM2-135M-Instruct --logits_processors examples/custom_processor.py:Lipogram
python examples/custom_processor.py http://localhost:8080
"""

import functools
import os
import sys

from kserve_llm import LogitsProcessor


@functools.lru_cache(maxsize=32)  # every sequence builds its own processor, and its neighbours wait meanwhile
def tokens_with(tokenizer, letter: str) -> list[int]:
    texts = tokenizer.batch_decode([[token] for token in range(len(tokenizer))], skip_special_tokens=True)
    return [token for token, text in enumerate(texts) if letter in text.lower()]


class Lipogram(LogitsProcessor):
    def __init__(self, tokenizer, letter: str = "e") -> None:
        if len(letter) != 1 or not "a" <= letter <= "z":
            raise ValueError("letter must be one of a to z")
        self.banned = tokens_with(tokenizer, letter)

    def apply(self, logits):
        logits[self.banned] = float("-inf")
        return logits


if __name__ == "__main__":
    from openai import OpenAI

    client = OpenAI(base_url=f"{sys.argv[1]}/v1", api_key=os.environ.get("API_KEY", "none"))
    completion = client.chat.completions.create(
        model=client.models.list().data[0].id,
        messages=[{"role": "user", "content": "Describe the sea."}],
        temperature=0,
        max_tokens=24,
        extra_body={"logits_processors": [{"name": "Lipogram", "arguments": {"letter": "e"}}]},
    )
    print(completion.choices[0].message.content)
