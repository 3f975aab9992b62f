"""Hold a reply to a Lark grammar: python examples/structured_grammar.py http://localhost:8080"""

import os
import sys

from openai import OpenAI

ARITHMETIC = """
start: term (OPERATOR term)~1..3
term: NUMBER | "(" NUMBER OPERATOR NUMBER ")"
OPERATOR: " + " | " - " | " * " | " / "
NUMBER: /[1-9][0-9]{0,2}/
"""

client = OpenAI(base_url=f"{sys.argv[1]}/v1", api_key=os.environ.get("API_KEY", "none"))
completion = client.chat.completions.create(
    model=client.models.list().data[0].id,
    messages=[{"role": "user", "content": "Write twelve plus seven as arithmetic."}],
    temperature=0,
    extra_body={"structured_outputs": {"grammar": ARITHMETIC}},
)
print(completion.choices[0].message.content)
