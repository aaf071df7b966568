import http.client
import json
import os
import re
import resource
import shutil
import signal
import struct
import subprocess
import time
import urllib.error
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import DEVICES, PROMPT, TINY, Faults, assert_exact, pymoe_command, server_flags, write_hollow

import pymoe
from pymoe import programs
from pymoe.bench import drive
from pymoe.bench.server import Server
from pymoe.doctor.storage import cached_bytes

STREAMED = {"ONEBIT_MOE_SLOTS": "25%", "ONEBIT_MOE_WARM": "0"}


@pytest.fixture
def faults(fault_shim, tmp_path):
    return Faults(fault_shim, tmp_path)


def tokens(server, **options):
    return server.complete(PROMPT, 8, cache_prompt=False, **options)["tokens"]


@pytest.fixture(scope="module")
def expected(tiny):
    with Server(server_flags(tiny)) as server:
        return tokens(server)


def failure_of(server):
    with pytest.raises(urllib.error.HTTPError) as failure:
        tokens(server)
    assert failure.value.code == 500
    return json.load(failure.value)["error"]["message"]


def start_request(server, prompt=PROMPT, count=8):
    connection = http.client.HTTPConnection("127.0.0.1", server.port)
    connection.request("POST", "/completion", json.dumps({"prompt": prompt, "n_predict": count, "ignore_eos": True}))
    return connection


def wait_until(condition, seconds):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def refusal(model, **variables):
    """What llama-server says as it refuses to load, with little memory to do it in."""
    env = os.environ | STREAMED | {f"ONEBIT_MOE_{name}": str(value) for name, value in variables.items()}
    done = subprocess.run(
        [programs.path("llama-server"), *map(str, server_flags(model)), "--port", "0"],
        env=env,
        capture_output=True,
        text=True,
        errors="replace",
        timeout=30,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30)),
    )
    assert done.returncode == 1
    return done.stderr


def test_shards_that_are_symlinks_and_any_shard_given(tiny, shards, tmp_path):
    for number, shard in enumerate(shards):
        (tmp_path / shard.name).symlink_to(shutil.copy(shard, tmp_path / f"blob{number}"))
    assert len(shards) == 3
    assert_exact(tmp_path / shards[1].name, pymoe.Stream(slots="25%"), reference=tiny)


BAD_FILES = {
    "truncated": lambda good: good[: len(good) // 2],
    "truncated GGUF header": lambda good: good[:200],
    "not a GGUF": lambda good: b"<html>Too many requests</html>",
    "is not a GGUF": lambda good: b"",
    "Git LFS pointer": lambda good: b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n",
    "the limits are": lambda good: good[:8] + struct.pack("<QQ", 1 << 50, 1 << 50) + good[24:],
    "damaged": lambda good: good[:24] + struct.pack("<Q", 1 << 40) + good[32:],
}


@pytest.mark.parametrize("cause", BAD_FILES)
def test_a_bad_file_is_refused_with_its_name_and_cause(tiny, tmp_path, cause):
    path = tmp_path / "bad.gguf"
    path.write_bytes(BAD_FILES[cause](tiny.read_bytes()))
    done = pymoe_command("run", "-m", path)
    assert done.returncode == 2
    for message in (done.stderr, refusal(path)):
        assert any(str(path) in line and cause in line for line in message.splitlines())


@pytest.mark.parametrize("key", [b"block_count", b"expert_count", b"expert_used_count"])
def test_absurd_counts_are_refused_before_upstream_can_abort(tiny, tmp_path, key):
    data = bytearray(tiny.read_bytes())
    struct.pack_into("<I", data, data.index(key) + len(key) + 4, 2**32 - 1)
    (tmp_path / "absurd.gguf").write_bytes(data)
    done = pymoe_command("run", "-m", tmp_path / "absurd.gguf")
    assert done.returncode == 2 and "the limits are" in done.stderr
    assert f"its {key.decode()} is" in refusal(tmp_path / "absurd.gguf")


def test_a_missing_file_or_shard_is_named(shards, tmp_path):
    for shard in shards[:2]:
        shutil.copy(shard, tmp_path)
    assert f"{shards[2].name}: No such file" in refusal(tmp_path / shards[0].name)
    with pytest.raises(pymoe.Error, match=r"absent\.gguf: No such file"):
        pymoe.Model(tmp_path / "absent.gguf")


def test_bad_variables_fail_the_load(tiny, other_tiny):
    assert "ONEBIT_MOE_SLOTS='lots' is not valid" in refusal(tiny, SLOTS="lots")
    assert "smallest value that works is 2" in refusal(tiny, SLOTS=0)
    assert "ONEBIT_MOE_DEVICE='cuda7'" in refusal(tiny, DEVICE="CUDA7")
    assert f"ONEBIT_MOE_FILE names {other_tiny}, another model" in refusal(tiny, FILE=other_tiny)
    assert "ONEBIT_MOE_TRACE: cannot write" in refusal(tiny, TRACE="/proc/none/trace")
    before = other_tiny.read_bytes()
    assert "ONEBIT_MOE_STATS names a model" in refusal(tiny, STATS=other_tiny)
    assert other_tiny.read_bytes() == before


def test_more_slots_than_experts_holds_them_all(tiny):
    with pymoe.Model(tiny, pymoe.Stream(slots="900G"), "cpu") as model:
        assert model.stats.slots == 64


def test_more_slots_than_memory_are_refused_with_a_value_that_fits(tmp_path):
    write_hollow(tmp_path / "huge.gguf", TINY | {"layers": 64, "experts": 512, "ff": 65536})  # a terabyte
    assert re.search(
        r"ONEBIT_MOE_SLOTS asks for .* use at most \d+, or auto", refusal(tmp_path / "huge.gguf", SLOTS="100%")
    )


def test_a_model_without_experts_loads_as_usual(architectures, caplog):
    with pymoe.Model(architectures / "llama-dense.gguf", pymoe.Stream(slots="25%"), "cpu") as model:
        assert model.logits([1, 2]).any() and model.stats.slots == 0
    assert caplog.text.count("no routed experts") == 1


@pytest.mark.parametrize("fault", ["refuse-open", "refuse-read"])
def test_without_o_direct_the_page_cache_stays_flat(tiny, faults, expected, fault):
    faults.set(fault)
    with open(tiny, "rb") as file:
        os.fsync(file.fileno())
    with Server(server_flags(tiny), STREAMED | faults.variables) as server:
        drive.evict(tiny)
        assert tokens(server) == expected
        assert server.counters()["direct_io"] == 0
        assert cached_bytes(tiny) < server.counters()["bytes_read"] / 20
    assert server.log().count("refuses O_DIRECT") == 1


def test_short_and_interrupted_reads_without_io_uring_or_memlock(tiny, faults, expected):
    faults.set("flaky")
    unprivileged = ["setpriv", "--bounding-set=-ipc_lock"] if os.geteuid() == 0 else []
    command = [*unprivileged, "prlimit", "--memlock=65536", programs.path("llama-server")]
    with Server(server_flags(tiny), STREAMED | faults.variables, command) as server:
        assert tokens(server) == expected
    assert server.log().count("io_uring is not available") == server.log().count("memlock limit") == 1


@pytest.mark.parametrize("device", DEVICES)
def test_eio_fails_the_request_and_the_server_recovers(tiny, faults, device):
    with Server(server_flags(tiny, device), STREAMED | faults.variables) as server:
        before = tokens(server)
        faults.set("eio")
        assert f"cannot read {tiny}" in failure_of(server)
        assert 0 < server.counters()["read_errors"] < 500
        faults.set("")
        assert tokens(server) == before


@pytest.mark.parametrize("device", DEVICES)
def test_a_stalled_read_is_waited_out_or_cancelled(tiny, faults, device):
    with Server(server_flags(tiny, device), STREAMED | faults.variables) as server, ThreadPoolExecutor() as pool:
        before = tokens(server)
        faults.set("stall")
        abandoned = start_request(server)
        time.sleep(1)
        abandoned.close()
        wait_until(lambda: "gave up on a read" in server.log(), 10)
        patient = pool.submit(tokens, server)
        time.sleep(15 if device == "Vulkan0" else 1)
        assert not patient.done()
        faults.set("")
        assert patient.result(30) == before


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_signals_with_reads_in_flight(tiny, faults, expected, number):
    variables = {"ONEBIT_MOE_SLOTS": "25%"}
    with Server(server_flags(tiny), variables | faults.variables) as server:
        tokens(server)
        faults.set("stall")
        request = start_request(server)
        time.sleep(0.5)
        server.process.send_signal(number)
        assert server.process.wait(8) == (-number if number == signal.SIGKILL else 0)
        request.close()
    with Server(server_flags(tiny), variables) as server:
        assert tokens(server) == expected
    assert "ignoring" not in server.log()


def test_a_replaced_file_goes_on_being_served(tiny, other_tiny, tmp_path, expected):
    path = shutil.copy(tiny, tmp_path / "model.gguf")
    with Server(server_flags(path), STREAMED) as server:
        path.rename(tmp_path / "renamed")
        assert tokens(server) == expected
        shutil.copy(other_tiny, path)
        (tmp_path / "renamed").unlink()
        assert tokens(server) == expected


def test_a_file_changed_in_place_fails_requests_until_it_is_restored(tiny, other_tiny, tmp_path, expected):
    path = shutil.copy2(tiny, tmp_path / "model.gguf")
    with Server(server_flags(path), STREAMED) as server:
        for content in (other_tiny.read_bytes(), b"GGUF"):
            path.write_bytes(content)
            assert "has changed since it was loaded" in failure_of(server)
        shutil.copy2(tiny, path)
        assert tokens(server) == expected


def test_a_client_that_leaves_and_four_that_stay(tiny, expected):
    with (
        Server([*server_flags(tiny), "-c", 8192, "-np", 4, "-b", 32], STREAMED) as server,
        ThreadPoolExecutor(4) as pool,
    ):
        leaving = start_request(server, PROMPT * 40, 400)
        wait_until(lambda: server.counters()["prompt_tokens"], 20)
        leaving.close()
        replies = list(pool.map(lambda seed: server.complete([seed, *PROMPT], 16), range(300, 304)))
        assert [len(reply["tokens"]) for reply in replies] == [16] * 4


def test_a_hot_set_warms_the_next_start_and_a_damaged_one_is_ignored(tiny, tmp_path, caplog):
    def first_misses(**settings):
        with pymoe.Model(tiny, pymoe.Stream(slots="100%", prefetch=0, **settings), "cpu") as model:
            model.logits([300])
            time.sleep(0.3)
            before = model.stats.misses
            model.logits(PROMPT, 1)
            return model.stats.misses - before

    cold = first_misses(warm=False)
    assert not list(tmp_path.glob("cache/**/*.txt"))
    assert first_misses() == cold > 0
    assert first_misses() == 0
    (saved,) = tmp_path.glob("cache/pymoe/hot/*")
    saved.write_bytes(saved.read_bytes()[:-20])
    assert first_misses() == cold
    assert caplog.text.count("ignoring the hot set") == 1
