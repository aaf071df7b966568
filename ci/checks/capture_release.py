"""Captures the installed pymoe's interface and the files that it stores, for tests to hold later versions to.

    python ci/checks/capture_release.py

Run it at a release, in an editable install of a clean checkout. It writes tests/released/COMMIT/, which
tests/released/test_compatibility.py and tests/released/test_released_files.py find by themselves.
"""

import argparse
import inspect
import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import fields, is_dataclass
from importlib.metadata import distribution
from pathlib import Path
from typing import Any
from unittest import mock

import pytest

sys.path.append(str(Path(__file__).parents[2] / "tests"))

from released import interface, stored
from support import STREAMED, TINY, call_json, mock_hub, narrow_models, tokens_for, wait_until

import pymoe
from pymoe import programs
from pymoe.commands import catalog
from pymoe.lab.bench.server import Server
from pymoe.lab.samples import synthetic
from pymoe.models.hub import downloader
from pymoe.native import libllama
from pymoe.planning import rates
from pymoe.system.folders import cache_folder, hub_folder, prompt_notes_folder, prompts_folder

CHECKOUT = Path(pymoe.__file__).parents[1]
# Each variable is offered all of these and the policies' names, and what it takes is recorded.
VALUES = "0 1 8 0.5 3.7,0.37 25% 512M 24G 24GiB on off yes no true false auto always uring threads next light"
# A machine without a GPU has none of these keys.
OF_A_GPU = re.compile(r"\.(gpus|amdgpu)\.")
PROMPT_TOKENS = 300
Line = tuple[str, Iterable[str]]


def arguments(function: Any) -> str:
    """As in a definition, with a bare = for a default."""
    positional: list[str] = []
    named: list[str] = []
    for each in inspect.signature(function).parameters.values():
        if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY):
            word = each.name + ("" if each.default is each.empty else "=")
            (named if each.kind == each.KEYWORD_ONLY else positional).append(word)
    return f"({','.join(positional + (['*', *named] if named else []))})"


def is_ours(value: object) -> bool:
    return str(getattr(value, "__module__", "")).partition(".")[0] == "pymoe"


def entries(name: str, value: Any) -> Iterator[str]:
    if not inspect.isclass(value):
        yield name + (arguments(value) if inspect.isroutine(value) and is_ours(value) else "")
        return
    ours = [base for base in value.__mro__ if is_ours(base)]
    yield name + (arguments(value) if ours and (is_dataclass(value) or f"pymoe.{name}(" in manual()) else "")
    for member in dict.fromkeys(member for base in ours for member in vars(base)):
        if not member.startswith("_") and member not in getattr(value, "__dataclass_fields__", ()):
            yield from entries(f"{name}.{member}", getattr(value, member))


def manual() -> str:
    pages = [CHECKOUT / "README.md", *CHECKOUT.glob("docs/*.md"), *CHECKOUT.glob("docs/reference/*.md")]
    return "".join(path.read_text() for path in sorted(pages))


def python_lines() -> Iterator[Line]:
    """Only what the manual shows is promised."""
    shown = {"Stats", "ToolCall"}  # as `stats` and `tool_calls`
    shown |= set(re.findall(r"\w+", " ".join(re.findall(r"(?s)```.*?```|`.*?`", manual()))))
    for module in (pymoe, programs):
        found = [entry for name in module.__all__ for entry in entries(name, getattr(module, name))]
        yield f"python {module.__name__}", [each for each in found if each.partition("(")[0].split(".")[-1] in shown]


def manual_lines(server: Server) -> Iterator[Line]:
    """llama-server's own flags and routes that the manual shows."""
    yield "upstream flags", sorted(interface.flags_in(manual()) & interface.server_flags())
    paths = set(re.findall(r"(?:`|\d|GET |POST )(/[a-z0-9/]+)", manual()))
    yield "upstream routes", sorted(path for path in paths if interface.has_route(server, path))


def flag_lines(parser: argparse.ArgumentParser, command: str = "") -> Iterator[Line]:
    offered = {str(word) for action in parser._actions for word in (*action.option_strings, *(action.choices or ()))}
    if command:
        yield f"flags {command}", sorted(offered & interface.flags(command))
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, below in action.choices.items():
                yield from flag_lines(below, f"{command} {name}".strip())


def takes(field: str, value: str) -> bool:
    try:
        libllama.call(
            "check_variables", libllama.variable_list({"ONEBIT_MOE_SLOTS": "8", f"ONEBIT_MOE_{field}": value})
        )
    except pymoe.InputError:
        return False
    return True


def variable_lines(policies: list[str]) -> Iterator[Line]:
    names = [field.name.upper() for field in fields(pymoe.Stream)]
    paths = [name for name in names if takes(name, "nonsense")]
    offered = [*VALUES.split(), *policies]
    taken = {name: [value for value in offered if takes(name, value)] for name in names if name not in paths}
    if lacking := [name for name, values in taken.items() if not values]:
        sys.exit(f"add a value of {', '.join(lacking)} to VALUES")
    yield "variables paths", paths
    yield "variables parsed", [f"{name}={'|'.join(values)}" for name, values in taken.items()]


def machines() -> list[str]:
    try:
        libllama.call("machine", "no-such-machine")
    except pymoe.InputError as error:
        return str(error).partition(" one of ")[2].replace("V-R", "20-48").split(", ")  # which stands for any sizes
    sys.exit("the built-in machines are not listed")


def lines(scratch: Path) -> Iterator[Line]:
    synthetic.write(model := scratch / "tiny.gguf", TINY)
    simulated = call_json("policy", interface.RELEASED / "trace.tsv", "--slots", 32)["results"]
    policies = list(dict.fromkeys(["default", "forecast", *(each["policy"] for each in simulated)]))
    yield from python_lines()
    yield from flag_lines(catalog.make_parser(catalog.COMMANDS))
    yield "names scripts", sorted(distribution("pymoe-stream").entry_points.select(group="console_scripts").names)
    yield "names machines", machines()
    yield "names policies", policies
    yield "names contenders", sorted(interface.contenders(model))
    with interface.running(model, scratch / "cache") as running:
        for name in interface.ANSWERS:
            found = interface.json_keys(name, running, Path(tempfile.mkdtemp(dir=scratch)))
            leaves = [key for key in found if not any(other.startswith(f"{key}.") for other in found)]
            yield f"json {name}", sorted({OF_A_GPU.sub(r".\1\n", key).partition("\n")[0] for key in leaves})
        yield "metrics server", sorted(interface.metrics(running.server))
    with Server(["--models-max", 1]) as router:
        yield from manual_lines(router)
    yield from variable_lines(policies)


def store_prompts(files: Path) -> None:
    prompt = tokens_for(PROMPT_TOKENS, narrow_models.GEOMETRY["vocab"])
    (files / "prompt.json").write_text(json.dumps(prompt))
    for kind in stored.KINDS:
        with Server(stored.prompt_flags(files / f"models/{kind}.gguf"), stored.STORING) as server:
            server.complete(prompt, 1)
            server.process.terminate()  # which saves
            server.process.wait()
        shutil.move(prompts_folder(), files / "prompts" / kind)
        (note,) = prompt_notes_folder().iterdir()
        (files / f"note-{kind}.txt").write_text(note.read_text().replace(str(files), "{files}"))
        note.unlink()


def store_schedule(files: Path) -> None:
    recording = {"ONEBIT_MOE_SCHEDULE": "always", "ONEBIT_MOE_SCHEDULE_RECORD": str(files / "schedule.txt")}
    with Server(stored.schedule_flags(files), STREAMED | recording) as server:
        stored.crowd(server, files)


def store_rates(files: Path) -> None:
    call_json("plan", files.parent / "tiny.gguf", "-c", 256, "-ub", 8, "--device", "cpu")
    shutil.move(rates.file(), files)


def store_mirrors(files: Path) -> None:
    model = files / "models/plain.gguf"
    whole = call_json("mirror", model, files / "mirrors/whole")
    call_json("mirror", model, files / "mirrors/partial", "--size", f"{whole['bytes'] * 2 // 3}B")
    stored.set_times(mirror := Path(whole["files"][0]))
    pymoe.Model(model, pymoe.Stream(slots="50%", warm=False, mirrors=mirror.parent), "cpu", context=256).close()
    text = (cache_folder() / "mirrors" / stored.name_for(f"{model}\n{mirror}")).read_text()
    for name, path in (("model", model), ("mirror", mirror)):
        text = text.replace(f"\n{path.stat().st_ino} ", f"\n{{{name}}} ")
    (files / "memo.txt").write_text(text)


def store_downloads(files: Path) -> None:
    served = stored.hub_files(files / "models")
    second = served["moe-Q4_K_M.gguf"]
    with pytest.MonkeyPatch.context() as patch, mock_hub.serving(served, patch) as site:
        blobs = Path(call_json("pull", stored.DOWNLOADED)["path"]).resolve().parent
        site.stall_at = site.sent + len(second) // 2
        with subprocess.Popen([sys.executable, "-m", "pymoe", "pull", stored.INTERRUPTED]) as process:
            try:
                wait_until(lambda: downloader.arrived(blobs / mock_hub.oid(second)) > len(second) // 3, 60)
            finally:
                process.kill()
        shutil.copytree(hub_folder(), files / "hub", symlinks=True)


def store_files(files: Path, archive: Path) -> None:
    def anonymous(member: tarfile.TarInfo) -> tarfile.TarInfo:
        member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
        member.mtime = stored.MODIFIED_NS // 10**9
        return member

    files.mkdir()
    narrow_models.write(files / "models")
    stored.set_times(*(files / "models").iterdir())
    for store in (store_prompts, store_schedule, store_rates, store_mirrors, store_downloads):
        store(files)
    with tarfile.open(archive, "w:xz") as packed:
        for path in sorted(files.iterdir()):
            packed.add(path, path.name, filter=anonymous)


def write_report(path: Path) -> None:
    """It describes every device, but tries only the CPU: a software GPU would take many minutes."""
    if len(libllama.devices()) < 2:
        sys.exit("the report should describe a GPU: build with Vulkan, and install mesa-vulkan-drivers")
    with mock.patch.object(libllama, "devices", return_value={"CPU": libllama.devices()["CPU"]}):
        call_json("doctor", "--report", path)


def git(*words: str) -> str:
    return subprocess.check_output(["git", "-C", CHECKOUT, *words], text=True).strip()


def main() -> None:
    argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter).parse_args()
    if git("status", "--porcelain", "--untracked-files=no", ":!ci", ":!tests"):
        sys.exit(f"{CHECKOUT} has changes that are not committed")
    commit = git("rev-parse", "--short=7", "HEAD")
    if (target := interface.RELEASED / commit).exists():
        sys.exit(f"{target} exists already")
    for name in [name for name in os.environ if name.startswith(("ONEBIT_MOE_", "LLAMA_ARG_"))]:
        del os.environ[name]
    os.environ.setdefault("GGML_VK_VISIBLE_DEVICES", "0")  # upstream uses a software GPU only when told to
    with tempfile.TemporaryDirectory() as temporary:
        scratch = Path(temporary).resolve()
        os.environ["XDG_CACHE_HOME"] = str(scratch / "cache")
        (made := scratch / commit).mkdir()
        text = "".join(f"{label}: {' '.join(words)}\n" for label, words in lines(scratch))
        (made / "names.txt").write_text(
            f"# What commit {commit} offered, by ci/checks/capture_release.py. Never edit it.\n{text}"
        )
        store_files(scratch / "files", made / "files.tar.xz")
        write_report(made / "report.json")
        shutil.copytree(made, target)
    print(target)


if __name__ == "__main__":
    main()
