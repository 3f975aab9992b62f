"""The Python client: python examples/v2_client.py http://127.0.0.1:8080"""

import sys
from typing import Literal

from pydantic import BaseModel, Field

from kserve_llm.client import Client


class Review(BaseModel):
    sentiment: Literal["positive", "negative"]
    stars: int = Field(ge=1, le=5)


with Client(sys.argv[1]) as client:
    reply = client.generate("The capital of France is", max_tokens=12, temperature=0)
    print(reply.text, f"[{reply.details.finish_reason}]")

    for event in client.stream("Once upon a time", max_tokens=24, temperature=0.7, seed=1):
        print(event.text, end="", flush=True)
    print()

    review = client.parse('"I loved this film!" The review as JSON: ', Review, temperature=0)
    print(repr(review))
