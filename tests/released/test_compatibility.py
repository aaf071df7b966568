"""What each release offered is still offered.

Commit 5723d32 made the files in released/ itself, and each later release has a folder there.
"""

import inspect
import re
import shutil
import subprocess
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from operator import attrgetter
from pathlib import Path

import pytest
from released import interface, stored
from released.interface import RELEASED
from support import PROMPT, call_json, wait_until

import pymoe
from pymoe import cli, programs
from pymoe.lab.bench.server import Server
from pymoe.native import libllama


def released(kind):
    """Of all the releases together."""
    found = {}
    for path in sorted(RELEASED.rglob("names.txt")):
        for name, words in re.findall(rf"(?m)^{kind} (.+?): (.*)$", path.read_text()):
            found.setdefault(name, set()).update(words.split())
    assert found
    return found


@pytest.fixture(scope="module")
def running(tiny, tmp_path_factory):
    with interface.running(tiny, tmp_path_factory.mktemp("cache")) as both:
        yield both


def assert_accepts(function, arguments):
    """`arguments` is as in a definition, with a bare = for a default."""
    positional, _, named = (list(filter(None, part.split(","))) for part in arguments.partition("*"))
    signature = inspect.signature(function)
    for given in (positional + named, [name for name in positional + named if not name.endswith("=")]):
        signature.bind(**{name.rstrip("="): None for name in given})
    names = [name.rstrip("=") for name in positional]
    assert list(signature.bind_partial(*names).arguments.items()) == list(zip(names, names, strict=True))


def broken(source, entries):
    causes = {}
    for entry in entries:
        name, called, arguments = entry.rstrip(")").partition("(")
        try:
            found = attrgetter(name)(source)
            if called:
                assert_accepts(found, arguments)
        except (AttributeError, TypeError, AssertionError) as error:
            causes[entry] = str(error)
    return causes


@pytest.mark.parametrize(("module", "entries"), released("python").items(), ids=list(released("python")))
def test_python_names_and_arguments(module, entries):
    assert broken(import_module(module), entries) == {}


def test_the_python_interface_has_no_other_names():
    offered = {module.__name__: set(module.__all__) for module in (pymoe, programs)}
    promised = {module: {re.split(r"[.(]", each)[0] for each in found} for module, found in released("python").items()}
    assert offered == promised


def test_a_lost_name_or_a_changed_signature_is_seen():
    changes = ["lost", "Model.lost", "Model(stream,path)", "Model(path,lost=)", "Model(path=)", "Model(path,*,lost=)"]
    assert list(broken(pymoe, ["Model(path,stream=)", *changes])) == changes


def test_commands_and_flags():
    lost = {name: words - interface.flags(name) for name, words in released("flags").items()}
    assert {name: words for name, words in lost.items() if words} == {}
    assert "--size" not in interface.flags("pull") and "--json" not in interface.flags("lost")


def test_llama_servers_flags_and_routes():
    shown = released("upstream")
    assert (shown["flags"] | {"--lost"}) - interface.server_flags() == {"--lost"}
    with Server(["--models-max", 1]) as router:
        assert [path for path in [*shown["routes"], "/lost"] if not interface.has_route(router, path)] == ["/lost"]


def test_serves_aliases():
    for alias, flag in (word.split("=") for word in released("aliases")["serve"]):
        assert cli.parse(["serve", alias, "a"]) == cli.parse(["serve", flag, "a"]) != cli.parse(["serve", flag, "b"])
    assert cli.parse(["serve", "-lost", "a"]).passed == ["-lost", "a"]


def test_the_installed_scripts_start():
    def usage(name):
        done = subprocess.run([Path(sysconfig.get_path("scripts"), name), "--help"], capture_output=True, text=True)
        return done.stdout.lower() + done.stderr.lower()

    names = sorted(released("names")["scripts"])
    with ThreadPoolExecutor(2) as pool:
        printed = dict(zip(names, pool.map(usage, names), strict=True))
    assert [name for name, text in printed.items() if "usage" not in text or "traceback" in text] == []
    assert len(set(printed.values())) == len(names)  # each is a program of its own


def test_the_names_of_machines_policies_and_contenders(tiny):
    names = released("names")
    assert all(libllama.call("machine", name)["usable_bytes"] for name in names["machines"])
    with pytest.raises(pymoe.InputError):
        libllama.call("machine", "lost")
    simulated = call_json("policy", RELEASED / "trace.tsv", "--slots", 32, "--policy", *names["policies"])
    assert len(simulated["results"]) == len(names["policies"])
    assert (names["contenders"] | {"lost"}) - interface.contenders(tiny) == {"lost"}


@pytest.mark.parametrize(("name", "keys"), released("json").items(), ids=list(released("json")))
def test_json_keys(name, keys, running, tmp_path):
    keys = {key for key in keys if not key.endswith(".uploads_again")}  # the planner's own, which no doc showed
    assert (keys | {"lost"}) - interface.json_keys(name, running, tmp_path) == {"lost"}


def test_metrics(running):
    assert (released("metrics")["server"] | {"pymoe_lost"}) - interface.metrics(running.server) == {"pymoe_lost"}


def test_variables():
    variables = released("variables")
    for name in variables["paths"]:
        assert pymoe.Stream(**{name.lower(): "a"}).variables()[f"ONEBIT_MOE_{name}"] == "a"
    for name, values in (word.split("=") for word in variables["parsed"]):
        for value in values.split("|"):
            pymoe.Stream(**{name.lower(): value})
        with pytest.raises(pymoe.InputError, match=f"ONEBIT_MOE_{name}"):  # so libllama reads it
            pymoe.Stream(**{name.lower(): "nonsense"})


def test_a_released_trace():
    result = call_json("policy", RELEASED / "trace.tsv", "--policy", "g-lru", "--slots", 32)
    assert [result[key] for key in ("layers", "experts", "top_k", "prompt_tokens", "decode_tokens")] == [4, 16, 4, 6, 8]
    assert result["results"][0]["hit_rate"] == 17 / 32 and result["predictors"]


def test_a_released_hot_set(tiny, tmp_path, caplog):
    model = shutil.copy(tiny, tmp_path.resolve())
    stored.set_times(model)  # as when the hot set was saved
    (tmp_path / "cache/pymoe/hot").mkdir(parents=True)
    shutil.copy(RELEASED / "hot-set.txt", tmp_path / "cache/pymoe/hot" / stored.name_for(model))
    with pymoe.Model(model, pymoe.Stream(slots="100%", prefetch=0), "cpu") as opened:
        opened.logits(PROMPT[:1])
        wait_until(lambda: opened.stats.refilled, 10)
    assert "ignoring" not in caplog.text
