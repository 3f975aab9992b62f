"""Let the model call a function, and answer from its result: python examples/tool_call.py http://localhost:8080"""

import json
import os
import sys

from openai import OpenAI


def get_weather(city: str) -> str:
    return f"It is 21 degrees and sunny in {city}."


parameters = {"type": "object", "properties": {"city": {"type": "string", "maxLength": 30}}, "required": ["city"]}
function = {"name": "get_weather", "description": "Get the weather in a city.", "parameters": parameters}

client = OpenAI(base_url=f"{sys.argv[1]}/v1", api_key=os.environ.get("API_KEY", "none"))
options = {"model": client.models.list().data[0].id, "tools": [{"type": "function", "function": function}]}
options |= {"temperature": 0, "max_tokens": 64, "parallel_tool_calls": False}
messages = [{"role": "user", "content": "What is the weather in Paris?"}]

# A model that was trained on tools decides well by itself, with tool_choice="auto".
message = client.chat.completions.create(messages=messages, tool_choice="required", **options).choices[0].message
messages.append(message)
for call in message.tool_calls:
    print(f"{call.function.name}({call.function.arguments})")
    result = get_weather(**json.loads(call.function.arguments))
    messages.append({"role": "tool", "tool_call_id": call.id, "content": result})

print(client.chat.completions.create(messages=messages, tool_choice="none", **options).choices[0].message.content)
