import ast
import ctypes
import json
import os
import pickle
import re
import shutil
import subprocess

import numpy as np
import pytest
from support import PROMPT, ROOT, TINY

import pymoe
from pymoe import programs
from pymoe.models import lookup
from pymoe.native.libllama import lib
from pymoe.planning import budget

UPSTREAM = ROOT / "vendor/llama.cpp"


def test_the_readme_example(granite):
    with pymoe.Model(granite, stream=pymoe.Stream(slots="25%"), device="cpu") as model:
        logits = model.logits(model.tokenize("Hello there"))
        assert logits.shape == (2, 49155) and logits.dtype == np.float32
        assert "Paris" in "".join(model.generate("The capital of France is", max_tokens=8))
        assert model.stats.hits > 0 and model.stats.slots == 192


def test_reusing_a_prefix_runs_only_the_rest(tiny):
    with pymoe.Model(tiny, pymoe.Stream(slots="50%"), "cpu") as model:
        list(model.generate(PROMPT, 1))
        list(model.generate(PROMPT + PROMPT[:10], 1, reuse=True))
    assert model.stats.prompt_tokens == 50


def test_the_environment_does_not_reach_a_model(tiny, monkeypatch):
    monkeypatch.setenv("ONEBIT_MOE_SLOTS", "nonsense")
    with pymoe.Model(tiny, device="cpu") as model:
        assert model.stats == pymoe.Stats()


@pytest.mark.parametrize(("stream", "slots"), [("25%", 16), (8, 8), (np.int64(8), 8), (True, 0), (False, 0)])
def test_slots_may_stand_for_a_stream(tiny, stream, slots):
    with pymoe.Model(tiny, stream, "cpu", context=256) as model:
        assert model.stats.slots == slots  # auto leaves a model that fits resident


def test_a_wrong_type_is_named(tiny):
    for wrong in ({"stream": 0.25}, {"stream": {"slots": 8}}, {"stream": pymoe.Stream}, {"device": 0}, {"path": None}):
        with pytest.raises(pymoe.InputError, match=f"^{next(iter(wrong))} must be"):
            pymoe.Model(**{"path": tiny} | wrong)
    with pytest.raises(pymoe.InputError, match="ONEBIT_MOE_SLOTS"):
        pymoe.Model(tiny, "cpu")
    with pytest.raises(pymoe.InputError, match="device must be"):
        pymoe.Stream(device=1)
    with pymoe.Model(tiny, device="cpu", context=256) as model, pytest.raises(pymoe.InputError, match="not bytes"):
        model.tokenize(b"a")


def test_mistakes_raise_and_leave_the_model_usable(tiny):
    with pytest.raises(pymoe.Error, match="ONEBIT_MOE_SUBST"):
        pymoe.Stream(subst=2)
    with pytest.raises(pymoe.Error, match="no device 'Metal'"):
        pymoe.Model(tiny, device="Metal")
    with pymoe.Model(tiny, pymoe.Stream(slots=8), "cpu", context=256) as model:
        for tokens in ([-1], [512], [1.5], [1] * 257):
            with pytest.raises(pymoe.InputError):
                model.logits(tokens)
        assert model.logits([]).shape == (0, 512)
        stale, unfinished = model.generate(PROMPT), model.generate(PROMPT)
        with pytest.raises(pymoe.Error, match="something else"):
            next(stale)
        next(unfinished)
    for use in (lambda: next(unfinished), lambda: model.tokenize("a"), lambda: model.logits([1])):
        with pytest.raises(pymoe.Error, match="closed"):
            use()


def test_a_batchs_error_belongs_to_its_context(tiny, tmp_path):
    path, token = shutil.copy2(tiny, tmp_path), (lib.llama_token * 1)(300)
    with pymoe.Model(path, pymoe.Stream(slots="25%"), "cpu", context=256) as model:
        os.utime(path, (0, 0))
        with pytest.raises(pymoe.Error, match="has changed since it was loaded"):
            model.logits(PROMPT)
        shutil.copystat(tiny, path)
        other = lib.llama_init_from_model(model._model, lib.llama_context_default_params())
        status, error = lib.llama_decode(other, lib.llama_batch_get_one(token, 1)), lib.pymoe_context_error(other)
        lib.llama_free(other)
        assert (status, error) == (0, b"") and b"has changed" in lib.pymoe_context_error(model._context)
        model.logits(PROMPT)
        assert lib.pymoe_context_error(model._context) == b""


@pytest.mark.parametrize("batch", [1, 3, 20])
def test_used_counts_each_routed_expert_once_for_each_layer_and_batch(tiny, tmp_path, batch):
    with pymoe.Model(tiny, pymoe.Stream(slots="50%", trace=tmp_path / "trace"), "cpu") as model:
        model.logits(PROMPT, batch)
    lines = [line.split("\t") for line in (tmp_path / "trace").read_text().splitlines()[1:]]
    routed = {(int(step) // batch, layer, expert) for step, layer, _, ids, *_ in lines for expert in ids.split(",")}
    assert len(lines) == len(PROMPT) * TINY["layers"] and model.stats.used == len(routed)


def test_facts_and_plans_are_typed_and_are_dicts(tiny):
    facts, plan = lookup.inspect(tiny), budget.choose(tiny, ["-c", "256", "-ub", "64", "-dev", "none"], pymoe.Stream())
    assert facts.size_classes[1].parts[0].rows == facts["size_classes"][1]["parts"][0]["rows"] == 256
    assert plan.memory.kv == (plan | {"batch": 1})["memory"]["kv"] > 0
    for record in (facts, plan):
        assert json.loads(json.dumps(record)) == pickle.loads(pickle.dumps(record)) == record
    with pytest.raises(AttributeError):
        facts.layers = 0


def test_only_the_command_line_imports_the_commands():
    importers = set()
    for path in (ROOT / "pymoe").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                names = (f"{getattr(node, 'module', '')}.{alias.name}" for alias in node.names)
                if any({"commands", "cli"} & set(name.split(".")) for name in names):
                    importers.add(path.relative_to(ROOT / "pymoe").parts[0])
    assert importers - {"cli.py"} == {"commands", "__main__.py"}


def test_stream_has_a_field_for_each_variable():
    parsed = set(re.findall(r'parser\.\w+\(\s*"([A-Z_]+)"', (ROOT / "moe/engine/base/settings.cpp").read_text()))
    assert parsed == {name.upper() for name in pymoe.Stream.__dataclass_fields__}


def test_stats_has_a_field_for_each_figure(tiny):
    with pymoe.Model(tiny, pymoe.Stream(slots=8), "cpu", context=256) as model:
        figures = set(json.loads(lib.pymoe_stats(model._model)))
    assert figures == set(pymoe.Stats.__dataclass_fields__)


def test_struct_layouts_are_the_compilers(tmp_path):
    checks = {}
    for name, kind in vars(lib).items():
        if (
            re.match(r"struct_(llama|ggml|pymoe)_", name)
            and kind.__name__ == name
            and kind._fields_[0][0] != "_opaque_struct"
            if hasattr(kind, "_fields_")
            else False
        ):
            spelled = name.replace("struct_", "struct ", 1)
            checks[f"sizeof({spelled})"] = ctypes.sizeof(kind)
            checks |= {
                f"offsetof({spelled}, {field})": getattr(kind, field).offset
                for field, *_ in kind._fields_
                if not field.startswith("unnamed")
            }
    assert (
        checks["sizeof(struct llama_context_params)"] > 100 and "offsetof(struct pymoe_simulation, accepted)" in checks
    )
    source = tmp_path / "layouts.c"
    source.write_text(
        '#include "pymoe.h"\n'
        + "".join(f'_Static_assert({what} == {value}, "{what}");\n' for what, value in checks.items())
    )
    includes = [ROOT / "moe/include", UPSTREAM / "include", UPSTREAM / "ggml/include"]
    subprocess.run(["cc", "-fsyntax-only", *(f"-I{folder}" for folder in includes), source], check=True)


def test_every_function_of_the_headers_is_bound():
    declared = set()
    for header in (UPSTREAM / "include/llama.h", ROOT / "moe/include/pymoe.h"):
        declared |= set(
            re.findall(r"(?m)^\s*(?:LLAMA|PYMOE)_API [^;(]*?\b((?:llama|pymoe)_\w+)\s*\(", header.read_text())
        )
    library = ctypes.CDLL(programs.path("libllama.so"))
    assert len(declared) > 200
    assert {name for name in declared if hasattr(library, name) and not hasattr(lib, name)} == set()


@pytest.mark.parametrize("name", ["server", "cli", "bench", "perplexity", "quantize", "gguf-split"])
def test_upstreams_programs_are_on_the_path(name):
    done = subprocess.run([f"llama-{name}", "--help"], capture_output=True, text=True)
    assert "usage" in (done.stdout + done.stderr).lower()
