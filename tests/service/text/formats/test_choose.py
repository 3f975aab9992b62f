"""Which format a template gets, and that the calls which it writes are the ones that the format admits."""

import pytest

from kserve_llm.errors import StartupError
from kserve_llm.service.request import Chat, Token
from kserve_llm.service.text.formats.choose import choose_format
from kserve_llm.service.text.formats.plan import ReplyPlan, plan_tools
from kserve_llm.service.text.formats.response_template import TemplateReader
from tests.support.shared import shared_file
from tests.support.text.formats import Read, admits_what_the_template_writes, read, tool
from tests.support.tiny import CHAT_TEMPLATE, tiny_tokenizer

TOOLS = [tool("clock", ["city"], city="string", hours="integer")]
RESPONSE_TEMPLATE = {
    "start_anchor": "<|assistant|>",
    "fields": {
        "thinking": {"open": "<mull>", "close": "</mull>", "content": "text"},
        "tool_calls": {
            "open_pattern": r"<run (?P<name>\w+)>",
            "close": "</run>",
            "repeats": True,
            "content": "json",
            "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
        },
        "content": {"content": "text"},
    },
}


def with_calls(call):
    each = "{% for call in m.tool_calls %}{% set f = call.function %}" + call + "{% endfor %}"
    return "{{ tools | tojson }}{% for m in messages %}{{ m.content }}" + each + "{% endfor %}"


FOREIGN = with_calls("<run {{ f.name }}>{{ f.arguments | tojson }}</run>")


@pytest.mark.parametrize(
    ("file", "name", "thinks"),
    [
        ("qwen3", "hermes", True),
        ("qwen3_5_think", "qwen3_coder", True),
        ("glm4moe", "glm", True),
        ("llama3_1", "llama3", False),
        ("deepseekv3", "deepseek_v3", True),
        ("diffusion_gemma", "gemma4", True),
        ("gptoss", "harmony", True),
        ("gemma3", "prompted", False),
        ("idefics3", "prompted", False),
    ],
)
def test_real_templates(format_kits, file, name, thinks):
    template = shared_file(f"data/templates/{file}.jinja").read_text()
    found = choose_format(template, tiny_tokenizer())
    assert (found.name, found.thinking is not None) == (name, thinks)
    if name != "prompted":
        admits_what_the_template_writes(format_kits["special"], template, name)


@pytest.mark.parametrize(
    ("template", "name"),
    [
        (None, "prompted"),
        (CHAT_TEMPLATE, "prompted"),
        ("{# tools #}" + CHAT_TEMPLATE, "prompted"),
        (FOREIGN, "unknown"),
        (with_calls("<tool_call>{{ f.name }}({{ f.arguments }})</tool_call>"), "unknown"),
        (with_calls("{# ipython #}<tool_calls>{{ f | tojson }}</tool_calls>"), "unknown"),  # as MiniMax-M1's
        (with_calls("{# ipython #}{{ f | tojson }}<|eot_id|>"), "llama3"),
        (with_calls("<tool_call>{{ f | tojson }}</tool_call>"), "hermes"),
        (with_calls("[TOOL_CALLS] [{{ f | tojson }}]"), "mistral"),
        (with_calls("[TOOL_CALLS]{{ f.name }}[CALL_ID]{{ call.id }}[ARGS]{{ f.arguments | tojson }}"), "mistral_v11"),
        (with_calls("<|tool_call_begin|>{{ call.id }}<|tool_call_argument_begin|>{{ f.arguments }}"), "kimi_k2"),
        ("List of tools: [{{ tools }}]" + CHAT_TEMPLATE, "lfm2"),
    ],
)
def test_a_format_is_told_by_what_its_template_writes(template, name):
    assert choose_format(template, tiny_tokenizer()).name == name


def test_the_tokenizer_tells_of_thinking_and_the_flag_overrides_the_template():
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["[THINK]", "[/THINK]"], special_tokens=True)
    assert choose_format(FOREIGN, tokenizer, "mistral_v11").summary == "mistral_v11, thinking in [THINK]"
    with pytest.raises(StartupError, match="--reply_format must be auto or one of harmony, "):
        choose_format(FOREIGN, tokenizer, "qwen")


def test_an_unknown_format_is_announced_and_only_demanded_calls_are_enforced(caplog):
    found = choose_format(FOREIGN, tiny_tokenizer())
    assert "not known" in caplog.text
    assert "passed on as text" in found.summary
    assert plan_tools(Chat(messages=[], tools=TOOLS), found).syntax is None
    for choice in ("required", TOOLS[0]):
        assert plan_tools(Chat(messages=[], tools=TOOLS, tool_choice=choice), found).prompted


@pytest.mark.parametrize(
    ("prompt", "text", "expected"),
    [
        (
            "",
            '<mull>Hmm.</mull>On it.<run clock>{"city": "Oslo"}</run>',
            ("On it.", "Hmm.", [("clock", '{"city": "Oslo"}')]),
        ),
        ("<mull>", "Hmm.</mull>\nFour.", Read("Four.", "Hmm.")),
        ("", '<run other>{"a": 1}</run>', Read('{"a": 1}')),
    ],
)
def test_a_response_template_parses_what_no_row_does(prompt, text, expected):
    tokenizer = tiny_tokenizer()
    tokenizer.response_template = RESPONSE_TEMPLATE
    found = choose_format(FOREIGN, tokenizer)
    assert (found.name, found.thinking.close) == ("response_template", "</mull>")
    assert choose_format(with_calls("<tool_call>{{ f | tojson }}"), tokenizer).response_template is None
    plan = ReplyPlan(found, tools=plan_tools(Chat(messages=[], tools=TOOLS), found), prompt=f"<|assistant|>{prompt}")
    for pieces in ([text], text):
        assert read(TemplateReader(plan), [Token(9, piece, None, False, b"") for piece in pieces]) == expected
    cut = TemplateReader(plan).read(Token(9, '</mull><run clock>{"city', None, False, b""), shown=True, last=True)
    assert cut.content.count('{"city') == 1
    broken = read(TemplateReader(plan), [Token(9, piece, None, False, b"") for piece in "</mull><run clock>{no</run>."])
    assert ("{no" in broken.content, broken.calls) == (True, [])
