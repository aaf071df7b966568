"""What must not cost a conversation, in the real server. moe/tests/store_test.cpp has more cases, in virtual time."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support import ask, light_flags, wait_until
from support.stores import ON, TOKEN_BYTES, ask_and_save, complaints, files_in, flags_for, serving, words

from pymoe.lab.bench.server import Server
from pymoe.system.http_client import StatusError


def prompt_of(count, seed):
    """All begin with the same token, as real ones do."""
    return [1, *words(count - 1, seed)]


def alternate(server, talks, turns):
    """Each conversation in turn goes on, and finds all that it has said still there."""
    for turn in range(turns):
        talk = talks[turn % len(talks)]
        known = len(talk) - 1 if turn >= len(talks) else 0
        talk += words(3, turn)
        reply = ask(server, talk, 1)
        talk += reply.tokens
        assert reply.reused >= known


@pytest.fixture
def store(tmp_path):
    return tmp_path / "cache/pymoe/prompts"


@pytest.mark.parametrize("model", ["tiny", "windowed"])
def test_two_conversations_that_take_turns_on_one_seat_keep_their_prefixes(model, request):
    talks = [prompt_of(500, 0) + words(400, seed) for seed in (1, 2)]
    with Server(flags_for(request.getfixturevalue(model)), ON) as server:
        alternate(server, talks, 40)
    assert not complaints(server)


def test_windows_are_restored_beside_another_seats(windowed):
    """Their ring is shared, and full of the others' old cells."""
    talks = [prompt_of(500, seed) for seed in range(3)]
    with Server(flags_for(windowed, "-np", 2, "-kvu"), ON) as server:
        alternate(server, talks, 9)
    assert not complaints(server)


UNSAVED = {
    "cache_prompt false": ([], lambda server: ask(server, prompt_of(300, 1), cache_prompt=False), None),
    "larger than the store": ([], lambda server: ask(server, prompt_of(900, 1)), "larger than the store"),
    "cache reuse": (
        ["--cache-reuse", 32],
        lambda server: [ask(server, prompt_of(20, 1) + words(gap, 5) + words(300, 2)) for gap in (40, 0)],
        "was shifted",
    ),
    "context shift": (["-c", 512, "--context-shift"], lambda server: ask(server, prompt_of(500, 1), 30), "was shifted"),
}


@pytest.mark.parametrize("case", UNSAVED)
def test_a_seat_is_saved_again_after_a_conversation_that_was_not(tiny, case):
    flags, first, said = UNSAVED[case]
    with Server(flags_for(tiny, *flags), {"ONEBIT_MOE_PROMPT_STORE": f"{700 * TOKEN_BYTES}B"}) as server:
        first(server)
        assert ask(server, prompt_of(300, 3)).reused <= 1
        ask(server, prompt_of(8, 4))
        assert ask(server, [*prompt_of(300, 3), 200]).reused == 300
    assert [said in line for line in complaints(server)] == [True] * bool(said)


@pytest.mark.parametrize("fault", ["emfile", "eio"])
def test_a_passing_error_costs_no_file(tiny, store, faults, fault):
    with serving(flags_for(tiny)) as server:
        ask(server, prompt_of(600, 1))
    assert f"kept on the drive, unencrypted, in {store}" in server.log()
    healthy = files_in(store)
    with Server(flags_for(tiny), ON | faults.variables) as server:
        faults.set(fault, "any", store)
        assert ask(server, prompt_of(600, 1)[:200]).reused == 0
        faults.set("")
        assert ask(server, [*prompt_of(600, 1), 200]).reused == 600
    assert set(healthy) <= set(files_in(store)) and len(complaints(server)) == 1


def test_a_full_store_writes_about_what_is_new(tiny):
    """And what it had to drop for that: what does not fit, up to the end of a file."""
    main, recomputed = prompt_of(1500, 0), []
    with Server(flags_for(tiny), {"ONEBIT_MOE_PROMPT_STORE": f"{1950 * TOKEN_BYTES}B"}) as server:
        main += ask_and_save(server, main).tokens
        before = server.counters()["prompt_store_written_bytes"]
        for turn in range(3):
            for agent in range(3):
                ask(server, prompt_of(300, 10 * turn + agent + 1))
            known, main = len(main) - 1, main + words(30, turn + 50)
            reply = ask_and_save(server, main)
            main += reply.tokens
            recomputed.append(known - reply.reused)
            assert 0 < recomputed[-1] <= known + 3 * 304 - 1950 + 256 + 64
        written = (server.counters()["prompt_store_written_bytes"] - before) / TOKEN_BYTES
    assert written <= 1.05 * (3 * (3 * 304 + 34) + sum(recomputed)) and not complaints(server)


def test_a_conversation_that_is_still_being_written_is_not_waited_for(tiny, store, faults):
    with Server(flags_for(tiny), ON | faults.variables) as server:
        faults.set("stall-write", "any", store)
        ask(server, prompt_of(900, 1))
        ask(server, prompt_of(8, 2))
        wait_until(lambda: faults.stalled, 12)
        assert ask(server, [*prompt_of(900, 1), 200]).reused == 900
        assert "-" not in faults.log.read_text()  # the first write has not even returned


def test_a_stalled_restore_holds_up_no_other_client(tiny, store, faults):
    flags = flags_for(tiny, "-np", 2)
    with serving(flags) as server:
        ask(server, prompt_of(900, 1))
    with Server(flags, ON | faults.variables) as server, ThreadPoolExecutor() as pool:
        faults.set("stall", "any", store)
        returning = pool.submit(ask, server, [*prompt_of(900, 1), 200])
        wait_until(lambda: faults.stalled, 12)
        ask(server, prompt_of(8, 2), cache_prompt=False)
        assert not returning.done()
        faults.set("")
        assert returning.result().reused == 900


def test_a_parked_request_finishes_beside_one_that_inherits_a_full_seat(tiny):
    flags = [*light_flags(tiny), "-np", 2, "-kvu", "-c", 1024]
    with Server(flags) as server, ThreadPoolExecutor() as pool:
        long = [pool.submit(server.complete, prompt_of(300, seed), 420) for seed in (1, 2)]
        wait_until(lambda: sum(slot["is_processing"] for slot in json.loads(server.get("/slots"))) == 2, 20)
        small = pool.submit(server.complete, prompt_of(10, 3), 4)
        assert [len(each.result()["tokens"]) for each in (*long, small)] == [420, 420, 4]
    assert re.search(r"with [1-9]\d+ tokens parked", server.log())


@pytest.mark.parametrize("slots", ["auto", "50%"])
def test_waking_into_too_little_memory_fails_the_request_and_recovers(tiny, faults, tmp_path, slots):
    real, meminfo = Path("/proc/meminfo").read_text(), tmp_path / "meminfo"
    meminfo.write_text(real)
    variables = faults.variables | {"ONEBIT_MOE_SLOTS": slots, "FAULT_MEMINFO": str(meminfo)}
    with Server(flags_for(tiny, "--sleep-idle-seconds", 1), variables) as server:
        expected = ask(server, prompt_of(20, 1))
        wait_until(lambda: '"is_sleeping":true' in server.get("/props"), 20)
        meminfo.write_text(re.sub(r"MemAvailable:.*", "MemAvailable: 64 kB", real))
        for _ in range(2):
            with pytest.raises(StatusError) as raised:
                ask(server, prompt_of(20, 1))
            assert re.search("cannot be loaded again: ONEBIT_MOE_SLOTS", raised.value.said)
        assert '"is_sleeping":true' in server.get("/props")
        meminfo.write_text(real)
        assert ask(server, prompt_of(20, 1)) == expected
        wait_until(lambda: '"is_sleeping":true' in server.get("/props"), 20)
        meminfo.write_text(re.sub(r"MemAvailable:.*", "MemAvailable: 64 kB", real))
        with pytest.raises(StatusError):
            ask(server, prompt_of(20, 1))
        server.process.terminate()
        assert server.process.wait(10) == 0
