"""`repo:quant`, `pull`, `list` and `rm`, against a stand-in for Hugging Face."""

import io
import os
import pty
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from huggingface_hub import scan_cache_dir, try_to_load_from_cache
from mock_hub import TOKEN, oid, serving
from support import PROMPT, call, call_json, server_flags, wait_until

from pymoe import downloader, fetch, hub, quants, remote
from pymoe.bench.server import Server
from pymoe.downloaded import files_under
from pymoe.folders import hub_folder, hub_repo_folder, prompts_folder, repo_folder

Q8, XL = "org/moe:Q8_0", "org/moe:UD-Q4_K_XL"
SIDECARS = {"mmproj-F16.gguf": b"GGUF projector", "mtp-moe-Q8_0.gguf": b"GGUF head"}
SIDECAR_BYTES = sum(map(len, SIDECARS.values()))


@pytest.fixture
def site(tiny, shards, monkeypatch):
    files = {"moe-Q8_0.gguf": tiny.read_bytes(), "dflash-moe-Q8_0.gguf": b"draft", "README.md": b"x"} | SIDECARS
    files |= {shard.name.replace("split", "UD-Q4_K_XL/moe-UD-Q4_K_XL"): shard.read_bytes() for shard in shards}
    with serving(files, monkeypatch) as site:
        yield site


@pytest.fixture
def waits(monkeypatch):
    """The seconds that would have been slept."""
    slept = []
    for module in (remote, downloader):
        monkeypatch.setattr(module, "time", SimpleNamespace(sleep=slept.append, monotonic=time.monotonic))
    return slept


def fails(status, *arguments):
    done = call(*arguments)
    assert done.returncode == status, done.stderr
    return done.stderr


def listed():
    return [model["model"] for model in call_json("list")["models"]]


def put(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    return path


def split_bytes(site):
    return SIDECAR_BYTES + sum(len(data) for name, data in site.files.items() if "XL" in name)


@pytest.mark.parametrize(
    ("names", "wanted", "chosen"),
    [
        ("MTP/m-Q8_0 dflash-m-Q8_0 dspark-m-Q8_0 eagle3-m-Q8_0 imatrix-Q8_0 m-Q8_0", "Q8_0", "m-Q8_0"),
        ("MTP/m-Q8_0-MTP m-Q2_K m-Q8_0", None, "m-Q8_0"),
        ("m-Q2_K m-Q8_0 m-UD-Q4_K_M", None, "m-UD-Q4_K_M"),
        ("m-IQ1_S m-Q2_K", None, "m-IQ1_S"),
        ("m-BF16 m-F16", "f16", "m-F16"),
        ("UD-Q4_K_M/m-UD-Q4_K_M m-Q4_K_M", "Q4_K_M", "m-Q4_K_M"),
        ("a/m-Q8_0 b/m-Q8_0", "b-m-Q8_0", "b/m-Q8_0"),
        ("m-MTP-Q8_0", "Q8_0", "m-MTP-Q8_0"),
        ("m-Q4_0 mmproj-F16 mmproj-Q8_0 mtp-m-Q4_0 mtp-m-Q8_0", "Q4_0", "m-Q4_0 mmproj-Q8_0 mtp-m-Q4_0"),
    ],
)
def test_the_choice_of_files(names, wanted, chosen):
    choice = quants.choose("org/moe", [f"{name}.gguf" for name in names.split()], wanted)
    assert choice.shards + choice.sidecars == [f"{name}.gguf" for name in chosen.split()]


def test_a_download_is_in_hugging_faces_cache_and_then_needs_no_network(site, shards):
    got = hub.fetch("org/moe:q4_k_xl")
    assert (got.projector.read_bytes(), got.mtp.read_bytes()) == tuple(SIDECARS.values())
    assert site.sent == split_bytes(site)
    assert try_to_load_from_cache("org/moe", got.projector.name, hub_folder()) == str(got.projector)
    site.requests.clear()
    assert hub.fetch(XL) == hub.fetch("org/moe") == got
    assert call_json("verify", "-m", XL, "--device", "cpu", "--tokens", 8)["exact"]
    assert call_json("inspect", XL)["layers"] and not site.requests


@pytest.mark.parametrize("variable", ["XDG_CACHE_HOME", "HF_HOME"])
def test_upstreams_own_hf_flag_streams_and_shares_the_cache(site, tiny, tmp_path, monkeypatch, variable):
    monkeypatch.setenv(variable, str(tmp_path / "elsewhere"))
    if variable == "HF_HOME":
        hub.fetch(Q8)
    with Server([*server_flags(tiny)[2:], "-hf", Q8, "--no-mmproj"], {"ONEBIT_MOE_SLOTS": "25%"}) as server:
        server.complete(PROMPT, 4)
        assert server.counters()["evictions"] > 0
    assert call_json("pull", Q8)["mtp"] and site.sent == SIDECAR_BYTES + tiny.stat().st_size


def test_a_killed_download_showed_progress_and_resumes(site, tiny):
    site.stall_at = tiny.stat().st_size // 2
    screen, terminal = pty.openpty()
    command, shown = [sys.executable, "-m", "pymoe", "pull", Q8], b""
    with subprocess.Popen(command, stderr=terminal, env=os.environ | {"TERM": "xterm"}) as process:
        os.close(terminal)
        try:
            while b"moe-Q8_0.gguf" not in shown.replace(b"mtp-moe", b""):
                shown += os.read(screen, 4096)
            blob = hub_repo_folder("org/moe") / "blobs" / oid(tiny.read_bytes())
            wait_until(lambda: downloader.arrived(blob) > tiny.stat().st_size // 3, 20)
            assert "being downloaded" in fails(1, "rm", "org/moe:unfinished")
        finally:
            process.kill()
            os.close(screen)
    assert listed() == ["org/moe:unfinished"]
    assert hub.resolve(Q8).read_bytes() == tiny.read_bytes()
    assert site.sent < tiny.stat().st_size * 1.2 and listed() == [Q8]


def test_a_silent_connection_is_replaced(site, tiny, monkeypatch):
    monkeypatch.setattr(remote, "PATIENCE_S", 1)
    site.stall_at = tiny.stat().st_size // 2
    assert hub.resolve(Q8).read_bytes() == tiny.read_bytes()
    assert site.sent < tiny.stat().st_size * 1.2


def test_a_download_that_keeps_failing_says_so(site, waits):
    site.limited = [("HEAD", "/resolve/")] * 100
    assert "resume" in fails(1, "pull", Q8)


def test_two_downloads_at_once_fetch_each_byte_once(site):
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(hub.fetch, [XL, XL])
    assert first == second and site.sent == split_bytes(site)


def test_damage_is_never_served(site, tiny):
    site.files = site.revisions[site.commit] = {"moe-Q8_0.gguf": tiny.read_bytes()}
    site.damaged = True
    assert "SHA-256" in fails(1, "pull", Q8) and listed() == []
    site.damaged = False
    os.truncate(hub.resolve(Q8), 1000)
    assert hub.resolve(Q8).read_bytes() == tiny.read_bytes()


def test_a_rate_limit_is_waited_out(site, waits):
    site.limited = [("GET", "/refs"), ("GET", "/tree/"), ("HEAD", "/resolve/"), ("GET", "/resolve/")]
    assert hub.fetch(Q8).projector and not site.limited and waits.count(7) == 3
    site.limited = [("GET", "/refs")] * 1000
    assert "try again later" in fails(1, "pull", Q8)


def test_a_renamed_private_repository_and_where_the_token_goes(site, monkeypatch):
    site.private = True
    assert "HF_TOKEN" in fails(2, "pull", "org/old:Q8_0")
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    assert call_json("inspect", "org/old:Q8_0")["layers"]
    assert call_json("pull", "org/old:Q8_0")["path"].endswith("/moe-Q8_0.gguf")
    assert {token for host, _, _, token in site.requests if host == "storage"} == {None}


def test_a_gated_repository(site, monkeypatch):
    site.gated = True
    for command in ("pull", "inspect"):
        assert f"accept its terms at {site.hub}/org/moe and set HF_TOKEN" in fails(2, command, Q8)
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    assert hub.resolve(Q8).exists()


def test_a_mirror_without_branches_and_a_file_by_name(site, tiny):
    site.has_refs = False
    site.publish({"odd name+#1.gguf": tiny.read_bytes(), "moe-Q8_0.gguf": b"x"})
    assert hub.fetch("org/moe", "odd name+#1.gguf").path.read_bytes() == tiny.read_bytes()


def test_revisions_are_never_mixed_and_older_ones_stay_usable(site, tiny, other_tiny):
    old, split = hub.fetch(Q8), hub.fetch(XL)
    site.publish(site.files | {"moe-Q8_0.gguf": other_tiny.read_bytes(), "mmproj-F16.gguf": b"GGUF newer"})
    assert call_json("inspect", "org/moe:Q8_0") and hub.fetch(Q8) == old
    call_json("pull", Q8)
    new = hub.fetch(Q8)
    assert (new.path.read_bytes(), new.projector.read_bytes()) == (other_tiny.read_bytes(), b"GGUF newer")
    assert {path.parent.name for path in (new.path, new.projector, new.mtp)} == {site.commit}
    assert hub.fetch(XL) == split
    assert call_json("rm", Q8)["freed_bytes"] == 2 * tiny.stat().st_size + len(b"GGUF newer")
    assert listed() == [XL] and hub.fetch(XL) == split  # with the head, whose blob both revisions shared
    assert not scan_cache_dir(hub_folder()).warnings


def test_an_earlier_versions_downloads_keep_working(site, tiny):
    old = put(repo_folder("org/moe") / "moe-Q8_0.gguf", tiny.read_bytes())
    put(old.with_name("dflash-moe-Q8_0.gguf"), tiny.read_bytes())
    assert hub.resolve(Q8) == hub.resolve("org/moe") == old and listed() == [Q8] and not site.requests
    assert call_json("pull", Q8)["projector"] and site.sent == SIDECAR_BYTES
    assert call_json("rm", Q8)["freed_bytes"] == tiny.stat().st_size + site.sent and not old.exists()


def test_an_earlier_versions_partial_download_resumes(site, tiny):
    data = tiny.read_bytes()
    put(repo_folder("org/moe") / f"moe-Q8_0.gguf.{oid(data)}.part", data[:-100])
    assert listed() == ["org/moe:unfinished"]
    assert hub.resolve(Q8).read_bytes() == data and site.sent == SIDECAR_BYTES + 100


def test_plan_covers_every_quant_from_headers_alone(site, tiny, tmp_path):
    found = dict(hub.headers("org/moe", tmp_path, every_quant=True))
    assert set(found) == {Q8, XL} and site.sent < tiny.stat().st_size * 0.6
    assert {hub.inspect(path).expert_bytes for path in found.values()} == {hub.inspect(tiny).expert_bytes}
    assert {plan["model"] for plan in call_json("plan", "org/moe", "--device", "cpu")["plans"]} == {Q8, XL}
    assert not hub_repo_folder("org/moe").exists()


def test_bad_names_and_listings_are_explained(site, tiny, monkeypatch):
    assert "name one of UD-Q4_K_XL, Q8_0 after" in fails(2, "run", "-m", "org/moe:Q2_K")
    assert "org/absent" in fails(2, "inspect", "org/absent")
    assert "owner/repo" in fails(2, "pull", tiny)
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
        assert "HF_HUB_CACHE" in fails(1, "pull", Q8)
    for name, cause in (("../moe-Q8_0.gguf", "outside"), ("moe-Q8_0-00001-of-00002.gguf", "lacks some shards")):
        site.publish({name: b"x"})
        assert cause in fails(1, "pull", Q8)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert "HF_HUB_OFFLINE" in fails(1, "pull", Q8) and site.sent == 0


def test_rm_removes_only_what_is_named(site, tiny):
    plain, split = hub.fetch(Q8), hub.fetch(XL)
    sizes = {model["model"]: model["bytes"] for model in call_json("list")["models"]}
    assert sizes == {XL: split_bytes(site), Q8: tiny.stat().st_size + SIDECAR_BYTES}
    theirs = put(plain.path.with_name("model.safetensors"), b"theirs")
    before = files_under(hub_folder())
    for wrong in ("org/moe", "org/moe:Q4_K_XL", "org/moe:", "org/..", "org/other", "", plain.path):
        fails(2, "rm", wrong)
    assert "--prompts" in fails(2, "rm") and files_under(hub_folder()) == before
    assert call_json("rm", "org/moe:q8_0") == {"removed": [Q8], "freed_bytes": tiny.stat().st_size}
    assert hub.find("org/moe", "UD-Q4_K_XL") == split
    assert call("rm", "org/moe").stdout.startswith(f"removed {XL}")
    assert files_under(hub_repo_folder("org/moe")) == [hub_repo_folder("org/moe") / "refs/main", theirs]


def test_rm_leaves_no_folder_behind_and_follows_no_link_outwards(site, tiny, tmp_path):
    own = put(tmp_path / "own.gguf", tiny.read_bytes())
    hub.resolve(Q8).with_name("moe-Q2_K.gguf").symlink_to(own)
    put(hub_repo_folder("org/moe") / "blobs" / f"{'a' * 64}{downloader.PARTIAL}", b"GG")
    assert [call_json("rm", f"org/moe:{name}")["freed_bytes"] for name in ("Q2_K", "unfinished")] == [0, 2]
    call_json("rm", Q8)
    assert own.exists() and not hub_repo_folder("org/moe").exists()


def test_stored_prompts_are_counted_and_cleared(site, tmp_path):
    assert call_json("rm", "--prompts")["freed_bytes"] == 0 and "no models" in call("list").stdout
    hub.fetch(Q8)
    stored = [put(prompts_folder() / name, bytes(2048)) for name in ("a", "model/b")]
    (prompts_folder() / "link").symlink_to(put(tmp_path / "outside/file", b"x").parent)
    assert call_json("list")["prompts"]["bytes"] == 4096 and "stored prompts: 4 KiB" in call("list").stdout
    assert call_json("rm", "--prompts")["freed_bytes"] == 4096
    assert not any(path.exists() for path in stored) and stored[1].parent.is_dir()
    assert (tmp_path / "outside/file").exists() and listed() == [Q8]


def test_the_released_functions(site, tiny, tmp_path):
    data, target = tiny.read_bytes(), tmp_path / "to/file.gguf"
    assert hub.pick("org/moe", hub.list_quants("org/moe"), "q4_k_xl") == "UD-Q4_K_XL"
    fetch.fetch_file("org/moe", "moe-Q8_0.gguf", len(data), target)
    assert target.read_bytes() == data and files_under(target.parent) == [target]
    (part := io.BytesIO()).write(fetch.fetch_start("org/moe", "moe-Q8_0.gguf", 100))
    fetch.append_rest("org/moe", "moe-Q8_0.gguf", len(data), part)
    assert part.getvalue() == data == hub.download("org/moe", "Q8_0").read_bytes()
