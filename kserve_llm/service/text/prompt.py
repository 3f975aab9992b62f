"""From a prompt to token ids. Nothing here changes the tokenizer, so any number of threads may share it."""

import contextlib
import functools
import json
import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jinja2

from kserve_llm.config import Config
from kserve_llm.errors import InvalidRequest, StartupError, excerpt
from kserve_llm.service.images.placing import ExpandedPrompt, ReadImage
from kserve_llm.service.request import Chat, Prompt
from kserve_llm.service.text.control import ESCAPE, ControlTokens, find_control_tokens, unescape
from kserve_llm.service.text.detokenize import describe
from kserve_llm.service.text.formats.base import ReplyFormat
from kserve_llm.service.text.formats.choose import choose_format
from kserve_llm.service.text.formats.plan import ReplyPlan, plan_reply, plan_tools
from kserve_llm.service.text.template import ChatTemplate
from kserve_llm.service.text.vocabulary import Vocabulary
from kserve_llm.storage.text import text_or_file
from kserve_llm.storage.tokenizer import read_tokenizer
from kserve_llm.types import Forecast, Image, ModelInfo

logger = logging.getLogger(__name__)
_UNMEANT = re.compile(r"[^\S\n]+$|(?<=\n)\n+\Z|\A```\w*", re.MULTILINE)  # what editing and pasting leave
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
    token_types: Sequence[int] = ()  # these two are as in `Job`
    unpooled: int = 0
    images: tuple[Image, ...] = ()


def load_tokenizer(folder: str, config: Config) -> Any:
    return read_tokenizer(folder, config.trust_remote_code, config.shown_source)


def _read_template(setting: str) -> str:
    """Any text is valid Jinja, so the wrong file would become every chat's prompt."""
    template = text_or_file(setting, "--chat_template")
    with contextlib.suppress(ValueError, KeyError, TypeError):
        template = json.loads(template)["chat_template"]  # chat_template.json, or tokenizer_config.json
    if not isinstance(template, str) or "messages" not in template:
        raise StartupError("--chat_template must be one Jinja template, which reads `messages`")
    return template


class Prompts:
    """All that belongs to one tokenizer: its vocabulary, end tokens, chat template and reply format."""

    def __init__(
        self, tokenizer: Any, config: Config, info: ModelInfo | Forecast, vocabulary: Vocabulary | None = None
    ) -> None:
        self.tokenizer, self._config, self._info = tokenizer, config, info
        own_end = tokenizer.eos_token_id
        self.eos_token_ids = info.eos_token_ids | ({own_end} if own_end in range(info.vocab_size) else set())
        self.vocabulary = vocabulary or Vocabulary(tokenizer, self.eos_token_ids)
        self._sources = tokenizer.chat_template
        if config.chat_template is not None:
            self._sources = _read_template(config.chat_template)
            try:
                self._check_template(self._sources)
            except jinja2.TemplateSyntaxError as error:
                raise StartupError(f"--chat_template is not valid Jinja: line {error.lineno}: {error}") from None
            except Exception:  # a template may well refuse this conversation
                pass
        sources = {with_tools: self.template(with_tools) for with_tools in (False, True)}
        formats = {source: self._choose_format(source) for source in {*sources.values()}}
        self.format = formats[sources[True]]
        self._templates = {
            with_tools: ChatTemplate(functools.partial(self._apply, source), source, formats[source], with_tools)
            for with_tools, source in sources.items()
            if source
        }
        self._controls = self._control_tokens()

    def _check_template(self, source: str) -> None:
        """Jinja keeps white space, and a model may need it, so what looks stray gets a warning and stays."""
        chat, options = [{"role": "user", "content": "a"}], {"add_generation_prompt": True}
        prompt = self._apply(source, chat, None, options)
        for found in _UNMEANT.finditer(source):
            if self._apply(source[: found.start()] + source[found.end() :], chat, None, options) != prompt:
                line = source.count("\n", 0, found.start()) + 1
                logger.warning("--chat_template has %r in line %d, which becomes part of the prompt", found[0], line)
                return

    def _choose_format(self, source: str | None) -> ReplyFormat:
        render = functools.partial(self._apply, source or "", options={})
        return choose_format(source, self.tokenizer, self._config.reply_format, render)

    def _control_tokens(self) -> ControlTokens:
        templates = self._templates.values()
        markup = "".join(template.markup for template in templates)
        tokens = find_control_tokens(self.tokenizer, self.vocabulary.special, markup)
        turns = [*(template.turns for template in templates), *(tokens.get(end, "") for end in self.eos_token_ids)]
        return ControlTokens(self.tokenizer, {} if self._config.allow_control_tokens else tokens, "".join(turns))

    def template(self, with_tools: bool = False) -> str | None:
        sources = self._sources
        if isinstance(sources, dict):
            sources = (with_tools and sources.get("tool_use")) or sources.get("default")
        return str(sources) if sources else None

    def encode(
        self, prompt: Prompt, add_special_tokens: bool | None, keep: int | None = None, images: Sequence[ReadImage] = ()
    ) -> Encoded:
        """With `keep`, only that many of the last tokens, a BOS counted among them. `images` are those it marks."""
        if isinstance(prompt, Chat):
            template = self._template_for(prompt)
            tools = plan_tools(prompt, template.format)
            text = template.render(prompt, tools, self._controls)
            if images:
                encoded = self._with_images(ExpandedPrompt(prompt, text, images), bool(add_special_tokens), keep)
            else:
                encoded = self.encode(text, bool(add_special_tokens), keep)
            return replace(encoded, chat=prompt, plan=plan_reply(prompt, template.format, tools, text))
        if images and isinstance(prompt, str):
            return self._with_images(ExpandedPrompt(prompt, prompt, images), add_special_tokens, keep)
        ids = self._tokenize(prompt, add_special_tokens, keep) if isinstance(prompt, str) else self.checked(prompt)
        if keep is not None and len(ids) > keep:
            bos = ids[:1] if ids[0] == self.tokenizer.bos_token_id and keep > 1 else []
            return Encoded(bos + ids[len(bos) - keep :], None)
        return Encoded(ids, unescape(prompt) if isinstance(prompt, str) else None)

    def _with_images(self, prompt: ExpandedPrompt, add_special_tokens: bool | None, keep: int | None) -> Encoded:
        encoded = self.encode(prompt.text, add_special_tokens, keep)
        return replace(encoded, images=prompt.place(encoded.ids, self.tokenizer))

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
        return not (self._config.disable_special_tokens or (bos and text.startswith(bos))) if asked is None else asked

    def _check_size(self, text: str) -> None:
        """Tokenizing takes a hundred times a text's memory, so one that cannot fit is refused unread."""
        context = self._info.max_model_len
        if len(text) > (limit := max(context * _MAX_CHARACTERS_PER_TOKEN, 2**18)):
            message = f"must be at most {limit} characters and {context} tokens, got {len(text)} characters"
            raise InvalidRequest(message, field="prompt", code="context_length_exceeded")

    def _tokenize(self, text: str, add_special_tokens: bool | None, keep: int | None) -> list[int]:
        if keep is None:
            self._check_size(text)
        elif len(text) > (tail := (min(keep, self._info.max_model_len) + 64) * (self.vocabulary.longest + len(ESCAPE))):
            bos = self.tokenizer.bos_token or ""
            # The tail has a margin, so that the cut cannot change the tokens that are kept.
            text = (bos if text.startswith(bos) else "") + text[-tail:]
        return self._controls.encode(text, self._adds_special(text, add_special_tokens))

    def checked(self, ids: Sequence[int]) -> list[int]:
        size = self._info.vocab_size
        if (wrong := next((token for token in ids if not 0 <= token < size), None)) is not None:
            raise InvalidRequest(f"must hold token ids from 0 to {size - 1}, got {wrong}", field="prompt")
        return list(ids)

    def _template_for(self, chat: Chat) -> ChatTemplate:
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
        template = self._templates.get(bool(chat.tools) and chat.tool_choice != "none")
        if template is None:
            raise InvalidRequest("this model has no chat template; start the server with --chat_template")
        return template

    def _apply(self, template: str, messages: Any, tools: Any, options: Mapping[str, Any]) -> str:
        render = self.tokenizer.apply_chat_template
        return str(render(messages, tools=tools, chat_template=template, tokenize=False, **options))
