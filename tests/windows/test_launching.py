"""`pymoe launch`, with a script behind each agent's shim."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import call_json, pymoe_command
from support.awkward_words import ONE_LINE, WORDS

from pymoe.agents.setups import AGENTS
from pymoe.lab.bench.server import Server
from pymoe.system import windows_commands

KEY, MODEL = "s3cret key", 'it\'s "a" model & %PATH%'
AGENT = """#!/usr/bin/env node
console.log(JSON.stringify([process.argv.slice(2), process.env]));
process.exitCode = 7;
"""
WINE = "WINEPREFIX" in os.environ
NODE = Path(shutil.which("node"))


@pytest.fixture(scope="module")
def url(tiny):
    with Server(["-m", tiny, "-c", 1024, "-t", 1, "-dev", "none", "--alias", MODEL, "--api-key", KEY]) as server:
        yield server.url


@pytest.fixture(scope="module")
def npm_folder(tmp_path_factory):
    """With shims that npm's own code has written."""
    folder = tmp_path_factory.mktemp("npm é & co")
    (folder / "agent.js").write_text(AGENT)
    writer = next(NODE.parent.glob("node_modules/npm/node_modules/cmd-shim"))
    code = "const [writer, from, ...to] = process.argv.slice(1); to.forEach(each => require(writer)(from, each))"
    command = [NODE, "-e", code, writer, folder / "agent.js", *(folder / name for name in AGENTS)]
    subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=True)
    return folder


def launch(agent, url, folder, words, *flags, **options):
    env = {"PATH": f"{folder};{os.environ['PATH']}", "LLAMA_API_KEY": KEY}
    return pymoe_command(
        "launch", agent, "--url", url, *flags, "--", *words, env=env, stdin=subprocess.DEVNULL, **options
    )


@pytest.mark.parametrize("agent", AGENTS)
def test_an_agent_from_npm_gets_every_word_as_it_is(url, npm_folder, agent, tmp_path):
    (tmp_path / f"{agent}.cmd").write_text("@exit 9")  # a project's own, which must not run
    done = launch(agent, url, npm_folder, WORDS, cwd=tmp_path)
    assert done.returncode == 7, done.stderr
    shown = call_json("launch", agent, "--url", url, "--api-key", KEY, env={"PATH": str(npm_folder)})
    arguments, variables = json.loads(done.stdout)
    assert arguments == [*shown["command"][1:], *WORDS]
    assert all(variables.get(name.upper(), "") == value for name, value in shown["variables"].items())
    assert variables[shown["key_variable"]] == KEY and not list(tmp_path.glob("made*"))


@pytest.fixture
def other_folder(tmp_path):
    (tmp_path / "agent.py").write_text("import json, sys; print(json.dumps(sys.argv[1:])); sys.exit(7)")
    (tmp_path / "opencode.cmd").write_text('@"%AGENTS_PYTHON%" "%~dp0agent.py" %*\n@exit /b %errorlevel%\n')
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AGENTS_PYTHON", sys.executable)
        yield tmp_path


def test_so_does_one_behind_any_other_script(url, other_folder):
    assert not windows_commands.behind_npm_shim(other_folder / "opencode.cmd")
    words = [word for word in ONE_LINE if not (WINE and "%" in word)]  # Wine's cmd.exe expands its own results again
    done = launch("opencode", url, other_folder, words, cwd=other_folder)
    assert (done.returncode, json.loads(done.stdout)) == (7, words) and not list(other_folder.glob("made*"))


@pytest.mark.parametrize("word", ["two\nlines", "x" * 9000], ids=["lines", "long"])
def test_what_such_a_script_cannot_take_is_refused(url, other_folder, word):
    done = launch("opencode", url, other_folder, [word])
    assert done.returncode == 2 and "takes one line of 8191 characters" in done.stderr and not done.stdout


@pytest.mark.parametrize("shell", ["powershell", "pwsh"])
def test_the_printed_command_runs_in_powershell(url, npm_folder, tmp_path, shell):
    if not shutil.which(shell) or WINE:
        pytest.skip("Wine has no PowerShell")
    printed = launch("claude", url, npm_folder, WORDS, "--print").stdout
    (script := tmp_path / "start.ps1").write_text(printed, encoding="utf-8-sig", newline="")
    done = subprocess.run([shell, "-ExecutionPolicy", "Bypass", "-File", script], capture_output=True, check=True)
    arguments, variables = json.loads(done.stdout)
    assert arguments[2:] == WORDS and variables["ANTHROPIC_MODEL"] == MODEL
