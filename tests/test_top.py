"""`pymoe top` in a long prompt and on a terminal."""

import os
import pty
import select
import subprocess
import sys
import termios
from collections import deque
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import STREAMED, call_json, tokens_for, wait_until

from pymoe.bench.server import Server
from pymoe.commands import top


@pytest.fixture(scope="module")
def server(tiny):
    flags = ["-m", tiny, "-c", 1024, "-ub", 64, "-t", 1, "-dev", "none", "--metrics"]
    with Server(flags, STREAMED | {"ONEBIT_MOE_PACE": "0.012"}) as running:
        yield running


@pytest.fixture(scope="module")
def idle(server):
    return top.scrape(server.url, None) | dict.fromkeys([*top.PROGRESS, "requests", "time"], 0) | {"direct_io": 1}


def later(sample, seconds, **changes):
    return sample | {name: sample[name] + change for name, change in (changes | {"time": seconds}).items()}


def prompted(sample, seconds, tokens, **changes):
    progress = {"prompt_tokens": tokens, "prompt_tokens_done": tokens, "prompt_tokens_left": -tokens}
    return later(sample, seconds, **progress, **changes)


def test_a_prompt_shows_its_progress(idle):
    start = later(idle, 0, prompt_tokens_done=1000, prompt_tokens_left=7000)
    text = top.render("", top.difference(start, prompted(start, 4, 200)))
    assert "1,200 of 8,000 tokens (15%), 0:02:16 left" in text and "50.0 tok/s prompt" in text
    assert "1,000 of 8,000 tokens (12%)\n" in top.render("", top.difference(start, later(start, 1)))
    assert "tokens" not in top.render("", top.difference(idle, later(idle, 1)))


@pytest.mark.parametrize(
    ("tokens", "changes", "limit"),
    [
        (0, {}, "compute"),
        (0, {"drive_ms": 300}, "compute"),
        (0, {"drive_ms": 990}, "the drive, in prompts"),
        (0, {"wait_ms": 800, "remap_ms": 800}, "the drive, in prompts"),
        (50, {"between_ms": 950, "drive_ms": 1000}, "compute"),
        (50, {"between_ms": 9000, "wait_ms": 700, "remap_ms": 700}, "the drive, in prompts"),
    ],
)
def test_what_limits_a_prompt(idle, tokens, changes, limit):
    start = later(idle, 0, prompt_tokens_left=7000)
    assert top.difference(start, prompted(start, 1, tokens, **changes))["limit"].startswith(limit)


def test_a_server_without_the_gauges_is_not_idle_either(idle):
    old = {name: value for name, value in idle.items() if name not in top.PROGRESS}
    for changes in ({}, {"requests": 1}, {"prompt_tokens": 50}):
        text = top.render("", top.difference(old, later(old, 1, **changes)))
        assert ("idle" in text) == (not changes)


def test_rates_are_averaged_over_the_recent_part_of_one_prompt(idle):
    samples = deque([idle])

    def rate_after(sample):
        top.remember(samples, sample)
        return top.difference(samples[0], samples[-1])["prompt_tok_s"]

    rate_after(later(idle, 100, prompt_tokens_left=9000))
    assert [rate_after(prompted(samples[-1], 10, tokens)) for tokens in (600, 0, 0, 300)] == [60, 30, 20, 10]
    assert rate_after(later(samples[-1], 1, prompt_tokens=7, prompt_tokens_done=-893)) == 7


def test_a_prompt_on_a_slow_drive(server):
    with ThreadPoolExecutor() as pool:
        work = pool.submit(server.complete, tokens_for(256), 1)
        wait_until(lambda: server.counters()["bytes_read"] > 0, 30)
        view = call_json("top", server.url, "--interval", 0.3)
        work.result()
    assert view["requests"] == 1 and view["drive_busy_share"] > 0.5 and view["waiting_share"] > 0.5
    assert view["prompt_tokens_left"] > 0 and view["prompt_tokens_done"] + view["prompt_tokens_left"] == 256


def test_q_quits_and_leaves_the_terminal_as_it_was(server):
    ours, theirs = pty.openpty()
    mode = termios.tcgetattr(theirs)
    command = [sys.executable, "-m", "pymoe", "top", server.url, "--interval", "0.1"]

    def await_view():
        shown = b""
        while b"q quits" not in shown:
            assert select.select([ours], [], [], 30)[0]
            shown += os.read(ours, 1 << 16)

    with subprocess.Popen(command, stdin=theirs, stdout=theirs) as process, open(ours), open(theirs):
        try:
            await_view()
            os.write(ours, b"x")
            await_view()
            assert termios.tcgetattr(theirs) != mode
            os.write(ours, b"q")
            assert process.wait(10) == 0 and termios.tcgetattr(theirs) == mode
        finally:
            process.kill()
