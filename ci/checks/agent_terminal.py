"""An agent in its interactive mode, in a tmux server of its own."""

import os
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from agent_clients import DEAD_PROXIES, PYMOE

from pymoe.errors import Error

# What a first start asks, and the keys that agree.
DIALOGS = {
    "Choose the text style": ["Enter"],
    "Security notes": ["Enter"],
    "Yes, I trust this folder": ["Down", "Enter"],
    "Trust and continue": ["Enter"],
}
READY = {"claude": "for shortcuts", "codex": "? for shortcuts", "opencode": "Ask anything"}


class Terminal:
    def tmux(self, *words: object) -> str:
        command = ["tmux", "-u", "-S", "tmux.socket", *map(str, words)]
        variables = os.environ | DEAD_PROXIES
        return subprocess.run(command, cwd=Path.home(), env=variables, capture_output=True, text=True).stdout

    def screen(self) -> str:
        return self.tmux("capture-pane", "-p", "-J")

    def press(self, *keys: str) -> None:
        for key in keys:
            time.sleep(0.7)  # or they are taken for a paste
            self.tmux("send-keys", key)
        time.sleep(0.3)  # for the screen to follow

    def wait_for(self, words: str) -> str:
        deadline = time.monotonic() + 180
        while time.monotonic() < deadline:
            screen = self.screen()
            keys = next((keys for question, keys in DIALOGS.items() if question in screen), [])
            if words in screen and not keys:
                return screen
            self.press(*keys)
            time.sleep(1)
        raise Error(f"{words!r} never showed:\n{self.screen().strip()}")


@contextmanager
def started(agent: str, project: Path, *flags: str) -> Iterator[Terminal]:
    terminal = Terminal()
    terminal.tmux("new-session", "-d", "-x", 200, "-y", 60, "-c", project, *PYMOE, "launch", agent, *flags)
    try:
        terminal.wait_for(READY[agent])
        time.sleep(4)  # Codex looks ready before it asks for trust
        terminal.wait_for(READY[agent])
        yield terminal
    finally:
        terminal.tmux("kill-server")
