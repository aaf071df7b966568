import json
from types import SimpleNamespace

import pytest
from support import pymoe_command, pymoe_json

from pymoe import Error
from pymoe.lab.bench.crowd import Crowd, Reply
from pymoe.lab.bench.workload import Workload
from pymoe.models import lookup

CROWD = ["--workload", "crowd", "--device", "cpu", "-t", 1, "--slots", "25%"]


@pytest.fixture(scope="module")
def replay(tmp_path_factory):
    path = tmp_path_factory.mktemp("replay") / "replay.gguf"
    pymoe_json("sample", "synthetic", path, "--routes", "generated")
    return path


def test_a_silence_counts_whole_and_includes_the_wait_for_the_first_token():
    reply = Reply(sent=10, arrivals=[19, 20, 25, 26, 28])
    assert reply.longest_silence() == 9
    assert reply.longest_silence(start=24, end=27) == 5
    assert reply.longest_silence(start=25.5, end=26.5) == 2


def crowd_on(replay, stream):
    server = SimpleNamespace(stream=stream, get=lambda _: '{"total_slots": 0}', proc=lambda *_: 0)
    work = Workload(lookup.inspect(replay), "CPU", 1, prompt=100, decode=4, crowd=True)
    return Crowd(SimpleNamespace(server=server, streams=False, plan={}, work=work))


def test_a_prompt_that_was_partly_cached_is_not_timed(replay):
    crowd = crowd_on(replay, lambda *_, **__: [{"tokens": [1]}, {"stop": True, "timings": {"prompt_n": 7}}])
    with pytest.raises(Error, match="computed 7 tokens of a prompt of 100"):
        crowd.long_prompt()


def test_a_reply_that_ends_before_the_prompt_is_not_timed(replay):
    crowd = crowd_on(replay, lambda _, count, **__: [{"tokens": [1] * count}])
    with pytest.raises(Error, match="did not last"):
        crowd.prompt_beside_reply()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "replays 253 tokens, and 4 conversations need 944"),
        (["--decode", 8, "--keep-loaded"], "drop --keep-loaded"),
        (["--decode", 8, "--plot", "crowd.svg"], "drop --plot"),
        (["--decode", 8, "--turns", 2], "--turns need"),
    ],
)
def test_what_a_crowd_cannot_do_is_refused(replay, flags, message):
    done = pymoe_command("bench", "model", replay, *CROWD, *flags)
    assert done.returncode == 2 and message in done.stderr


def test_a_crowd_against_batching(replay, tmp_path):
    done = pymoe_command(
        *("bench", "model", replay, *CROWD, "--drive", 1, "--rounds", 1),
        *("--prompt", 600, "--decode", 8, "--save", tmp_path / "out.json"),
    )
    assert done.returncode == 0, done.stderr
    assert all(title in done.stdout for title in ("together / apart", "reply's longest wait", "ended first"))
    result = json.loads((tmp_path / "out.json").read_text())
    chosen, batching = result["results"]
    assert batching["variables"]["ONEBIT_MOE_SCHEDULE"] == "batch" and "ONEBIT_MOE_SCHEDULE" not in chosen["variables"]
    assert batching["same_tokens"] and not result["notes"]
    (ours,), (theirs,) = chosen["runs"], batching["runs"]
    assert batching["ratios"]["together"] == [ours["together"]["tok_s"] / theirs["together"]["tok_s"]]
    for run in (ours, theirs):
        assert run["followed"] and run["apart"]["tokens"] == run["together"]["tokens"] == 32
        assert run["together"]["bytes_per_token"] == run["together"]["stats"]["bytes_read"] / 32 > 0
        assert run["prompt_alone"]["bytes"] > 0 and run["prompt_beside"]["longest_wait_s"] > 0
    assert not theirs["short"]["ended_first"]
