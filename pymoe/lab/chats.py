"""Chat files: one user turn a line, or JSON turns or messages, as a list or one a line."""

import json
import re
from pathlib import Path
from typing import Any

from pymoe.errors import InputError
from pymoe.system.files import read_text

ROLES = ("user", "assistant", "system", "developer", "tool")
# Other quotes are not JSON, but are meant as it. "[INST] Hi" and "[1] Hi" are turns.
STARTS_AS_JSON = re.compile(r"""\[\s*([\[\]{"'\u201c\u2018]|$)|\{\s*["'\u201c\u2018]""")


def read_chat(path: Path) -> list[dict[str, str]]:
    """Messages with a role and a content. Empty ones are left out."""
    text = read_text(path)
    if path.suffix.lower() in (".json", ".jsonl") or STARTS_AS_JSON.match(text.strip()):
        turns = parse_turns(path, text)
    else:
        turns = [line.strip() for line in text.splitlines()]
    messages = [as_message(turn, f"{path}: turn {number}") for number, turn in enumerate(turns, 1)]
    return [message for message in messages if message["content"].strip()]


def parse_turns(path: Path, text: str) -> list[Any]:
    try:
        value = json.loads(text)
    except RecursionError:
        raise InputError(f"{path} is nested too deeply to be a chat") from None
    except json.JSONDecodeError as error:
        try:
            value = [json.loads(line) for line in text.split("\n") if line.strip()]
        except (json.JSONDecodeError, RecursionError):
            raise InputError(
                f"{path} looks like JSON, but is not valid at line {error.lineno}, column {error.colno}: {error.msg}"
            ) from None
    value = value.get("messages", value) if isinstance(value, dict) else value
    return value if isinstance(value, list) else [value]


def as_message(turn: Any, where: str) -> dict[str, str]:
    turn = {"role": "user", "content": turn} if isinstance(turn, str) else turn
    if isinstance(turn, dict) and turn.get("tool_calls") and not turn.get("content"):
        raise InputError(f"{where} is a tool call, which cannot be replayed: write it out as its content")
    if not (isinstance(turn, dict) and {"role", "content"} <= turn.keys()):
        raise InputError(f'{where} is neither text nor a message with a "role" and a "content"')
    role = str(turn["role"]).strip().lower()
    if role not in ROLES:
        raise InputError(f"{where} has the role {json.dumps(turn['role'])}: use {', '.join(ROLES)}")
    return {"role": role, "content": text_of(turn["content"], where)}


def text_of(content: Any, where: str) -> str:
    """A string, null, or OpenAI's parts, which are joined as llama-server joins them."""
    parts = [] if content is None else content if isinstance(content, list) else [content]
    texts: list[Any] = [part.get("text") if isinstance(part, dict) else part for part in parts]
    if not all(isinstance(text, str) for text in texts):
        raise InputError(f"{where} has content that is not text")
    if any("\0" in text for text in texts):
        raise InputError(f"{where} has a NUL character: save the file as UTF-8")
    return "\n".join(texts)
