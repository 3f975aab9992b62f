"""In a tool loop, each prompt goes on from the last one and its reply, so that the cache holds nearly all of it."""

import json
import math

import httpx
import pytest

from kserve_llm.service.request import Message, Tool, ToolCall
from tests.service.text.test_templates import refuse, template
from tests.support.server import PLUGINS, serve
from tests.support.shared import shared_file
from tests.support.text.prompts import encode, prompts_for
from tests.support.tiny import save_tiny_model, tiny_tokenizer

SCHEMA = {"type": "object", "properties": {"line": {"type": "integer"}, "path": {"type": "string"}}}
READ = Tool("read", "Reads a line of a file", SCHEMA)
SYSTEM = "You help with code. " * 10
NINE = refuse("m.role == 'tool' and m.tool_call_id | length != 9")
OPEN = "{% if add_generation_prompt %}assistant:{% endif %}"
ARGUMENTS = "{{ call.function.arguments | tojson }}"
# For each format, a maker's template or a small one with its habits.
TEMPLATES = {
    "hermes": "qwen3",
    "llama3": "llama3_1",
    "qwen3_coder": "qwen3_5_think",
    "glm": "glm4moe",
    "deepseek_v3": "deepseekv3",
    "gemma4": "diffusion_gemma",
    "harmony": "gptoss",
    "prompted": "gemma3",
    "mistral": template(NINE, '[TOOL_CALLS][{{ (call.function | tojson)[:-1] }}, "id": "{{ call.id }}"}]') + OPEN,
    "mistral_v11": template(NINE, "[TOOL_CALLS]{{ call.function.name }}[ARGS]" + ARGUMENTS) + OPEN,
    "kimi_k2": template(
        call="<|tool_calls_section_begin|><|tool_call_begin|>{{ call.id }}<|tool_call_argument_begin|>"
        + ARGUMENTS
        + "<|tool_call_end|><|tool_calls_section_end|>"
    )
    + OPEN,
    "deepseek_v31": template(
        call="<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>{{ call.function.name }}<｜tool▁sep｜>"
        "{{ '' + call.function.arguments }}<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
        tools="",
    )
    + OPEN,
    "lfm2": template(call="", tools="<|tool_list_start|>{{ tools | tojson }}") + OPEN,
}


def check_loop(prompts):
    """Ten turns with thinking, text and a system message each, as coding agents send them."""
    messages, previous = [Message("system", SYSTEM), Message("user", "Find the bug.")], None
    for turn in range(11):
        ids = encode(prompts, messages, tools=[READ], effort="medium").ids
        if previous:
            cached = math.ceil(0.9 * len(previous))
            assert ids[:cached] == previous[:cached], turn
        call = ToolCall(f"call_{turn:024}", "read", f'{{"path":"a.py", "line":{turn}}}')
        messages += [
            Message("assistant", "I will look.", reasoning=f"Perhaps line {turn}. " * 10, tool_calls=[call]),
            Message("tool", f"x = '<think>{turn}</s>'\n" * 10, tool_call_id=call.id),
            Message("system", f"{10 - turn} turns are left."),
        ]
        previous = ids


@pytest.mark.parametrize("name", TEMPLATES)
def test_every_turn_starts_with_the_previous_prompt(name):
    source = TEMPLATES[name]
    prompts = prompts_for(source if "{" in source else shared_file(f"data/templates/{source}.jinja").read_text())
    assert prompts.format.name == name
    check_loop(prompts)


CHATML = (
    "{{ tools | tojson }}{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}{{ m.content }}"
    "{% for call in m.tool_calls %}<tool_call>\n{{ call.function | tojson }}\n</tool_call>{% endfor %}<|im_end|>"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@pytest.fixture(scope="module")
def fine_tune(tmp_path_factory):
    """A server whose tokenizer ends a turn with a token that the model's config does not name."""
    tokenizer = tiny_tokenizer()
    tokenizer.add_special_tokens({"eos_token": "<|im_end|>", "extra_special_tokens": ["<|im_start|>"]})
    tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    tokenizer.chat_template = CHATML
    folder = save_tiny_model(tmp_path_factory.mktemp("tuned"), vocab_size=len(tokenizer), max_position_embeddings=4096)
    tokenizer.save_pretrained(folder)
    with serve(folder, "--kv_cache_size", "16Mi", *PLUGINS) as server:
        yield server


def ask(server, text, **body):
    script = [{"name": "Script", "arguments": {"text": text}}]
    body |= {"logits_processors": script, "temperature": 0, "max_tokens": 200}
    return httpx.post(f"{server.url}/v1/chat/completions", json=body, timeout=60).raise_for_status().json()


@pytest.mark.parametrize("constraint", [{}, {"guided_regex": "[A-Za-z.]+"}])
def test_the_tokenizers_end_token_ends_a_reply(fine_tune, constraint):
    reply = ask(fine_tune, "Done.<|im_end|>More", messages=[{"role": "user", "content": "Hello"}], **constraint)
    assert (reply["choices"][0]["message"]["content"], reply["choices"][0]["finish_reason"]) == ("Done.", "stop")


def test_a_served_loop_reads_the_previous_prompt_and_reply_from_the_cache(fine_tune):
    tools = [{"type": "function", "function": {"name": "read", "parameters": SCHEMA}}]
    messages, computed = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": "Find the bug."}], 0
    for turn in range(10):
        call = f'<tool_call>\n{{"name": "read", "arguments": {{"path":"a.py", "line":{turn}}}}}\n</tool_call>'
        reply = ask(fine_tune, f"<think>\nLine {turn}?\n</think>\n\n{call}", messages=messages, tools=tools)
        usage, message = reply["usage"], reply["choices"][0]["message"]
        assert usage["prompt_tokens_details"]["cached_tokens"] >= computed - 16  # all but the last, unfilled block
        assert json.loads(message["tool_calls"][0]["function"]["arguments"]) == {"path": "a.py", "line": turn}
        messages += [message, {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": "<|im_end|>"}]
        computed = usage["total_tokens"]
