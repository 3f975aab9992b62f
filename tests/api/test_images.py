"""Images through real servers and the real clients."""

import base64
import io
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import anthropic
import httpx
import openai
import pytest
import torch
from huggingface_hub import InferenceClient
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

from tests.support.images import Reference, data_url, file_of, picture, save_seeing_model
from tests.support.server import serve, wait_for

pytestmark = pytest.mark.slow
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
FIRST, SECOND, QUESTION = picture(), picture(seed=1), "say one two three"
ENCODED = "kserve_llm_encoded_images_total"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_seeing_model(tmp_path_factory.mktemp("seeing"), "qwen3_vl")


@pytest.fixture(scope="module")
def adapters(model, tmp_path_factory):
    """The folder of `text` and of `both`, which has weights for the tower too; and the model with `text` merged."""
    from peft import LoraConfig, get_peft_model

    root, merged = tmp_path_factory.mktemp("adapters"), tmp_path_factory.mktemp("merged")
    for name, targets in (("both", ["q_proj", "qkv"]), ("text", ["q_proj", "down_proj"])):
        config = LoraConfig(r=4, target_modules=targets, init_lora_weights=False)
        adapted = get_peft_model(AutoModelForImageTextToText.from_pretrained(model), config)
        adapted.save_pretrained(root / name)
    adapted.merge_and_unload().save_pretrained(shutil.copytree(model, merged / "text"))
    return root, merged / "text"


@pytest.fixture(scope="module")
def server(model, adapters):
    with serve(model, "--kv_cache_size", "16Mi", "--log_text", "--adapter_dir", adapters[0]) as server:
        yield server
        assert "Traceback" not in server.log()


def client_of(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)


def user(image, question=QUESTION):
    part = {"type": "image_url", "image_url": {"url": data_url(image)}}
    return [{"role": "user", "content": [part, {"type": "text", "text": question}]}]


def chat(server, messages, max_tokens=8, **fields):
    create = client_of(server).chat.completions.create
    return create(model=server.name, messages=messages, max_tokens=max_tokens, temperature=0, **fields)


def block(image):
    data = base64.b64encode(file_of(image)).decode()
    return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}


def test_every_dialect_gives_transformers_reply(server, model):
    reference, replies, before = Reference(model), [], server.metric(ENCODED)
    messages = anthropic.Anthropic(base_url=server.url, api_key="none").messages
    for image in (FIRST, SECOND):
        inputs = f"<|user|>![]({data_url(image)}){QUESTION}<|end|><|assistant|>"
        tgi = InferenceClient(server.url).text_generation(inputs, max_new_tokens=8, details=True)
        prompt, logprobs = reference.logprobs([image, QUESTION], [token.id for token in tgi.details.tokens])
        assert [token.logprob for token in tgi.details.tokens] == pytest.approx(logprobs[-8:], abs=2e-4)

        completion = chat(server, user(image), logprobs=True)
        assert [each.logprob for each in completion.choices[0].logprobs.content] == pytest.approx(
            logprobs[-8:], abs=2e-4
        )
        parts = [{"type": "input_image", "image_url": data_url(image)}, {"type": "input_text", "text": QUESTION}]
        response = client_of(server).responses.create(
            model="tiny", input=[{"role": "user", "content": parts}], max_output_tokens=8, temperature=0
        )
        asked = {
            "model": "tiny",
            "messages": [{"role": "user", "content": [block(image), {"type": "text", "text": QUESTION}]}],
        }
        message = messages.create(**asked, max_tokens=8, extra_body={"temperature": 0})
        assert completion.choices[0].message.content == response.output_text == message.content[0].text
        counts = (
            completion.usage.prompt_tokens,
            response.usage.input_tokens,
            messages.count_tokens(**asked).input_tokens,
        )
        assert set(counts) == {len(prompt)}
        assert completion.usage.prompt_tokens_details.cached_tokens >= 16
        replies.append(response.output_text)
    assert replies[0] != replies[1]
    assert server.metric(ENCODED) - before == 2
    assert "base64" not in server.log()


def test_a_stored_response_keeps_its_image(server):
    responses, part = (
        client_of(server).responses,
        {"type": "input_image", "image_url": data_url(FIRST), "detail": "auto"},
    )
    options, opening = {"model": "tiny", "max_output_tokens": 4, "temperature": 0}, {"role": "user", "content": [part]}
    first = responses.create(input=[opening], **options)
    second = responses.create(input="and", previous_response_id=first.id, **options)
    whole = [opening, {"role": "assistant", "content": first.output_text}, {"role": "user", "content": "and"}]
    again = responses.create(input=whole, **options)
    assert (second.output_text, second.usage.input_tokens) == (again.output_text, again.usage.input_tokens)
    assert responses.input_items.list(first.id).data[0].content[0].image_url == part["image_url"]


def test_a_tools_image_is_read(server):
    def reply(image):
        call = {"type": "tool_use", "id": "a", "name": "look", "input": {}}
        result = {"type": "tool_result", "tool_use_id": "a", "content": [block(image)]}
        turns = zip(("user", "assistant", "user"), ("hello", [call], [result]), strict=True)
        body = {"messages": [{"role": role, "content": content} for role, content in turns], "temperature": 0}
        return httpx.post(f"{server.url}/v1/messages", json=body | {"model": "tiny", "max_tokens": 16}).json()[
            "content"
        ]

    assert reply(FIRST) == reply(FIRST) != reply(SECOND)


def test_an_adapter_reads_images_unless_it_was_trained_with_another_tower(server, adapters):
    def generate(name, image):
        inputs = f"<|user|>{image}{QUESTION}<|end|><|assistant|>"
        parameters = {"adapter_id": name, "max_new_tokens": 6, "details": True}
        return httpx.post(
            f"{server.url}/generate", json={"inputs": inputs, "parameters": parameters}, timeout=60
        ).json()

    tokens = generate("text", image := f"![]({data_url(FIRST)})")["details"]["tokens"]
    _, logprobs = Reference(adapters[1]).logprobs([FIRST, QUESTION], [token["id"] for token in tokens])
    assert [token["logprob"] for token in tokens] == pytest.approx(logprobs[-6:], abs=2e-4)
    assert "the adapter's vision weights" in generate("both", image)["error"]
    assert "generated_text" in generate("both", "")


def test_a_corrupt_image_gets_a_400_in_every_dialect(server):
    url = data_url(file_of(FIRST)[:200])
    parts = {
        "/v1/chat/completions": ("messages", {"type": "image_url", "image_url": {"url": url}}),
        "/v1/responses": ("input", {"type": "input_image", "image_url": url}),
        "/v1/messages": ("messages", {"type": "image", "source": {"type": "url", "url": url}}),
    }
    for path, (field, part) in parts.items():
        reply = httpx.post(server.url + path, json={"model": "tiny", field: [{"role": "user", "content": [part]}]})
        assert reply.status_code == 400
        assert f"`{field}` holds an image that is corrupt" in reply.json()["error"]["message"]
    reply = httpx.post(f"{server.url}/generate", json={"inputs": f"![]({url})"})
    assert reply.status_code == 422  # as all of TGI's refusals
    assert "`inputs` holds an image that is corrupt" in reply.json()["error"]


def test_tgis_inputs_may_hold_only_so_many_images(server):
    def error(count):
        return httpx.post(f"{server.url}/generate", json={"inputs": "![](data:)" * count}, timeout=60).json()["error"]

    assert "(number 1 of 100) that must be in base64" in error(100)
    assert error(101) == error(10**6) == "`inputs` must hold at most 100 images (--max_images)"


def test_a_photo_larger_than_a_body_of_text_may_be_is_taken(server):
    photo = file_of(picture(1600, 1400), compress_level=0)
    assert len(data_url(photo)) > 8 * 2**20
    messages = user(photo)
    messages[0]["content"][0]["image_url"]["detail"] = "low"
    assert 200 < chat(server, messages, n=2).usage.prompt_tokens < 300


def test_a_card_says_whether_the_model_sees(server, tiny_server):
    cards = [client_of(each).models.list().data[0] for each in (server, tiny_server)]
    assert [card.input_modalities for card in cards] == [["text", "image"], ["text"]]


@pytest.fixture(scope="module")
def smolvlm():
    with serve(SMOLVLM, "--dtype", "float32", "--kv_cache_size", "512Mi", name="smolvlm") as server:
        yield server


@pytest.fixture(scope="module")
def photos():
    """A pagoda and a flower, both of 640 x 427 pixels."""
    from sklearn.datasets import load_sample_images

    return [Path(name).read_bytes() for name in sorted(load_sample_images().filenames)]


def test_smolvlm_answers_as_transformers_does(smolvlm, photos):
    processor = AutoProcessor.from_pretrained(SMOLVLM, backend="pil")
    model = AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32)
    question, prompts = "What is in this picture? Answer in one sentence.", []
    for photo, words in zip(photos, (("tower", "building", "pagoda", "temple"), ("flower",)), strict=True):
        choice = chat(smolvlm, user(photo, question), 16, logprobs=True).choices[0]
        messages = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": question}]}]
        text = processor.apply_chat_template(messages, add_generation_prompt=True)
        inputs = processor(text=text, images=[Image.open(io.BytesIO(photo))], return_tensors="pt")
        output = model.generate(**inputs, max_new_tokens=16, return_dict_in_generate=True, output_logits=True)
        prompts.append(inputs["input_ids"][0].tolist())
        answer = processor.decode(output.sequences[0, len(prompts[-1]) :], skip_special_tokens=True)
        ours, theirs = [each.logprob for each in choice.logprobs.content], torch.cat(output.logits).log_softmax(-1)
        assert choice.message.content.strip() == answer.strip()
        assert ours == pytest.approx(theirs.amax(1).tolist()[: len(ours)], abs=2e-3)
        assert any(word in answer.lower() for word in words)
        tokens = httpx.post(f"{smolvlm.url}/tokenize", json={"messages": user(photo, question)}).json()["tokens"]
        assert tokens == prompts[-1]
    assert prompts[0] == prompts[1]

    before = smolvlm.metric(ENCODED)
    assert chat(smolvlm, user(photos[0], "Is it day or night?")).usage.prompt_tokens_details.cached_tokens > 800
    assert smolvlm.metric(ENCODED) == before == 2


def test_a_stream_flows_while_a_photo_is_encoded(smolvlm):
    story, before = [{"role": "user", "content": "Tell a story."}], smolvlm.metric(ENCODED)
    with ThreadPoolExecutor() as threads:
        looking = threads.submit(chat, smolvlm, user(picture(600, 100)), 1)
        wait_for(lambda: smolvlm.metric("vllm:num_requests_waiting"), "the photo to be queued")
        chunks = list(chat(smolvlm, story, 8, stream=True))
        assert (len(chunks) >= 8, smolvlm.metric(ENCODED)) == (True, before)
        assert looking.result().usage.completion_tokens == 1
