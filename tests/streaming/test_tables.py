"""Per-layer embedding tables go through the streamer's reader, not through a memory map."""

import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gguf
import pytest
from support import TINY, ask, call, call_json, evict, letters, light_flags, tokens_for, wait_until, write_hollow
from support.projector import image, projector_flags, with_image, write_projector

from pymoe import programs
from pymoe.doctor.storage import cached_bytes
from pymoe.lab.bench.server import Server
from pymoe.lab.samples import synthetic
from pymoe.lab.samples.hybrid import TABLE
from pymoe.models import lookup
from pymoe.system.http_client import StatusError

STREAMED = {"ONEBIT_MOE_SLOTS": "50%", "ONEBIT_MOE_WARM": "0"}
PROMPT = tokens_for(100, 100)


def flags_for(model, lazy="on"):
    """Upstream leaves a table on the drive by itself only if it is larger than 4 GiB."""
    return [*light_flags(model), "-ub", 32, "--lazy-mode", lazy]


def table_in(path):
    return next(tensor for tensor in gguf.GGUFReader(path).tensors if tensor.name == TABLE)


def failure_of(server):
    with pytest.raises(StatusError) as failure:
        ask(server, PROMPT)
    assert failure.value.status == 500
    return failure.value.said


@pytest.fixture(scope="module")
def expected(hybrid):
    with Server(flags_for(hybrid, "off")) as resident:
        return ask(resident, PROMPT)


@pytest.fixture
def apart(hybrid, tmp_path):
    """Two shards. The second holds the table alone, so that a fault in it spares the experts."""
    count = len(gguf.GGUFReader(hybrid).tensors) - 1
    command = [programs.path("llama-gguf-split"), "--split-max-tensors", str(count), hybrid, tmp_path / "split"]
    subprocess.run(command, check=True, capture_output=True)
    first, second = sorted(tmp_path.glob("split-*.gguf"))
    assert [tensor.name for tensor in gguf.GGUFReader(second).tensors] == [TABLE]
    return first, second


@pytest.mark.parametrize("fault", ["none", "refuse-open", "flaky"])
def test_rows_are_read_without_a_mapping_or_the_page_cache(hybrid, expected, faults, tmp_path, fault):
    path = Path(shutil.copy(hybrid, tmp_path))  # which no other process maps
    faults.set(fault)
    with Server(flags_for(path), STREAMED | ({} if fault == "none" else faults.variables)) as server:
        evict(path)
        assert ask(server, PROMPT) == expected
        counters = server.counters()
        assert str(path) not in Path(f"/proc/{server.process.pid}/maps").read_text()
        # A cached row would take a page. Reads of routers and predicted experts can outlast the reply.
        wait_until(lambda: cached_bytes(path) < counters["table_bytes"], 10)
    assert 0 < counters["table_bytes"] < table_in(path).n_bytes / 4
    assert counters["one_pass_tokens"] > 0 and counters["evictions"] > 0


def test_a_pass_reads_its_rows_once(hybrid, expected):
    read = []
    for one_pass in ("0", "always"):
        with Server(flags_for(hybrid), STREAMED | {"ONEBIT_MOE_ONE_PASS": one_pass}) as server:
            assert ask(server, PROMPT) == expected
            read.append(server.counters()["table_bytes"])
    assert 0 < read[1] <= 1.1 * read[0]


def test_a_table_that_is_loaded_whole_is_not_read_again(hybrid, expected):
    with Server(flags_for(hybrid, "off"), STREAMED) as server:
        assert ask(server, PROMPT) == expected
        counters = server.counters()
    assert counters["table_bytes"] == 0 and counters["evictions"] > 0


@pytest.mark.parametrize("name", ["gemma4", "deepseek41"])
def test_the_other_architectures_with_a_table(architectures, name):
    path = architectures / f"{name}-moe.gguf"
    with Server(flags_for(path, "off")) as resident, Server(flags_for(path), STREAMED) as server:
        assert ask(server, PROMPT) == ask(resident, PROMPT)
        counters = server.counters()
        assert str(path) not in Path(f"/proc/{server.process.pid}/maps").read_text()
    assert counters["table_bytes"] > 0 and counters["evictions"] > 0


def test_rows_of_an_image_and_of_two_sequences(hybrid, tmp_path):
    more = [*projector_flags(write_projector(tmp_path / "projector.gguf")), "-np", 2]
    replies = []
    for lazy, variables in (("off", {}), ("on", STREAMED)):
        with Server([*flags_for(hybrid, lazy), *more], variables) as server:
            both = server.complete([tokens_for(50, seed=seed) for seed in (1, 2)], 4, n_probs=5)
            pictured = ask(server, with_image(server, letters(20), image(), letters(20)), id_slot=0)
            replies.append((pictured, {reply["index"]: reply["completion_probabilities"] for reply in both}))
            counters = server.counters()
    assert replies[0] == replies[1]
    assert counters["table_bytes"] > 0 and counters["evictions"] > 0


def test_a_read_error_fails_the_batch_and_the_server_recovers(apart, expected, faults):
    first, table = apart
    with Server(flags_for(first), STREAMED | faults.variables) as server:
        faults.set("eio", "any", table)
        message = failure_of(server)
        assert str(table) in message and "Input/output error" in message
        assert server.counters()["read_errors"] > 0
        faults.set("")
        assert ask(server, PROMPT) == expected


def test_a_truncated_table_fails_the_batch_until_it_is_restored(apart, expected, tmp_path):
    first, table = apart
    whole = shutil.copy2(table, tmp_path / "whole")
    with Server(flags_for(first), STREAMED) as server:
        os.truncate(table, table.stat().st_size // 2)
        assert str(table) in failure_of(server)
        shutil.copy2(whole, table)
        assert ask(server, PROMPT) == expected


def test_a_stalled_row_does_not_hold_up_sigterm(apart, faults):
    first, table = apart
    with Server(flags_for(first), STREAMED | faults.variables) as server, ThreadPoolExecutor() as pool:
        faults.set("stall", "any", table)
        pool.submit(ask, server, PROMPT)
        wait_until(lambda: faults.stalled, 10)
        server.process.terminate()
        assert server.process.wait(10) == 0
    assert "-" not in faults.log.read_text()  # it never came back


def test_a_samples_table_has_the_size_asked_for_and_decides_the_answer(tmp_path):
    path = Path(call_json("sample", "synthetic", tmp_path / "model.gguf", "--table", "3M")["path"])
    table = table_in(path)
    assert table.n_bytes == pytest.approx(3 << 20, abs=100)
    with Server(flags_for(path, "off")) as server:
        before = ask(server, PROMPT)
    with open(path, "r+b") as file:
        file.seek(table.data_offset + table.n_bytes // 2)
        file.write(bytes(table.n_bytes // 2))
    with Server(flags_for(path, "off")) as server:
        assert ask(server, PROMPT).probabilities != before.probabilities


@pytest.mark.parametrize("flags", [["1K"], ["100G"], ["much"], ["1M", "--layers", 3], ["1M", "--window", 8]], ids=str)
def test_a_sample_that_cannot_have_its_table_is_refused(tmp_path, flags):
    assert call("sample", "synthetic", tmp_path / "model.gguf", "--table", *flags).returncode == 2
    assert not list(tmp_path.glob("*.gguf"))


def test_the_flash_next_geometry(tmp_path):
    geometry = synthetic.GEOMETRIES["flash-next"]
    write_hollow(tmp_path / "model.gguf", geometry | {"layers": 2, "vocab": TINY["vocab"]})
    facts = lookup.inspect(tmp_path / "model.gguf")
    assert (geometry["layers"], facts.experts, facts.top_k) == (48, 512, 10)
    assert facts.expert_bytes / (2 * 512) == pytest.approx(3 << 20, rel=0.05)
