"""A router under `pymoe serve`: its models' settings, their shared memory, and requests that wait for a load."""

import http.client
import json
import re
import shutil
import sys
import urllib.error
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from urllib.parse import quote

import pytest
from agent_apis import APIS, body_for, events, read, send
from other_programs import add_to_ollama
from support import CHAT_FLAGS, STREAMED, TINY, Faults, call_json, light_flags, wait_until, write_hollow

from pymoe.bench.server import Server

SERVE = [sys.executable, "-m", "pymoe", "serve"]
BUDGET = 400 << 20
GREETING = [("user", "Hello")]
LETTERS = {"grammar": "root ::= [a-z]{9}"}


@contextmanager
def serving(folder, flags, variables):
    """With none of the user's own models. Stopping the router ends its children."""
    home = {name: str(folder) for name in ("HOME", "XDG_CONFIG_HOME", "XDG_CACHE_HOME", "HF_HUB_CACHE")}
    with Server(flags, home | variables, SERVE) as server:
        try:
            yield server
        finally:
            server.stop()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("router")


@pytest.fixture(scope="module")
def stalls(fault_shim, folder):
    return Faults(fault_shim, folder)


@pytest.fixture(scope="module")
def router(folder, tiny, other_tiny, stalls):
    write_hollow(folder / "big.gguf", TINY | {"layers": 8, "embd": 1024, "ff": 512, "experts": 64})
    (folder / "llama.cpp").mkdir()
    (folder / "llama.cpp/config.ini").write_text("[*]\nmoe-slots = 8\nprompt-store = 0\n")
    (folder / "models.ini").write_text(
        "[*]\nmoe-slots = auto\nc = 1024\ndev = none\nt = 1\n"
        f"[coder]\nmodel = {folder}/big.gguf\n[rival]\nmodel = {folder}/big.gguf\nalias = second\n"
        f"[helper]\nmodel = {tiny}\nmoe-slots = 25%\nprompt-store = 1G\n"
        f"[gone]\nmodel = {folder}/gone.gguf\n"
    )
    studio = folder / ".lmstudio/models/maker/Other-GGUF"
    studio.mkdir(parents=True)
    (studio / "Other-Q4_K_M.gguf").symlink_to(other_tiny)
    flags = ["--models-preset", folder / "models.ini", *CHAT_FLAGS]
    with serving(folder, flags, stalls.variables | {"PYMOE_PLAN_MEMORY": str(BUDGET)}) as server:
        yield server


def listed(router):
    return {model["id"]: model for model in json.loads(router.get("/v1/models"))["data"]}


def running(router):
    return {name: model for name, model in listed(router).items() if model["status"]["value"] != "unloaded"}


def unload_all(router):
    for name in running(router):
        router.post("/models/unload", model=name)
    wait_until(lambda: not running(router), 30)


def use(router, name):
    assert router.complete([300], 2, model=name)["tokens_predicted"] == 2


def metric(router, model, name):
    return int(re.search(rf"(?m)^pymoe_{name} (\d+)", router.get(f"/metrics?model={model}"))[1])


def memory_of_children(router):
    tasks = Path(f"/proc/{router.process.pid}/task")
    children = [pid for task in tasks.iterdir() for pid in (task / "children").read_text().split()]
    return sum(
        int(re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) << 10 for pid in children
    )


def test_two_models_share_one_budget_however_they_are_loaded(router):
    outcomes = []
    for order, at_once in ((["coder", "helper"], False), (["helper", "coder"], False), (["coder", "helper"], True)):
        unload_all(router)
        for name in order if at_once else ():
            router.post("/models/load", model=name)
        for name in order:
            use(router, name)
        shares = {name: model["share"]["bytes"]["CPU"] for name, model in running(router).items()}
        assert set(shares) == {"coder", "helper"} and 0.99 * BUDGET < sum(shares.values()) <= BUDGET
        assert shares["coder"] / 3 < metric(router, "coder", "slot_bytes") < shares["coder"]
        assert memory_of_children(router) <= BUDGET
        outcomes.append((shares, metric(router, "coder", "slots"), metric(router, "helper", "slots")))
    assert outcomes[0] == outcomes[1] == outcomes[2]
    assert outcomes[0][2] == 16  # its section's share, over the preset's auto and config.ini's 8
    assert "which leaves room for helper" in router.log()


def test_two_big_models_take_turns_beside_the_helper(router):
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda name: use(router, name), ["helper", "coder", "second"]))
    for name in ("coder", "rival"):
        use(router, name)
        assert set(running(router)) == {name, "helper"}


def test_a_file_that_is_gone_fails_with_the_cause_and_unloads_nothing(router):
    use(router, "coder")
    before = set(running(router))
    with pytest.raises(urllib.error.HTTPError) as raised:
        use(router, "gone")
    assert re.search("failed to load: .*gone.gguf", json.load(raised.value)["error"]["message"])
    assert set(running(router)) == before


def test_a_path_still_names_a_model(router, tiny):
    assert router.complete([300], 1, model=str(tiny))["model"] == "helper"
    with pytest.raises(urllib.error.HTTPError, match="400"):
        router.complete([300], 1, model=str(tiny.with_name("absent.gguf")))


def test_another_programs_model_is_offered_and_cannot_be_removed(router, folder):
    (name,) = (name for name, model in listed(router).items() if "LM Studio" in model["tags"])
    before = sorted((folder / ".lmstudio").rglob("*"))
    assert router.complete([300], 1, model=name)["model"] == name
    with closing(http.client.HTTPConnection("127.0.0.1", router.port)) as connection:
        connection.request("DELETE", f"/models?model={quote(name)}")
        assert b"not removable" in connection.getresponse().read()
    assert sorted((folder / ".lmstudio").rglob("*")) == before


def test_a_section_gives_settings_to_ollamas_model(tiny, other_tiny, tmp_path):
    store = tmp_path / ".ollama/models"
    (blob,) = add_to_ollama(store, "moe/30b-a3b", tiny)  # upstream would take the tag for a quant, A3B
    add_to_ollama(store, "taken/latest", tiny)
    (tmp_path / "models.ini").write_text(f"[moe:30b-a3b]\nmoe-slots = 32\n[taken]\nmodel = {other_tiny}\n")
    names = ["moe:30b-a3b", "taken", "taken:latest"]
    with serving(tmp_path, ["--models-preset", tmp_path / "models.ini", *light_flags(tiny)[2:]], {}) as router:
        assert metric(router, "moe:30b-a3b", "slots") == 32
        assert [router.complete([300], 1, model=name)["model"] for name in names] == names
        assert set(running(router)) == set(names)
    for model in ("moe:30b-a3b", blob):
        decision = call_json("serve", "-m", model, "--dry-run", *light_flags(tiny)[2:], env={"HOME": str(tmp_path)})
        assert decision["arguments"][:4] == ["-m", str(blob), "--alias", "moe:30b-a3b"]


def during_a_stall(server, faults, path, model, then=lambda: None):
    """Each API's streamed reply and a whole one, whose headers must all come while the load is stalled."""
    bodies = [(api, body_for(api, GREETING, most=4, **LETTERS) | {"model": model}) for api in APIS]
    bodies.append(
        ("chat", {"model": model, "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 4} | LETTERS)
    )
    faults.set("stall", "any", path)
    with ExitStack() as stack:
        connections = [stack.enter_context(closing(send(server, api, body))) for api, body in bodies]
        *streams, whole = [connection.getresponse() for connection in connections]
        readers = [events(response) for response in streams]
        openings = [[next(reader), next(reader)] for reader in readers]
        wait_until(lambda: faults.stalled, 10)
        assert [opening[1].get("type") for opening in openings] == [None, "response.in_progress", "ping"]
        then()
        faults.set("none")
        streamed = {api: [*first, *rest] for api, first, rest in zip(APIS, openings, readers, strict=True)}
        return streamed, json.load(whole)


def assert_answered(streamed, whole, model):
    assert all(read(api, stream).made == 4 for api, stream in streamed.items())
    assert len({(chunk["id"], chunk["model"]) for chunk in streamed["chat"]}) == 1
    assert (whole["model"], whole["usage"]["completion_tokens"]) == (model, 4)


def assert_failed(streamed, whole, cause):
    assert all(cause in read(api, stream).error["message"] for api, stream in streamed.items())
    assert streamed["responses"][-1]["type"] == "response.failed" and cause in whole["error"]["message"]


def test_requests_get_their_headers_while_the_router_loads(router, stalls, tiny):
    unload_all(router)
    assert_answered(*during_a_stall(router, stalls, tiny, "helper"), "helper")


def test_a_load_that_fails_late_ends_each_stream_with_its_error(router, stalls, folder):
    unload_all(router)
    big, aside = folder / "big.gguf", folder / "aside"
    try:
        replies = during_a_stall(router, stalls, big, "coder", lambda: big.rename(aside))
    finally:
        aside.rename(big)
    assert_failed(*replies, "big.gguf")


def test_requests_get_their_headers_while_a_server_wakes(tiny, faults, tmp_path):
    path = Path(shutil.copy(tiny, tmp_path / "My-Coder.Q4.gguf"))
    flags = ["-m", path, *light_flags(tiny)[2:], *CHAT_FLAGS, "--sleep-idle-seconds", 1]
    with serving(tmp_path, flags, faults.variables | STREAMED) as server:
        assert list(listed(server)) == ["My-Coder.Q4"]
        wait_until(lambda: "serving" in server.log(), 10)
        before, _, after = server.log().partition(f"pymoe: serving at {server.url}\n")
        assert "model loaded" in before and "serving" not in before + after

        wait_until(lambda: json.loads(server.get("/props"))["is_sleeping"], 20)
        assert_answered(*during_a_stall(server, faults, path, str(path)), "My-Coder.Q4")
        wait_until(lambda: json.loads(server.get("/props"))["is_sleeping"], 20)
        assert_failed(*during_a_stall(server, faults, path, "any", path.unlink), "cannot be loaded again")
