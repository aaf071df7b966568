import json
import os
import shutil
import tarfile
import threading
from pathlib import Path

import pytest
from released import stored
from released.interface import RELEASED
from support import PROMPT, assert_exact, call, call_json, mock_hub, pymoe_command, pymoe_json

import pymoe
from pymoe import system
from pymoe.models import lookup
from pymoe.native import libllama
from pymoe.system import files
from pymoe.system.folders import cache_folder, hub_folder

NAME = "org/moe:Q8_0"


@pytest.fixture
def site(shards, monkeypatch):
    def refuse(*_):
        raise OSError(22, "A required privilege is not held by the client")

    monkeypatch.setattr(Path, "symlink_to", refuse)
    offered = {f"Q8_0/moe-Q8_0{path.name.removeprefix('split')}": path.read_bytes() for path in shards}
    with mock_hub.serving(offered, monkeypatch) as site:
        yield site


def test_the_commands_take_an_awkward_path(model, awkward):
    assert call_json("inspect", model)["shards"] == [str(model)]
    assert call_json("verify", "-m", model, "--tokens", 8, "--device", "cpu")["exact"]
    assert call_json("plan", model, "-c", 256, "-ub", 8)["plans"][0]["fits"]
    assert pymoe_json("run", "-m", model, "-n", 4, "--moe-slots", "25%", "--device", "cpu")["stats"]["evictions"] > 0
    assert call_json("sample", "synthetic", awkward / "新.gguf")["path"] == str(awkward / "新.gguf")
    assert str(awkward / "absent.gguf") in pymoe_command("inspect", awkward / "absent.gguf").stderr
    assert_exact(f"\\\\?\\{model}", pymoe.Stream(slots="25%"))


def test_two_mirrors_are_separated_by_a_semicolon(model, awkward, caplog):
    folders = [awkward / "miroir é", awkward / "second"]
    for folder in folders:
        assert call_json("mirror", model, folder, "--size", f"{2**32 + 1}B")["share"] == 1  # more than a long holds
        assert [path.name for path in folder.iterdir()] == [f"{model.name}.mirror"]
    stream = pymoe.Stream(slots="25%", mirrors=";".join(map(str, folders)), pace=[0.05, 1, 1])
    assert assert_exact(model, stream).mirror_bytes > 0
    assert caplog.text.count("comparing the mirror") == 2 and "dropping" not in caplog.text
    assert "semicolon" in call("mirror", model, awkward / "a;b").stderr


def test_a_mirror_and_a_trace_are_as_on_linux(tmp_path):
    with tarfile.open(RELEASED / "b0835ad/files.tar.xz") as archive:
        (model := tmp_path / "plain.gguf").write_bytes(archive.extractfile("models/plain.gguf").read())
        from_linux = archive.extractfile("mirrors/whole/plain.gguf.mirror").read()
    assert Path(call_json("mirror", model, tmp_path / "mirror")["files"][0]).read_bytes() == from_linux

    assert_exact(model, pymoe.Stream(slots="50%", trace=tmp_path / "trace"), tokens=list(range(260, 272)))
    written = (tmp_path / "trace").read_bytes()
    assert written.startswith(b"# pymoe-trace version=1 ") and b"\r" not in written
    assert call_json("policy", tmp_path / "trace", "--policy", "g-lru", "--slots", 4)["results"]


def test_a_cache_without_symlinks(site, foreign, monkeypatch):
    monkeypatch.setenv("HF_HUB_CACHE", str(foreign))
    whole = sum(map(len, site.files.values()))
    first = Path(call_json("pull", NAME)["path"])
    assert not first.is_symlink() and site.sent == whole
    site.publish(site.files)
    second = Path(call_json("pull", NAME)["path"])
    assert second != first and site.sent == whole
    assert {(each["model"], each["complete"]) for each in call_json("list")["models"]} == {(NAME, True)}

    with pymoe.Model(NAME, "25%", "cpu", context=256) as opened:
        refused = call("rm", NAME)
        assert refused.returncode == 1 and "nothing was removed" in refused.stderr
        assert opened.logits(PROMPT).std() > 0
    assert len(list(foreign.rglob("*.gguf"))) == 2 * len(site.files)
    assert call_json("rm", NAME)["freed_bytes"] == whole and not list(hub_folder().glob("models--*"))


@pytest.mark.parametrize("name", ["..\\..\\moe-Q8_0.gguf", "D:moe-Q8_0.gguf", "\\moe-Q8_0.gguf"])
def test_a_repository_cannot_name_a_file_outside_itself(site, name):
    site.publish({name: b"GGUF"})
    assert "outside itself" in call("pull", NAME).stderr and site.sent == 0


def test_a_remote_models_headers_take_no_room(site, tiny, tmp_path):
    site.publish({"moe-Q8_0.gguf": tiny.read_bytes()})
    assert call_json("inspect", NAME)["layers"] == lookup.inspect(tiny).layers and site.sent < tiny.stat().st_size
    with open(path := tmp_path / "hollow", "wb") as file:
        system.end_in_hole(file, 1 << 40)  # more than the drive has
    assert path.stat().st_size == 1 << 40
    path.unlink()


def test_a_file_that_is_open_is_replaced_once_it_is_closed(tmp_path):
    (path := tmp_path / "file").write_text("old")
    with open(path) as held:
        with pytest.raises(pymoe.InputError, match="a program has it open"), files.drafting(path) as draft:
            draft.write_text("new")
        assert path.read_text() == "old" and list(tmp_path.iterdir()) == [path]
        threading.Timer(0.3, held.close).start()
        with files.drafting(path) as draft:
            draft.write_text("new")
    assert path.read_text() == "new"


def test_a_model_in_use_cannot_be_changed(model, other_tiny):
    with pymoe.Model(model, "25%", "cpu", context=256), pytest.raises(PermissionError):
        shutil.copyfile(other_tiny, model)
    shutil.copyfile(other_tiny, model)


def test_python_and_the_native_code_agree_on_the_usual_folder(tiny, foreign, monkeypatch):
    model = shutil.copyfile(tiny, foreign / "modèle.gguf")
    monkeypatch.delenv("XDG_CACHE_HOME")
    assert_exact(model, pymoe.Stream(slots="25%"))
    assert cache_folder() == Path(os.environ["LOCALAPPDATA"], "pymoe")
    (cache_folder() / "hot" / stored.name_for(model.resolve())).unlink()


def test_the_budget_is_within_the_commit_limit(tiny):
    memory = libllama.call("host_memory")
    assert 0 < memory["usable"] < memory["available"] <= min(memory["commit"], memory["total"])
    assert call_json("plan", tiny, "-c", 256, "-ub", 8)["plans"][0]["budget_bytes"] < memory["total"]


def test_the_doctors_report(awkward):
    found = pymoe_json("doctor", "--report", awkward / "rapport é.json", env={"GGML_VK_VISIBLE_DEVICES": " "})
    checks = {each["name"]: each["status"] for each in found["checks"]}
    assert {checks[name] for name in ("unbuffered reads", "overlapped reads", "long paths")} == {"ok"}
    assert {"drive", "memory", "page file", "Vulkan"} <= checks.keys()
    text = (awkward / "rapport é.json").read_text()
    report = json.loads(text)
    assert report["exact"] and [each["device"] for each in report["trials"]] == ["CPU"]
    assert all(each["stats"]["evictions"] > 0 and each["stats"]["direct_io"] for each in report["trials"])
    assert report["system"]["distribution"].startswith("Windows") and ":\\" not in text


@pytest.mark.parametrize("command", ["bench drive x", "guard --floor 1G -- x", "fork check"])
def test_the_rest_say_that_they_need_linux(command):
    done = pymoe_command("--json", *command.split())
    said = f"{command.split()[0]} needs Linux"
    assert (done.returncode, done.stderr, json.loads(done.stdout)) == (2, f"pymoe: {said}\n", {"error": said})


def test_the_tools_for_traces_work(tiny, tmp_path):
    call_json("trace", "-m", tiny, "-p", "Hi", "-n", 8, "-o", trace := tmp_path / "trace", "--device", "cpu")
    assert call_json("moe-cache", "-m", tiny, "--trace", trace) and lookup.inspect(tiny).layers
    assert call_json("sweep", tiny, "--slots", "50%", "--subst", 0, "--tokens", 4, "--device", "cpu")
    assert "pymoe" in call_json("completion", "bash")["script"]
