"""Run by test_clients.py, in an environment that holds only text-generation and lorax-client."""

import asyncio
import json
import re
import sys
import unittest

import lorax
import text_generation
from text_generation.types import Grammar, Message

URL, PROMPT, SCHEMA, EXPECTED = json.loads(sys.argv[1])
raises = unittest.TestCase().assertRaisesRegex


def check_common(package):
    client = package.Client(URL, timeout=120)
    reply = client.generate(PROMPT, max_new_tokens=12, decoder_input_details=True)
    assert reply.generated_text == EXPECTED["base"]
    assert "".join(token.text for token in reply.details.prefill) == "<s>" + PROMPT
    events = list(client.generate_stream(PROMPT, max_new_tokens=12))
    assert "".join(event.token.text for event in events if not event.token.special) == EXPECTED["base"]
    assert events[-1].details.generated_tokens == len(events)
    assert len(client.generate(PROMPT, max_new_tokens=4, best_of=3, do_sample=True).details.best_of_sequences) == 2
    with raises(package.errors.ValidationError, "`max_new_tokens` must be at most"):
        list(client.generate_stream(PROMPT, max_new_tokens=10_000))

    async def streamed():
        events = package.AsyncClient(URL, timeout=120).generate_stream(PROMPT, max_new_tokens=12)
        return [event async for event in events][-1].generated_text

    assert asyncio.run(streamed()) == EXPECTED["base"]
    return client


client = check_common(text_generation)
assert [len(top) for top in client.generate(PROMPT, max_new_tokens=2, top_n_tokens=3).details.top_tokens] == [3, 3]
assert re.fullmatch("[0-9]{4}", client.generate(PROMPT, grammar=Grammar(type="regex", value="[0-9]{4}")).generated_text)
for value in (SCHEMA, json.dumps(SCHEMA)):
    reply = client.generate(PROMPT, max_new_tokens=200, grammar=Grammar(type="json", value=value))
    assert json.loads(reply.generated_text).keys() == {"ok"}
with raises(text_generation.errors.ValidationError, "abc"):
    client.generate(PROMPT, grammar=Grammar(type="json", value={"abc": "def"}))
chat = client.chat([Message(role="user", content="hello")], max_tokens=12, temperature=0)
templated = client.generate("<s><|user|>hello<|end|><|assistant|>", max_new_tokens=12)
assert chat.choices[0].message.content == templated.generated_text
print("text-generation")

client = check_common(lorax)
assert client.generate(PROMPT, "tuned", "local", max_new_tokens=12).generated_text == EXPECTED["tuned"]
merged = lorax.MergedAdapters(ids=["tuned"], weights=[1.0], density=1.0)
assert client.generate(PROMPT, merged_adapters=merged, max_new_tokens=12).generated_text == EXPECTED["tuned"]
(token,) = client.generate(PROMPT, max_new_tokens=1, return_k_alternatives=2).details.tokens
assert [each.id == token.id for each in token.alternative_tokens] == [True, False]
reply = client.generate(PROMPT, response_format={"type": "json_object", "schema": SCHEMA})
assert json.loads(reply.generated_text).keys() == {"ok"}
with raises(lorax.errors.NotFoundError, "absent"):
    client.generate(PROMPT, adapter_id="absent")
print("lorax-client")
