"""Each family's reply format, as a row of data. `base.py` explains the patterns."""

from dataclasses import replace

from kserve_llm.service.text.formats.base import CallSyntax, Notation, ReplyFormat, Thinking

JSON = Notation("json", "{~", (('"', '": '),), ", ", "~}")
_PYTHON_DICT = Notation("python", "{~", (('"', '": '), ("'", "': ")), ", ", "~}", python_words=True)
_PYTHON = Notation("python", "", (("", "="), ('"', '"=')), ", ", "~)", python_words=True, nested=_PYTHON_DICT)
_GEMMA_QUOTE = '<|"|>'
_GEMMA_DICT = Notation(
    "quoted",
    "{~",
    (("", ":~"), (_GEMMA_QUOTE, f"{_GEMMA_QUOTE}:~")),
    ",~",
    "~}",
    quotes=((_GEMMA_QUOTE, _GEMMA_QUOTE),),
    python_words=True,
)
_GEMMA = replace(_GEMMA_DICT, open="", nested=_GEMMA_DICT)
_QWEN_TAGS = Notation(
    "tagged",
    "",
    (("\n<parameter=", ">"),),
    "",
    "",
    quotes=(("\n", "\n</parameter>"), ("", "~</parameter>")),
    python_words=True,
    nested=JSON,
)
_GLM_TAGS = Notation(
    "tagged", "", (("\n<arg_key>", "</arg_key>\n"),), "", "", quotes=(("<arg_value>", "</arg_value>"),), nested=JSON
)

THINK = Thinking("<think>", "</think>")
MISTRAL_THINK = Thinking("[THINK]", "[/THINK]", lead="")

_HERMES = CallSyntax(
    opener="<tool_call>",
    before_name=('\n{~"name": "',),
    after_name=('", "arguments": ',),
    arguments=JSON,
    close=("~}\n</tool_call>",),
    again="\n<tool_call>",
)
# The calls that the server asks for in the prompt, of a model that has no way of its own.
PROMPTED = replace(_HERMES, exact=True)

# The first row that fits a template is its format.
_ROWS = [
    ReplyFormat(
        name="harmony",
        sign=r"<\|channel\|>analysis",
        thinking=Thinking("<|channel|>analysis<|message|>", "<|end|><|start|>assistant", lead=""),
        answer=(
            "<|channel|>final<|message|>",
            "<|channel|>final <|constrain|>json<|message|>",
            "<|channel|>final <|constrain|>JSON<|message|>",
            "<|channel|>commentary<|message|>",
        ),
        calls=CallSyntax(
            opener="",
            before_name=("<|channel|>commentary to=functions.", "<|channel|>analysis to=functions.", " to=functions."),
            after_name=tuple(
                f"{channel}{kind}<|message|>~"
                for channel in ("", "~<|channel|>commentary", "~<|channel|>analysis")
                for kind in (" <|constrain|>json", "${space}json", "")
            ),
            arguments=JSON,
            again=None,
        ),
    ),
    ReplyFormat(
        name="gemma4",
        sign=r"<\|tool_call>",
        thinking=Thinking("<|channel>thought", "<channel|>"),
        calls=CallSyntax(
            opener="<|tool_call>",
            before_name=("call:",),
            after_name=("{~",),
            arguments=_GEMMA,
            close=("<tool_call|>",),
            again="~<|tool_call>",
        ),
    ),
    ReplyFormat(
        name="kimi_k2",
        sign=r"<\|tool_call_argument_begin\|>",
        calls=CallSyntax(
            opener="<|tool_calls_section_begin|>",
            before_name=("~<|tool_call_begin|>~functions.",),
            after_name=(":${index}~<|tool_call_argument_begin|>~",),
            arguments=JSON,
            close=("~<|tool_call_end|>",),
            again="",
            end="~<|tool_calls_section_end|>",
        ),
    ),
    ReplyFormat(
        name="deepseek_v3",
        sign=r"(?s)<｜tool▁sep｜>.*```json",
        calls=CallSyntax(
            opener="<｜tool▁calls▁begin｜>",
            before_name=("~<｜tool▁call▁begin｜>function<｜tool▁sep｜>",),
            after_name=("\n```json\n",),
            arguments=JSON,
            close=("\n```~<｜tool▁call▁end｜>",),
            again="\n",
            end="~<｜tool▁calls▁end｜>",
        ),
    ),
    ReplyFormat(
        name="deepseek_v31",
        sign=r"<｜tool▁sep｜>",
        calls=CallSyntax(
            opener="<｜tool▁calls▁begin｜>",
            before_name=("~<｜tool▁call▁begin｜>",),
            after_name=("<｜tool▁sep｜>~",),
            arguments=JSON,
            close=("~<｜tool▁call▁end｜>",),
            again="",
            end="~<｜tool▁calls▁end｜>",
        ),
    ),
    ReplyFormat(
        name="lfm2",
        sign=r"<\|tool_call_start\|>|<\|tool_list_start\|>|List of tools: \[",
        calls=CallSyntax(
            opener="<|tool_call_start|>",
            section="~[~",
            after_name=("(~",),
            arguments=_PYTHON,
            again=", ",
            end="~]~<|tool_call_end|>",
        ),
    ),
    ReplyFormat(
        name="mistral_v11",
        sign=r"\[ARGS\]",
        calls=CallSyntax(
            opener="[TOOL_CALLS]",
            after_name=("[ARGS]~", "[CALL_ID]${id}[ARGS]~"),
            arguments=JSON,
            again="~[TOOL_CALLS]",
        ),
    ),
    ReplyFormat(
        name="mistral",
        sign=r"\[TOOL_CALLS\]",
        calls=CallSyntax(
            opener="[TOOL_CALLS]",
            section="~[~",
            before_name=('{~"name": "',),
            after_name=('", "arguments": ',),
            arguments=JSON,
            close=("~}", ', "id": "${id}"~}'),
            again=", ",
            end="~]",
        ),
    ),
    ReplyFormat(
        name="qwen3_coder",
        sign=r"<parameter=",
        calls=CallSyntax(
            opener="<tool_call>",
            before_name=("\n<function=",),
            after_name=(">",),
            arguments=_QWEN_TAGS,
            close=("\n</function>\n</tool_call>",),
            again="\n<tool_call>",
        ),
    ),
    ReplyFormat(
        name="glm",
        sign=r"<arg_key>",
        calls=CallSyntax(opener="<tool_call>", arguments=_GLM_TAGS, close=("\n</tool_call>",), again="\n<tool_call>"),
    ),
    ReplyFormat(name="hermes", sign=r"<tool_call>", calls=_HERMES),
    ReplyFormat(
        name="llama3",
        sign=r"(?s)ipython.*<\|eot_id\|>",
        calls=CallSyntax(
            opener="<|python_tag|>",
            before_name=('{~"name": "', '{~"type": "function", "name": "'),
            after_name=('", "parameters": ', '", "arguments": '),
            arguments=JSON,
            close=("~}",),
            again="; ",
            bare=True,
        ),
    ),
    ReplyFormat(name="prompted", calls=PROMPTED),  # the template has no tools
    ReplyFormat(name="unknown", calls=None),  # it has tools, and writes calls in a way that is not above
]
FORMATS = {row.name: row for row in _ROWS}
