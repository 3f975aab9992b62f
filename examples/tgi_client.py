"""TGI's routes, through huggingface_hub: python examples/tgi_client.py http://127.0.0.1:8080"""

import sys

from huggingface_hub import InferenceClient

client = InferenceClient(sys.argv[1])

reply = client.text_generation("The capital of France is", max_new_tokens=12, details=True)
print(reply.generated_text, f"[{reply.details.finish_reason}]")

for piece in client.text_generation("Once upon a time", max_new_tokens=24, temperature=0.7, seed=1, stream=True):
    print(piece, end="", flush=True)
print()

year = client.text_generation("The Eiffel Tower opened in ", grammar={"type": "regex", "value": "1[0-9]{3}"})
print("Year:", year)
