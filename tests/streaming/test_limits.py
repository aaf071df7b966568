"""Sizes that llama.cpp would abort on, or take all memory for."""

from unittest import mock

import pytest
from support import ROOT, call, call_json

import pymoe
from pymoe.models import lookup
from pymoe.native import limits
from pymoe.native.facts import Facts


@pytest.fixture
def no_loading():
    """A refusal comes before the model is even looked for, and a missing one cannot take this process down."""
    with mock.patch.object(lookup, "resolve", side_effect=AssertionError("it was not refused")):
        yield


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("-c 99999999999", "16,777,216"),
        ("-c 30000000", "16,777,216"),
        ("--ctx_size 4294967552", "16,777,216"),  # which is 256 in 32 bits
        ("-c -1", "(-c)"),
        ("-ub -1", "(-ub)"),
        ("-ub 99999999999", "2,147,483,647"),
        ("-c 1", "from 2"),
        ("-b 1 -np 1", "from 2"),
        ("-b 99999999999", "2,147,483,647"),
        ("-b 2", "each of 4 sequences"),
        ("-b 4 -np 8", "each of 8 sequences"),
        ("-np 0", "(-np)"),
        ("-np 257", "256"),
    ],
)
def test_serve_refuses(no_loading, flags, cause):
    done = call("serve", "-m", "model.gguf", "--dry-run", *flags.split())
    assert done.returncode == 2 and cause in done.stderr


def test_serve_refuses_upstreams_variables_too(no_loading):
    done = call("serve", "-m", "model.gguf", "--dry-run", env={"LLAMA_ARG_CTX_SIZE": "30000000"})
    assert done.returncode == 2 and "16,777,216" in done.stderr


@pytest.mark.parametrize("flags", ["-c 30000000", "-c -1", "-ub 99999999999"])
def test_plan_refuses(no_loading, flags):
    done = call("plan", "model.gguf", *flags.split())
    assert done.returncode == 2 and "number from 1 to" in done.stderr


@pytest.mark.parametrize(
    ("sizes", "cause"),
    [
        ({"context": 30_000_000}, "16,777,216"),
        ({"context": -1}, "context"),
        ({"context": 1.5}, "whole number"),
        ({"batch": 2**32}, "batch"),
        ({"batch": 2, "sequences": 8}, "batch must hold"),
        ({"context": 2, "sequences": 8}, "context must hold"),
        ({"sequences": 257}, "256"),
        ({"threads": 0}, "threads"),
    ],
)
def test_a_model_refuses(no_loading, sizes, cause):
    with pytest.raises(pymoe.InputError, match=cause):
        pymoe.Model("model.gguf", **sizes)


def test_the_models_own_context_has_the_limit_too(tiny):
    with mock.patch.object(
        lookup, "inspect", return_value=Facts.of(lookup.inspect(tiny) | {"context_length": 30_000_000})
    ):
        done = call("serve", "-m", tiny, "--dry-run", "-c", 0)
    assert done.returncode == 2 and "own context" in done.stderr


def test_the_edges_are_allowed(tiny):
    def plan(*flags):
        return call_json("serve", "-m", tiny, "--dry-run", "-dev", "none", *flags)

    assert plan("-c", 0, "-np", -1)["context"] == 32768
    assert plan("-c", 256, "-ub", limits.MOST_BATCH, "-b", limits.MOST_BATCH, "-np", 256)["context"] == 256
    with pymoe.Model(tiny, device="cpu", context=8, batch=8, sequences=8) as model:
        assert model.parallel_logits([[300]] * 8).shape == (8, 1, 512)


def test_the_docs_state_the_limits():
    text = (ROOT / "docs/reference/server.md").read_text()
    assert all(f"to {limit:,}" in text for limit in (limits.MOST_CONTEXT, limits.MOST_BATCH, limits.MOST_SEQUENCES))
