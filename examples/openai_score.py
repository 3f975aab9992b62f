"""Score texts without generating: python examples/openai_score.py http://localhost:8080"""

import os
import sys

from openai import OpenAI

client = OpenAI(base_url=f"{sys.argv[1]}/v1", api_key=os.environ.get("API_KEY", "none"))
model = client.models.list().data[0].id
texts = [f"The capital of France is {city}." for city in ("Rome", "Paris", "Oslo")]

reply = client.completions.create(model=model, prompt=texts, echo=True, logprobs=0, max_tokens=0)
# Nothing predicts the first token, so its logprob is null.
scores = {choice.text: sum(choice.logprobs.token_logprobs[1:]) for choice in reply.choices}
for text in sorted(scores, key=scores.get, reverse=True):
    print(f"{scores[text]:7.2f}  {text}")
