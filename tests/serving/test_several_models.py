"""A router under `pymoe serve`: its models' settings, their shared memory, and requests that wait for a load."""

import http.client
import json
import random
import re
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from itertools import islice
from pathlib import Path
from urllib.parse import quote

import psutil
import pytest
from support import (
    CHAT_FLAGS,
    STREAMED,
    TINY,
    Faults,
    call_json,
    light_flags,
    pymoe_serve,
    request,
    wait_until,
    write_hollow,
)
from support.agent_apis import APIS, body_for, events, read, send
from support.other_programs import add_to_ollama

from pymoe.system.http_client import StatusError

BUDGET = 400 << 20
GREETING = [("user", "Hello")]
LETTERS = {"grammar": "root ::= [a-z]{9}"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("router")
    write_hollow(folder / "big.gguf", TINY | {"layers": 8, "embd": 1024, "ff": 512, "experts": 64})
    return folder


@pytest.fixture(scope="module")
def stalls(fault_shim, folder):
    return Faults(fault_shim, folder)


@pytest.fixture(scope="module")
def router(folder, tiny, other_tiny, stalls):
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
    with pymoe_serve(folder, flags, stalls.variables | {"PYMOE_PLAN_MEMORY": str(BUDGET)}) as server:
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
    with pytest.raises(StatusError) as raised:
        use(router, "gone")
    assert re.search("failed to load: .*gone.gguf", raised.value.said)
    assert set(running(router)) == before


def test_a_path_still_names_a_model(router, tiny):
    assert router.complete([300], 1, model=str(tiny))["model"] == "helper"
    with pytest.raises(StatusError, match="400"):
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
    with pymoe_serve(tmp_path, ["--models-preset", tmp_path / "models.ini", *light_flags(tiny)[2:]], {}) as router:
        assert metric(router, "moe:30b-a3b", "slots") == 32
        assert [router.complete([300], 1, model=name)["model"] for name in names] == names
        assert set(running(router)) == set(names)
    for model in ("moe:30b-a3b", blob):
        decision = call_json("serve", "-m", model, "--dry-run", *light_flags(tiny)[2:], env={"HOME": str(tmp_path)})
        assert decision["arguments"][:4] == ["-m", str(blob), "--alias", "moe:30b-a3b"]


def during_a_stall(server, faults, path, model, then=lambda: None):
    """Each API's streamed reply and a whole one. Only the streams get their headers while the load is stalled."""
    bodies = [(api, body_for(api, GREETING, most=4, **LETTERS) | {"model": model}) for api in APIS]
    bodies.append(
        ("chat", {"model": model, "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 4} | LETTERS)
    )
    faults.set("stall", "any", path)
    with ExitStack() as stack:
        connections = [stack.enter_context(closing(send(server, api, body))) for api, body in bodies]
        streams = [connection.getresponse() for connection in connections[:-1]]
        readers = [events(response) for response in streams]
        openings = [[next(reader), next(reader)] for reader in readers]
        wait_until(lambda: faults.stalled, 10)
        assert [opening[1].get("type") for opening in openings] == [None, "response.in_progress", "ping"]
        then()
        faults.set("none")
        streamed = {api: [*first, *rest] for api, first, rest in zip(APIS, openings, readers, strict=True)}
        whole = connections[-1].getresponse()
        body = json.load(whole)
        assert whole.status == body.get("error", {"code": 200})["code"]
        return streamed, body


def assert_answered(streamed, whole, model):
    assert all(read(api, stream).made == 4 for api, stream in streamed.items())
    assert len({(chunk["id"], chunk["model"]) for chunk in streamed["chat"]}) == 1
    assert (whole["model"], whole["usage"]["completion_tokens"]) == (model, 4)


def assert_failed(streamed, whole, cause):
    assert all(cause in read(api, stream).error["message"] for api, stream in streamed.items())
    assert streamed["responses"][-1]["type"] == "response.failed" and cause in whole["error"]["message"]


def test_streams_get_their_headers_while_the_router_loads(router, stalls, tiny):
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


def test_streams_get_their_headers_while_a_server_wakes(tiny, faults, tmp_path):
    path = Path(shutil.copy(tiny, tmp_path / "My-Coder.Q4.gguf"))
    flags = ["-m", path, *light_flags(tiny)[2:], *CHAT_FLAGS, "--sleep-idle-seconds", 1]
    with pymoe_serve(tmp_path, flags, faults.variables | STREAMED) as server:
        assert list(listed(server)) == ["My-Coder.Q4"]
        wait_until(lambda: "serving" in server.log(), 10)
        before, _, after = server.log().partition(f"pymoe: serving at {server.url}\n")
        assert "model loaded" in before and "serving" not in before + after

        wait_until(lambda: json.loads(server.get("/props"))["is_sleeping"], 20)
        assert_answered(*during_a_stall(server, faults, path, str(path)), "My-Coder.Q4")
        wait_until(lambda: json.loads(server.get("/props"))["is_sleeping"], 20)
        assert_failed(*during_a_stall(server, faults, path, "any", path.unlink), "cannot be loaded again")


@pytest.mark.parametrize("behind", ["a router", "a sleep"])
def test_an_error_keeps_its_status(router, tiny, tmp_path, behind):
    body = {"model": "helper", "messages": [{"role": "user", "content": "a" * 3000}], "max_tokens": 1}
    with ExitStack() as stack:
        unload_all(server := router)
        if behind == "a sleep":
            server = stack.enter_context(pymoe_serve(tmp_path, [*light_flags(tiny), "--sleep-idle-seconds", 1]))
            wait_until(lambda: json.loads(server.get("/props"))["is_sleeping"], 20)
        answer = request(server.port, APIS["chat"], body)
    assert answer.status == 400 and answer.body["error"]["type"] == "exceed_context_size_error"


@pytest.mark.parametrize("api", APIS)
def test_a_child_that_dies_ends_its_stream_with_an_error(router, api):
    unload_all(router)
    body = body_for(api, GREETING, most=900, grammar="root ::= [a-z]{999}") | {"model": "helper"}
    with closing(send(router, api, body)) as connection:
        stream = events(connection.getresponse())
        begun = list(islice(stream, 8))
        for child in psutil.Process(router.process.pid).children():
            child.kill()
        assert "proxy error" in read(api, [*begun, *stream]).error["message"]
    wait_until(lambda: not running(router), 30)


def test_a_reply_that_is_not_streamed_has_its_200_only_once_it_is_whole(router):
    unload_all(router)
    body = {"model": "helper", "content": "a b " * 50_000, "with_pieces": True}
    whole = request(router.port, "/tokenize", body).body
    children = psutil.Process(router.process.pid).children()
    with closing(http.client.HTTPConnection("127.0.0.1", router.port, timeout=60)) as connection:
        connection.request("POST", "/tokenize", json.dumps(body))
        response = connection.getresponse()
        for child in children:
            child.kill()
        assert response.status == 200 and json.load(response) == whole
    wait_until(lambda: not running(router), 30)


@pytest.mark.parametrize("name", ["gone", "helper"])
def test_loads_that_fail_or_are_called_off_do_not_stop_the_next(router, name):
    def insist(seed):
        pause = random.Random(seed)
        for _ in range(12):
            request(router.port, "/completion", {"model": name, "prompt": [300], "n_predict": 1})
            request(router.port, "/models/unload", {"model": name})
            time.sleep(pause.uniform(0, 0.05))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(insist, range(4)))
    use(router, "coder")


def test_the_budget_holds_for_models_that_come_after_the_start(folder, tmp_path):
    (tmp_path / "models.ini").write_text("".join(f"[{name}]\nmodel = {tmp_path}/{name}.gguf\n" for name in "ab"))
    flags = ["--models-preset", tmp_path / "models.ini", *light_flags(None)[2:]]
    with pymoe_serve(tmp_path, flags, {"PYMOE_PLAN_MEMORY": str(BUDGET)}) as router:
        assert request(router.port, "/completion", {"model": "a", "prompt": [300]}).status == 500
        for name in "ab":
            (tmp_path / f"{name}.gguf").symlink_to(folder / "big.gguf")
        for name in "aba":
            use(router, name)
            assert 0 < sum(model["share"]["bytes"]["CPU"] for model in running(router).values()) <= BUDGET
