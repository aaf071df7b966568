"""The clients that check_agents.py drives, a turn at a time. Token counts are the ones that each client reports."""

import json
import os
import subprocess
import sys
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pymoe.errors import Error
from pymoe.lab.samples import text
from pymoe.lab.samples.caller import Call

PYMOE = [sys.executable, "-m", "pymoe"]
URL = "http://127.0.0.1:9931"
# An agent that sends the conversation there gets no answer.
DEAD_PROXIES = dict.fromkeys(("http_proxy", "HTTP_PROXY", "HTTPS_PROXY"), "http://127.0.0.1:9")
# What the tools find in the project, which the model waits to see.
FILES = {"first.txt": "THE_FIRST_RESULT", "second.txt": "THE_SECOND_RESULT"}
FIRST, SECOND = FILES.values()


@dataclass
class Turn:
    text: str
    prompt: int  # with tool calls, some clients give the sum of the turn's requests
    reused: int


class Client(ABC):
    calls: tuple[Call, Call]
    least_reuse = 0.95

    def __init__(self, project: Path) -> None:
        self.project = project

    @abstractmethod
    def say(self, words: str, resume: bool) -> Turn: ...

    def launch(self, agent: str, *arguments: str) -> list[Any]:
        done = subprocess.run(
            [*PYMOE, "launch", agent, "--", *arguments],
            cwd=self.project,
            env=os.environ | DEAD_PROXIES,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=180,
        )
        if done.returncode:
            raise Error(f"{agent} exited with {done.returncode}:\n{done.stdout[-1500:]}{done.stderr[-1500:]}")
        return [json.loads(line) for line in done.stdout.splitlines()]


class Codex(Client):
    # The second is in a namespace.
    calls = Call("exec_command", {"cmd": "cat first.txt"}, FIRST), Call("get_goal", {}, "remainingTokens")
    totals = 0, 0

    def say(self, words: str, resume: bool) -> Turn:
        events = self.launch("codex", "exec", "--json", *(["resume", "--last"] if resume else []), words)
        items = [event["item"] for event in events if event["type"] == "item.completed"]
        if complaints := [item["message"] for item in items if item["type"] == "error"]:
            raise Error(f"codex complains: {complaints}")
        before = self.totals if resume else (0, 0)
        self.totals = events[-1]["usage"]["input_tokens"], events[-1]["usage"]["cached_input_tokens"]
        said = "".join(item["text"] for item in items if item["type"] == "agent_message")
        return Turn(said, self.totals[0] - before[0], self.totals[1] - before[1])


class Opencode(Client):
    calls = Call("bash", {"command": "cat first.txt"}, FIRST), Call("read", {"filePath": "second.txt"}, SECOND)

    def say(self, words: str, resume: bool) -> Turn:
        events = self.launch("opencode", "run", "--format", "json", *(["--continue"] if resume else []), words)
        parts = [event["part"] for event in events]
        computed, reused = parts[-1]["tokens"]["input"], parts[-1]["tokens"]["cache"]["read"]
        return Turn("".join(part["text"] for part in parts if part["type"] == "text"), computed + reused, reused)


class Claude(Client):
    calls = Call("Bash", {"command": "cat first.txt"}, FIRST), Call("Read", {"file_path": "second.txt"}, SECOND)
    least_reuse = 0.99

    def say(self, words: str, resume: bool) -> Turn:
        (result,) = self.launch("claude", "-p", "--output-format", "json", *(["--continue"] if resume else []), words)
        computed, reused = result["usage"]["input_tokens"], result["usage"]["cache_read_input_tokens"]
        return Turn(result["result"], computed + reused, reused)


class Sdk(Client):
    """Streams a turn's first request and not the rest, to cover both."""

    calls = Call("show", {"path": "first.txt"}, FIRST), Call("view", {"path": "second.txt"}, SECOND)
    messages: list[Any]

    def say(self, words: str, resume: bool) -> Turn:
        import anthropic

        api = anthropic.Anthropic(base_url=URL, api_key=os.environ["LLAMA_API_KEY"], max_retries=0).messages
        schema = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
        tools = [{"name": call.name, "description": "Returns a file", "input_schema": schema} for call in self.calls]
        self.messages = [*(self.messages if resume else []), {"role": "user", "content": words}]
        request: Any = dict(model="local", max_tokens=100, system=text(), tools=tools, messages=self.messages)
        try:
            with api.stream(**request) as stream:
                reply = stream.get_final_message()
            self.messages.append({"role": "assistant", "content": reply.content})
            if reply.stop_reason == "tool_use":
                use: Any = reply.content[-1]
                content = (self.project / use.input["path"]).read_text()
                result = {"type": "tool_result", "tool_use_id": use.id, "content": content}
                self.messages.append({"role": "user", "content": [result]})
                reply = api.create(**request)
                self.messages.append({"role": "assistant", "content": reply.content})
        except anthropic.APIError as error:
            raise Error(f"the SDK raised {error!r}") from error
        computed, reused = reply.usage.input_tokens, reply.usage.cache_read_input_tokens or 0
        return Turn("".join(block.text for block in reply.content if block.type == "text"), computed + reused, reused)


CLIENTS: dict[str, type[Client]] = {"codex": Codex, "opencode": Opencode, "claude": Claude, "anthropic": Sdk}
