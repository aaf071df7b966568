"""LM Studio's and Ollama's models, by their own names."""

import json
import os

import gguf
import numpy as np
import pytest
from support import PROMPT, call, call_json
from support.adapters import finish
from support.other_programs import add_to_lm_studio, add_to_ollama, layer, manifest, put, use_home

import pymoe
from pymoe.models import installed, lookup
from pymoe.models.hub import remote
from pymoe.models.installed import ollama
from pymoe.system.folders import repo_folder

Q4, Q8 = "pub/Moe-GGUF/Moe-Q4_K_M.gguf", "pub/Moe-GGUF/Moe-Q8_0.gguf"


class Asked(Exception):
    """Hugging Face would have been."""


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    def list_files(repo):
        raise Asked(repo)

    monkeypatch.setattr(remote, "list_files", list_files)
    for name in ("LLAMA_CACHE", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.chdir(tmp_path)
    return use_home(tmp_path / "home", monkeypatch)


@pytest.fixture
def store(home):
    return home / ".ollama/models"


@pytest.fixture
def studio(home):
    return home / ".lmstudio/models"


def listed():
    return [model["model"] for model in call_json("list")["models"]]


def refusal(*arguments):
    done = call(*arguments)
    assert done.returncode == 2, done.stderr
    return done.stderr


def state_of(folder):
    return {path: (path.stat().st_mtime_ns, path.stat().st_size) for path in folder.rglob("*")}


@pytest.mark.parametrize(
    ("place", "name", "others"),
    [
        ("moe/latest", "moe:latest", ["moe", "MOE", "library/moe", "registry.ollama.ai/library/moe:latest"]),
        ("moe/30b-q4_K_M", "moe:30b-q4_K_M", ["moe:30b-q4_k_m", "ollama.com/library/moe:30b-q4_K_M"]),
        ("registry.ollama.ai/Me/Coder/latest", "Me/Coder:latest", ["me/coder"]),
        ("hf.co/pub/Moe-GGUF/Q8_0", "hf.co/pub/Moe-GGUF:Q8_0", ["huggingface.co/pub/Moe-GGUF:Q8_0"]),
        ("reg.example:5000/library/moe/1", "reg.example:5000/library/moe:1", []),
    ],
)
def test_ollama_names(store, tiny, place, name, others):
    (blob,) = add_to_ollama(store, place, tiny)
    assert listed() == [name]
    assert [lookup.fetch(each) for each in (name, *others)] == [lookup.Fetched(blob, name=name)] * (1 + len(others))


def test_a_name_without_a_tag_is_only_the_latest(store, tiny):
    add_to_ollama(store, "moe/30b", tiny)
    assert "pymoe list" in refusal("inspect", "moe")


def test_ollamas_newer_layout(store, tiny, other_tiny):
    add_to_ollama(store, "moe/latest", other_tiny)  # left for older versions
    gguf, mlx = (manifest(store, *models, tensor=b"t") for models in ([tiny], []))
    variants = [layer(store, "manifest", json.dumps(each).encode()) for each in (mlx, gguf)]
    absent = {"digest": "sha256:" + "0" * 64}
    put(store / "manifests-v2/ollama.com/library/moe/latest", {"manifests": [absent, *variants]})
    assert listed() == ["moe:latest"] and lookup.resolve("moe").read_bytes() == tiny.read_bytes()


def test_what_comes_with_an_ollama_model(store, tiny, caplog):
    _, projector, adapter, *_ = add_to_ollama(
        store, "moe/latest", tiny, projector=b"p", adapter=b"a", template=b"t", system=b"s"
    )
    fetched = lookup.fetch("moe")
    assert (fetched.projector, fetched.adapters) == (projector, (adapter,))
    assert "without its template, system prompt" in caplog.text
    lookup.resolve("moe")
    assert "only serve applies the adapters" in caplog.text


def test_ollamas_shards_stream_in_any_order_and_nothing_of_its_changes(home, store, tiny, shards):
    add_to_ollama(store, "moe/latest", *reversed(shards))
    before = state_of(home)
    with (
        pymoe.Model("moe", "50%", "cpu", context=64, threads=1) as split,
        pymoe.Model(tiny, None, "cpu", context=64, threads=1) as whole,
    ):
        assert (split.logits(PROMPT[:4]) == whole.logits(PROMPT[:4])).all() and split.stats.bytes_read
    assert call_json("list")["models"][0]["bytes"] == sum(shard.stat().st_size for shard in shards)
    assert state_of(home) == before


def test_every_ollama_store_is_read_and_the_first_keeps_a_name(home, store, tiny, other_tiny, monkeypatch):
    moved, service, system = home / "moved", home / "big drive", home / "system"
    monkeypatch.setenv("OLLAMA_MODELS", f'"{moved}"')
    monkeypatch.setattr(ollama, "SERVICE_STORES", (system, store))
    unit = f'[Service]\r\n#Environment=OLLAMA_MODELS=/no\r\nEnvironment="A=b" "OLLAMA_MODELS={service}"\r\n'
    put(home / "ollama.service.d/override.conf", unit.encode())
    (first,) = add_to_ollama(moved, "moe/latest", tiny)
    (second,) = add_to_ollama(store, "moe/latest", other_tiny)
    add_to_ollama(service, "moe/latest", tiny)
    add_to_ollama(service, "a/1", tiny)
    add_to_ollama(system, "b/1", tiny)
    name, by_id, *rest = listed()
    assert (name, rest) == ("moe:latest", ["a:1", "b:1"]) and by_id.startswith("moe:latest@")
    assert (lookup.resolve("moe"), lookup.resolve(by_id)) == (first, second)


@pytest.mark.parametrize(
    ("family", "tensor", "is_own"),
    [
        ("glm4moelite", "output.weight", True),
        ("qwen35moe", "v.blk.0.attn_q.weight", True),
        ("qwen3next", "blk.0.ssm_dt", True),
        ("qwen3next", "blk.0.ssm_dt.bias", False),
        ("laguna", "blk.0.attn_g.weight", True),
        ("nemotron_h_moe", "blk.1.ffn_latent_in.weight", True),
    ],
)
def test_ollamas_own_layouts_are_told_from_the_usual_ones(store, tmp_path, family, tensor, is_own):
    writer = gguf.GGUFWriter(tmp_path / "model.gguf", family)
    writer.add_tensor(tensor, np.ones(8, np.float32))
    finish(writer)
    add_to_ollama(store, "model/1", tmp_path / "model.gguf", family=family)
    (model,) = ollama.models([])
    assert ("only Ollama reads" in model.trouble) == is_own


def test_damage_is_named_and_hides_no_other_model(store, tiny, other_tiny, shards, caplog):
    library = store / "manifests/registry.ollama.ai/library"
    add_to_ollama(store, "good/1", tiny)
    add_to_ollama(store, "gone/1", other_tiny)[0].unlink()
    put(add_to_ollama(store, "short/1", tiny, projector=b"whole")[1], b"w")
    add_to_ollama(store, "cloud/1")
    add_to_ollama(store, "own/1", tiny, family="gptoss")
    add_to_ollama(store, "odd/1", tiny, shards[0])
    put(library / "cut/1", b'{"layers": [')
    put(library / "binary/1", b"\x80\x81")
    put(library / "list/1", [])
    put(library / "digest/1", {"layers": [7, layer(store, "model", b"") | {"digest": "sha256:../x"}]})
    put(library / "good/.DS_Store", b"")
    (library / "link").mkdir()
    (library / "link/1").symlink_to("nowhere")
    os.mkfifo(library / "link/pipe")
    causes = {
        "gone:1": "is missing",
        "short:1": "has 1 bytes",
        "cloud:1": "no GGUF",
        "own:1": "only Ollama reads",
        "odd:1": "not the shards of one model",
        "cut:1": "damaged",
        "binary:1": "not UTF-8",
        "list:1": "damaged",
        "digest:1": "no SHA-256",
        "link:1": "No such file",
        "link:pipe": "not a small text file",
    }
    text = call("list").stdout
    for name, cause in causes.items():
        assert cause in refusal("inspect", name)
        assert text.count(f"Ollama's {name} cannot be used") == 1
    assert sorted(listed()) == sorted([*causes, "good:1"])
    assert [model.name for model in installed.models()] == ["good:1"] and len(caplog.records) == len(causes)


def test_a_folder_that_cannot_be_read_gets_a_line(home, store, studio, tiny, monkeypatch, caplog):
    add_to_ollama(store, "good/1", tiny)
    add_to_lm_studio(studio, Q4, tiny)
    (store / "manifests/loop").mkdir()
    real = os.listdir

    def listdir(folder):  # root can read any
        if folder == store / "manifests/loop":
            raise PermissionError(13, "Permission denied", str(folder))
        return real(folder)

    monkeypatch.setattr(os, "listdir", listdir)
    monkeypatch.setenv("OLLAMA_MODELS", str(home / "unmounted"))
    put(home / ".lmstudio-home-pointer", b"\x80")
    put(home / ".lmstudio/settings.json", b"{")
    put(home / ".lmstudio/.internal/model-index-cache.json", {"models": [None, {"defaultIdentifier": 1}]})
    put(home / ".lmstudio/hub/models/a/b/manifest.json", {"dependencies": 3})
    said = call_json("list")
    assert [model["model"] for model in said["models"]] == ["moe", "good:1"]
    for line, words in zip(said["problems"], ("pointer", "settings.json", "unmounted", "denied"), strict=True):
        assert words in line
    refusal("inspect", "absent:1")
    assert "Permission denied" in caplog.text


def test_lm_studio_names_are_as_short_as_they_can_be(studio, tiny):
    q4 = add_to_lm_studio(studio, Q4, tiny)
    projector = put(q4.with_name("mmproj-Moe-F16.gguf"), b"p")
    put(q4.with_name("downloading_Moe-Q2_K.gguf.part"), b"")
    put(studio / "pub/Moe-MLX-4bit/model.safetensors", b"")
    assert listed() == ["moe"]
    for name in ("moe", "Moe@Q4_K_M", "pub/moe", "pub/moe@q4_k_m", Q4):
        assert lookup.fetch(name) == lookup.Fetched(q4, projector, name="moe")
    add_to_lm_studio(studio, "pub/Moe-GGUF/Moe-UD-Q5_K_XL.gguf", tiny)
    assert listed() == ["moe@q4_k_m", "moe@q5_k_xl"]
    assert "moe@q4_k_m (LM Studio), moe@q5_k_xl (LM Studio)" in refusal("inspect", "moe")
    theirs = add_to_lm_studio(studio, "rival/Moe-GGUF/Moe-Q4_K_M.gguf", tiny)
    assert listed() == ["pub/moe@q4_k_m", "moe@q5_k_xl", "rival/moe"] and lookup.resolve("rival/moe") == theirs


def test_lm_studios_catalogue_and_index_name_its_models(home, studio, tiny):
    q4 = add_to_lm_studio(studio, Q4, tiny)
    base = {"type": "model", "purpose": "baseModel", "modelKeys": ["pub/moe-mlx-4bit", "pub/moe-gguf"]}
    put(home / ".lmstudio/hub/models/maker/moe-20b/manifest.json", {"dependencies": [base]})
    assert listed() == ["maker/moe-20b"] and lookup.resolve("maker/moe-20b") == lookup.resolve("moe") == q4
    q8 = add_to_lm_studio(studio, Q8, tiny)
    assert listed() == ["maker/moe-20b@q4_k_m", "maker/moe-20b@q8_0"]
    names = {"maker/moe-20b": q8, "deleted": home / "deleted.gguf"}
    entries = [{"defaultIdentifier": name, "entryPoint": {"absPath": str(path)}} for name, path in names.items()]
    put(home / ".lmstudio/.internal/model-index-cache.json", {"models": entries})
    assert listed() == ["maker/moe-20b@q4_k_m", "maker/moe-20b"] and lookup.resolve("maker/moe-20b") == q8


def test_lm_studios_moved_folders_and_shards(home, tiny, shards):
    put(home / ".lmstudio-home-pointer", f"\ufeff{home / 'moved home'}\r\n".encode())
    put(home / "moved home/settings.json", {"downloadsFolder": str(home / "drive")})
    add_to_lm_studio(home / "moved home/models", "a/Early/m.gguf", tiny)
    add_to_lm_studio(home / "elsewhere", "Old-GGUF/m.gguf", tiny)
    (home / ".cache/lm-studio/models").mkdir(parents=True)
    (home / ".cache/lm-studio/models/a").symlink_to(home / "elsewhere")
    parts = [add_to_lm_studio(home / "drive", f"a/Big-GGUF/Q8_0/{shard.name}", shard) for shard in shards]
    assert listed() == ["big", "early", "old"] and lookup.resolve("big") == parts[0]
    parts[-1].unlink()
    assert "finish the download" in refusal("inspect", "big") and listed() == ["big", "early", "old"]


def test_one_name_in_both_programs(store, studio, tiny):
    (blob,), q4 = add_to_ollama(store, "moe/latest", tiny), add_to_lm_studio(studio, Q4, tiny)
    assert listed() == ["moe@q4_k_m", "moe:latest"]
    assert (lookup.resolve("moe:latest"), lookup.resolve("moe@q4_k_m")) == (blob, q4)
    assert "moe@q4_k_m (LM Studio), moe:latest (Ollama)" in refusal("inspect", "moe")


def test_a_repository_is_not_downloaded_twice(store, studio, tiny):
    q8 = add_to_lm_studio(studio, Q8, tiny)
    (blob,) = add_to_ollama(store, "hf.co/pub/Moe-GGUF/Q2_K", tiny)
    assert lookup.fetch("pub/Moe-GGUF:Q8_0") == lookup.fetch("pub/Moe-GGUF", q8.name) == lookup.Fetched(q8)
    assert lookup.fetch("pub/Moe-GGUF:q2_k") == lookup.Fetched(blob)
    for arguments in (("inspect", "pub/Moe-GGUF:Q6_K"), ("pull", "pub/Moe-GGUF:Q8_0"), ("plan", "pub/Moe-GGUF")):
        with pytest.raises(Asked):
            call(*arguments)


def test_a_path_and_a_downloaded_repository_keep_their_meaning(store, tiny, tmp_path):
    (blob,) = add_to_ollama(store, "moe/latest", tiny)
    (tmp_path / "moe:latest").mkdir()
    add_to_ollama(store, "registry.ollama.ai/org/moe/Q8_0", tiny)
    own, ours = put(tmp_path / "moe", tiny.read_bytes()), put(repo_folder("org/moe") / "m-Q8_0.gguf", tiny.read_bytes())
    assert lookup.resolve("moe").samefile(own) and lookup.resolve("org/moe:Q8_0") == ours
    assert lookup.resolve("moe:latest") == blob


def test_plan_and_serve_take_these_names(store, studio, tiny):
    (blob,) = add_to_ollama(store, "registry.ollama.ai/me/coder/latest", tiny)
    for name in (Q4, Q8):
        add_to_lm_studio(studio, name, tiny)
    plans = call_json("plan", "me/coder", "moe", "--machine", "laptop-16")["plans"]
    assert [plan["model"] for plan in plans] == ["me/coder", "moe@q4_k_m", "moe@q8_0"]
    flags = call_json("serve", "-m", "me/coder", "--dry-run", "-dev", "none")["arguments"]
    assert (flags[flags.index("-m") + 1], flags[flags.index("--alias") + 1]) == (str(blob), "me/coder:latest")


def test_rm_refuses_and_says_whose_they_are(home, store, studio, tiny):
    add_to_ollama(store, "big/1", tiny)
    add_to_lm_studio(studio, Q4, tiny)
    before = state_of(home)
    assert "ollama rm big:1" in refusal("rm", "big:1")
    assert all("LM Studio's" in refusal("rm", name) for name in ("moe", "pub/Moe-GGUF:Q4_K_M"))
    assert state_of(home) == before
