"""Wrong workers, wrong clients, and workers that are lost."""

import json
import signal
import struct
import time
import urllib.error
from concurrent.futures import ThreadPoolExecutor

import gguf
import pytest
import rpc_peer
from rpc_peer import REMOTE, Client, listening, op, tensor
from support import STREAMED, TINY, ask, call, light_flags, tokens_for, wait_until

from pymoe.bench.server import Server
from pymoe.bench.service import free_port
from pymoe.bench.worker import Worker
from pymoe.errors import Error
from pymoe.samples import synthetic

PROMPT = tokens_for(300)


def start_worker(model, variables=STREAMED, port=0):
    return Worker(["-m", model, "--device", "cpu", "-t", 1], variables, port)


def flags_for(model, address):
    return [*light_flags(model)[:-2], "--rpc", address, "-dev", "RPC0", "-ts", "1,1"]


def failure_of(server):
    with pytest.raises(urllib.error.HTTPError) as raised:
        server.complete(PROMPT[:20], 500, cache_prompt=False, timeout=60)
    return json.load(raised.value)["error"]["message"]


@pytest.fixture(scope="module")
def expected(tiny):
    with Server(light_flags(tiny)) as server:
        return ask(server, PROMPT)


@pytest.mark.parametrize("cause", ["weights in its", "another model", "another quant"])
def test_a_worker_with_another_file_is_refused(tiny, other_tiny, tmp_path, cause):
    path = other_tiny if cause == "weights in its" else tmp_path / "other.gguf"
    if cause == "another model":
        synthetic.write(path, TINY | {"experts": 8})
    if cause == "another quant":  # Q4_0's blocks take the same room as Q4_K's
        path.write_bytes(tiny.read_bytes())
        weight = next(each for each in gguf.GGUFReader(path, "r+").tensors if each.tensor_type.name == "Q4_K")
        weight.field.parts[-2][0] = gguf.GGMLQuantizationType.Q4_0
    with start_worker(path) as worker:
        with pytest.raises(Error, match=f"the worker at {worker.address}: .*{cause}"):
            Server(flags_for(tiny, worker.address), STREAMED)
        done = call("serve", "--dry-run", *flags_for(tiny, worker.address))
        assert done.returncode == 2 and worker.address in done.stderr and cause in done.stderr


def test_a_stock_server_and_an_absent_worker_are_refused(tiny):
    with listening(rpc_peer.as_stock_server) as address, pytest.raises(Error, match=f"{address}: it is a stock RPC"):
        Server(flags_for(tiny, address), STREAMED)
    absent = f"127.0.0.1:{free_port()}"
    done = call("serve", "--dry-run", *flags_for(tiny, absent))
    assert done.returncode == 2 and f"no worker answers at {absent}" in done.stderr


def test_a_worker_refuses_wrong_messages_and_serves_on(tiny, expected):
    tensors = [[t.name, t.tensor_type, [*map(int, t.shape), 1, 1][:3]] for t in gguf.GGUFReader(tiny).tensors]
    experts = [entry for entry in tensors if entry[0].startswith("blk.1.") and "_exps" in entry[0]]
    with start_worker(tiny) as worker:
        with Client(worker) as client, pytest.raises(ConnectionError):
            refusal = client.ask("open", version="0.0", tensors=tensors)["error"]
            assert "another version" in refusal and "error" in client.ask("assign", tensors=[], top_k=4)
            client.send(rpc_peer.ALLOC_BUFFER, struct.pack("<IQ", 0, 64))
            client.ask("report")

        def weight(shape=experts[0][2], **fields):
            return tensor(2, experts[0][1], (*shape, 1), **fields)

        matmul = tensor(1, operation=op("MUL_MAT_ID"), source=2)
        for graph in (
            [matmul, weight(flags=REMOTE, handle=3)],
            [matmul, weight(flags=rpc_peer.STREAMED, handle=1)],
            [matmul, weight([256, 256, 17], flags=REMOTE)],
            [tensor(1, operation=op("DUP"), source=2), weight(flags=REMOTE)],
            [tensor(1, operation=op("CUSTOM"))],
        ):
            with Client(worker) as client:
                assert client.ask("open", version=refusal.split()[3].rstrip(","), tensors=tensors)["blocks"]
                for name in ("blk.9.ffn_up_exps.weight", "../model.gguf", "token_embd.weight"):
                    assert "unknown layer" in client.ask("assign", tensors=[name], top_k=4)["error"]
                assert client.ask("assign", tensors=[entry[0] for entry in experts], top_k=4) == {}
                assert "unknown layer" in client.ask("router", block=2, names={})["error"]
                assert client.ask("start", kept_bytes=0)["capacity"] == [4]
                batch = {"tokens": 1, "decode": True, "dry": False}
                assert "unknown layer" in client.ask("begin", **batch, stage=[0, 2, 0, 1, 0, 0])["error"]
                assert client.ask("begin", **batch) == {}
                client.compute(*graph)
                with pytest.raises(ConnectionError):
                    client.ask("end", report=False)
        with Server(flags_for(tiny, worker.address), STREAMED) as server:
            assert ask(server, PROMPT) == expected
        assert worker.log().count("unknown stream") == 4 and worker.log().count("refusing a server") == 6


def test_a_killed_worker_fails_requests_until_it_is_back(tiny, expected):
    variables = STREAMED | {"ONEBIT_MOE_PROMPT_STORE": "1G"}
    with (
        start_worker(tiny, STREAMED | {"ONEBIT_MOE_PACE": "0.05"}) as worker,
        Server(flags_for(tiny, worker.address), variables) as server,
        ThreadPoolExecutor() as pool,
    ):
        running = pool.submit(failure_of, server)
        wait_until(lambda: server.counters()["decode_tokens"] > 2, 30)
        worker.kill()
        assert worker.address in running.result() and worker.address in failure_of(server)
        with start_worker(tiny, port=worker.port):
            assert ask(server, PROMPT) == expected
        # That one died before the conversation was saved, so the store must not have zeros in its place.
        with start_worker(tiny, port=worker.port):
            again = ask(server, PROMPT)
            assert again.tokens == expected.tokens and (again.reused or again == expected)


def test_a_silent_worker_is_given_up_but_a_slow_one_is_not(tiny, expected, faults):
    with (
        start_worker(tiny) as silent,
        start_worker(tiny, STREAMED | faults.variables) as slow,
        Server(flags_for(tiny, silent.address), STREAMED) as abandoned,
        Server(flags_for(tiny, slow.address), STREAMED) as patient,
        ThreadPoolExecutor() as pool,
    ):
        faults.set("stall")
        waiting = pool.submit(ask, patient, PROMPT)
        wait_until(lambda: faults.stalled, 30)
        silent.process.send_signal(signal.SIGSTOP)
        assert silent.address in failure_of(abandoned)
        time.sleep(1)
        faults.set("")
        assert waiting.result() == expected
        silent.process.send_signal(signal.SIGCONT)
        assert ask(abandoned, PROMPT) == expected


def test_a_workers_drive_fails_and_recovers(tiny, expected, faults):
    with (
        start_worker(tiny, STREAMED | faults.variables) as worker,
        Server(flags_for(tiny, worker.address), STREAMED) as server,
    ):
        faults.set("eio")
        message = failure_of(server)
        assert worker.address in message and "Input/output error" in message
        faults.set("")
        assert ask(server, PROMPT) == expected
