"""Get a pydantic model back: python examples/structured_schema.py http://localhost:8080"""

import os
import sys

from openai import OpenAI
from pydantic import BaseModel, Field


class Address(BaseModel):
    city: str = Field(max_length=30)
    country: str = Field(max_length=30)


class Person(BaseModel):
    name: str = Field(max_length=30)
    age: int = Field(ge=0, le=120)
    address: Address


client = OpenAI(base_url=f"{sys.argv[1]}/v1", api_key=os.environ.get("API_KEY", "none"))
model = client.models.list().data[0].id
# The schema limits what the model can write, but the model does not see it: the prompt should say what is wanted.
messages = [
    {"role": "user", "content": "Ada is 36 and lives in London, England. Give her name, age and address as JSON."}
]

completion = client.chat.completions.parse(model=model, messages=messages, response_format=Person, temperature=0)
print(repr(completion.choices[0].message.parsed))
