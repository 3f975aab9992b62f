"""A tool call and its result, over responses: python examples/openai_responses.py http://localhost:8080"""

import json
import os
import sys

from openai import OpenAI

client = OpenAI(base_url=f"{sys.argv[1]}/v1", api_key=os.environ.get("API_KEY", "none"))
options = {"model": client.models.list().data[0].id, "temperature": 0, "max_output_tokens": 64}
weather = {"Oslo": "It is snowing in Oslo.", "Rome": "It is sunny in Rome."}
schema = {"properties": {"city": {"enum": list(weather)}}, "required": ["city"], "additionalProperties": False}
tool = {"type": "function", "name": "weather", "description": "The weather in a city", "parameters": schema}

# Each request carries the whole conversation, so any replica can answer. With one, `previous_response_id` will do.
items = [{"role": "user", "content": "What is the weather in Oslo?"}]
choice = {"type": "function", "name": "weather"}
[call] = client.responses.create(input=items, tools=[tool], tool_choice=choice, **options).output
result = weather[json.loads(call.arguments)["city"]]
print(f"{call.name}({call.arguments}) -> {result}")

items += [call, {"type": "function_call_output", "call_id": call.call_id, "output": result}]
print(client.responses.create(input=items, tools=[tool], **options).output_text)
