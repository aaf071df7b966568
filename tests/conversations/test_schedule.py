"""Several requests at once: turns, a prompt that steps aside, a draft that is left out, and the replay of all that."""

import json
import re
import time
from contextlib import closing
from itertools import islice

import pytest
from support import GPUS, STREAMED, TINY, is_software, light_flags, start_request, tokens_for, wait_until
from support.adapters import add_mtp_head

from pymoe.lab.bench.server import Server
from pymoe.lab.bench.worker import Worker
from pymoe.lab.samples import hybrid, synthetic
from pymoe.models import lookup

DEEP = TINY | {"layers": 8}
ARCHITECTURES = ["jamba", "gpt-oss", "qwen4exp", "deepseek4", "deepseek41", "inkling2"]
RESTLESS = {"ONEBIT_MOE_SLOTS": "50%", "ONEBIT_MOE_WARM": "0", "ONEBIT_MOE_SCHEDULE": "always"}


@pytest.fixture(scope="module")
def models(tmp_path_factory, architectures):
    folder = tmp_path_factory.mktemp("schedule")
    paths = {kind: folder / f"{kind}.gguf" for kind in ("plain", "hybrid", "windowed", "mtp")}
    synthetic.write(paths["plain"], DEEP)
    hybrid.write(paths["hybrid"], DEEP, table_bytes=1 << 20)
    synthetic.write(paths["windowed"], DEEP, window=32)
    add_mtp_head(architectures / "qwen35moe-moe.gguf", paths["mtp"])
    return paths | {name: architectures / f"{name}-moe.gguf" for name in ARCHITECTURES}


def flags_for(model, *more):
    architecture = lookup.inspect(model).architecture
    longer = ["--override-kv", f"{architecture}.context_length=int:2048"]
    return [*light_flags(model), *longer, "-np", 5, "--kv-unified", "-b", 1024, "-ub", 32, *more]


def words(count, seed):
    return tokens_for(count, 100, seed)


def send(server, prompt, count, **options):
    """Does not wait for the reply, whose headers come only once the request has started."""
    return start_request(server, prompt, count, stream=True, **{"temperature": 0, "n_probs": 5} | options)


def events(connection):
    with closing(connection):
        return [json.loads(line[5:]) for line in connection.getresponse() if line.startswith(b"data:")]


def answer(reply):
    *steps, last = events(reply)
    assert "error" not in last, last
    tops = [
        [(top["id"], top["logprob"]) for top in token["top_logprobs"]]
        for step in steps
        for token in step.get("completion_probabilities", [])
    ]
    assert len({logprob for top in tops for _, logprob in top}) > 1  # not NaN, and not flat
    return tops, [last["timings"].get(key) for key in ("predicted_n", "cache_n", "draft_n", "draft_n_accepted")]


def states(server):
    return sorted(slot["moe_state"] for slot in json.loads(server.get("/slots")) if slot["is_processing"])


def send_into_a_batch(server, faults, first, others):
    """The others come while the first one's batch waits for a read. Without `faults`, a replay puts them in order."""
    if faults:
        faults.set("stall")
    replies = [send(server, *first)]
    if faults:
        wait_until(lambda: faults.stalled, 60)
    replies += [send(server, *request) for request in others]
    if faults:
        time.sleep(0.3)  # nothing shows a request that a running batch has set aside
        faults.set("")
    return replies


def crowd(server, faults, prompt=300, talk=200, edits=True):
    """Two short requests come in the middle of a long prompt, and talk through two more, which share a batch.

    One of those goes on from the first. They go round a window's ring, and edits then go back to their checkpoints.
    """
    long, short = words(prompt, 0), words(20, 1)
    others = [(short, talk), (words(9, 2), talk), (words(prompt // 4, 3), 6), (long + words(prompt // 5, 4), 6)]
    answers = list(map(answer, send_into_a_batch(server, faults, (long, 20), others)))
    edited = [text[:-3] + words(25, 5) for text in (long, others[2][0], short) if edits]
    return answers + [answer(send(server, text, 6)) for text in edited]


def check_replay(flags, faults, variables=RESTLESS, resident_flags=None, **sizes):
    recording = faults.file.with_name("schedule.txt")
    with Server(flags, variables | faults.variables | {"ONEBIT_MOE_SCHEDULE_RECORD": str(recording)}) as server:
        answers = crowd(server, faults, **sizes)
        counters = server.counters()
    with Server(resident_flags or flags, {"ONEBIT_MOE_SCHEDULE_REPLAY": str(recording)}) as resident:
        expected = crowd(resident, None, **sizes)
        wait_until(lambda: "replayed" in resident.log(), 10)
        assert "replayed to its end" in resident.log(), re.findall(".*replayed.*", resident.log())
        assert "evictions" not in resident.counters() and resident.counters()["asides"] == counters["asides"]
    for number, (got, wanted) in enumerate(zip(answers, expected, strict=True)):
        assert got == wanted, f"request {number}"
    assert counters["asides"] > 3 and counters["evictions"] > 0
    assert "\naside\ncomes " in recording.read_text()
    return counters, answers


@pytest.mark.parametrize("kind", ["plain", "hybrid", "windowed", *ARCHITECTURES])
def test_a_resident_replay_gives_the_same_answers(models, faults, kind):
    counters, _ = check_replay(flags_for(models[kind]), faults, RESTLESS | {"ONEBIT_MOE_ONE_PASS": "always"})
    assert counters["one_pass_tokens"] >= 400 and counters["turn_batches"] > 0


@pytest.mark.parametrize(
    ("kind", "flags", "variables"),
    [
        ("windowed", [], {"ONEBIT_MOE_ONE_PASS": "0"}),
        ("hybrid", [], {"ONEBIT_MOE_SLOTS": "7"}),
        ("windowed", ["--no-kv-unified", "-c", 4096], {}),
        ("windowed", ["-fa", "off", "-b", 96], {}),
    ],
    ids=["no pass", "few slots", "own cells", "several batches"],
)
def test_so_it_does_with_other_settings(models, faults, kind, flags, variables):
    check_replay(flags_for(models[kind], *flags), faults, RESTLESS | variables, talk=40)


@pytest.mark.parametrize("draft", ["head", "model"])
def test_a_draft_is_switched_alike_in_a_replay(models, faults, draft):
    model = models["mtp" if draft == "head" else "jamba"]
    drafting = ["--spec-type", "draft-mtp"] if draft == "head" else ["-md", model, "--spec-type", "draft-simple"]
    flags = flags_for(model, *drafting, "--spec-draft-p-min", 0, "--spec-draft-n-max", 3)
    counters, answers = check_replay(flags, faults, RESTLESS | {"ONEBIT_MOE_ONE_PASS": "always"}, prompt=150)
    assert counters["undrafted_batches"] > 0 and all(drafted for _, (_, _, drafted, _) in answers[1:3])


def test_a_head_that_does_not_draft_reads_no_expert(models):
    with Server(flags_for(models["mtp"], "--spec-type", "draft-mtp"), STREAMED) as server:
        assert not server.complete(words(4, 0), 1)["timings"].get("draft_n")
        counters = server.counters()
    assert counters["decode_tokens"] == 4 and counters["misses"] > 0  # the head's would count too


@pytest.mark.parametrize("kind", ["windowed", "inkling2", "hybrid", "plain"])
@pytest.mark.parametrize("device", GPUS)
def test_a_replay_on_a_gpu(models, windowed, faults, device, kind):
    if is_software(device) and kind in ("hybrid", "plain"):
        pytest.skip("too slow without a GPU")
    variables = RESTLESS | {"ONEBIT_MOE_DEVICE": device, "ONEBIT_MOE_ONE_PASS": "always"}
    if is_software(device):
        model, sizes = windowed if kind == "windowed" else models[kind], {"prompt": 70, "talk": 4, "edits": False}
    else:
        model, sizes = models[kind], {}
    counters, _ = check_replay(flags_for(model, "-dev", device), faults, variables, **sizes)
    assert counters["one_pass_tokens"] >= 70


def test_a_replay_of_a_server_with_a_worker(models, faults):
    model = models["hybrid"]
    with Worker(["-m", model, "--device", "cpu", "-t", 1], STREAMED | {"ONEBIT_MOE_SLOTS": "50%"}) as worker:
        split = flags_for(model, "--rpc", worker.address, "-dev", "RPC0", "-ts", "1,1")
        counters, _ = check_replay(split, faults, resident_flags=flags_for(model), prompt=150, talk=30)
    assert counters["one_pass_tokens"] >= 150


def test_a_short_request_is_answered_before_a_long_prompt_that_came_first(models, faults):
    variables = STREAMED | faults.variables | {"ONEBIT_MOE_SLOTS": "50%"}
    with Server(flags_for(models["plain"]), variables) as server:
        long, short = send_into_a_batch(server, faults, (words(900, 0), 1), [(words(20, 1), 5)])
        assert answer(long)[1][0] == 1 and answer(short)[1][0] == 5 and server.counters()["asides"] > 0
        assert re.findall(r"stop processing: n_tokens = (\d+)", server.log()) == ["24", "900"]


def test_conversations_that_share_a_full_ring_of_a_window_both_go_on(models):
    flags = flags_for(models["windowed"], "--no-cache-idle-slots")
    with Server(flags) as server:
        first = server.stream(words(300, 0), 1500)
        said = [token for event in islice(first, 60) for token in event.get("tokens", [])]
        second = server.complete(words(300, 0), 40, n_cmpl=2)
        assert said and [len(each["tokens"]) for each in second] == [40, 40] and next(first)
        assert "failed to find" not in server.log()


def test_slots_say_what_each_request_is_doing(models, faults):
    with Server(flags_for(models["plain"]), RESTLESS | faults.variables) as server:
        faults.set("stall")
        reply = send(server, words(300, 0), 700)
        wait_until(lambda: faults.stalled, 60)
        assert states(server) == ["prompt"]
        faults.set("")
        wait_until(lambda: states(server) == ["answering"], 60)
        reply.close()
        wait_until(lambda: not states(server), 60)


@pytest.mark.parametrize("kind", ["windowed", "hybrid"])
@pytest.mark.parametrize("mishap", ["a read fails", "the guest leaves", "the host leaves"])
def test_a_mishap_in_an_aside_spoils_no_later_answer(models, faults, kind, mishap):
    requests = [(words(600, 0), 4), (words(20, 1), 60)]
    variables = RESTLESS | faults.variables | {"ONEBIT_MOE_ONE_PASS": "always", "ONEBIT_MOE_PACE": "0.02"}
    flags = flags_for(models[kind], "--cache-ram", 0)
    with Server(flags, variables) as server:
        host, guest = send_into_a_batch(server, faults, requests[0], requests[1:])
        wait_until(lambda: server.counters()["asides"] > 1, 60)
        if mishap == "a read fails":
            faults.set("eio")
            assert "Streaming experts failed" in str(events(guest))
            faults.set("")
        else:
            leaving, staying = (guest, host) if mishap == "the guest leaves" else (host, guest)
            leaving.close()
            assert events(staying)[-1]["stop"]
        wait_until(lambda: not states(server), 60)
        after = [server.complete(prompt + words(9, 2), 4)["tokens"] for prompt, _ in requests]
    with Server(flags) as resident:
        assert after == [resident.complete(prompt + words(9, 2), 4)["tokens"] for prompt, _ in requests]
