"""What `Model.chat` returns."""

import json
import secrets
from collections.abc import Generator
from dataclasses import dataclass, field
from typing import Any

from pymoe.errors import Error


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: dict[str, Any]

    def result(self, content: str) -> dict[str, Any]:
        """The message that answers this call."""
        return {"role": "tool", "tool_call_id": self.id, "name": self.name, "content": content}


@dataclass
class Ending:
    """What a reply holds besides its text."""

    reason: str = "stop"
    reasoning: str = ""
    calls: list[ToolCall] = field(default_factory=list)

    def take(self, message: dict[str, Any]) -> None:
        """From the server's parser. A call that was cut off is left out, and the reason is then "length"."""
        self.reasoning = message["reasoning"]
        for call in message["calls"]:
            try:
                arguments = json.loads(call["arguments"] or ("" if self.reason == "length" else "{}"))
            except ValueError:
                self.reason = "length"
            else:
                # Some templates insist on nine letters and digits.
                self.calls.append(ToolCall(call["id"] or secrets.token_hex(5)[:9], call["name"], arguments))
        if self.calls and self.reason == "stop":
            self.reason = "tool_calls"


class Reply(Generator[str, None, None]):
    """Yields the text as it is generated. Reading an attribute generates whatever is left."""

    def __init__(self, pieces: Generator[str, None, None], ending: Ending) -> None:
        self._pieces, self._ending = pieces, ending
        self._said: list[str] = []
        self._whole = self._broken = False

    def send(self, value: None) -> str:
        try:
            self._said.append(self._pieces.send(value))
        except StopIteration:
            self._whole = not self._broken
            raise
        except BaseException:
            self._broken = True
            raise
        return self._said[-1]

    def throw(self, *error: Any) -> str:
        self._broken = True
        return self._pieces.throw(*error)

    def _ended(self) -> Ending:
        while not self._whole and next(self, None) is not None:
            pass
        if not self._whole:
            raise Error("the reply was closed, or failed, before its end")
        return self._ending

    @property
    def content(self) -> str:
        self._ended()
        return "".join(self._said)

    @property
    def reasoning(self) -> str:
        return self._ended().reasoning

    @property
    def tool_calls(self) -> list[ToolCall]:
        return list(self._ended().calls)

    @property
    def finish_reason(self) -> str:
        """One of "stop", "tool_calls" and "length"."""
        return self._ended().reason

    @property
    def message(self) -> dict[str, Any]:
        """In OpenAI's form, to be appended to the chat."""
        calls = [
            {
                "id": call.id,
                "type": "function",
                "function": {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)},
            }
            for call in self.tool_calls
        ]
        extras = {"reasoning_content": self.reasoning, "tool_calls": calls}
        content = self.content or (None if calls else "")
        return {"role": "assistant", "content": content} | {name: value for name, value in extras.items() if value}
