"""`pymoe top` in a long prompt, on a terminal, and in every state of a server or a router."""

import json
import os
import pty
import re
import select
import signal
import subprocess
import sys
import termios
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
from support import STREAMED, call, call_json, scrape, tokens_for, wait_until

from pymoe import Error, InputError
from pymoe.lab.bench.server import Server
from pymoe.lab.bench.service import free_port
from pymoe.serving import server_client
from pymoe.top import samples, screen, views

SMALL = ["-t", 1, "-dev", "none", "--metrics"]


@pytest.fixture(scope="module")
def server(tiny):
    flags = ["-m", tiny, "-c", 1024, "-ub", 64, "-t", 1, "-dev", "none", "--metrics"]
    with Server(flags, STREAMED | {"ONEBIT_MOE_PACE": "0.012"}) as running:
        yield running


@pytest.fixture(scope="module")
def idle(server):
    return scrape(server) | dict.fromkeys([*views.PROGRESS, "requests", "time"], 0) | {"direct_io": 1}


def later(sample, seconds, **changes):
    return sample | {name: sample[name] + change for name, change in (changes | {"time": seconds}).items()}


def prompted(sample, seconds, tokens, **changes):
    progress = {"prompt_tokens": tokens, "prompt_tokens_done": tokens, "prompt_tokens_left": -tokens}
    return later(sample, seconds, **progress, **changes)


def test_a_prompt_shows_its_progress(idle):
    start = later(idle, 0, prompt_tokens_done=1000, prompt_tokens_left=7000)
    text = screen.render("", views.difference(start, prompted(start, 4, 200)))
    assert "1,200 of 8,000 tokens (15%), 0:02:16 left" in text and "50.0 tok/s prompt" in text
    assert "1,000 of 8,000 tokens (12%)\n" in screen.render("", views.difference(start, later(start, 1)))
    assert "tokens" not in screen.render("", views.difference(idle, later(idle, 1)))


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
    assert views.difference(start, prompted(start, 1, tokens, **changes))["limit"].startswith(limit)


def test_a_server_without_the_gauges_is_not_idle_either(idle):
    old = {name: value for name, value in idle.items() if name not in views.PROGRESS}
    for changes in ({}, {"requests": 1}, {"prompt_tokens": 50}):
        text = screen.render("", views.difference(old, later(old, 1, **changes)))
        assert ("idle" in text) == (not changes)


def decoded(sample, **changes):
    """A second in which half of the time is spent waiting."""
    return later(sample, 1, used=100, decode_tokens=10, remap_ms=500, wait_ms=500, between_ms=500, **changes)


def test_the_cpus_part(idle):
    start = dict.fromkeys(views.CPU, 0) | idle | {"ram_slots": 8}
    cpu = {"cpu_computed": 30, "cpu_bytes": 12e9, "cpu_ms": 400, "cpu_wait_ms": 300}
    now = decoded(start, misses=30, ram_hits=25, prefetch_hits=10, copy_wait_ms=50, **cpu)
    text = screen.render("", views.difference(start, now))
    assert "CPU       75% of the absent experts, 12.00 GB/s, busy 40% of the time\n" in text
    assert "50% compute, 15% waiting for the drive, 5% for uploads, 30% for the CPU, 0% bookkeeping" in text
    assert "CPU       0.00 GB/s" in screen.render("", views.difference(now, later(now, 1)))


@pytest.mark.parametrize(
    ("uploads", "cpu", "limit"), [(150, 200, "the CPU"), (200, 150, "uploads"), (150, 150, "the drive")]
)
def test_the_longest_wait_is_the_limit(idle, uploads, cpu, limit):
    start = dict.fromkeys(views.CPU, 0) | idle
    assert views.difference(start, decoded(start, copy_wait_ms=uploads, cpu_wait_ms=cpu))["limit"].startswith(limit)


def test_a_server_without_the_cpus_counters_has_no_such_line(idle):
    old = {name: value for name, value in idle.items() if name not in views.CPU}
    assert "CPU" not in screen.render("", views.difference(old, decoded(old, misses=5)))


def test_rates_are_averaged_over_the_recent_part_of_one_prompt(idle):
    samples = deque([idle])

    def rate_after(sample):
        views.remember(samples, sample)
        return views.difference(samples[0], samples[-1])["prompt_tok_s"]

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
    assert [each["state"] for each in view["active"]] == ["prompt"]
    assert view["prompt_tokens_left"] > 0 and view["prompt_tokens_done"] + view["prompt_tokens_left"] == 256


@pytest.mark.parametrize(
    ("typed", "address"),
    [
        *((typed, "http://127.0.0.1:8080") for typed in ("8080", ":8080", " 8080\n", "8080/v1/", "http://8080")),
        ("https://443", "https://127.0.0.1:443"),
        ("10.0.0.2", "http://10.0.0.2"),
        ("4090box:80", "http://4090box:80"),
        ("[::1]:80", "http://[::1]:80"),
    ],
)
def test_a_bare_number_is_a_port_on_loopback(typed, address):
    assert server_client.address_of(typed) == samples.address_of(f"{typed.strip().rstrip('/')}/metrics") == address


@pytest.mark.parametrize("typed", ["0", "65536", "2130706433", "8080:80", "8080?a", "HTTP://80", "\uff18\uff10", ""])
def test_a_number_is_never_a_host(typed):
    with pytest.raises(InputError, match="nor a port from 1 to 65535"):
        server_client.address_of(typed)


@contextmanager
def answering(server, prompt, **options):
    """A request that is under way until the block ends."""
    events = server.stream(prompt, -1, **options)
    next(event for event in events if event.get("tokens") and "prompt_progress" not in event)
    yield
    events.close()


def test_each_request_has_its_state_context_and_reuse(tiny):
    flags = ["-m", tiny, "-a", "coder", "-c", 32768, "-np", 1, *SMALL]
    with Server(flags) as resident, ThreadPoolExecutor() as pool:
        resident.complete(tokens_for(40)[:30], 1)
        with answering(resident, tokens_for(40)):
            pool.submit(resident.complete, tokens_for(4), 1)
            wait_until(lambda: "requests_deferred 1" in resident.get("/metrics"), 30)
            view = call_json("top", resident.url, "--interval", 0.2)
    (request,) = view["active"]
    assert [view[key] for key in ("model", "state", "context", "requests", "queued")] == [
        "coder",
        "resident",
        32768,
        1,
        1,
    ]
    assert (request["state"], request["reused_tokens"], request["reused_share"]) == ("answering", 30, 0.75)
    assert request["context_tokens"] == pytest.approx(40 + request["answered_tokens"], abs=1)
    assert view["decode_tok_s"] == request["tok_s"] > 0 and view["limit"].startswith("compute")
    assert re.search(r"1 running, 1 queued\n.*\n.* answering .* 30 \(75%\)", screen.render("", view))


def seat(**more):
    counts = {"n_prompt_tokens": 900, "n_prompt_tokens_cache": 800, "n_prompt_tokens_processed": 0}
    return {"id": 2, "id_task": 7, "is_processing": True, "next_token": [{"n_decoded": 0}]} | counts | more


@pytest.fixture
def replies(monkeypatch):
    """By route, what a resident server with one request answers."""
    found = {
        "/props": {"model_alias": "m", "default_generation_settings": {"n_ctx": 1000}},
        "/metrics": "llamacpp:requests_processing 1\nllamacpp:tokens_predicted_total 1.5e+06\n",
        "/slots": [{"id": 0, "is_processing": False}, seat()],
    }

    def get(_, route, *__):
        if isinstance(reply := found[route.partition("?")[0]], Error):
            raise reply
        return (reply if isinstance(reply, str) else json.dumps(reply)).encode()

    monkeypatch.setattr(server_client, "get", get)
    return found


def shown():
    done = call("top", "127.0.0.1:1", "--interval", 0.1)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_servers_own_word_for_a_state_is_used(replies):
    assert re.search(r"7 +2 +prompt +900 +800 +0", shown())
    replies["/slots"] = [seat(moe_state="parked")]
    assert re.search(r"7 +2 +parked ", shown())


def test_names_stay_text(replies):
    name = "a\x1b[2J\n[bold]{0}"
    replies["/props"]["model_alias"], replies["/slots"] = name, [seat(moe_state=name)]
    assert shown().count("a?[2J?[bold]{0}") == 2
    statuses = [{"value": "unloaded"}, {"value": "sleeping"}, {"value": name}]
    replies["/props"] = {"role": "router"}
    replies["/models"] = {"data": [{"id": name + str(i), "status": each} for i, each in enumerate(statuses)]}
    assert shown().count("a?[2J?[bold]{0}") == 4


def test_what_a_server_withholds_is_named(replies):
    replies["/slots"] = server_client.Refused("no slots", 501, "")
    assert "its requests cannot be listed: no slots" in shown() and "1 running" in shown()
    replies["/props"]["is_sleeping"], replies["/health"] = True, server_client.Refused("", 503, "a worker is lost")
    assert ": unavailable" in shown() and "a worker is lost" in shown()


@pytest.mark.parametrize("props", ["<html>", "[]", {}])
def test_another_kind_of_server_is_an_error(replies, props):
    replies["/props"] = props
    done = call("top", "127.0.0.1:1")
    assert done.returncode == 1 and "is it pymoe serve?" in done.stderr


@pytest.mark.parametrize(
    "text",
    ["pymoe_slots eight", 'pymoe_slots{a="', "pymoe_slots 8", "pymoe_slots{" + "a," * 10**6 + "} 8"],
    ids=["no number", "an open quote", "without the others", "very long"],
)
def test_malformed_metrics_are_an_error(replies, text):
    replies["/metrics"] = text
    done = call("top", "127.0.0.1:1", "--interval", 0.1)
    assert done.returncode == 1 and "is it pymoe serve?" in done.stderr


def test_other_metrics_and_undefined_rates_are_passed_over(replies):
    replies["/metrics"] += "another{ 1\nllamacpp:prompt_tokens_seconds -nan\nllamacpp:predicted_tokens_seconds inf\n"
    assert "1 running" in shown()


def test_a_restart_between_two_samples_starts_the_rates_again(idle):
    history = views.History()

    def has_rates(figures):
        return "limit" in history.view(samples.Sample("m", "streaming", figures=figures))

    busy = later(idle, 1, used=500)
    assert [has_rates(each) for each in (idle, busy, later(idle, 2), later(idle, 3))] == [False, True, False, True]


def test_a_small_terminal_keeps_the_first_lines(monkeypatch):
    monkeypatch.setenv("COLUMNS", "4")
    monkeypatch.setenv("LINES", "6")
    assert screen.frame("abcdef\n\ng\nh").endswith("Jabcd\nef\n\n\n2 more lines; q quits")


@contextmanager
def on_a_terminal(*arguments):
    ours, theirs = pty.openpty()
    mode = termios.tcgetattr(theirs)
    command = [sys.executable, "-m", "pymoe", "top", *map(str, arguments), "--interval", "0.1"]
    env = os.environ | {"COLUMNS": "200", "LINES": "50"}

    def await_text(text):
        """Within 300 further frames."""
        seen = b""
        while text.encode() not in seen:
            assert seen.count(b"q quits") < 300 and select.select([ours], [], [], 30)[0], seen[-1000:]
            seen += os.read(ours, 1 << 16)

    with (
        subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, env=env) as process,
        open(ours),
        open(theirs),
    ):
        try:
            yield SimpleNamespace(
                await_text=await_text,
                press=lambda key: os.write(ours, key),
                restored=lambda: termios.tcgetattr(theirs) == mode,
                wait=process.wait,
            )
        finally:
            process.kill()


def test_q_quits_beside_a_hung_server_and_leaves_the_terminal_as_it_was(server):
    with on_a_terminal(server.url) as terminal:
        terminal.await_text("q quits")
        terminal.press(b"x")
        terminal.await_text("q quits")
        assert not terminal.restored()
        server.process.send_signal(signal.SIGSTOP)
        try:
            time.sleep(0.3)
            terminal.press(b"q")
            assert terminal.wait(8) == 0 and terminal.restored()
        finally:
            server.process.send_signal(signal.SIGCONT)


def test_it_stays_open_through_a_start_sleep_and_a_restart(tiny, monkeypatch):
    port = free_port()
    monkeypatch.setattr("pymoe.lab.bench.server.free_port", lambda: port)
    flags = ["-m", tiny, "-c", 256, *SMALL]
    with on_a_terminal(f"127.0.0.1:{port}") as terminal:
        terminal.await_text("waiting for the server")
        with Server([*flags, "-a", "first", "--sleep-idle-seconds", 1], STREAMED) as sleepy:
            terminal.await_text("asleep")
            for _ in range(3):
                terminal.await_text("model     first")
            assert "exiting sleeping state" not in sleepy.log()
            sleepy.complete(tokens_for(4), 1)
            terminal.await_text("16 slots")
        terminal.await_text("waiting for the server")
        with Server([*flags, "-a", "second"]):
            terminal.await_text("model     second")
        terminal.await_text("waiting for the server")
        with Server([*flags, "--api-key", "key"]):
            terminal.await_text("give --api-key")
            with on_a_terminal(f"127.0.0.1:{port}") as without_key:
                assert without_key.wait(30) == 1
        terminal.press(b"q")
        assert terminal.wait(10) == 0


def test_a_router_is_shown_without_loading_a_model(tiny, tmp_path):
    for name in ("big & odd", "small"):
        (tmp_path / f"{name}.gguf").symlink_to(tiny)
    variables = STREAMED | {"HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path / "hub")}
    router = Server(["--models-dir", tmp_path, "-c", 32768, *SMALL], variables)

    def states():
        return {each["id"]: each["status"]["value"] for each in json.loads(router.get("/models"))["data"]}

    try:
        assert "0 of 2 models loaded\n\nnot loaded: big & odd, small" in call("top", router.url).stdout
        with answering(router, tokens_for(8), model="big & odd"):
            view = call_json("top", router.url, "--interval", 0.2)
        assert states() == {"big & odd": "loaded", "small": "unloaded"}
    finally:
        router.stop()
    big, small = view["models"]
    assert (view["state"], big["model"], big["slots"], small["state"]) == ("router", "big & odd", 16, "unloaded")
    assert big["decode_tok_s"] > 0 and len(big["active"]) == 1
    assert "big & odd: 16 slots" in screen.render("", view)
