"""Stream a chat with the openai client: python examples/openai_chat.py http://localhost:8080"""

import os
import sys

from openai import OpenAI

client = OpenAI(base_url=f"{sys.argv[1]}/v1", api_key=os.environ.get("API_KEY", "none"))
model = client.models.list().data[0].id
messages = [{"role": "user", "content": "What is the capital of France?"}]

for chunk in client.chat.completions.create(model=model, messages=messages, temperature=0, max_tokens=32, stream=True):
    print(chunk.choices[0].delta.content, end="", flush=True)
print()
