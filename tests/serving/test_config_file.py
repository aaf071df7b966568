"""Upstream's config.ini and presets, with pymoe's own settings in them."""

import json
import os
import subprocess

import pytest
from support import call, call_json

from pymoe import programs

SMALL = ["-c", 256, "-ub", 8, "-dev", "none"]


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    (tmp_path / "llama.cpp").mkdir()
    return tmp_path / "llama.cpp/config.ini"


def test_flags_come_before_variables_and_those_before_the_file(tiny, config):
    text = (
        "[*]\nmoe-slots = 25%\nmoe-ram = 2M\nmoe-subst = 0.5\nmoe-prefetch = 3\nmoe-mirror = /a:~/b\nprompt-store = 0\n"
    )
    config.write_bytes(b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode())
    env = {"ONEBIT_MOE_PREFETCH": "2", "ONEBIT_MOE_SUBST": "0.2", "HOME": "/home/me"}
    decision = call_json("serve", "-m", tiny, "--dry-run", *SMALL, "--moe-subst", 0.1, env=env)
    expected = {"SLOTS": "25%", "RAM": "2M", "SUBST": "0.1", "PREFETCH": "2", "MIRRORS": "/a:/home/me/b"}
    assert decision["variables"] == {f"ONEBIT_MOE_{k}": v for k, v in (expected | {"PROMPT_STORE": "0"}).items()}
    assert decision["slots"] == 16


def test_upstreams_programs_stream_by_the_file_too(tiny, config):
    def slots(*flags, **env):
        command = [programs.path("llama-server"), "-m", tiny, *map(str, SMALL), *flags]
        printed = subprocess.check_output(command, env=os.environ | env | {"PYMOE_PLAN": "print"}, text=True)
        return json.loads(printed.splitlines()[-1])["slots"]

    config.write_text("moe-slots = 16\n")
    assert (slots(), slots(ONEBIT_MOE_SLOTS="24"), slots("--moe-slots", "32", ONEBIT_MOE_SLOTS="24")) == (16, 24, 32)


def test_serve_overrides_nothing_in_the_file(tiny, config):
    config.write_text(f"[*]\nhost = 0.0.0.0\nc = 512\nub = 16\nb = 64\nalias = mine\ndev = none\nmodel = {tiny}\n")
    decision = call_json("serve", "--dry-run")
    assert decision["arguments"] == ["-m", str(tiny), "--metrics"]
    assert (decision["total_context"], decision["batch"], decision["pass_tokens"]) == (512, 16, 64)
    said = call("serve", "--dry-run").stdout
    assert "http://0.0.0.0:9931" in said and "anyone who can reach" in said and "serving" not in said
    assert "anyone" not in call("serve", "--dry-run", "--host", "127.0.0.1").stdout
    config.write_text(config.read_text() + "api-key = hush\n")
    said = call("serve", "--dry-run").stdout
    assert "http://0.0.0.0:9931" in said and "anyone" not in said and "hush" not in said


def test_a_model_by_flag_replaces_the_files_repository(tiny, config):
    config.write_text("hf-repo = nobody/nothing\noffline = true\n")
    assert call_json("serve", "-m", tiny, "--dry-run", *SMALL)["experts"] == 64


def test_the_file_alone_makes_a_router(tiny, config):
    config.write_text(f"models-dir = {tiny.parent}\n")
    assert call_json("serve", "--dry-run")["arguments"][1:3] == ["--models-max", "1"]
    config.write_text(f"models-dir = {tiny.parent}\nmodels-max = 3\nmoe-prefetch = 1\n")
    # Only what is given as a flag may come before the presets.
    decision = call_json("serve", "--dry-run", "--moe-ram", "1G")
    assert decision["arguments"] == ["--metrics", "--moe-ram", "1G", "--host", "127.0.0.1"]


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ("moe-slots = plenty", "'plenty' is not valid: use a count"),
        ("moe-ram = 16", "a size with a unit"),
        ("moe-subst = 2", "a ratio from 0 to 1"),
        ("moe-prefetch = -1", "auto, or 0 to 8"),
        ("moe-mirror = " + ":".join("abcdefghi"), "limit of 8"),
        ("prompt-store = yes", "a size with a unit"),
        ("ctx-size = long", "a whole number"),
    ],
)
def test_a_bad_value_is_named_with_its_file_and_key(tiny, config, entry, cause):
    def refusal(*flags):
        done = call("serve", "--dry-run", *flags)
        assert done.returncode == 2 and cause in done.stderr
        return done.stderr

    preset, key = config.with_name("models.ini"), entry.split()[0]
    preset.write_text(f"[coder]\nmodel = {tiny}\n{entry}\n")
    assert f"{preset}: {key} in [coder]: " in refusal("--models-preset", preset)
    config.write_text(entry)
    assert f"{config}: {key}: " in refusal("-m", tiny)


def test_a_value_that_upstream_refuses_is_named_too(tiny, config):
    config.write_text("[*]\nctk = q9\n")
    done = call("serve", "-m", tiny, "--dry-run")
    assert done.returncode == 2 and f"{config}: cache-type-k in [*]: " in done.stderr and "q9" in done.stderr
