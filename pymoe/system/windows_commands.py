"""Command lines that bring each word to a program unchanged, past .cmd shims and PowerShell."""

import os
import re
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pymoe.errors import InputError

PROGRAMS, SCRIPTS = (".exe", ".com"), (".cmd", ".bat")
MOST_CMD_CHARACTERS = 8191
NPM_START = "@ECHO off\nGOTO start\n:find_dp0\nSET dp0=%~dp0\nEXIT /b\n:start\nSETLOCAL\nCALL :find_dp0\n"
NPM_PROGRAM = re.compile(r'"%dp0%\\([^"%]+\.exe)" +%\*\n')
NPM_SCRIPT = re.compile(r'\nIF EXIST "%dp0%\\node\.exe" .*& "%_prog%" +"%dp0%\\([^"%]+)" %\*\n', re.DOTALL)
# cmd.exe has no escape for the sign. As in Rust's standard library, an empty expansion follows each, so none pairs up.
PERCENT = "%%cd:~,%"


def find(name: str) -> Path | None:
    """On the PATH alone: shutil.which() would prefer a file in the current folder, which may be anyone's project."""
    files = (
        Path(folder.strip('"'), name + end) for folder in os.get_exec_path() if folder for end in PROGRAMS + SCRIPTS
    )
    return next(filter(os.path.isfile, files), None)


def behind_npm_shim(shim: Path) -> list[str] | None:
    """What a shim that npm wrote would start."""
    before, _, rest = shim.read_text("utf-8", "replace").partition(NPM_START)
    if before:
        return None
    if program := NPM_PROGRAM.fullmatch(rest):
        return [str(shim.parent / program[1])]
    node = beside if (beside := shim.with_name("node.exe")).is_file() else find("node")
    if (script := NPM_SCRIPT.fullmatch(rest)) and node and node.suffix in PROGRAMS:
        return [str(node), str(shim.parent / script[1])]
    return None


def quote_for_cmd(word: str) -> str:
    """cmd.exe never leaves these quotes, however often the line is expanded, and a program reads "" as one quote."""
    doubled = re.sub(r'(\\*)("|\Z)', r"\1\1\2\2", word)
    return '"' + doubled.replace("%", PERCENT) + '"'


def resolve(words: Sequence[str]) -> tuple[str, list[str] | str]:
    """A real program, and its arguments: words, or for cmd.exe its own text."""
    program, arguments = words[0] if os.path.isabs(words[0]) else str(find(words[0]) or words[0]), list(words[1:])
    if not program.endswith(SCRIPTS):
        return program, arguments
    if target := behind_npm_shim(Path(program)):
        return target[0], [*target[1:], *arguments]
    line = " ".join(map(quote_for_cmd, [program, *arguments]))
    if "\n" in line or "\r" in line or len(line) > MOST_CMD_CHARACTERS:
        raise InputError(
            f"{program} is a script of cmd.exe's, which takes one line of {MOST_CMD_CHARACTERS} characters at most: "
            f"send the text on standard input, or install {words[0]} with npm"
        )
    return str(Path(os.environ["SYSTEMROOT"], "System32", "cmd.exe")), f'/d /e:on /v:off /s /c "{line}"'


def runnable(words: Sequence[str], env: Mapping[str, str]) -> dict[str, Any]:
    program, arguments = resolve(words)
    command = f'"{program}" {arguments}' if isinstance(arguments, str) else [program, *arguments]
    return {"args": command, "env": {name.upper(): value for name, value in env.items()}}  # names have no case there


def quote_for_powershell(text: str) -> str:
    """It takes curved quotes for straight ones."""
    return "'" + re.sub("['\u2018-\u201b]", r"\g<0>\g<0>", text) + "'"


def call_in_powershell(words: Sequence[str]) -> str:
    """Its versions differ over a word that is empty, has a double quote or ends in a backslash, and none guards a word
    from a shim. So such a line is handed over whole."""
    risky = r'^$|"|\\$' + (r"|[%&|<>^\r\n]" if str(find(words[0])).endswith(SCRIPTS) else "")
    if not any(re.search(risky, word) for word in words):
        bare = re.compile(r"-{0,2}[A-Za-z][\w-]*|[1-9]\d{0,8}", re.ASCII)
        return " ".join(word if bare.fullmatch(word) else quote_for_powershell(word) for word in words)
    program, arguments = resolve(words)
    line = arguments if isinstance(arguments, str) else subprocess.list2cmdline(arguments)
    return f"Start-Process -NoNewWindow -Wait {quote_for_powershell(program)} {quote_for_powershell(line)}"


def shell_command(
    words: Sequence[str], variables: Mapping[str, str] = {}, copied: Mapping[str, str] = {}, wrap: bool = False
) -> str:
    """The first word is a name on the PATH."""
    settings = [f"$env:{name} = {quote_for_powershell(value)}" for name, value in variables.items()]
    settings += [f"$env:{name} = $env:{source}" for name, source in copied.items()]
    return ("\n" if wrap else "; ").join([*settings, call_in_powershell(words)])
