"""The clients that people use with TGI, LoRAX and Predibase, given nothing but a URL."""

import json
import re
import subprocess
import sys

import httpx
import pytest
from huggingface_hub import AsyncInferenceClient, InferenceClient, errors

from tests.support.shared import ROOT

PROMPT = "this is a test of the"
SCHEMA = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}},
    "required": ["ok"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def expected(tgi_server):
    def text(**parameters):
        body = {"text_input": PROMPT, "parameters": {"max_tokens": 12, "temperature": 0, **parameters}}
        return httpx.post(f"{tgi_server.url}/v2/models/tiny/generate", json=body, timeout=120).json()["text_output"]

    texts = {"base": text(), "tuned": text(adapter_id="tuned")}
    assert texts["base"] != texts["tuned"]
    return texts


@pytest.mark.usefixtures("only_loopback")
@pytest.mark.parametrize("path", ["", "/generate"])
def test_huggingface_hub(tgi_server, expected, path):
    generate = InferenceClient(tgi_server.url + path).text_generation
    assert generate(PROMPT, max_new_tokens=12) == expected["base"]
    assert "".join(generate(PROMPT, max_new_tokens=12, stream=True, adapter_id="tuned")) == expected["tuned"]
    details = generate(PROMPT, max_new_tokens=3, details=True, decoder_input_details=True, top_n_tokens=2).details
    assert "".join(token.text for token in details.prefill) == "<s>" + PROMPT
    assert [len(top) for top in details.top_tokens] == [2, 2, 2]
    assert json.loads(generate(PROMPT, grammar={"type": "json", "value": SCHEMA})).keys() == {"ok"}
    with pytest.raises(errors.ValidationError, match="top_p"):
        generate(PROMPT, top_p=2, stream=True)


@pytest.mark.usefixtures("only_loopback")
async def test_huggingface_hub_async_chat_and_info(tgi_server, expected):
    async with AsyncInferenceClient(tgi_server.url, provider="hf-inference") as client:
        pieces = await client.text_generation(PROMPT, max_new_tokens=12, stream=True)
        assert "".join([piece async for piece in pieces]) == expected["base"]
        assert await client.health_check()
        assert (await client.get_endpoint_info())["model_id"] == "tiny"
        form = {"type": "json_schema", "json_schema": {"name": "answer", "schema": SCHEMA}}
        chat = await client.chat_completion([{"role": "user", "content": "hello"}], response_format=form, seed=1)
        assert json.loads(chat.choices[0].message.content).keys() == {"ok"}


@pytest.mark.usefixtures("only_loopback")
def test_litellm_predibase(tgi_server, expected, monkeypatch):
    import litellm

    def complete(**options):
        messages = [{"role": "user", "content": PROMPT}]
        options = {"api_base": tgi_server.url, "api_key": "none", "max_tokens": 12} | options
        return litellm.completion("predibase/tiny", messages, **options)

    monkeypatch.setenv("PREDIBASE_TENANT_ID", "acme")
    assert complete().choices[0].message.content == expected["base"]
    assert complete(adapter_id="tuned").choices[0].message.content == expected["tuned"]
    assert "".join(chunk.choices[0].delta.content or "" for chunk in complete(stream=True)) == expected["base"]
    assert len(complete(n=3, max_tokens=30).choices) == 3
    with pytest.raises(litellm.BadRequestError, match="top_p"):
        complete(top_p=2)
    with pytest.raises(Exception, match="error"):
        list(complete(stream=True, logits_processors=["Failing"]))


def test_the_example(tgi_server):
    output = subprocess.check_output([sys.executable, ROOT / "examples/tgi_client.py", tgi_server.url])
    assert re.search(rb"\nYear: 1\d{3}\n$", output)


@pytest.mark.slow
def test_text_generation_and_lorax_client(tgi_server, expected):
    """They need an old huggingface_hub, so they have an environment of their own."""
    python = ROOT / ".tools/tgi-clients/bin/python"
    if not python.exists() or subprocess.run([python, "-c", "import lorax, text_generation"]).returncode:
        subprocess.run([sys.executable, "-m", "venv", "--clear", python.parents[1]], check=True)
        subprocess.run(
            [python, "-m", "pip", "install", "-q", "text-generation==0.7.0", "lorax-client==0.6.3"], check=True
        )
    given = json.dumps([tgi_server.url, PROMPT, SCHEMA, expected])
    done = subprocess.run([python, ROOT / "tests/api/tgi/old_clients.py", given], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "text-generation\nlorax-client\n"), done.stderr
