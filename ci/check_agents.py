"""By hand, after ci/demo: .venv/bin/python ci/check_agents.py

Installs the real agents from npm and Anthropic's SDK from PyPI. Then, in a network namespace with loopback only,
runs each against `pymoe serve` on its default port, with a model that answers only once it has seen a tool's result.
"""

import argparse
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import product
from pathlib import Path

from agent_clients import CLIENTS, FILES, PYMOE, URL, Client, Turn

from pymoe import proxies
from pymoe.agents import AGENTS
from pymoe.errors import Error
from pymoe.samples import caller

ROOT = Path(__file__).resolve().parents[1]
TEMPLATES = ROOT / "vendor/llama.cpp/models/templates"


def install(clients: list[str], folder: Path) -> None:
    if packages := [f"{AGENTS[name].package}@latest" for name in clients if name in AGENTS]:
        subprocess.run(["npm", "install", "--silent", "--prefix", folder, *packages], check=True)
        subprocess.run(["npm", "list", "--prefix", folder], check=True)
    if "anthropic" in clients:
        pip = [sys.executable, "-m", "pip"]
        subprocess.run([*pip, "install", "-q", "--upgrade", "--target", folder / "python", "anthropic"], check=True)
        print(*(path.stem for path in (folder / "python").glob("anthropic-*")), flush=True)


def start_isolated(folder: Path) -> int:
    """This script again, with none of the user's variables, and so none of their logins."""
    variables = {
        "PATH": f"{folder}/node_modules/.bin:{os.environ['PATH']}:/usr/sbin",
        "LLAMA_API_KEY": "the-key-of-this-check",
        "OMP_WAIT_POLICY": "passive",
    }
    command = ["unshare", "--net", "--map-root-user", sys.executable, *sys.argv, "--isolated"]
    return subprocess.run(command, env=variables).returncode


@contextmanager
def serving(model: Path) -> Iterator[None]:
    flags = ["-c", "65536", "-t", "1", "--device", "none", "--moe-slots", "50%"]
    with open(model.with_name("server.log"), "a") as log:
        server = subprocess.Popen([*PYMOE, "serve", "-m", str(model), *flags], stdout=log, stderr=log)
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
    with suppress(OSError), proxies.urlopen(f"{URL}/health", timeout=10):
        return True
    return False


def converse(client: Client, model: Path) -> list[float]:
    """Returns the reused share of each prompt that should need next to no work."""

    def say(words: str, resume: bool) -> Turn:
        turn = client.say(words, resume)
        if turn.text.strip() != caller.ANSWER:
            raise Error(f"{words!r} was answered with {turn.text!r}")
        return turn

    first, second = client.calls
    with serving(model):
        say(f"Please {first.ask}", resume=False)
        say(f"Now {second.ask}", resume=True)
    with serving(model):
        turns = [say("Are you still there?", resume=True), say("Something else.", resume=False)]
    with serving(model):
        turns.append(say("A third matter.", resume=False))
    return [turn.reused / turn.prompt for turn in turns]


def check(name: str, family: str, home: Path) -> bool:
    shutil.rmtree(home, ignore_errors=True)
    project, model = home / "project", home / f"{family}.gguf"
    subprocess.run(["git", "init", "-q", project], check=True)
    for file, content in FILES.items():
        (project / file).write_text(content)
    os.environ["HOME"] = str(home)
    client = CLIENTS[name](project)
    caller.write(model, caller.FAMILIES[family], client.calls, TEMPLATES)
    try:
        shares = converse(client, model)
    except (Error, subprocess.TimeoutExpired) as error:
        print(f"{name:10}{family:13}FAILED, see {home}: {error}", flush=True)
        return False
    passed = min(shares) > client.least_reuse
    columns = "".join(f"{share:<19.1%}" for share in shares)
    print(f"{name:10}{family:13}{columns}{'ok' if passed else 'FAILED'}", flush=True)
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clients", nargs="+", choices=CLIENTS, default=list(CLIENTS))
    parser.add_argument("--families", nargs="+", choices=caller.FAMILIES, default=list(caller.FAMILIES))
    parser.add_argument("--folder", type=Path, default=ROOT / "build/agents", help="for the clients and their logs")
    parser.add_argument("--no-install", action="store_true", help="use the clients that the folder has")
    parser.add_argument("--isolated", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    folder = args.folder.resolve()
    if not args.isolated:
        if not args.no_install:
            install(args.clients, folder)
        return start_isolated(folder)
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    sys.path.insert(0, str(folder / "python"))
    print(f"{'Share reused by':23}{'turn 3, restarted':19}{'conversation 2':19}conversation 3, restarted", flush=True)
    runs = product(args.clients, args.families)
    results = [check(name, family, folder / "runs" / f"{name}-{family}") for name, family in runs]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
