"""The files that each release left on a user's drive still work. released/stored.py says what they are."""

import json
import os
import shutil
import struct

import numpy as np
import pytest
import xxhash
from released import stored
from released.interface import RELEASED
from released.stored import DOWNLOADED, INTERRUPTED, MODIFIED_NS
from support import STREAMED, assert_exact, call, call_json, mock_hub, wait_until

import pymoe
from pymoe.lab.bench.server import Server
from pymoe.models import lookup
from pymoe.native import libllama
from pymoe.planning import budget, rates
from pymoe.system.folders import prompt_notes_folder

RELEASES = sorted(path.parent.name for path in RELEASED.glob("*/files.tar.xz"))
SINCE_FDD2ECA = pytest.mark.parametrize("release", [each for each in RELEASES if each != "b0835ad"], indirect=True)
TOKENS = list(range(260, 272))


@pytest.fixture(params=RELEASES)
def release(request):
    return RELEASED / request.param


@pytest.fixture
def files(release, tmp_path):
    stored.unpack(release, folder := tmp_path.resolve() / "files")
    return folder


def test_the_releases_are_found():
    """Without them, the other tests would be skipped."""
    assert {"b0835ad", "fdd2eca"} <= set(RELEASES)


def flip(path, place):
    data = bytearray(path.read_bytes())
    data[place] ^= 1
    path.write_bytes(data)


# Mirrors.


@pytest.mark.parametrize("extent", ["whole", "partial"])
def test_a_mirror_is_read(files, extent, caplog):
    model, mirror = files / "models/plain.gguf", files / "mirrors" / extent
    # The model's own drive is the slow one, so that the mirror gets its share of so few reads.
    stream = pymoe.Stream(slots="50%", warm=False, mirrors=mirror, pace=[0.05, 1])
    assert assert_exact(model, stream, tokens=TOKENS).mirror_bytes > 0 and "dropping" not in caplog.text
    flip(mirror / "plain.gguf.mirror", -1)
    assert assert_exact(model, stream, tokens=TOKENS).mirror_bytes == 0 and "other bytes" in caplog.text


def test_a_mirrors_memo_spares_the_comparison(files, tmp_path, caplog):
    model, mirror = files / "models/plain.gguf", files / "mirrors/whole/plain.gguf.mirror"
    memo = tmp_path / "cache/pymoe/mirrors" / stored.name_for(f"{model}\n{mirror}")
    memo.parent.mkdir(parents=True)

    def compares(mirror_inode):
        memo.write_text((files / "memo.txt").read_text().format(model=model.stat().st_ino, mirror=mirror_inode))
        caplog.clear()
        pymoe.Model(model, pymoe.Stream(slots="50%", mirrors=mirror.parent), "cpu", context=256).close()
        assert "dropping" not in caplog.text
        return "comparing the mirror" in caplog.text

    assert not compares(mirror.stat().st_ino)
    assert compares(mirror.stat().st_ino + 1)


# A doctor's report.


def test_a_doctors_report_is_planned_for(release, tiny, tmp_path):
    def plan_for(path):
        return call_json("plan", tiny, "-c", 256, "-ub", 8, "--machine", path)["plans"][0]

    report = json.loads((release / "report.json").read_text())
    machine, plan = report["machine"], plan_for(release / "report.json")
    assert (plan["budget_bytes"], plan["drive_bytes_per_s"]) == (machine["usable_bytes"], machine["drive_rate"])
    assert len(plan["pools"]) == 1 + len(machine["gpus"]) > 1
    read = libllama.call("machine", release / "report.json")
    assert all(read[key] == value for key, value in machine.items() if key not in ("version", "gpus"))
    assert all(old.items() <= new.items() for old, new in zip(machine["gpus"], read["gpus"], strict=True))

    machine["usable_bytes"] //= 2
    (halved := tmp_path / "halved.json").write_text(json.dumps(report))
    assert plan_for(halved)["budget_bytes"] == machine["usable_bytes"]


# Rates and schedules.


@SINCE_FDD2ECA
def test_rates_are_planned_with_and_not_measured_again(files, tiny, caplog):
    content = json.loads((files / "rates.json").read_text())
    drive, cpu = (content["rates"][key] for key in sorted(content["rates"], key=lambda key: key[:6] != "drive "))
    flags = ["-m", str(tiny), "-dev", "none"]
    keys = budget.ask(flags, {"ONEBIT_MOE_SLOTS": "auto"})["unmeasured"]  # as this machine calls them
    content["rates"] = {key: drive if key.startswith("drive ") else cpu for key in keys}
    rates.file().parent.mkdir(parents=True, exist_ok=True)
    rates.file().write_text(json.dumps(content))
    plan = call_json("plan", tiny, "-c", 256, "-ub", 8, "--device", "cpu")["plans"][0]
    assert plan["drive_bytes_per_s"] == pytest.approx(drive["drive_rate"]) and "measuring" not in caplog.text
    assert len(keys) == 2 and not budget.ask(flags, {"ONEBIT_MOE_SLOTS": "auto"})["unmeasured"]


@SINCE_FDD2ECA
def test_a_schedule_is_replayed_to_its_end(files):
    assert "\naside\n" in (files / "schedule.txt").read_text()
    with Server(stored.schedule_flags(files), {"ONEBIT_MOE_SCHEDULE_REPLAY": str(files / "schedule.txt")}) as server:
        stored.crowd(server, files)
        wait_until(lambda: "replayed" in server.log(), 10)
        assert "replayed to its end" in server.log()


# Downloads.


@pytest.fixture
def cache(files, tmp_path):
    return shutil.copytree(files / "hub", tmp_path / "cache/huggingface/hub", symlinks=True)


@pytest.fixture
def site(files, monkeypatch):
    with mock_hub.serving(stored.hub_files(files / "models"), monkeypatch) as site:
        yield site


@pytest.fixture
def half(cache):
    (path,) = cache.rglob("*.downloadInProgress")
    return path


def listed():
    return {model["model"]: (model["bytes"], model["complete"]) for model in call_json("list")["models"]}


def test_a_download_is_listed_and_used_without_the_network(cache, half, site):
    whole = site.files["moe-Q8_0.gguf"]
    assert listed() == {
        DOWNLOADED: (len(whole) + len(stored.PROJECTOR), True),
        "org/moe:unfinished": (half.stat().st_size, False),
    }
    found = lookup.fetch(DOWNLOADED)
    assert (found.path.read_bytes(), found.projector.read_bytes()) == (whole, stored.PROJECTOR) and not site.requests
    assert call_json("pull", DOWNLOADED)["path"] == str(found.path) and site.sent == 0
    found.path.resolve().unlink()
    assert lookup.resolve(DOWNLOADED).read_bytes() == whole and site.sent == len(whole)


@pytest.mark.parametrize("damaged", [False, True])
def test_an_interrupted_download_resumes(half, site, damaged):
    whole, had = site.files["moe-Q4_K_M.gguf"], half.stat().st_size
    assert 0 < had < len(whole)
    if damaged:
        flip(half, had // 2)
        assert "SHA-256" in call("pull", INTERRUPTED).stderr and INTERRUPTED not in listed()
    else:
        assert lookup.resolve(INTERRUPTED).read_bytes() == whole and site.sent == len(whole) - had
        assert set(listed()) == {DOWNLOADED, INTERRUPTED}


def test_downloads_are_removed(cache, half, site):
    for name, (size, _) in sorted(listed().items(), reverse=True):
        assert list(cache.glob("models--*/blobs/*"))
        assert call_json("rm", name)["freed_bytes"] == size and name not in listed()
    assert not half.exists() and not list(cache.glob("models--*"))


# Stored prompts.

FILE_CLOCK_NS = 6_437_664_000 * 10**9  # libstdc++ counts a file's time from the year 2174
HEADER = struct.Struct("<8sIIQQiIiiqQQQ")
CELLS, HEAD, CHECKPOINT = range(3)
CLOSE = 0.02  # in a log-probability. Other CPUs round otherwise


def key_of(model, revision):
    """The folder's name at b0835ad, for stored.prompt_flags(). Moving upstream's pin changes the first line."""
    cpu = libllama.text_of(libllama.lib.ggml_backend_dev_description(libllama.devices()["CPU"]))
    text = (
        "b0-f5e6915c2\n"
        f"file {model} {model.stat().st_size} {MODIFIED_NS - FILE_CLOCK_NS}\n"
        "rope 1 0x1.388p+13 0x1p+0 32768 0x0p+0 0x1p+0 0x1p+5 0x1p+0 0\n"
        "attention 1 1 1 1\n"
        f"CPU {cpu}\n"
        f"kv 1 1 0\n{revision}"
    )
    return xxhash.xxh3_64_hexdigest(os.fsencode(text))


def kind_of(data):
    return HEADER.unpack_from(data)[2]


def sealed(data, key):
    """The header's last field is a checksum of the folder's name, the header and the tokens."""
    at, end = HEADER.size - 8, HEADER.size + 8 * HEADER.unpack_from(data)[6]
    checksum = xxhash.xxh3_64_intdigest(f"/{key}".encode() + data[:at] + bytes(8) + data[HEADER.size : end])
    return data[:at] + checksum.to_bytes(8, "little") + data[HEADER.size :]


class Conversation:
    """A released one, moved to where that release would have kept it on this machine."""

    def __init__(self, release, files, kind, cache):
        self.model, self.prompt = files / f"models/{kind}.gguf", json.loads((files / "prompt.json").read_text())
        (self.original,) = (files / "prompts" / kind).iterdir()
        revision = "window 2\n" if kind == "windowed" and release.name != "b0835ad" else ""
        self.folder = cache / "pymoe/prompts" / key_of(self.model, revision)
        self.folder.mkdir(parents=True)
        for path in self.original.iterdir():
            data = path.read_bytes()
            assert sealed(data, self.original.name) == data
            (self.folder / path.name).write_bytes(sealed(data, self.folder.name))

    def files(self, *kinds):
        return [path for path in self.folder.iterdir() if kind_of(path.read_bytes()) in kinds]

    def keeping(self, count):
        """A prompt that parts from the stored one after so many tokens."""
        return [*self.prompt[:count], 1, *TOKENS[:2]]

    def serving(self, variables=STREAMED):
        return Server(stored.prompt_flags(self.model), stored.STORING | variables)


@pytest.fixture
def conversation(release, files, kind, tmp_path):
    return Conversation(release, files, kind, tmp_path / "cache")


def next_token(server, prompt, **options):
    """How much of the prompt was reused, and every token's log-probability."""
    reply = server.complete(prompt, 1, n_probs=1 << 10, logit_bias=[[TOKENS[0], 100]], **options)
    (step,) = reply["completion_probabilities"]
    by_token = sorted((top["id"], top["logprob"]) for top in step["top_logprobs"])
    return reply["timings"]["cache_n"], np.array([logprob for _, logprob in by_token])


def complaints(server):
    return [line for line in server.log().splitlines() if "prompt-store:" in line]


def assert_restored(conversation, shared, reused, variables=STREAMED):
    prompt = conversation.keeping(shared)
    with conversation.serving(variables) as server:
        count, restored = next_token(server, prompt)
        assert count == server.counters()["prompt_store_restored_tokens"] == reused and not complaints(server)
        count, recomputed = next_token(server, prompt, cache_prompt=False)
        assert count == 0 and np.abs(restored - recomputed).max() < CLOSE
        # The state of another conversation, which differs only in what was restored, is far from close.
        _, other = next_token(server, prompt[:reused][::-1] + prompt[reused:], cache_prompt=False)
        assert np.abs(restored - other).max() > 10 * CLOSE


# A prompt's checkpoints are 4 tokens before its end, and a micro-batch before that.
@pytest.mark.parametrize(
    ("kind", "shared", "reused", "variables"),
    [
        pytest.param("plain", 300, 300, {}, id="all the cells, resident"),
        pytest.param("plain", 270, 270, STREAMED, id="some cells"),
        pytest.param("hybrid", 300, 300, STREAMED, id="a head"),
        pytest.param("hybrid", 298, 296, STREAMED, id="the last checkpoint"),
        pytest.param("hybrid", 250, 232, {}, id="the first checkpoint, resident"),
    ],
)
def test_a_stored_prompt_is_restored(conversation, shared, reused, variables):
    assert_restored(conversation, shared, reused, variables)


@SINCE_FDD2ECA
@pytest.mark.parametrize("kind", ["windowed"])
def test_a_sliding_windows_prompt_is_restored(conversation):
    assert_restored(conversation, 300, 300)


@SINCE_FDD2ECA
@pytest.mark.parametrize("kind", ["plain"])
def test_a_note_says_whose_a_stored_prompt_is(conversation, files):
    (note := prompt_notes_folder() / conversation.folder.name).parent.mkdir()
    note.write_text((files / "note-plain.txt").read_text().format(files=files))
    assert call_json("rm", "--prompts-of", conversation.model)["freed_bytes"] > 0
    assert not conversation.files(CELLS) and not note.exists()


@pytest.mark.parametrize("kind", ["hybrid"])
def test_without_its_head_a_prompt_resumes_from_a_checkpoint(conversation):
    (head,) = conversation.files(HEAD)
    head.unlink()
    assert_restored(conversation, 300, 296)


@pytest.mark.parametrize("kind", ["plain"])
def test_a_prompt_sealed_for_another_key_is_not_restored(conversation):
    shutil.copytree(conversation.original, conversation.folder, dirs_exist_ok=True)
    with conversation.serving() as server:
        assert next_token(server, conversation.keeping(300))[0] == 0 and "damaged" in complaints(server)[0]


@pytest.mark.parametrize(("release", "kind"), [("b0835ad", "windowed")], indirect=["release"])
def test_b0835ads_sliding_window_prompts_are_recomputed(conversation):
    """That release could store a wrong state for such a model."""
    assert all(conversation.files(kind) for kind in (CELLS, HEAD, CHECKPOINT))
    before = {path: path.read_bytes() for path in conversation.folder.iterdir()}
    prompt = conversation.keeping(300)
    with conversation.serving() as server:
        count, _ = next_token(server, prompt)
        assert count == server.counters()["prompt_store_read_bytes"] == 0
        next_token(server, TOKENS)
        server.process.terminate()  # which saves
        assert server.process.wait(20) == 0
    assert not complaints(server)
    assert {path: path.read_bytes() for path in conversation.folder.iterdir()} == before

    # What this version stored in their place is restored.
    shutil.rmtree(conversation.folder)
    with conversation.serving() as server:
        count, _ = next_token(server, prompt + TOKENS[:1])
        assert count == len(prompt) and not complaints(server)
