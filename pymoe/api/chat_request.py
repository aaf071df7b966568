"""`Model.chat`'s arguments, checked, as the body of a request to llama-server."""

from collections.abc import Mapping, Sequence
from typing import Any

from pymoe.errors import InputError

Messages = Sequence[Mapping[str, Any]]
KINDS: dict[str, tuple[Any, str]] = {
    "tools": (list | tuple, "a list"),
    "tool_choice": (str | Mapping, '"auto", "required", "none" or a dict that names a function'),
    "parallel_tool_calls": (bool, "True or False"),
    "response_format": (Mapping, 'a dict, such as {"type": "json_object"}'),
    "reasoning_effort": (str, 'a word, such as "low" or "none"'),
    "chat_template_kwargs": (Mapping, "a dict"),
}
FORMATS = ("text", "json_object", "json_schema")


def has_wordless_call(messages: Messages) -> bool:
    return isinstance(messages, Sequence) and any(
        isinstance(each, Mapping) and each.get("tool_calls") and each.get("content") is None for each in messages
    )


def require_messages(messages: Messages) -> None:
    if not isinstance(messages, Sequence) or not all(
        isinstance(each, Mapping) and isinstance(each.get("role"), str) for each in messages
    ):
        raise InputError('messages must be a list of dicts, each with a "role"')
    if not messages:
        raise InputError("there are no messages")


def require_text(messages: Messages) -> None:
    if not isinstance(messages, Sequence) or not all(
        isinstance(message, Mapping) and all(isinstance(message.get(key), str) for key in ("role", "content"))
        for message in messages
    ):
        raise InputError('messages must be a list of dicts, each with text as its "role" and its "content"')


def require_tools(tools: Sequence[Any]) -> None:
    for number, tool in enumerate(tools):
        function = tool.get("function") if isinstance(tool, Mapping) and tool.get("type") == "function" else None
        if not (isinstance(function, Mapping) and function.get("name") and isinstance(function["name"], str)):
            raise InputError(f'tools[{number}] must be {{"type": "function", "function": {{"name": ..., ...}}}}')


def chat_body(messages: Messages, options: Mapping[str, Any]) -> dict[str, Any]:
    """The server would refuse most of this too, in the terms of JSON."""
    require_messages(messages)
    for name, value in options.items():
        if not isinstance(value, KINDS[name][0]):
            raise InputError(f"{name} must be {KINDS[name][1]}, not {value!r}")
    require_tools(options.get("tools", ()))
    if options.get("tool_choice", "auto") not in ("auto", "none") and not options.get("tools"):
        raise InputError(f"tool_choice={options['tool_choice']!r} needs tools")
    if options.get("response_format", {"type": "text"}).get("type") not in FORMATS:
        raise InputError(f'response_format needs a "type", one of {", ".join(FORMATS)}')
    return {"messages": messages, **options}
