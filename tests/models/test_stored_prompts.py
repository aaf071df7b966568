"""`list` and `rm` on the prompt store, model by model."""

import shutil

import pytest
from support import ask, call, call_json
from support.other_programs import add_to_ollama, put, use_home
from support.stores import PROMPT, ask_and_save, bytes_in, complaints, flags_for, serving, words

from pymoe.models.stored_prompts import NOTE_FORMAT
from pymoe.system.folders import prompt_notes_folder, prompts_folder


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    return use_home(tmp_path / "home", monkeypatch)


def stored():
    return {each["model"]: each["bytes"] for each in call_json("list")["prompts"]["models"]}


def add(key, size, note=None):
    put(prompts_folder() / key / "file", bytes(size))
    if note:
        put(prompt_notes_folder() / key, note.encode())


def test_one_models_prompts_go_while_its_server_runs(home, tiny, other_tiny):
    (blob,) = add_to_ollama(home / ".ollama/models", "other/latest", other_tiny)
    add("0" * 16, 1, f"{NOTE_FORMAT}\nevicted\n/evicted.gguf")
    shutil.rmtree(prompts_folder())
    with serving(flags_for(blob)) as server:
        ask(server, PROMPT)
    (key,) = prompts_folder().iterdir()
    theirs = {"other:latest": bytes_in(key)}
    assert stored() == theirs and [note.name for note in prompt_notes_folder().iterdir()] == [key.name]

    with serving(flags_for(tiny, "--alias", "mine")) as server:
        ask_and_save(server, PROMPT)
        size = bytes_in(prompts_folder()) - bytes_in(key)
        assert stored() == theirs | {"mine": size}
        assert call_json("rm", "--prompts-of", "mine") == {"removed": ["prompts of mine"], "freed_bytes": size}
        assert stored() == theirs and tiny.exists()
        ask_and_save(server, words(300, seed=2))
        assert set(stored()) == {"other:latest", "mine"}

    shutil.rmtree(prompt_notes_folder())  # as an earlier version leaves its store
    assert key.name in stored()
    with serving(flags_for(blob)) as server:
        timings = server.post("/completion", prompt=PROMPT + words(300, seed=3), n_predict=1)["timings"]
        assert timings["cache_n"] >= len(PROMPT)
    assert "other:latest" in stored() and not complaints(server)
    call_json("rm", "--prompts-of", "other")
    assert bytes_in(key) == 0 and blob.exists()


def test_prompts_are_grouped_named_and_removed(tmp_path):
    first, second = tmp_path / "first\nline.gguf", tmp_path / "second.gguf"
    (tmp_path / "link.gguf").symlink_to(first)
    add("a1", 1, f"{NOTE_FORMAT}\ntwin\n{first}")
    add("a2", 2, f"{NOTE_FORMAT}\ntwin\n{tmp_path / 'link.gguf'}")
    add("b", 4, f"{NOTE_FORMAT}\ntwin\n{second}")
    add("released", 8)
    add("later", 16, "pymoe prompt model 2\nname\n/path")
    add("torn", 32, NOTE_FORMAT)
    assert stored() == {str(first): 3, str(second): 4, "released": 8, "later": 16, "torn": 32}
    assert "first?line.gguf" in call("list").stdout
    for name, cause in {"twin": "could be several", "": "no prompts", "..": "no prompts", "a": "no prompts"}.items():
        done = call("rm", "--prompts-of", name)
        assert done.returncode == 2 and cause in done.stderr and str(second) in done.stderr
    freed = [call_json("rm", "--prompts-of", name)["freed_bytes"] for name in (tmp_path / "link.gguf", "released")]
    assert freed == [3, 8] and set(stored()) == {"twin", "later", "torn"}
    assert call_json("rm", "--prompts")["freed_bytes"] == 52 and not list(prompt_notes_folder().iterdir())
