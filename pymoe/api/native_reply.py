"""llama-server's own handling of a request, in this process: moe/bind/chat/exports.cpp."""

import ctypes
import json
import weakref
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

from pymoe import programs, system
from pymoe.errors import Error, InputError
from pymoe.native import libllama


@cache
def library() -> ctypes.CDLL:
    """On first use, which plain generation never comes to."""
    return ctypes.CDLL(str(programs.path(system.library_file("llama-server-impl"))))


def call(name: str, *arguments: object, failure: type[Error] = Error) -> dict[str, Any]:
    function, error = getattr(library(), f"pymoe_{name}"), library().pymoe_reply_error
    function.restype = error.restype = ctypes.c_char_p
    if (result := function(*arguments)) is None:
        raise failure(error().decode(errors="replace").strip())
    return json.loads(result.decode(errors="replace"))


def as_json(request: Mapping[str, Any]) -> bytes:
    def plain(value: object) -> object:
        if isinstance(value, Mapping):
            return dict(value)
        if isinstance(value, Sequence) and not isinstance(value, bytes):
            return list(value)
        raise TypeError(f"a {type(value).__name__} is not JSON")

    parts = []
    for name, value in request.items():
        try:
            parts.append(f'"{name}": {json.dumps(value, ensure_ascii=False, allow_nan=False, default=plain)}')
        except (TypeError, ValueError, RecursionError) as error:
            raise InputError(f"{name} must hold only what JSON can: {error}") from None
    return f"{{{', '.join(parts)}}}".encode(errors="replace")


def quoted(model: Any, messages: Sequence[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
    """Marks the control tokens in all but the model's own messages, so that the tokenizer takes them as text."""
    texts = call("quote_texts", model, as_json({"texts": [each["content"] for each in messages]}))["texts"]
    return [
        each if each["role"] == "assistant" else {**each, "content": text}
        for each, text in zip(messages, texts, strict=True)
    ]


class ChatFormat:
    """A model's chat template, as the server has analysed it."""

    def __init__(self, model: Any) -> None:
        self.handle = ctypes.c_void_p()
        self._abilities = call("chat_format_open", model, ctypes.byref(self.handle), failure=InputError)
        weakref.finalize(self, library().pymoe_chat_format_free, self.handle)

    def require_tools(self) -> None:
        if self._abilities["supports_tool_calls"]:
            return
        if not self._abilities["supports_tools"]:
            raise InputError("this model's chat template takes no tools")
        libllama.logger.warning("this model's chat template has no form for tool calls, so they come back as text")


class NativeReply:
    """Without a format it only samples. The model must be open during every call."""

    def __init__(self, model: Any, request: Mapping[str, Any], chat_format: ChatFormat | None = None) -> None:
        self._handle = ctypes.c_void_p()
        arguments = (model, chat_format and chat_format.handle, as_json(request), ctypes.byref(self._handle))
        self.prompt: str = call("reply_open", *arguments, failure=InputError)["prompt"]
        weakref.finalize(self, library().pymoe_reply_free, self._handle)

    def accept_prompt(self, tokens: Sequence[int]) -> None:
        call("reply_accept_prompt", self._handle, json.dumps(list(map(int, tokens))).encode())

    def pick(self, context: Any) -> int:
        return call("reply_sample", self._handle, context)["token"]

    def add(self, token: int) -> dict[str, Any]:
        """The message so far."""
        return call("reply_add", self._handle, ctypes.c_int32(token))

    def finish(self) -> dict[str, Any]:
        return call("reply_finish", self._handle)
