"""llama-server's own handling of a request, in this process."""

import ctypes
import json
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

from pymoe.errors import InputError
from pymoe.native import libllama
from pymoe.native.server_library import call, library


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


class ChatFormat:
    """A model's chat template, as the server has analysed it."""

    def __init__(self, model: Any) -> None:
        self._model, self.handle = model, ctypes.c_void_p()
        self._abilities = call("chat_format_open", model, ctypes.byref(self.handle), failure=InputError)
        weakref.finalize(self, library().pymoe_chat_format_free, self.handle)

    def render(self, request: Mapping[str, Any]) -> dict[str, str]:
        """The prompt as `plain`, and as `marked`, in which the tokenizer takes quoted control tokens for text."""
        return call("chat_render", self._model, self.handle, as_json(request), failure=InputError)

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
