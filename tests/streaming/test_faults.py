"""Reads that fail or stall, files that change, signals, and clients that leave."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import DEVICES, PROMPT, ROOT, STREAMED, evict, server_flags, start_request, tokens_for, wait_until

import pymoe
from pymoe import programs
from pymoe.doctor.storage import cached_bytes
from pymoe.lab.bench.server import Server
from pymoe.system.folders import cache_folder
from pymoe.system.http_client import StatusError


def tokens(server, **options):
    return server.complete(PROMPT, 8, cache_prompt=False, **options)["tokens"]


@pytest.fixture(scope="module")
def expected(tiny):
    with Server(server_flags(tiny)) as server:
        return tokens(server)


def failure_of(server):
    with pytest.raises(StatusError) as failure:
        tokens(server)
    assert failure.value.status == 500
    return failure.value.said


@pytest.mark.parametrize("fault", ["refuse-open", "refuse-read"])
def test_without_o_direct_the_page_cache_stays_flat(tiny, faults, expected, fault):
    faults.set(fault)
    with Server(server_flags(tiny), STREAMED | faults.variables) as server:
        evict(tiny)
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
        time.sleep(1 if device == "CPU" else 15)
        assert not patient.done()
        faults.set("")
        assert patient.result(30) == before


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_signals_with_reads_in_flight(tiny, faults, expected, number):
    variables = {"ONEBIT_MOE_SLOTS": "25%"}
    with Server(server_flags(tiny), variables | faults.variables) as server:
        assert tokens(server) == expected
        faults.set("stall")
        request = start_request(server)
        wait_until(lambda: faults.stalled, 10)
        server.process.send_signal(number)
        assert server.process.wait(8) == (-number if number == signal.SIGKILL else 0)
        request.close()
    with Server(server_flags(tiny), variables) as server:
        assert tokens(server) == expected
    assert "ignoring" not in server.log()


@pytest.mark.parametrize("stream", [False, True])
def test_a_signal_does_not_wait_for_clients(tiny, stream):
    with Server([*server_flags(tiny), "-np", 1], {"ONEBIT_MOE_SLOTS": "25%", "ONEBIT_MOE_PACE": "0.02"}) as server:
        running = start_request(server, count=900, stream=stream)
        wait_until(lambda: server.counters()["decode_tokens"] > 2, 30)
        queued = start_request(server)
        wait_until(lambda: server.get("/metrics").count("requests_deferred 1"), 30)
        server.process.terminate()
        assert server.process.wait(20) == 0
        for request in [queued] if stream else [queued, running]:
            answer = request.getresponse()
            assert (answer.status, json.load(answer)["error"]["message"]) == (503, "The server is stopping")
    assert len(list(cache_folder().glob("hot/*"))) == 1


def test_a_stalled_read_of_a_router_holds_up_neither_requests_nor_sigterm(tiny, faults, expected):
    with Server(server_flags(tiny), STREAMED | faults.variables) as server:
        faults.set("stall", "buffered", tiny)
        assert tokens(server) == expected
        wait_until(lambda: faults.stalled, 10)
        assert tokens(server) == expected
        server.process.terminate()
        assert server.process.wait(10) == 0
    assert "-" not in faults.log.read_text()  # it never came back


def test_a_failed_read_of_a_router_only_turns_prediction_off(tiny, faults, expected):
    with Server(server_flags(tiny), STREAMED | faults.variables | {"ONEBIT_MOE_PREFETCH": "2"}) as server:
        faults.set("eio", "buffered", tiny)
        assert tokens(server) == expected
        wait_until(lambda: "prediction is off" in server.log(), 10)
        assert tokens(server) == expected
        assert server.counters()["prefetched"] == 0
    assert server.log().count("prediction is off") == 1


CLOSE_UNDER_A_STALL = """
import logging, sys, time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from support import PROMPT, Faults, identical, wait_until
import pymoe
from pymoe.native.libllama import lib

logging.basicConfig(level=logging.INFO)
path, faults = sys.argv[1], Faults(None, Path(sys.argv[2]))

def load(stream):
    return pymoe.Model(path, stream, "cpu", context=256, repack=True)

stream = pymoe.Stream(slots="50%", repack=True, warm=False)
with load(stream) as model, ThreadPoolExecutor() as pool:
    faults.set("stall")
    batch = pool.submit(model.logits, PROMPT)
    wait_until(lambda: faults.stalled, 10)
    lib.pymoe_interrupt()
    assert "gave up on a read" in str(batch.exception())
assert faults.stalled
faults.set("")
wait_until(lambda: not faults.stalled, 10)
time.sleep(0.3)  # for whatever the late reads set off
with load(stream) as streamed, load(None) as resident:
    assert identical(streamed.logits(PROMPT), resident.logits(PROMPT))
"""


def test_a_read_that_returns_after_its_repacked_model_was_closed(tiny, faults, tmp_path):
    done = subprocess.run(
        [sys.executable, "-c", CLOSE_UNDER_A_STALL, tiny, tmp_path],
        env=os.environ | faults.variables | {"MALLOC_PERTURB_": "165"},  # so that a use after free shows
        cwd=ROOT / "tests",
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert done.returncode == 0 and ", repacked" in done.stderr, done.stderr[-2000:]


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


def test_a_client_that_leaves_and_four_that_stay(tiny):
    def four(server):
        """In one request, so that they share the same batches every time."""
        replies = server.complete([tokens_for(8, seed=seed) for seed in range(4)], 8, cache_prompt=False)
        return {reply["index"]: reply["tokens"] for reply in replies}

    flags = [*server_flags(tiny), "-c", 8192, "-np", 4, "-b", 32]
    with Server(flags) as resident, Server(flags, STREAMED | {"ONEBIT_MOE_PACE": "0.1"}) as server:
        leaving = start_request(server, PROMPT * 40, 400)
        wait_until(lambda: server.counters()["prompt_tokens"], 20)
        leaving.close()
        wait_until(lambda: not any(slot["is_processing"] for slot in json.loads(server.get("/slots"))), 20)
        assert server.counters()["decode_tokens"] < 300
        assert four(server) == four(resident)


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
