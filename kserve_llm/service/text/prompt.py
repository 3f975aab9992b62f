"""From a prompt to token ids. Nothing here changes the tokenizer, so any number of threads may share it."""

import contextlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jinja2

from kserve_llm.config import Config
from kserve_llm.errors import InvalidRequest, StartupError, excerpt
from kserve_llm.service.request import Chat, Prompt
from kserve_llm.service.text.detokenize import describe
from kserve_llm.service.text.formats.choose import choose_format
from kserve_llm.service.text.formats.plan import ReplyPlan, ToolPlan, plan_reply, plan_tools
from kserve_llm.service.text.messages import template_inputs
from kserve_llm.service.text.vocabulary import Vocabulary
from kserve_llm.storage.text import text_or_file
from kserve_llm.storage.tokenizer import read_tokenizer
from kserve_llm.types import ModelInfo

# As template variables these would replace the conversation, or the template with a client's own code.
_RESERVED = {
    *("messages", "conversation", "conversations", "tools", "chat_template", "tokenize", "tokenizer_kwargs", "self"),
    *("add_generation_prompt", "continue_final_message", "padding", "truncation", "max_length"),
}
_MAX_CHARACTERS_PER_TOKEN = 32  # on average, over a whole prompt


@dataclass(frozen=True, slots=True)
class Encoded:
    """A prompt's token ids, and for a chat what its reply may hold."""

    ids: list[int]
    text: str | None  # None where the prompt came as ids, or was truncated
    chat: Chat | None = None
    plan: ReplyPlan | None = None


def load_tokenizer(folder: str, config: Config) -> Any:
    return read_tokenizer(folder, config.trust_remote_code, config.source)


def _read_template(setting: str) -> str:
    """Any text is valid Jinja, so the wrong file would become every chat's prompt."""
    template = text_or_file(setting, "--chat_template")
    with contextlib.suppress(ValueError, KeyError, TypeError):
        template = json.loads(template)["chat_template"]  # chat_template.json, or tokenizer_config.json
    if not isinstance(template, str) or "messages" not in template:
        raise StartupError("--chat_template must be one Jinja template, which reads `messages`")
    return template


class Prompts:
    """Turns texts and chats into token ids, with one tokenizer and its chat template."""

    def __init__(self, tokenizer: Any, config: Config, info: ModelInfo) -> None:
        self.tokenizer, self._config, self._info = tokenizer, config, info
        self.vocabulary = Vocabulary(tokenizer, info.eos_token_ids)
        self._templates = tokenizer.chat_template
        if config.chat_template is not None:
            self._templates = _read_template(config.chat_template)
            try:
                self._apply(self._templates, [{"role": "user", "content": "a"}], None, {})
            except jinja2.TemplateSyntaxError as error:
                raise StartupError(f"--chat_template is not valid Jinja: line {error.lineno}: {error}") from None
            except Exception:  # a template may well refuse this conversation
                pass
        self.format = choose_format(self.template(with_tools=True), tokenizer, config.reply_format)

    def template(self, with_tools: bool = False) -> str | None:
        templates = self._templates
        if isinstance(templates, dict):
            templates = (with_tools and templates.get("tool_use")) or templates.get("default")
        return str(templates) if templates else None

    def encode(self, prompt: Prompt, add_special_tokens: bool | None, keep: int | None = None) -> Encoded:
        """With `keep`, only that many of the last tokens, a BOS counted among them."""
        if isinstance(prompt, Chat):
            template = self._template_for(prompt)
            plan = plan_tools(prompt, self.format)
            text = self._render(prompt, template, plan)
            plain = self.encode(text, bool(add_special_tokens), keep)
            return Encoded(plain.ids, plain.text, prompt, plan_reply(prompt, self.format, plan, text))
        ids = self._tokenize(prompt, add_special_tokens, keep) if isinstance(prompt, str) else self.checked(prompt)
        if keep is not None and len(ids) > keep:
            bos = ids[:1] if ids[0] == self.tokenizer.bos_token_id and keep > 1 else []
            return Encoded(bos + ids[len(bos) - keep :], None)
        return Encoded(ids, prompt if isinstance(prompt, str) else None)

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = False) -> str:
        tokens = describe(self.vocabulary, self.checked(ids))
        return "".join(token.text for token in tokens if not (skip_special_tokens and token.special))

    def spans(self, text: str, add_special_tokens: bool | None) -> list[tuple[int, int, int]]:
        """Each token's id, and the characters where it starts and stops."""
        if not self.tokenizer.is_fast:
            raise InvalidRequest("this model's tokenizer gives no offsets")
        self._check_size(text)
        special = self._adds_special(text, add_special_tokens)
        encoding = self.tokenizer(text, add_special_tokens=special, return_offsets_mapping=True, verbose=False)
        return [(token, *span) for token, span in zip(encoding["input_ids"], encoding["offset_mapping"], strict=True)]

    def _adds_special(self, text: str, asked: bool | None) -> bool:
        bos = self.tokenizer.bos_token
        return not (bos and text.startswith(bos)) if asked is None else asked

    def _check_size(self, text: str) -> None:
        """Tokenizing takes a hundred times a text's memory, so one that cannot fit is refused unread."""
        context = self._info.max_model_len
        if len(text) > (limit := max(context * _MAX_CHARACTERS_PER_TOKEN, 2**18)):
            message = f"must be at most {limit} characters and {context} tokens, got {len(text)} characters"
            raise InvalidRequest(message, field="prompt", code="context_length_exceeded")

    def _tokenize(self, text: str, add_special_tokens: bool | None, keep: int | None) -> list[int]:
        if keep is None:
            self._check_size(text)
        elif len(text) > (tail := (min(keep, self._info.max_model_len) + 64) * self.vocabulary.longest):
            bos = self.tokenizer.bos_token or ""
            # The tail has a margin, so that the cut cannot change the tokens that are kept.
            text = (bos if text.startswith(bos) else "") + text[-tail:]
        special = self._adds_special(text, add_special_tokens)
        return list(self.tokenizer.encode(text, add_special_tokens=special, verbose=False))

    def checked(self, ids: Sequence[int]) -> list[int]:
        size = self._info.vocab_size
        if (wrong := next((token for token in ids if not 0 <= token < size), None)) is not None:
            raise InvalidRequest(f"must hold token ids from 0 to {size - 1}, got {wrong}", field="prompt")
        return list(ids)

    def _template_for(self, chat: Chat) -> str:
        config = self._config
        if not 1 <= len(chat.messages) <= config.max_messages:
            message = f"must hold from 1 to {config.max_messages} (--max_messages), got {len(chat.messages)}"
            raise InvalidRequest(message, field="messages")
        if len(chat.tools) > config.max_tools:
            message = f"must hold at most {config.max_tools} (--max_tools), got {len(chat.tools)}"
            raise InvalidRequest(message, field="tools")
        if chat.continue_final_message and chat.add_generation_prompt:
            raise InvalidRequest("needs add_generation_prompt to be false", field="continue_final_message")
        for name in chat.template_kwargs:
            if name in _RESERVED or name.startswith("return_"):
                raise InvalidRequest(f"cannot set {excerpt(name)}", field="chat_template_kwargs")
        template = self.template(bool(chat.tools) and chat.tool_choice != "none")
        if template is None:
            raise InvalidRequest("this model has no chat template; start the server with --chat_template")
        return template

    def _render(self, chat: Chat, template: str, plan: ToolPlan | None) -> str:
        messages, tools = template_inputs(chat, template, self.format, plan)
        options = {
            "add_generation_prompt": chat.add_generation_prompt,
            "continue_final_message": chat.continue_final_message,
            **chat.template_kwargs,
        }
        try:
            return self._apply(template, messages, tools, options)
        except Exception as error:  # a template's own checks, or its surprise at a value
            message = f"were refused by the chat template: {excerpt(str(error), 300)}"
            raise InvalidRequest(message, field="messages") from None

    def _apply(self, template: str, messages: Any, tools: Any, options: dict[str, Any]) -> str:
        render = self.tokenizer.apply_chat_template
        return str(render(messages, tools=tools, chat_template=template, tokenize=False, **options))
