"""What each of check_agents.py's runs needs: a home with a project, a model and a server."""

import os
import shutil
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from agent_clients import FILES, PYMOE, URL

from pymoe.errors import Error
from pymoe.lab.samples import caller
from pymoe.system import http_client

MODELS = Path(__file__).resolve().parents[2] / "vendor/llama.cpp/models"
TEMPLATES = MODELS / "templates"
LIGHT = ["-t", "1", "--device", "none"]


def move_in(home: Path) -> Path:
    """Makes that the user's home, and returns the project in it."""
    shutil.rmtree(home, ignore_errors=True)
    project = home / "project"
    subprocess.run(["git", "init", "-q", project], check=True)
    for file, content in FILES.items():
        (project / file).write_text(content)
    os.environ["HOME"] = str(home)
    return project


@cache
def qwens_vocabulary() -> tuple[list[str], list[str]]:
    return caller.read_vocabulary(MODELS / "ggml-vocab-qwen2.gguf")


def write_true_to_size(calls: Sequence[caller.Call]) -> Path:
    """A model whose prompts have as many tokens as a real one's."""
    path = Path.home() / "coder.gguf"
    caller.write(path, caller.FAMILIES["qwen3-coder"], calls, TEMPLATES, qwens_vocabulary())
    return path


@contextmanager
def serving(*flags: object) -> Iterator[None]:
    with open(Path.home() / "server.log", "a") as log:
        server = subprocess.Popen([*PYMOE, "serve", *map(str, flags), *LIGHT], stdout=log, stderr=log)
    try:
        while not healthy():
            if server.poll() is not None:
                raise Error(f"the server exited with {server.returncode}")
            time.sleep(0.1)
        yield
    finally:
        server.terminate()
        server.wait()


def healthy() -> bool:
    with suppress(OSError), http_client.request(f"{URL}/health", timeout=10):
        return True
    return False


def prompts_in(folder: Path) -> list[str]:
    """What --log-prompts-dir has kept, in order."""
    return [path.read_text() for path in sorted(folder.glob("*.txt"))]


def require(holds: object, trouble: str) -> None:
    if not holds:
        raise Error(trouble)
