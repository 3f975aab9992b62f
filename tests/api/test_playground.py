import json
import math
import os
import re
import shutil
import subprocess

import httpx
import pytest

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


@pytest.fixture
def page(visit, server):
    page = visit(server)
    page.locator(".error", has_text="key").wait_for()
    page.get_by_label("API key").fill(KEY)
    page.get_by_label("Temperature").fill("0")
    page.get_by_label("Max tokens").fill("12")
    page.locator("option").first.wait_for(state="attached")
    return page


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
    assert page.locator("#log img, #log script").count() == 0

    page.get_by_role("button", name="Copy as curl").click()
    command = wait_for(lambda: page.evaluate("navigator.clipboard.readText()"), "the clipboard")
    assert KEY not in command
    output = subprocess.run(["sh", "-c", command], env=os.environ | {"API_KEY": KEY}, capture_output=True, check=True)
    events = [json.loads(line[6:]) for line in output.stdout.splitlines() if line.startswith(b"data: {")]
    assert "".join(event["choices"][0]["delta"]["content"] for event in events) == last_reply(page)


@pytest.mark.slow
def test_stop_ends_the_servers_work(page, server):
    page.get_by_label("Max tokens").fill("2000")
    # Pressed from inside the page, since the tiny model could finish before a click arrived.
    page.evaluate("""() => new MutationObserver(
        () => document.querySelector('.token') && document.getElementById('stop').click()
    ).observe(document.getElementById('log'), {childList: true, subtree: true})""")
    send(page, "hello")
    assert page.locator(".speed").text_content().endswith("stopped")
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
        tiny_server, viewport={"width": 360, "height": 640}, has_touch=True, is_mobile=True, color_scheme="dark"
    )
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(19, 21, 26)"
    assert not page.get_by_label("Seed").is_visible()
    page.get_by_role("button", name="Settings").tap()
    page.get_by_label("Seed").fill("1")
    page.get_by_role("button", name="Settings").tap()
    send(page, "a" * 200)
    page.locator(".token", has_text=re.compile(r"\w")).last.tap()
    for box in (page.locator(each).bounding_box() for each in ("#alternatives", "#send", ".user", "#settings")):
        assert 0 <= box["x"] <= box["x"] + box["width"] <= 352
