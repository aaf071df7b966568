"""Writes down what the installed pymoe offers, for tests/test_compatibility.py to hold later versions to.

    python ci/capture_release.py

Run it at a release, in an editable install of a clean checkout. It writes tests/released/COMMIT/.
"""

import argparse
import ast
import inspect
import os
import pkgutil
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import fields
from importlib import import_module
from importlib.metadata import distribution
from pathlib import Path
from types import ModuleType
from typing import Any

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from released import interface
from support import TINY, call_json

import pymoe
from pymoe import cli, native
from pymoe.commands import serve
from pymoe.samples import synthetic

CHECKOUT = Path(pymoe.__file__).parents[1]
# Each variable is offered all of these and the policies' names, and what it takes is recorded.
VALUES = "0 1 8 0.5 3.7,0.37 25% 512M 24G 24GiB on off yes no true false auto always uring threads next light"
# A machine without a GPU has none of these keys.
OF_A_GPU = re.compile(r"\.(gpus|amdgpu)\.")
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


def public_names(module: ModuleType) -> list[str]:
    """Those that it defines, or imports under their own name in order to offer them."""
    names = list(getattr(module, "__all__", ()))
    for node in ast.parse(inspect.getsource(module)).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            names.append(node.name)
        elif isinstance(node, ast.ImportFrom):
            names += [each.name for each in node.names if each.asname == each.name]
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            names += [each.id for target in targets for each in ast.walk(target) if isinstance(each, ast.Name)]
    return [name for name in dict.fromkeys(names) if not name.startswith("_")]


def is_ours(value: object) -> bool:
    return str(getattr(value, "__module__", "")).partition(".")[0] == "pymoe"


def entries(name: str, value: Any) -> Iterator[str]:
    if not inspect.isclass(value):
        yield name + (arguments(value) if inspect.isroutine(value) and is_ours(value) else "")
        return
    ours = [base for base in value.__mro__ if is_ours(base)]
    yield name + (arguments(value) if any("__init__" in vars(base) for base in ours) else "")
    for member in dict.fromkeys(member for base in ours for member in vars(base)):
        if not member.startswith("_") and member not in getattr(value, "__dataclass_fields__", ()):
            yield from entries(f"{name}.{member}", getattr(value, member))


def python_lines() -> Iterator[Line]:
    found = [each.name for each in pkgutil.walk_packages([str(CHECKOUT / "pymoe")], "pymoe.") if "._" not in each.name]
    for module in map(import_module, ["pymoe", *found]):
        words = [entry for name in public_names(module) for entry in entries(name, getattr(module, name))]
        yield f"python {module.__name__}", words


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
        native.call("check_variables", native.variable_list({"ONEBIT_MOE_SLOTS": "8", f"ONEBIT_MOE_{field}": value}))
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
        native.call("machine", "no-such-machine")
    except pymoe.InputError as error:
        return str(error).partition(" one of ")[2].split(", ")
    sys.exit("the built-in machines are not listed")


def c_lines() -> Iterator[Line]:
    header = (CHECKOUT / "moe/include/pymoe.h").read_text()
    functions = re.findall(r"(?m)^PYMOE_API .*?(pymoe_\w+)\(", header)
    structs = re.findall(r"(?m)^struct (pymoe_\w+) {", header.partition("#ifdef __cplusplus\n}")[0])
    yield "c prototypes", [f"{name}={interface.c_prototype(name)}" for name in functions]
    yield "c layouts", [f"{name}={interface.c_layout(name)}" for name in structs]


def lines(scratch: Path) -> Iterator[Line]:
    synthetic.write(model := scratch / "tiny.gguf", TINY)
    simulated = call_json("policy", interface.RELEASED / "trace.tsv", "--slots", 32)["results"]
    policies = list(dict.fromkeys(["default", "forecast", *(each["policy"] for each in simulated)]))
    yield from python_lines()
    yield from flag_lines(cli.make_parser(cli.COMMANDS))
    yield "aliases serve", [f"{alias}={flag}" for alias, flag in serve.ALIASES.items()]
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
    yield from variable_lines(policies)
    yield from c_lines()


def git(*words: str) -> str:
    return subprocess.check_output(["git", "-C", CHECKOUT, *words], text=True).strip()


def main() -> None:
    argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter).parse_args()
    if git("status", "--porcelain", "--untracked-files=no"):
        sys.exit(f"{CHECKOUT} has changes that are not committed")
    commit = git("rev-parse", "--short=7", "HEAD")
    if (target := interface.RELEASED / commit).exists():
        sys.exit(f"{target} exists already")
    for name in [name for name in os.environ if name.startswith(("ONEBIT_MOE_", "LLAMA_ARG_"))]:
        del os.environ[name]
    with tempfile.TemporaryDirectory() as temporary:
        scratch = Path(temporary).resolve()
        os.environ["XDG_CACHE_HOME"] = str(scratch / "cache")
        (made := scratch / commit).mkdir()
        text = "".join(f"{label}: {' '.join(words)}\n" for label, words in lines(scratch))
        (made / "names.txt").write_text(
            f"# What commit {commit} offered, by ci/capture_release.py. Never edit it.\n{text}"
        )
        shutil.copytree(made, target)
    print(target)


if __name__ == "__main__":
    main()
