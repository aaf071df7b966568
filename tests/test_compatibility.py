"""What commit 5723d32 offered is still offered. That commit made the files in released/."""

import inspect
import os
import re
import shutil
from functools import reduce
from importlib import import_module
from operator import attrgetter
from unittest import mock

import pytest
from support import PROMPT, ROOT, call, call_json, pymoe_json, server_flags, wait_until

import pymoe
from pymoe.bench.server import Server
from pymoe.fork import Fork
from pymoe.native import lib

RELEASED = ROOT / "tests/released"
MODIFIED_NS = 1_700_000_000 * 10**9  # of the model, when the hot set was saved
COMMANDS = {
    "serve": "-m MODEL --dry-run -dev none",
    "run": "-m MODEL -n 2 --moe-slots 25% --device cpu",
    "verify": "-m MODEL --tokens 8 --device cpu",
    "inspect": "MODEL",
    "plan": "MODEL -c 256 -ub 8 --device cpu",
    "doctor": "MODEL",
    "trace": "-m MODEL -p Hi -n 4 -o NEW --device cpu",
    "policy": "TRACE",
    "moe-cache": "-m MODEL --trace TRACE",
    "bench model": "MODEL --slots 25% --contenders pymoe --prompt 4 --decode 2 --rounds 1 --device cpu",
    "bench drive": "MODEL --chunk-kb 64 --depth 1 --seconds 0.01",
    "bench experts": "MODEL --device cpu",
    "sweep": "MODEL --slots 50% --subst 0 --tokens 4 --device cpu",
    "top": "URL --interval 0.1",
    "guard": "--floor 1M -- true",
    "sample synthetic": "NEW",
    "fork": "check",
}


def released(kind):
    lines = re.findall(rf"(?m)^{kind} (.+?): (.*)$", (RELEASED / "names.txt").read_text())
    assert lines
    return {name: set(words.split()) for name, words in lines}


def keys(value, prefix=""):
    """Every key, with those above it. A list stands for its items."""
    if isinstance(value, list):
        return {key for item in value for key in keys(item, prefix)}
    items = value.items() if isinstance(value, dict) else ()
    return {key for name, item in items for key in (prefix + name, *keys(item, f"{prefix}{name}."))}


def flags(command):
    usage = call(*command.split(), "--help").stdout
    choices = ",".join(re.findall(r"{([\w,-]+)}", usage))
    return {*re.findall(r"(?<![\w-])--?[a-z][\w-]*", usage), *filter(None, choices.split(","))}


def metrics(server):
    return set(re.findall(r"(?m)^pymoe_\w+(?:{\w+)?", server.get("/metrics")))


def result_of(command, model, server, folder):
    names = {"MODEL": model, "URL": server.url, "TRACE": RELEASED / "trace.tsv", "NEW": folder / "new"}
    run = pymoe_json if command == "guard" else call_json  # guard takes over its process's signals
    with mock.patch.object(Fork, "check", return_value=""):
        return run(*command.split(), *(names.get(word, word) for word in COMMANDS[command].split()))


@pytest.fixture(scope="module")
def server(tiny):
    with Server(server_flags(tiny), {"ONEBIT_MOE_SLOTS": "25%", "ONEBIT_MOE_WARM": "0"}) as running:
        yield running


def assert_accepts(function, arguments):
    """`arguments` is as in a definition, with a bare = for a default."""
    positional, _, named = (list(filter(None, part.split(","))) for part in arguments.partition("*"))
    signature = inspect.signature(function)
    for given in (positional + named, [name for name in positional + named if not name.endswith("=")]):
        signature.bind(**{name.rstrip("="): None for name in given})
    names = [name.rstrip("=") for name in positional]
    assert list(signature.bind_partial(*names).arguments.items()) == list(zip(names, names, strict=True))


@pytest.mark.parametrize(("module", "entries"), released("python").items(), ids=list(released("python")))
def test_python_names_and_arguments(module, entries):
    source, broken = import_module(module), {}
    for entry in entries:
        name, called, arguments = entry.rstrip(")").partition("(")
        try:
            found = attrgetter(name)(source)
            if called:
                assert_accepts(found, arguments)
        except (AttributeError, TypeError, AssertionError) as error:
            broken[entry] = str(error)
    assert broken == {}


def test_commands_and_flags():
    assert {name: words - flags(name) for name, words in released("flags").items() if words - flags(name)} == {}


@pytest.mark.parametrize("command", COMMANDS)
def test_json_keys(command, tiny, server, tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    assert released("json")[command] - keys(result_of(command, tiny, server, tmp_path)) == set()


def test_metrics(server):
    assert released("metrics")["server"] - metrics(server) == set()


def test_variables():
    variables = released("variables")
    for name in variables["paths"]:
        assert pymoe.Stream(**{name.lower(): "a"}).variables()[f"ONEBIT_MOE_{name}"] == "a"
    for name, values in (word.split("=") for word in variables["parsed"]):
        for value in values.split("|"):
            pymoe.Stream(**{name.lower(): value})
        with pytest.raises(pymoe.InputError, match=f"ONEBIT_MOE_{name}"):  # so libllama reads it
            pymoe.Stream(**{name.lower(): "nonsense"})


def test_the_c_interface():
    for name, count in (word.split("/") for word in released("c")["functions"]):
        assert len(getattr(lib, name).argtypes) == int(count), name
    for name, fields in (word.split("=") for word in released("c")["structs"]):
        assert ",".join(field for field, _ in getattr(lib, name)._fields_).startswith(fields)


def test_a_released_trace():
    result = call_json("policy", RELEASED / "trace.tsv", "--policy", "g-lru", "--slots", 32)
    assert [result[key] for key in ("layers", "experts", "top_k", "prompt_tokens", "decode_tokens")] == [4, 16, 4, 6, 8]
    assert result["results"][0]["hit_rate"] == 17 / 32 and result["predictors"]


def test_a_released_hot_set(tiny, tmp_path, caplog):
    model = shutil.copy(tiny, tmp_path.resolve())
    os.utime(model, ns=(MODIFIED_NS, MODIFIED_NS))
    name = reduce(lambda state, byte: (state ^ byte) * 0x100000001B3 % 2**64, os.fsencode(model), 0xCBF29CE484222325)
    (tmp_path / "cache/pymoe/hot").mkdir(parents=True)
    shutil.copy(RELEASED / "hot-set.txt", tmp_path / f"cache/pymoe/hot/{name:016x}.txt")
    with pymoe.Model(model, pymoe.Stream(slots="100%", prefetch=0), "cpu") as opened:
        opened.logits(PROMPT[:1])
        wait_until(lambda: opened.stats.refilled, 10)
    assert "ignoring" not in caplog.text
