"""Conversations are kept on the drive, and found again only where their state is the same."""

import os
import shutil
import signal
import stat
import subprocess

import gguf
import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families
from support import CHAT_FLAGS, STREAMED, TINY, ask, ask_chat, letters, progress_of, wait_until
from support.adapters import write_lora
from support.projector import IMAGE_TOKENS, image, projector_flags, with_image, write_projector
from support.stores import (
    LONGER,
    ON,
    PROMPT,
    TOKEN_BYTES,
    ask_and_save,
    bytes_in,
    complaints,
    files_in,
    flags_for,
    serving,
    words,
)

import pymoe
from pymoe import programs
from pymoe.lab.bench.server import Server


@pytest.fixture
def store(tmp_path):
    return tmp_path / "cache/pymoe/prompts"


@pytest.fixture(scope="module")
def original(tiny, tmp_path_factory):
    cache = tmp_path_factory.mktemp("cache")
    with serving(flags_for(tiny), ON | {"XDG_CACHE_HOME": str(cache)}) as server:
        ask(server, PROMPT)
    return cache / "pymoe/prompts"


@pytest.fixture
def filled(original, store):
    """The store, holding PROMPT on the tiny model."""
    return shutil.copytree(original, store)


@pytest.fixture(scope="module")
def reusing(tiny):
    """The reply to LONGER of a running server without a store, which has that many tokens of PROMPT."""
    with Server(flags_for(tiny)) as server:

        def reply(count):
            ask(server, PROMPT, cache_prompt=False)
            if count < len(PROMPT):
                ask(server, [*PROMPT[:count], 200])
            return ask(server, LONGER, cache_prompt=count > 0)

        yield reply


@pytest.fixture
def model(request):
    if request.param == "recurrent":
        path = request.getfixturevalue("architectures") / "mamba-dense.gguf"
        return flags_for(path, "--override-kv", "mamba.context_length=int:2048")
    return flags_for(request.getfixturevalue(request.param))


@pytest.mark.parametrize(
    ("model", "streamed"),
    [("tiny", False), ("tiny", True), ("hybrid", True), ("windowed", True), ("recurrent", False)],
    indirect=["model"],
)
def test_a_conversation_outlives_a_side_request_a_restart_and_a_kill(model, streamed):
    prompts, expected = [words(400)], []
    with Server(model) as running:
        for turn in range(4):
            expected.append(ask(running, prompts[-1]))
            prompts.append(prompts[-1] + expected[-1].tokens + words(30, seed=turn + 1))
    assert [reply.reused for reply in expected[1:]] == [len(prompt) + 3 for prompt in prompts[:3]]

    variables = ON | (STREAMED if streamed else {})
    with serving(model, variables) as server:
        assert ask(server, prompts[0]) == expected[0]
        assert ask(server, words(20, seed=9)).reused == 0
        assert ask(server, prompts[1]) == expected[1]
    with Server(model, variables) as server:
        assert ask_and_save(server, prompts[2]) == expected[2]
    assert server.process.returncode == -signal.SIGKILL
    with Server(model, variables) as server:
        assert ask(server, prompts[3]) == expected[3]
        counters = server.counters()
    assert counters["prompt_store_restored_tokens"] == expected[3].reused and counters["prompt_store_read_bytes"] > 0
    assert not streamed or (counters["misses"] > 0 and counters["evictions"] > 0)


@pytest.mark.parametrize("model", ["hybrid", "windowed"], indirect=True)
def test_a_reply_that_is_not_sent_back_needs_the_last_checkpoint(model):
    """As when a template drops the reasoning, which is here longer than the window's cells."""
    first = words(300)
    second = first[:-2] + words(30, seed=1)
    with Server(model) as running, serving(model) as server:
        assert ask(server, first, 260) == ask(running, first, 260)
        expected = ask(running, second)
    with Server(model, ON) as server:
        assert ask(server, second) == expected and len(first) - 6 < expected.reused < len(first) - 2


@pytest.mark.parametrize("model", ["tiny", "hybrid", "windowed"], indirect=True)
def test_a_new_conversation_reuses_the_system_prompt(model):
    """Though it is under a quarter of the stored one, which upstream's prompt cache would pass over."""
    flags, system = [*model, *CHAT_FLAGS], letters(260)
    with Server(flags) as running, serving(flags) as server:
        assert ask_chat(server, system, letters(1000, seed=1)) == ask_chat(running, system, letters(1000, seed=1))
        expected = ask_chat(running, system, letters(30, seed=2))
    with Server(flags, ON) as server:
        assert ask_chat(server, system, letters(30, seed=2)) == expected and expected.reused > len(system)


def test_the_longest_prefix_is_found_to_the_token(tiny):
    trunk = words(700)
    with serving(flags_for(tiny)) as server:
        for shared in (300, 650, 450):
            ask(server, [*trunk[:shared], 200, 201])
    with Server(flags_for(tiny), ON) as server:
        for shared in (257, 333, 511, 512, 513, 649):
            assert ask(server, [*trunk[:shared], 202]).reused == shared
            ask(server, words(8, seed=9))
        assert ask(server, trunk).reused == 650
        ask(server, words(8, seed=9))
        assert ask(server, trunk).reused == len(trunk) - 1  # one token must run for its logits


def test_a_longer_stored_prefix_beats_the_slots_own(tiny, filled, reusing):
    with Server(flags_for(tiny), ON) as server:
        ask(server, PROMPT[:100], cache_prompt=False)
        assert ask(server, LONGER) == reusing(len(PROMPT))


def test_restored_state_is_what_was_saved_byte_for_byte(tiny, filled, tmp_path):
    flags = flags_for(tiny, "--slot-save-path", tmp_path)
    with Server(flags) as running, Server(flags, ON) as restored:
        ask(running, PROMPT)
        for name, server in (("running", running), ("restored", restored)):
            assert ask(server, LONGER).reused == len(PROMPT)
            server.post("/slots/0?action=save", filename=name)
    state = (tmp_path / "running").read_bytes()
    assert len(state) > len(PROMPT) * TOKEN_BYTES and (tmp_path / "restored").read_bytes() == state


@pytest.mark.parametrize("cells", ["--kv-unified", "--no-kv-unified"])
def test_two_servers_of_several_slots_share_a_store(tiny, cells):
    flags, prompts = flags_for(tiny, "-np", 2, cells), [words(300, seed) for seed in range(3)]
    with serving(flags) as one, serving(flags) as other:
        one.complete(prompts[:2], 4)
        other.complete(prompts[1:], 4)
    with Server(flags, ON) as server:
        replies = server.complete([[*prompt, 200] for prompt in prompts], 1)
    assert [reply["timings"]["cache_n"] for reply in replies] == [300] * 3


def test_sleeping_keeps_the_conversation(tiny, reusing):
    with Server(flags_for(tiny, "--sleep-idle-seconds", 1), ON) as server:
        ask(server, PROMPT)
        wait_until(lambda: '"is_sleeping":true' in server.get("/props"), 20)
        assert ask(server, LONGER) == reusing(len(PROMPT))


def write_control_vector(path):
    writer = gguf.GGUFWriter(path, "controlvector")
    writer.add_tensor("direction.1", np.full(TINY["embd"], 0.1, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()


@pytest.mark.parametrize(
    "change",
    [
        ["-ctk", "q8_0"],
        ["-ctv", "bf16"],  # as large as F16, so only the key can tell
        ["-fa", "off"],
        ["--rope-freq-base", 5000],
        ["--rope-scaling", "yarn", "--rope-scale", 2],
        ["--override-kv", "qwen3moe.expert_used_count=int:2"],
        ["--lora", write_lora],
        ["--control-vector", write_control_vector],
        pytest.param(["-dev", "Vulkan0", "--no-warmup"], id="vulkan"),
    ],
    ids=lambda change: change[0].strip("-"),
)
def test_a_flag_that_changes_the_state_changes_the_key(tiny, filled, tmp_path, change):
    if callable(change[1]):
        change[1](tmp_path / "extra.gguf")
        change = [change[0], tmp_path / "extra.gguf"]
    with Server(flags_for(tiny, *change), ON) as server, progress_of(server, LONGER) as events:
        assert next(events)["cache"] == 0


def test_substitution_changes_the_key(tiny):
    reused = []
    for variables in ({"ONEBIT_MOE_SUBST": "0.5"}, {}, {}):
        with serving(flags_for(tiny), ON | STREAMED | variables) as server:
            reused.append(ask(server, PROMPT).reused)
    assert reused == [0, 0, len(PROMPT) - 1]


def test_a_requests_own_adapter_scale_changes_the_key(tiny, tmp_path):
    write_lora(tmp_path / "lora.gguf")
    with Server(flags_for(tiny, "--lora", tmp_path / "lora.gguf"), ON) as server:
        replies = [ask(server, PROMPT, lora=[{"id": 0, "scale": scale}]) for scale in (1, 0.5, 1, 0.5)]
    assert [reply.reused for reply in replies] == [0, 0, len(PROMPT) - 1, len(PROMPT) - 1]
    assert replies[2].probabilities != replies[3].probabilities


@pytest.mark.parametrize("flag", ["-m", "--lora"])
def test_other_weights_under_the_same_name_change_the_key(tiny, tmp_path, flag):
    path = tmp_path / "weights.gguf"
    shutil.copy(tiny, path) if flag == "-m" else write_lora(path)
    with serving(flags_for(tiny, flag, path)) as server:
        ask(server, PROMPT)
    reader = gguf.GGUFReader(path, "r+")
    next(tensor for tensor in reader.tensors if "blk.1.ffn_down_exps" in tensor.name).data[3] = 0
    reader.data.flush()
    with Server(flags_for(tiny, flag, path), ON) as server:
        assert ask(server, PROMPT).reused == 0


def test_a_swap_to_another_model_or_quant_and_back(tiny, other_tiny, filled, reusing, tmp_path):
    command = [programs.path("llama-quantize"), "--allow-requantize", tiny, tmp_path / "q8.gguf", "Q8_0", "1"]
    subprocess.run(command, check=True, capture_output=True)
    for other in (other_tiny, tmp_path / "q8.gguf"):
        with serving(flags_for(other)) as server:
            assert ask(server, LONGER).reused == 0
    with Server(flags_for(tiny, "-c", 1024, "--alias", "renamed"), ON) as server:
        assert ask(server, LONGER) == reusing(len(PROMPT))


@pytest.mark.parametrize("model", ["tiny", "hybrid"], indirect=True)
def test_an_image_is_reused_only_with_the_same_contents_and_projector(model, tmp_path):
    flags = [*model, *projector_flags(write_projector(tmp_path / "projector.gguf"))]

    def look(server, seed, after=""):
        return ask(server, with_image(server, letters(260), image(seed), letters(200, seed=1) + after))

    with Server(flags) as running, serving(flags) as server:
        assert look(server, 0) == look(running, 0)
        same, other = look(running, 0, "?"), look(running, 1, "?")
    assert other.reused < 270 and same.reused > 450 + IMAGE_TOKENS
    with Server(flags, ON) as server:
        assert look(server, 0, "?") == same
        ask(server, words(8))
        assert look(server, 1, "?").reused == other.reused
    write_projector(tmp_path / "projector.gguf", seed=1)
    with Server(flags, ON) as server:
        assert look(server, 0, "?").reused <= other.reused


def test_cache_prompt_false_neither_reads_nor_writes(tiny, filled, reusing):
    before = files_in(filled)
    with serving(flags_for(tiny)) as server:
        assert ask(server, LONGER, cache_prompt=False) == reusing(0)
        ask(server, words(300, seed=2), cache_prompt=False)
        assert server.counters()["prompt_store_read_bytes"] == 0
    assert files_in(filled) == before


@pytest.mark.parametrize("variables", [{}, {"ONEBIT_MOE_PROMPT_STORE": "0"}], ids=["unset", "0"])
def test_a_store_that_is_off_is_left_alone(tiny, filled, variables):
    before = files_in(filled)
    with serving(flags_for(tiny), variables) as server:
        assert ask(server, LONGER).reused == 0
    assert files_in(filled) == before and not complaints(server)


def test_a_size_that_is_none_stops_the_server(tiny):
    with pytest.raises(pymoe.Error, match="PROMPT_STORE"):
        Server(flags_for(tiny), {"ONEBIT_MOE_PROMPT_STORE": "plenty"}).kill()


def test_short_prompts_are_not_stored(tiny, store):
    with serving(flags_for(tiny)) as server:
        ask(server, words(250))
    assert bytes_in(store) == 0


def test_files_are_private_whatever_the_umask_and_metrics_are_typed(tiny, store):
    before = os.umask(0)
    try:
        with Server(flags_for(tiny), ON) as server:
            ask_and_save(server, PROMPT)
            written, metrics = server.counters()["prompt_store_written_bytes"], server.get("/metrics")
    finally:
        os.umask(before)
    modes = {(path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in (store, *store.rglob("*"))}
    assert modes == {(True, 0o700), (False, 0o600)}
    assert written == pytest.approx(bytes_in(store), rel=0.05)
    kinds = {family.name: family.type for family in text_string_to_metric_families(metrics)}
    names = ("written_bytes", "read_bytes", "restored_tokens", "restore_ms", "pending")
    assert [kinds[f"pymoe_prompt_store_{name}"] for name in names] == ["counter"] * 4 + ["gauge"]


def flip(data, at):
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


DAMAGE = {
    "first byte": lambda data: flip(data, 0),
    "middle byte": lambda data: flip(data, len(data) // 2),
    "last byte": lambda data: flip(data, len(data) - 1),
    "truncated": lambda data: data[: len(data) // 2],
    "empty": lambda data: b"",
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_costs_one_line_and_is_replaced(tiny, filled, reusing, damage):
    largest = max(files_in(filled), key=lambda path: path.stat().st_size)
    largest.write_bytes(DAMAGE[damage](largest.read_bytes()))
    with serving(flags_for(tiny)) as damaged:
        reply = ask(damaged, LONGER)
    assert reply.reused < len(PROMPT) and reply == reusing(reply.reused)
    with serving(flags_for(tiny)) as healed:
        assert ask(healed, [*LONGER, 200]).reused == len(LONGER)
    assert len(complaints(damaged)) == len(complaints(healed)) + 1


def test_a_store_cleared_under_a_running_server(tiny, filled, reusing):
    with serving(flags_for(tiny)) as server:
        shutil.rmtree(filled)
        assert ask(server, LONGER) == reusing(0)
    with Server(flags_for(tiny), ON) as server:
        assert ask(server, [*LONGER, 200]).reused == len(LONGER)


def test_a_full_disk_costs_one_line_and_saving_resumes(tiny, store, faults, reusing):
    faults.set("full", "any", store)
    with serving(flags_for(tiny), ON | faults.variables) as server:
        before = len(complaints(server))
        assert ask(server, LONGER) == reusing(0)
        ask(server, words(300, seed=2))
        wait_until(lambda: len(complaints(server)) > before and not server.counters()["prompt_store_pending"], 12)
        assert bytes_in(store) == 0
        faults.set("")
        ask(server, LONGER)
    (line,) = complaints(server)[before:]
    assert "No space left" in line
    with Server(flags_for(tiny), ON) as server:
        assert ask(server, [*LONGER, 200]).reused == len(LONGER)


def test_a_folder_that_cannot_be_made_does_not_stop_the_server(tiny, store, reusing):
    store.parent.mkdir(parents=True)
    store.write_text("in the way")
    with serving(flags_for(tiny)) as server:
        assert ask(server, LONGER) == reusing(0)
    assert sum("Not a directory" in line or "File exists" in line for line in complaints(server)) == 1


def test_a_stalled_save_holds_up_no_request_and_a_kill_in_it_damages_nothing(tiny, filled, faults, reusing):
    with Server(flags_for(tiny), ON | faults.variables) as killed:
        quiet = complaints(killed)
        faults.set("stall-write", "any", filled)
        ask(killed, words(300, seed=2))
        wait_until(lambda: faults.stalled, 12)
        assert ask(killed, LONGER) == reusing(len(PROMPT))
        assert killed.counters()["prompt_store_pending"] > 0 and "-" not in faults.log.read_text()
    with Server(flags_for(tiny), ON) as server:
        assert ask(server, LONGER) == reusing(len(PROMPT))
        assert ask(server, words(300, seed=2)).reused == 0
    assert len(complaints(server)) == len(quiet)


def test_the_bound_drops_what_was_used_longest_ago(tiny, store):
    bound, prompts = 1100 * TOKEN_BYTES, [[200 + seed, *words(300, seed)] for seed in range(5)]
    variables = {"ONEBIT_MOE_PROMPT_STORE": f"{bound}B"}
    with Server(flags_for(tiny), variables) as server:
        for index, prompt in enumerate(prompts):
            ask_and_save(server, prompt)
            assert bytes_in(store) <= bound
            assert not index or ask(server, prompts[0]).reused == 300
    with Server(flags_for(tiny), variables) as server:
        reused = [ask(server, prompts[index]).reused for index in (0, 4, 1)]
    assert reused[:2] == [300, 300] and reused[2] < 300


def test_a_conversation_larger_than_the_bound_and_a_bound_that_shrank(tiny, filled):
    bound = 280 * TOKEN_BYTES
    with serving(flags_for(tiny), {"ONEBIT_MOE_PROMPT_STORE": f"{bound}B"}) as server:
        ask(server, words(600, seed=2))
    assert bytes_in(filled) <= bound


@pytest.mark.parametrize("model", ["tiny", "hybrid", "windowed"], indirect=True)
def test_a_turn_writes_about_what_it_added(model, request):
    """A checkpoint's size is fixed, so where there are any, a turn must cost no more late than early."""
    prompt, written = [], []
    with Server(model, ON) as server:
        for seed, added in enumerate((508, 100, 916, 100)):
            before = server.counters()["prompt_store_written_bytes"]
            prompt += words(added, seed)
            prompt += ask_and_save(server, prompt).tokens
            written.append(server.counters()["prompt_store_written_bytes"] - before)
        assert server.proc("io", "wchar") < 1.1 * sum(written) + len(server.log())
    assert written[3] <= 1.1 * written[1]
    if request.node.callspec.params["model"] == "tiny":
        assert written[3] <= 1.25 * 104 * TOKEN_BYTES
