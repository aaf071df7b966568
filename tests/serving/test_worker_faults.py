"""Wrong workers, wrong clients, and workers that are lost."""

import os
import random
import signal
import struct
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import gguf
import pytest
from support import STREAMED, TINY, ask, call, letters, light_flags, rpc_peer, tokens_for, wait_until
from support.rpc_peer import REMOTE, Client, Tunnel, listening, op, tensor

from pymoe import programs
from pymoe.errors import Error
from pymoe.lab.bench.server import Server
from pymoe.lab.bench.service import free_port
from pymoe.lab.bench.worker import Worker
from pymoe.lab.samples import synthetic
from pymoe.system.http_client import StatusError

PROMPT = tokens_for(300)


def start_worker(model, variables=STREAMED, port=0):
    return Worker(["-m", model, "--device", "cpu", "-t", 1], variables, port)


def flags_for(model, address):
    return [*light_flags(model)[:-2], "--rpc", address, "-dev", "RPC0", "-ts", "1,1"]


def failure_of(server):
    with pytest.raises(StatusError) as raised:
        server.complete(PROMPT[:20], 500, cache_prompt=False, timeout=60)
    return raised.value.said


def sickness_of(server):
    try:
        server.get("/health")
    except StatusError as error:
        assert error.status == 503
        return error.said
    return ""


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


def test_health_fails_with_a_worker_and_returns_with_it(tiny, expected):
    with start_worker(tiny) as worker, Server(flags_for(tiny, worker.address), STREAMED) as server:
        worker.kill()
        assert worker.address in sickness_of(server)
        wait_until(lambda: "cannot be loaded again" in server.log() or not sickness_of(server), 10)
        assert worker.address in sickness_of(server)
        with start_worker(tiny, port=worker.port):
            wait_until(lambda: not sickness_of(server), 20)
            assert ask(server, PROMPT) == expected


def test_a_silent_peer_is_given_up_but_a_slow_or_idle_one_is_not(tiny, expected, faults):
    """All at once, because each takes ten seconds."""
    with (
        start_worker(tiny) as silent,
        start_worker(tiny, STREAMED | faults.variables) as slow,
        start_worker(tiny) as held,
        start_worker(tiny) as greeted,
        Server(flags_for(tiny, silent.address), STREAMED) as abandoned,
        Server(flags_for(tiny, slow.address), STREAMED) as patient,
        Server(flags_for(tiny, held.address), STREAMED) as suspended,
        Client(greeted),
        ThreadPoolExecutor() as pool,
    ):
        faults.set("stall")
        waiting = pool.submit(ask, patient, PROMPT)
        wait_until(lambda: faults.stalled, 30)
        for each in (silent, suspended):
            each.process.send_signal(signal.SIGSTOP)
        assert silent.address in failure_of(abandoned) and silent.address in sickness_of(abandoned)
        time.sleep(1)
        faults.set("")
        assert waiting.result() == expected
        wait_until(lambda: all("it has gone silent" in each.log() for each in (held, greeted)), 5)
        for each in (silent, suspended):
            each.process.send_signal(signal.SIGCONT)
        assert ask(abandoned, PROMPT) == expected and ask(suspended, PROMPT) == expected
        with Server(flags_for(tiny, greeted.address), STREAMED) as server:
            assert ask(server, PROMPT) == expected


@pytest.mark.parametrize("program", ["llama-perplexity", "llama-cli"])
def test_a_program_fails_if_a_worker_is_lost_in_its_last_reply(tiny, tmp_path, program):
    (tmp_path / "text").write_text(letters(400))
    task = ["-f", tmp_path / "text", "--chunks", 1, "-c", 128, "-b", 128]
    task = task if program == "llama-perplexity" else ["-st", "-p", "Hi", "-n", 4, "--ignore-eos", "-c", 128]

    def run(tunnel):
        with listening(tunnel) as address:
            flags = ["-m", tiny, "-t", 1, "-fit", "off", "--rpc", address, "-dev", "RPC0", "-ngl", 99, *task]
            command = list(map(str, [programs.path(program), *flags]))
            done = subprocess.run(
                command, env=os.environ | STREAMED, capture_output=True, stdin=subprocess.DEVNULL, timeout=120
            )
        return done.returncode, (done.stdout + done.stderr).decode(errors="replace")

    with start_worker(tiny) as worker:
        status, printed = run(whole := Tunnel(worker))
        assert status == 0 and ("Final estimate" in printed) == (program == "llama-perplexity")
        status, printed = run(Tunnel(worker, whole.back - 3000))
    assert status == 1 and "the connection is lost" in printed and "Final estimate" not in printed


def test_a_worker_outlives_fuzzed_commands(tiny, expected):
    sizes = {1: 4, 2: 4, 11: 4, 13: 4 + 11 * rpc_peer.TENSOR.size, 15: 0, 31: 400}
    chance = random.Random(0)
    with start_worker(tiny) as worker:
        for _ in range(200 * int(os.environ.get("MOE_TEST_ROUNDS", 1))):
            command = chance.choice([*sizes, chance.randrange(256)])
            data = bytearray(sizes.get(command, 16))
            for _ in range(chance.randrange(6) if data else 0):
                data[chance.randrange(min(len(data), chance.choice([48, 9999])))] = chance.randrange(256)
            size = chance.choice([len(data)] * 3 + [2 ** chance.randrange(64)])
            with Client(worker) as client, suppress(OSError):
                client.connection.sendall(struct.pack("<BQ", command, size) + data)
        with Server(flags_for(tiny, worker.address), STREAMED) as server:
            assert ask(server, PROMPT) == expected
        assert "impossible size" in worker.log()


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


def test_losing_a_worker_while_a_conversation_is_saved_hangs_nothing(tiny):
    worker = start_worker(tiny, port=(port := free_port()))
    flags = [*flags_for(tiny, worker.address), "-np", 2, "--kv-unified"]
    with Server(flags, STREAMED | {"ONEBIT_MOE_PROMPT_STORE": "64M"}) as server:
        for seed in range(8):
            with worker:
                wait_until(lambda: not sickness_of(server), 30)
                server.complete(tokens_for(300, seed=seed), 1, id_slot=0, timeout=30)
                reply = server.stream(PROMPT[:5], 1500, id_slot=1)
                next(reply)
                time.sleep(0.1 + seed / 150)
            with pytest.raises(Error):
                list(reply)
            worker = start_worker(tiny, port=port)
        with worker:
            server.process.terminate()
            assert server.process.wait(30) == 0
