import json
import math
import os
import re
import shutil
import subprocess
from dataclasses import replace

import httpx
import pytest

from tests.kubernetes.programs import nginx
from tests.support import scripted
from tests.support.images import data_url, picture, save_seeing_model
from tests.support.server import serve, wait_for

KEY = "open-sesame-0123456789"
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
QUIET += ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
MARKUP = "<img src=x onerror=alert(1)><script>alert(2)</script> it's $HOME 🦊"


def test_the_page_is_closed_to_other_hosts(tiny_server):
    response = httpx.get(f"{tiny_server.url}/playground")
    assert response.headers["content-type"] == "text/html; charset=utf-8"
    policy = dict(rule.split(" ", 1) for rule in response.headers["content-security-policy"].split("; "))
    assert (policy["default-src"], policy["connect-src"]) == ("'none'", "'self'")
    assert all(re.fullmatch(r"'sha256-\S+'", policy[name]) for name in ("script-src", "style-src"))
    assert "://" not in response.text


@pytest.fixture(scope="module")
def server(tiny_model, tmp_path_factory):
    import peft
    from transformers import AutoModelForCausalLM

    adapters = tmp_path_factory.mktemp("adapters")
    lora = peft.LoraConfig(r=4, target_modules=["v_proj"], init_lora_weights=False)
    peft.get_peft_model(AutoModelForCausalLM.from_pretrained(tiny_model), lora).save_pretrained(adapters / "pirate")
    flags = ["--kv_cache_size", "64Mi", "--adapter_dir", adapters, "--max_top_logprobs", 3]
    with serve(
        tiny_model, *flags, "--generation_defaults", '{"ignore_eos": true}', env={"KSERVE_LLM_API_KEYS": KEY}
    ) as each:
        yield each


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("chromium is not on the PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program, args=QUIET)


@pytest.fixture
def visit(browser):
    """Opens pages, and fails the test if one has a script error, a dialog or a breach of its policy."""
    faults, contexts = [], []

    def open_page(server, **options):
        contexts.append(browser.new_context(permissions=["clipboard-read", "clipboard-write"], **options))
        page = contexts[-1].new_page()
        page.set_default_timeout(120_000)
        page.on("pageerror", faults.append)
        page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
        page.on("console", lambda line: "Policy" in line.text and faults.append(line.text))
        page.goto(f"{server.url}/playground")
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert faults == []


def signed_in(page, key=KEY, max_tokens=12):
    page.locator(".error", has_text="needs an API key").wait_for()
    page.get_by_label("API key").fill(key)
    page.get_by_label("Temperature").fill("0")
    page.get_by_label("Max tokens").fill(str(max_tokens))
    page.locator("option").first.wait_for(state="attached")
    return page


@pytest.fixture
def page(visit, server):
    return signed_in(visit(server))


@pytest.fixture
def scripted_page(visit, scripted_server):
    return signed_in(visit(scripted_server), scripted.KEY, 200)


def bodies_sent(page):
    """A list that grows with each body that the page sends."""
    bodies = []
    page.on("request", lambda request: request.method == "POST" and bodies.append(json.loads(request.post_data)))
    return bodies


def focus_of(page):
    return page.evaluate("document.activeElement.id")


def paste(page, url):
    page.evaluate("navigator.clipboard.writeText('')")
    page.evaluate(
        """async (encoded) => {
            const blob = new Blob([Uint8Array.from(atob(encoded), (each) => each.charCodeAt(0))], {type: "image/png"});
            await navigator.clipboard.write([new ClipboardItem({"image/png": blob})]);
        }""",
        url.partition(",")[2],
    )
    page.get_by_label("Prompt").press("Control+V")


def send(page, text):
    page.get_by_label("Prompt").fill(text)
    page.get_by_label("Prompt").press("Enter")
    page.get_by_role("button", name="Send").wait_for()


def last_reply(page):
    return "".join(page.locator(".reply").last.locator(".token").all_text_contents())


def ask(server, path, **body):
    body |= {"temperature": 0, "max_tokens": 12}
    return httpx.post(server.url + path, json=body, headers={"Authorization": f"Bearer {KEY}"}).json()["choices"][0]


@pytest.mark.slow
def test_a_chat_of_two_turns_with_an_adapter(page, server):
    assert page.locator("option").all_text_contents() == ["tiny", "pirate (adapter)"]
    page.get_by_label("Model or adapter").select_option("pirate")
    page.get_by_label("System message").fill("say one")
    messages = [{"role": "system", "content": "say one"}]
    for text in ("hello", "the fox"):
        send(page, text)
        messages.append({"role": "user", "content": text})
        messages.append(ask(server, "/v1/chat/completions", model="pirate", messages=messages)["message"])
        assert last_reply(page) == messages[-1]["content"]
    assert re.match(r"12 tokens .*first after \d+ ms · cut", page.locator(".speed").last.text_content())


@pytest.mark.slow
def test_a_completion_is_shaded_and_shows_alternatives(page, server):
    page.get_by_role("button", name="Complete").click()
    page.get_by_label("JSON Schema").fill('{"type": "boolean"}')
    send(page, "the fox")
    expected = ask(server, "/v1/completions", prompt="the fox", logprobs=3, guided_json={"type": "boolean"})
    assert last_reply(page) == expected["text"]
    token = page.locator(".token").first
    assert token.evaluate("span => getComputedStyle(span).backgroundColor").startswith("rgba(255, 163, 46, 0.")
    token.hover()
    shown = page.locator("#alternatives span:last-child").all_text_contents()
    shares = sorted((100 * math.exp(value) for value in expected["logprobs"]["top_logprobs"][0].values()), reverse=True)
    assert [float(text.strip("<%")) for text in shown] == pytest.approx(shares, abs=0.11)


@pytest.mark.slow
def test_markup_stays_text_and_the_curl_command_runs(page):
    page.get_by_label("Max tokens").fill("200")
    page.get_by_label("JSON Schema").fill(json.dumps({"const": MARKUP}))
    send(page, MARKUP)
    assert (page.locator(".user").text_content(), json.loads(last_reply(page))) == (MARKUP, MARKUP)
    assert page.locator(".log img, .log script").count() == 0

    expected = last_reply(page)[:-1] + '!"'
    page.get_by_label("JSON Schema").fill(f'{{"const": {expected}}}')  # a setting changed since the request
    page.get_by_role("button", name="Copy as curl").click()
    assert "export API_KEY=" in page.locator("#curl-key:visible").text_content()
    command = wait_for(lambda: page.evaluate("navigator.clipboard.readText()"), "the clipboard")
    assert KEY not in command
    output = subprocess.run(["sh", "-c", command], env=os.environ | {"API_KEY": KEY}, capture_output=True, check=True)
    events = [json.loads(line[6:]) for line in output.stdout.splitlines() if line.startswith(b"data: {")]
    assert "".join(event["choices"][0]["delta"]["content"] for event in events) == expected
    keyless = subprocess.run(["sh", "-c", command], capture_output=True, text=True)
    assert "API_KEY: set it to your key" in keyless.stderr


@pytest.mark.slow
def test_stop_ends_the_servers_work(page, server):
    page.get_by_label("Max tokens").fill("2000")
    # Pressed from inside the page, since the tiny model could finish before a click arrived.
    page.evaluate("""() => new MutationObserver(
        () => document.querySelector('.token') && document.getElementById('stop').click()
    ).observe(document.getElementById('chat-log'), {childList: true, subtree: true})""")
    send(page, "hello")
    assert page.locator(".speed").text_content().endswith("stopped")
    assert focus_of(page) == "prompt"
    wait_for(lambda: server.metric('kserve_llm_finished_sequences_total{finish_reason="cancelled"'), "the cancelling")


@pytest.mark.slow
@pytest.mark.parametrize(("schema", "message"), [("{", "not valid JSON"), ('{"abc": "def"}', "abc")])
def test_an_error_is_shown_and_the_message_is_kept(page, schema, message):
    page.get_by_label("JSON Schema").fill(schema)
    send(page, "hello")
    assert message in page.locator(".error").text_content()
    assert page.get_by_label("Prompt").input_value() == "hello"


@pytest.mark.slow
def test_it_fits_a_phone_in_the_dark(visit, tiny_server):
    page = visit(
        tiny_server, viewport={"width": 320, "height": 640}, has_touch=True, is_mobile=True, color_scheme="dark"
    )
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(19, 21, 26)"
    assert not page.get_by_label("Seed").is_visible()
    page.get_by_role("button", name="Settings").tap()
    page.get_by_label("Seed").fill("1")
    page.get_by_role("button", name="Settings").tap()
    send(page, "a" * 200)
    page.locator(".token", has_text=re.compile(r"\w")).last.tap()
    for box in (page.locator(each).bounding_box() for each in ("#alternatives", "#send", ".user", "#settings")):
        assert 0 <= box["x"] <= box["x"] + box["width"] <= 312
    for _ in range(2):
        page.get_by_role("button", name="Settings").tap()
        widths = "[...document.querySelectorAll('html, aside, .log')].map((each) => each.scrollWidth)"
        assert max(page.evaluate(widths)) <= 320


@pytest.mark.slow
def test_the_keyboard_reaches_each_token(page):
    send(page, "hello")
    tokens = page.locator(".token")
    for key, token in (("Shift+Tab", tokens.first), ("ArrowRight", tokens.nth(1)), ("End", tokens.last)):
        page.keyboard.press(key)
        assert token.evaluate("span => span === document.activeElement")
        shown = page.locator("#alternatives:visible").text_content()
        page.keyboard.press("Escape")
        assert not page.locator("#alternatives").is_visible()
        token.hover()
        assert page.locator("#alternatives:visible").text_content() == shown


@pytest.mark.slow
@pytest.mark.parametrize("key", ["not-the-key", "ключ"])
def test_a_wrong_key_is_named(page, key):
    page.get_by_label("API key").fill(key)
    send(page, "hello")
    assert re.search("key is wrong.*settings", page.locator(".error").last.text_content())
    assert page.get_by_label("Prompt").input_value() == "hello"


@pytest.mark.slow
def test_behind_a_prefix_until_the_gateway_goes_down(visit, server, tmp_path):
    with nginx(tmp_path, f"location /team/llm/ {{ proxy_pass {server.url}/; }}") as gateway:
        wait_for(lambda: gateway.answers("/team/llm/v2/health/ready"), "the gateway")
        page = signed_in(visit(replace(gateway, url=f"{gateway.url}/team/llm")))
        send(page, "hello")
        expected = ask(server, "/v1/chat/completions", messages=[{"role": "user", "content": "hello"}])
        assert last_reply(page) == expected["message"]["content"]
    send(page, "the fox")
    assert "server cannot be reached" in page.locator(".error").text_content()
    assert page.get_by_label("Prompt").input_value() == "the fox"


@pytest.mark.slow
def test_the_chat_outlasts_a_completion(page):
    bodies = bodies_sent(page)
    send(page, "hello")
    said = last_reply(page)
    page.get_by_role("button", name="Complete").click()
    assert page.locator(".user:visible").count() == 0
    send(page, "the fox")
    page.get_by_role("button", name="Chat").click()
    assert page.locator(".user:visible").all_text_contents() == ["hello"]
    send(page, "again")
    assert [message["content"] for message in bodies[-1]["messages"]] == ["hello", said, "again"]


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["Chat", "Complete"])
def test_a_double_click_sends_once(page, mode):
    page.get_by_role("button", name=mode).click()
    send(page, "hello")  # from now on, the page knows how many alternatives it may ask for
    bodies = bodies_sent(page)
    page.get_by_label("Prompt").fill("the fox")
    page.get_by_role("button", name="Send").dblclick(delay=30)
    page.get_by_role("button", name="Send").wait_for()
    assert (len(bodies), focus_of(page)) == (1, "prompt")
    assert page.locator(".speed").last.text_content().endswith("cut at the token limit")


@pytest.mark.slow
def test_a_reply_that_says_nothing_is_no_turn(scripted_page):
    bodies, text = bodies_sent(scripted_page), scripted.script("")
    send(scripted_page, text)
    assert scripted_page.get_by_label("Prompt").input_value() == text
    send(scripted_page, scripted.script("Hello"))
    assert [message["role"] for message in bodies[-1]["messages"]] == ["user"]


@pytest.mark.slow
def test_large_integers_go_as_typed(page):
    bodies, number = bodies_sent(page), 1234567890123456789
    page.get_by_label("Seed").fill(str(number))
    page.get_by_label("JSON Schema").fill(json.dumps(schema := {"enum": [7], "maximum": number}))
    send(page, "hello")
    assert (bodies[-1]["seed"], bodies[-1]["response_format"]["json_schema"]["schema"]) == (number, schema)
    assert last_reply(page) == "7"


@pytest.mark.slow
def test_a_part_of_a_character_is_named(scripted_page):
    send(scripted_page, scripted.script("🦊"))
    scripted_page.locator(".token").first.hover()
    assert scripted_page.locator(".chosen span").first.text_content() == "part of 🦊"
    assert "bytes:" not in scripted_page.locator("#alternatives").text_content()


@pytest.mark.slow
def test_thinking_and_tool_calls_are_shown_and_answered(scripted_page):
    page, bodies = scripted_page, bodies_sent(scripted_page)
    parameters = {"type": "object", "properties": {"city": {"type": "string"}}}
    tool = {"type": "function", "function": {"name": "weather", "parameters": parameters}}
    page.get_by_label("Tools").fill(json.dumps([tool]))
    calls = "\n".join(scripted.call_text("weather", {"city": city}) for city in ("Oslo", "Rome"))
    send(page, scripted.script(f"<think>\nI should ask.\n</think>\n\n{calls}", "Pack a coat."))
    assert page.locator("summary").all_text_contents() == ["Thinking", "Tool call: weather", "Tool call: weather"]
    assert "".join(page.locator(".thinking .token").all_text_contents()).strip() == "I should ask."
    assert json.loads("".join(page.locator(".call").last.locator(".token").all_text_contents())) == {"city": "Rome"}
    assert page.get_by_label("Prompt").get_attribute("placeholder") == "The result of weather"
    for result in ("cold", "warm"):
        send(page, result)
    _, reply, *results = bodies[-1]["messages"]
    assert [(each["tool_call_id"], each["content"]) for each in results] == [
        (call["id"], result) for call, result in zip(reply["tool_calls"], ("cold", "warm"), strict=True)
    ]
    assert last_reply(page) == "Pack a coat."


@pytest.mark.slow
def test_a_pasted_image_goes_to_a_model_that_can_see_once_it_has_loaded(visit, page, tmp_path):
    url = data_url(picture())
    paste(page, url)
    assert page.locator(".error").text_content() == "This model cannot see images."
    save_seeing_model(tmp_path / "model", "qwen3_vl")
    env = {"KSERVE_LLM_API_KEYS": KEY, "MODEL_INIT_MODE": "async"}  # it loads once the link is there
    with serve(tmp_path / "link", "--kv_cache_size", "16Mi", env=env, wait=False) as server:
        wait_for(lambda: server.answers("/v2/health/live"), "the port")
        page = signed_in(visit(server))
        send(page, "hello")
        assert "loading" in page.locator(".error").text_content()
        paste(page, url)
        page.locator(".error", has_text="Paste the image again").wait_for()
        (tmp_path / "link").symlink_to(tmp_path / "model")
        wait_for(lambda: server.answers("/v2/health/ready"), "readiness", seconds=400)
        paste(page, url)
        page.locator("#pictures img[src]").wait_for()
        send(page, "hello")
        parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "hello"}]
        expected = ask(server, "/v1/chat/completions", messages=[{"role": "user", "content": parts}])
        assert last_reply(page) == expected["message"]["content"]
        assert (page.locator(".user img").count(), page.locator("#pictures img").count()) == (1, 0)
