"""`repo:quant`, `pull`, `list` and `rm`, against a stand-in for Hugging Face."""

import base64
import errno
import math
import os
import pty
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
from huggingface_hub import scan_cache_dir, try_to_load_from_cache
from huggingface_hub.utils._shared_blobs import publish_blob_to_shared_store
from support import PROMPT, call, call_json, full_disk, light_flags, pymoe_command, server_flags, wait_until
from support.mock_hub import TOKEN, oid, serving
from support.other_programs import put, use_home

from pymoe import Error, programs
from pymoe.lab.bench.server import Server
from pymoe.lab.bench.service import free_port
from pymoe.models import lookup, quants
from pymoe.models.downloaded import files_under, names_in
from pymoe.models.hub import client, downloader
from pymoe.system.folders import hub_folder, hub_repo_folder, prompts_folder, repo_folder

Q8, XL = "org/moe:Q8_0", "org/moe:UD-Q4_K_XL"
SIDECARS = {"mmproj-F16.gguf": b"GGUF projector", "mtp-moe-Q8_0.gguf": b"GGUF head"}
SIDECAR_BYTES = sum(map(len, SIDECARS.values()))


@pytest.fixture(autouse=True)
def own_home(tmp_path, monkeypatch):
    use_home(tmp_path / "user", monkeypatch)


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
    for module in (client, downloader):
        monkeypatch.setattr(module, "time", SimpleNamespace(sleep=slept.append))
    return slept


def fails(status, *arguments):
    done = call(*arguments)
    assert done.returncode == status, done.stderr
    return done.stderr


def listed():
    return [model["model"] for model in call_json("list")["models"]]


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
        ("m-20250101120000 mmproj-20250101120000", None, "m-20250101120000 mmproj-20250101120000"),
        ("m-MTP-Q8_0", "Q8_0", "m-MTP-Q8_0"),
        ("m-Q4_0 mmproj-F16 mmproj-Q8_0 mtp-m-Q4_0 mtp-m-Q8_0", "Q4_0", "m-Q4_0 mmproj-Q8_0 mtp-m-Q4_0"),
    ],
)
def test_the_choice_of_files(names, wanted, chosen):
    choice = quants.choose("org/moe", [f"{name}.gguf" for name in names.split()], wanted)
    assert choice.shards + choice.sidecars == [f"{name}.gguf" for name in chosen.split()]


SPLIT = "Q4_0/m-Q4_0-00001-of-00002 Q4_0/m-Q4_0-00002-of-00002 Q4_0/m-Q4_0-00001-of-00003.old"


@pytest.mark.parametrize(
    ("names", "wanted", "file"),
    [
        ("m-Q2_K m-Q8_0 m-UD-Q4_K_M imatrix-Q4_K_M dflash-m-Q4_K_M mmproj-BF16 mmproj-Q5_0", None, None),
        ("m-Q2_K m-Q8_0 mtp-m-F16 mtp-m-Q6_K", None, None),
        ("eagle3-m m-IQ1_S m-Q2_K mmproj-a mmproj-b", None, None),
        ("m-BF16 m.F16 m-mmproj-F32 m-mmproj-Q8_0", "f16", None),
        ("m-UD-Q4_K_XL m-Q4_K_S mtp-m-Q4_0 mtp-m-Q4_K_XL", "Q4_K_XL", None),
        (f"{SPLIT} Q4_0/mmproj-F32 Q8_0/mtp-m-Q4_0 mmproj-Q4_0 mtp-m-Q2_K mtp-m-Q5_0", "Q4_0", None),
        (f"{SPLIT} m-Q8_0 Q4_0/deeper/mmproj-F16 mtp-m-Q4_0 mtp-m-Q8_0", None, "Q4_0/m-Q4_0-00002-of-00002.gguf"),
    ],
)
def test_the_choice_is_that_of_llama_server(monkeypatch, names, wanted, file):
    files = {f"{name}.gguf": name.encode() for name in sorted(names.split())}
    flags = ["-hf", f"org/moe:{wanted}" if wanted else "org/moe", *(["-hff", file] if file else [])]
    with serving(files, monkeypatch) as site:
        command = [programs.path("llama-server"), *flags, "--spec-type", "draft-mtp", "-dev", "none"]
        subprocess.run(command, env=os.environ | {"PYMOE_PLAN": "print"}, capture_output=True, timeout=60)
    choice = quants.choose("org/moe", files, wanted, file)
    assert sorted(choice.shards + choice.sidecars) == names_in(hub_repo_folder("org/moe") / "snapshots" / site.commit)


def test_a_download_is_in_hugging_faces_cache_and_then_needs_no_network(site, shards):
    got = lookup.fetch("org/moe:q4_k_xl")
    assert (got.projector.read_bytes(), got.mtp.read_bytes()) == tuple(SIDECARS.values())
    assert site.sent == split_bytes(site)
    assert try_to_load_from_cache("org/moe", got.projector.name, hub_folder()) == str(got.projector)
    site.requests.clear()
    assert lookup.fetch(XL) == lookup.fetch("org/moe") == got
    assert call_json("verify", "-m", XL, "--device", "cpu", "--tokens", 8)["exact"]
    assert call_json("inspect", XL)["layers"] and not site.requests


@pytest.mark.parametrize("variable", ["XDG_CACHE_HOME", "HF_HOME"])
def test_upstreams_own_hf_flag_streams_and_shares_the_cache(site, tiny, tmp_path, monkeypatch, variable):
    monkeypatch.setenv(variable, str(tmp_path / "elsewhere"))
    site.largest_whole = math.inf
    if variable == "HF_HOME":
        lookup.fetch(Q8)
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
    assert lookup.resolve(Q8).read_bytes() == tiny.read_bytes()
    assert site.sent < tiny.stat().st_size * 1.2 and listed() == [Q8]


def test_a_silent_connection_is_replaced(site, tiny, monkeypatch):
    monkeypatch.setattr(client, "PATIENCE_S", 0.5)
    site.stall_at = tiny.stat().st_size // 2
    assert lookup.resolve(Q8).read_bytes() == tiny.read_bytes()
    assert site.sent < tiny.stat().st_size * 1.2


def test_a_download_that_keeps_failing_says_so(site, waits):
    site.failing = [("/moe-Q8_0.gguf", 503)] * (downloader.ATTEMPTS + 2)
    assert "(status 503); run this again to resume it" in fails(1, "pull", Q8)
    assert lookup.resolve(Q8).exists() and not site.failing


def test_a_very_large_file_comes_in_ranges(site, tiny, monkeypatch):
    assert tiny.stat().st_size > site.largest_whole
    monkeypatch.setattr(downloader, "SPAN", tiny.stat().st_size // 3 + 1)
    assert lookup.resolve(Q8).read_bytes() == tiny.read_bytes() and site.sent == SIDECAR_BYTES + tiny.stat().st_size
    assert sum(host == "storage" and path.endswith("/moe-Q8_0.gguf") for host, _, path, _ in site.requests) == 3


@pytest.mark.parametrize(("kept", "has_ranges"), [(100, True), (None, True), (100, False)])
def test_what_upstream_or_the_last_release_began_is_resumed(site, tiny, caplog, kept, has_ranges):
    data, site.has_ranges, site.largest_whole = tiny.read_bytes(), has_ranges, math.inf
    begun = put(hub_repo_folder("org/moe") / f"blobs/{oid(data)}.downloadInProgress", data[:kept]).stat().st_size
    assert lookup.resolve(Q8).read_bytes() == data and listed() == [Q8]
    assert site.sent == SIDECAR_BYTES + len(data) - begun * has_ranges
    assert ("starts again" in caplog.text) != has_ranges


def test_a_full_drive_is_not_blamed_on_the_network(site):
    with full_disk(1000):
        assert "cannot write" in fails(1, "pull", Q8)


def test_a_drive_without_links(site, tiny, monkeypatch, caplog):
    def refuse(*_):
        raise PermissionError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(Path, "symlink_to", refuse)
    assert lookup.resolve(Q8).read_bytes() == tiny.read_bytes() and "so it is moved" in caplog.text
    assert call_json("rm", Q8)["freed_bytes"] == site.sent


def test_two_downloads_at_once_fetch_each_byte_once(site):
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(lookup.fetch, [XL, XL])
    assert first == second and site.sent == split_bytes(site)


def test_damage_is_never_served(site, tiny):
    site.files = site.revisions[site.commit] = {"moe-Q8_0.gguf": tiny.read_bytes()}
    site.damaged = True
    assert "SHA-256" in fails(1, "pull", Q8) and listed() == []
    site.damaged = False
    os.truncate(lookup.resolve(Q8), 1000)
    assert lookup.resolve(Q8).read_bytes() == tiny.read_bytes()


def test_a_rate_limit_is_waited_out(site, waits):
    site.limited = [("GET", "/refs"), ("GET", "/tree/"), ("GET", "/resolve/"), ("GET", f"{site.commit}/mtp")]
    assert lookup.fetch(Q8).projector and not site.limited and waits == [7] * 4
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
    assert lookup.resolve(Q8).exists()


@pytest.mark.parametrize("refs", [(404, b""), (400, b""), (501, b""), (200, b"<html>"), (200, {})], ids=str)
def test_a_mirror_without_branches(site, caplog, refs):
    site.refs = refs
    assert call_json("inspect", Q8)["layers"] and call_json("pull", Q8)["projector"]
    assert f"the mirror {site.hub} lists no branches" in caplog.text
    assert f"on the mirror {site.hub}" in fails(2, "pull", "org/absent")


def test_llama_server_loads_from_a_mirror_without_branches(site, tiny):
    site.refs, site.largest_whole = (404, b""), math.inf
    with Server(["-hf", Q8, "--no-mmproj", *light_flags(tiny)[2:]]) as server:
        assert "lists no branches" in server.log() and Q8 in server.get("/props")
    with pytest.raises(Error, match="lists no files of org/absent"):
        Server(["-hf", "org/absent", *light_flags(tiny)[2:]])


def test_a_mirrors_password_goes_to_it_alone(site, monkeypatch):
    site.login = f"Basic {base64.b64encode(b'me:s3cret/').decode()}"
    monkeypatch.setenv("HF_ENDPOINT", site.hub.replace("://", "://me:s3cret%2F@"))
    assert lookup.resolve(Q8).exists() and {token for host, _, _, token in site.requests if host == "storage"} == {None}
    assert "s3cret" not in fails(2, "pull", "org/absent")


def test_a_mirror_on_this_machine_is_not_asked_through_a_proxy(site):
    proxy = {"http_proxy": f"http://127.0.0.1:{free_port()}", "no_proxy": "", "NO_PROXY": ""}
    assert pymoe_command("pull", Q8, env=proxy).returncode == 0


def test_a_desktops_socks_proxy_is_passed_over(site):
    done = pymoe_command("pull", Q8, env={"all_proxy": f"socks://127.0.0.1:{free_port()}"})
    assert done.returncode == 0 and done.stderr.count("ALL_PROXY is ignored") == 1


def test_a_file_by_name(site, tiny):
    site.publish({"odd name+#1.gguf": tiny.read_bytes(), "moe-Q8_0.gguf": b"x"})
    assert lookup.fetch("org/moe", "odd name+#1.gguf").path.read_bytes() == tiny.read_bytes()


def test_revisions_are_never_mixed_and_older_ones_stay_usable(site, tiny, other_tiny):
    old, split = lookup.fetch(Q8), lookup.fetch(XL)
    site.publish(site.files | {"moe-Q8_0.gguf": other_tiny.read_bytes(), "mmproj-F16.gguf": b"GGUF newer"})
    assert call_json("inspect", "org/moe:Q8_0") and lookup.fetch(Q8) == old
    call_json("pull", Q8)
    new = lookup.fetch(Q8)
    assert (new.path.read_bytes(), new.projector.read_bytes()) == (other_tiny.read_bytes(), b"GGUF newer")
    assert {path.parent.name for path in (new.path, new.projector, new.mtp)} == {site.commit}
    assert lookup.fetch(XL) == split
    assert call_json("rm", Q8)["freed_bytes"] == 2 * tiny.stat().st_size + len(b"GGUF newer")
    assert listed() == [XL] and lookup.fetch(XL) == split  # with the head, whose blob both revisions shared
    assert not scan_cache_dir(hub_folder()).warnings


def test_an_earlier_versions_downloads_keep_working(site, tiny):
    old = put(repo_folder("org/moe") / "moe-Q8_0.gguf", tiny.read_bytes())
    put(old.with_name("dflash-moe-Q8_0.gguf"), tiny.read_bytes())
    assert lookup.resolve(Q8) == lookup.resolve("org/moe") == old and listed() == [Q8] and not site.requests
    assert call_json("pull", Q8)["projector"] and site.sent == SIDECAR_BYTES
    assert call_json("rm", Q8)["freed_bytes"] == tiny.stat().st_size + site.sent and not old.exists()


def test_an_earlier_versions_partial_download_resumes(site, tiny):
    data = tiny.read_bytes()
    put(repo_folder("org/moe") / f"moe-Q8_0.gguf.{oid(data)}.part", data[:-100])
    assert listed() == ["org/moe:unfinished"]
    assert lookup.resolve(Q8).read_bytes() == data and site.sent == SIDECAR_BYTES + 100


def test_plan_covers_every_quant_from_headers_alone(site, tiny, tmp_path):
    found = dict(lookup.headers("org/moe", tmp_path, every_quant=True))
    assert set(found) == {Q8, XL} and site.sent < tiny.stat().st_size * 0.6
    assert {lookup.inspect(path).expert_bytes for path in found.values()} == {lookup.inspect(tiny).expert_bytes}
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
    plain, split = lookup.fetch(Q8), lookup.fetch(XL)
    sizes = {model["model"]: model["bytes"] for model in call_json("list")["models"]}
    assert sizes == {XL: split_bytes(site), Q8: tiny.stat().st_size + SIDECAR_BYTES}
    theirs = put(plain.path.with_name("model.safetensors"), b"theirs")
    before = files_under(hub_folder())
    for wrong in ("org/moe", "org/moe:Q4_K_XL", "org/moe:", "org/..", "org/other", "", plain.path):
        fails(2, "rm", wrong)
    assert "--prompts" in fails(2, "rm") and files_under(hub_folder()) == before
    assert call_json("rm", "org/moe:q8_0") == {"removed": [Q8], "freed_bytes": tiny.stat().st_size}
    assert lookup.find("org/moe", "UD-Q4_K_XL") == split
    assert call("rm", "org/moe").stdout.startswith(f"removed {XL}")
    assert files_under(hub_repo_folder("org/moe")) == [hub_repo_folder("org/moe") / "refs/main", theirs]


def test_rm_leaves_no_folder_behind_and_follows_no_link_outwards(site, tiny, tmp_path):
    own = put(tmp_path / "own.gguf", tiny.read_bytes())
    lookup.resolve(Q8).with_name("moe-Q2_K.gguf").symlink_to(own)
    put(hub_repo_folder("org/moe") / "blobs" / f"{'a' * 64}{downloader.PARTIAL}", b"GG")
    assert [call_json("rm", f"org/moe:{name}")["freed_bytes"] for name in ("Q2_K", "unfinished")] == [0, 2]
    call_json("rm", Q8)
    assert own.exists() and not hub_repo_folder("org/moe").exists()


def as_hf_downloads(repo, data):
    """With Xet, which the stand-in does not speak: the blob then moves to a folder that all repositories share."""
    root, commit = hub_repo_folder(repo), "1" * 40
    blob = put(root / "blobs" / oid(data), data)
    assert publish_blob_to_shared_store(
        blob_path=str(blob), xet_hash="e" * 64, cache_dir=hub_folder(), expected_size=len(data)
    )
    put(root / "refs/main", commit.encode())
    put(root / f"trees/{commit}.json", b"{}")
    (entry := root / "snapshots" / commit / "moe-Q8_0.gguf").parent.mkdir(parents=True)
    entry.symlink_to(os.path.relpath(blob, entry.parent))
    return entry


@pytest.mark.parametrize("straight", [False, True])
def test_rm_frees_a_shared_blob_with_its_last_user(site, tiny, straight):
    data = tiny.read_bytes()
    ours, theirs = as_hf_downloads("org/moe", data), as_hf_downloads("org/other", data)
    shared = ours.resolve()
    if straight:  # as llama-server -hf links a blob that is there already
        theirs.unlink()
        theirs.symlink_to(os.path.relpath(shared, theirs.parent))
    assert listed() == [Q8, "org/other:Q8_0"]
    assert call_json("rm", Q8)["freed_bytes"] == 0 and theirs.read_bytes() == data
    assert call_json("rm", "org/other")["freed_bytes"] == len(data) and not shared.exists()
    assert not list(hub_folder().glob("models--*"))


def test_rm_spares_a_shared_blob_for_a_copied_repository(site, tiny):
    as_hf_downloads("org/moe", tiny.read_bytes())
    shutil.copytree(hub_repo_folder("org/moe"), hub_repo_folder("org/copy"), symlinks=True)
    assert call_json("rm", Q8)["freed_bytes"] == 0 and lookup.resolve("org/copy").read_bytes() == tiny.read_bytes()
    assert call_json("rm", "org/copy")["freed_bytes"] == tiny.stat().st_size


def test_stored_prompts_are_counted_and_cleared(site, tmp_path):
    assert call_json("rm", "--prompts")["freed_bytes"] == 0 and "no models" in call("list").stdout
    lookup.fetch(Q8)
    stored = [put(prompts_folder() / name, bytes(2048)) for name in ("a", "model/b")]
    (prompts_folder() / "link").symlink_to(put(tmp_path / "outside/file", b"x").parent)
    assert call_json("list")["prompts"]["bytes"] == 4096 and "stored prompts: 4 KiB" in call("list").stdout
    assert call_json("rm", "--prompts")["freed_bytes"] == 4096
    assert not any(path.exists() for path in stored) and stored[1].parent.is_dir()
    assert (tmp_path / "outside/file").exists() and listed() == [Q8]
