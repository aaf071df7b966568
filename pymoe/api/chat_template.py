"""A model's chat template, which turns messages into its prompt."""

import ctypes
import json
import os
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn

from pymoe.errors import InputError
from pymoe.native import libllama
from pymoe.native.libllama import lib

Messages = Sequence[Mapping[str, Any]]
# Tags that only mark the assistant's text, for training.
GENERATION_TAG = re.compile(r"(\{%-?\s*(?:end)?)generation(\s*-?%\})")


def refuse(reason: str) -> NoReturn:
    raise ValueError(reason)


def to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes for HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def special_text(vocabulary: Any, token: int) -> str:
    return libllama.text_of(lib.llama_vocab_get_text(vocabulary, token)) if token >= 0 else ""


def require_text(messages: Messages) -> None:
    if not isinstance(messages, Sequence) or not all(
        isinstance(message, Mapping) and all(isinstance(message.get(key), str) for key in ("role", "content"))
        for message in messages
    ):
        raise InputError('messages must be a list of dicts, each with text as its "role" and its "content"')


class ChatTemplate:
    def __init__(self, model: Any) -> None:
        vocabulary = lib.llama_model_get_vocab(model)
        self._source = libllama.text_of(lib.llama_model_chat_template(model, None)) or "chatml"
        self._bos = self._eos = ""
        if lib.llama_vocab_type(vocabulary) != lib.LLAMA_VOCAB_TYPE_NONE:
            self._bos = special_text(vocabulary, lib.llama_vocab_bos(vocabulary))
            self._eos = special_text(vocabulary, lib.llama_vocab_eos(vocabulary))
        self._added_bos = self._bos if lib.llama_vocab_get_add_bos(vocabulary) else ""

    def apply(self, messages: Messages) -> str:
        """Up to where the reply starts, and without the start token that the tokenizer will add."""
        require_text(messages)
        if "{" not in self._source:
            return self._apply_built_in(messages, f"there is no format called {self._source!r}")
        try:
            return self._render(messages)
        except Exception as error:  # a template is a program, and can raise anything
            prompt = self._apply_built_in(messages, str(error))
            libllama.logger.warning("the chat template failed, so llama.cpp's nearest format is used: %s", error)
            return prompt

    @cached_property
    def _compiled(self) -> Any:
        from jinja2.sandbox import ImmutableSandboxedEnvironment  # the template comes with a downloaded file

        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = to_json
        return environment.from_string(GENERATION_TAG.sub(r"\1with\2", self._source))

    def _render(self, messages: Messages) -> str:
        if "<|channel|>" not in self._source:  # as in llama-server, only gpt-oss has a developer
            messages = [{**each, "role": "system"} if each["role"] == "developer" else each for each in messages]
        now = datetime.now()
        prompt = self._compiled.render(
            messages=messages,
            add_generation_prompt=True,
            enable_thinking=True,
            bos_token=self._bos,
            eos_token=self._eos,
            raise_exception=refuse,
            strftime_now=now.strftime,
            datetime=now.strftime("%b %d %Y"),
            date_string=now.strftime("%d %b %Y"),
        )
        return prompt.removeprefix(self._added_bos)

    def _apply_built_in(self, messages: Messages, reason: str) -> str:
        """libllama recognises a template's family by its markers."""
        texts = [
            ctypes.create_string_buffer(message[key].encode(errors="replace"))
            for message in messages
            for key in ("role", "content")
        ]
        chat = (lib.llama_chat_message * len(messages))()
        for message, role, content in zip(chat, texts[::2], texts[1::2], strict=True):
            message.role, message.content = lib.String(role), lib.String(content)
        template = os.fsencode(self._source)
        size = lib.llama_chat_apply_template(template, chat, len(chat), True, None, 0)
        if size < 0:
            raise InputError(f"cannot apply the model's chat template: {reason}")
        out = ctypes.create_string_buffer(size + 1)
        lib.llama_chat_apply_template(template, chat, len(chat), True, out, len(out))
        return out.raw[:size].decode(errors="replace")
