"""`pymoe serve` as its users meet it: a budget, the OpenAI client, the chat page and `top`."""

import json
import re
import shutil
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from playwright.sync_api import expect, sync_playwright
from support import (
    PROMPT,
    ROOT,
    STREAMED,
    call,
    call_json,
    pymoe_command,
    pymoe_json,
    scrape,
    server_flags,
    tokens_for,
    wait_until,
)

from pymoe.api.stream import Stream
from pymoe.lab.bench.server import Server
from pymoe.models import lookup
from pymoe.planning import budget
from pymoe.serving.options import UPSTREAM_PARALLEL
from pymoe.top import screen, views

SERVE = [sys.executable, "-m", "pymoe", "serve"]
WEATHER = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "description": "The weather in a city",
        "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
    },
}


@pytest.fixture(scope="module")
def server(granite):
    # Upstream cannot parse tool calls out of Granite 3.1's own template.
    template = ROOT / "vendor/llama.cpp/models/templates/ibm-granite-granite-4.0.jinja"
    flags = [
        "-m",
        granite,
        "--moe-slots",
        "50%",
        "-dev",
        "none",
        "-c",
        4096,
        "--temp",
        0,
        "--chat-template-file",
        template,
    ]
    with Server(flags, {"ONEBIT_MOE_WARM": "0"}, SERVE) as running:
        yield running


@pytest.fixture
def chat(server):
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")
    return lambda text, **options: client.chat.completions.create(
        model="any", messages=[{"role": "user", "content": text}], max_tokens=48, **options
    )


def test_streaming_to_four_clients(server, chat):
    def ask(country):
        return "".join(
            part.choices[0].delta.content or ""
            for part in chat(f"What is the capital of {country}? Be brief.", stream=True)
        )

    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(ask, ["France", "Italy", "Japan", "Spain"]))
    assert all(city in answer for city, answer in zip(["Paris", "Rome", "Tokyo", "Madrid"], answers, strict=True))
    assert server.counters()["evictions"] > 0


def test_a_tool_call(chat):
    made, *_ = (
        chat("What is the weather in Oslo?", tools=[WEATHER], tool_choice="required").choices[0].message.tool_calls
    )
    assert made.function.name == "get_weather" and "Oslo" in json.loads(made.function.arguments)["city"]


def test_top_sees_a_busy_server(server):
    assert "idle" in pymoe_command("top", server.url, "--interval", 0.1).stdout
    work = threading.Thread(target=server.complete, args=("Count: 1, 2, 3,", 200))
    work.start()
    view = pymoe_json("top", server.url)
    work.join()
    assert view["decode_tok_s"] > 0 and 0 < view["hit_rate"] < 1 and len(view["layers"]) == 24
    assert view["limit"].startswith(("the drive", "compute"))
    assert not re.search("RAM tier|mirrors", screen.render(server.url, view))


def test_top_shows_the_ram_tier_and_the_mirrors(tiny, tmp_path):
    variables = {"ONEBIT_MOE_RAM": "2M", "ONEBIT_MOE_PREFETCH": "0", "ONEBIT_MOE_MIRRORS": shutil.copy(tiny, tmp_path)}
    with Server(server_flags(tiny, "Vulkan0"), STREAMED | variables) as server:
        before = scrape(server)
        server.complete(PROMPT[:9], 12)
        now = scrape(server)
    used, misses, ram_hits = (now[name] for name in ("used", "misses", "ram_hits"))
    view = views.difference(before, now)
    assert 0 < ram_hits < misses and view["hit_rate"] == pytest.approx((used - misses + ram_hits) / used)
    assert 0 < view["ram_resident"] <= view["ram_slots"] and 0 < view["mirror_share"] < 1
    text = screen.render(server.url, view)
    assert f"RAM tier  {now['ram_resident']} of {now['ram_slots']} experts, serving {ram_hits / used:.1%}" in text
    assert f"{view['mirror_share']:.0%} of it from mirrors" in text

    def limit(**changes):
        later = now | {name: now[name] + change for name, change in changes.items()}
        return views.difference(now, later | {"time": now["time"] + 1})["limit"]

    assert "idle" in limit(ram_filled=5, bytes_read=1 << 20)
    busy = {"used": 16, "decode_tokens": 1, "remap_ms": 500, "wait_ms": 500, "between_ms": 500}
    assert limit(**busy, copy_wait_ms=400).startswith("uploads") and "uploads" not in limit(**busy, copy_wait_ms=100)


def test_the_chat_page_in_a_browser(server):
    browser_path = next(filter(None, map(shutil.which, ["google-chrome", "chromium", "chromium-browser"])))
    before = server.counters()["decode_tokens"]
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=browser_path).new_page()
        page.goto(server.url)
        box = page.get_by_role("textbox").first
        box.fill("What is the capital of France? Be brief.")
        box.press("Enter")
        reply = page.get_by_role("group", name="Assistant message")
        expect(reply.get_by_role("button", name=re.compile(r"^\d+ tokens$")).first).to_be_visible(timeout=120_000)
    assert server.counters()["decode_tokens"] > before


def test_a_model_that_fits_runs_resident_on_localhost(tiny):
    with Server(["-m", tiny, "-dev", "none", "-mg", 0], command=SERVE) as server:
        assert "slots" not in server.counters()
    assert "runs resident" in server.log() and "--host 127.0.0.1" in server.log() and "--alias tiny" in server.log()


def test_the_users_flags_win(tiny):
    flags = ["-c", "2048", "-ub", "64", "--host", "::1", "--alias", "a b; c", "-dev", "none"]
    decision = call_json("serve", "-m", tiny, "--dry-run", "--moe-slots=25%", "--prompt-store", "2G", *flags)
    assert decision["arguments"] == ["-m", str(tiny), "--metrics", "-b", "2048", *flags]
    assert decision["variables"] == {"ONEBIT_MOE_SLOTS": "25%", "ONEBIT_MOE_PROMPT_STORE": "2G"}


def test_the_start_up_lines_say_that_conversations_are_kept(tiny, tmp_path):
    def said(*flags, **env):
        done = call("serve", "--dry-run", "-c", 256, "-ub", 8, "-dev", "none", *flags, env=env)
        assert done.returncode == 0, done.stderr
        return "".join(line for line in done.stdout.splitlines() if "unencrypted" in line)

    assert re.search(rf"[\d.]+ [MG]iB in {tmp_path}/cache/pymoe/prompts\. --prompt-store 0 turns", said("-m", tiny))
    assert "up to 2.0 GiB" in said("--models-dir", tmp_path, "--prompt-store", "2G")
    assert said("-m", tiny, "--prompt-store", 0) == said("-m", tiny, ONEBIT_MOE_PROMPT_STORE="0G") == ""


def test_mirrors_by_flag_replace_those_of_the_variable(tiny):
    def mirrors(*flags):
        env = {"ONEBIT_MOE_MIRRORS": "/a", "HOME": "/home/me"}
        decision = call_json("serve", "-m", tiny, "--dry-run", "-c", 256, "-ub", 8, "-dev", "none", *flags, env=env)
        assert not any("--moe-mirror" in word for word in decision["arguments"])
        return decision["variables"]["ONEBIT_MOE_MIRRORS"]

    assert (mirrors(), mirrors("--moe-mirror", "/b", "--moe-mirror=~/c")) == ("/a", "/b:/home/me/c")
    for flags, cause in ((["--moe-mirror", "/b:c"], "separates"), (["--moe-mirror", "/b"] * 9, "limit of 8")):
        done = call("serve", "-m", tiny, "--dry-run", *flags)
        assert done.returncode == 2 and cause in done.stderr


def test_one_budget_covers_everything(granite):
    plans = [budget.choose(granite, ["-dev", "none"], Stream(), memory << 20) for memory in (200, 800, 1000, 16000)]
    assert plans[0].slots == 0
    assert 0 < plans[1].slots < 768 and 0 < plans[2].slots < 768 and plans[3].resident
    for plan in plans[1:3]:
        assert 0.99 * plan.budget_bytes < sum(plan.memory.values()) <= plan.budget_bytes
        assert plan.memory.dense == pytest.approx(lookup.inspect(granite).dense_bytes, rel=0.01)


def small(device="none", micro_batch=64):
    return ["-c", "1024", "-ub", str(micro_batch), "--cache-ram", "0", "-dev", device]


def test_unified_memory_counts_once(granite):
    cpu, gpu = (budget.choose(granite, small(device), Stream(), 1000 << 20) for device in ("none", "Vulkan0"))
    assert 0 < gpu.slots < cpu.slots  # the driver takes some
    assert 0.99 * gpu.budget_bytes < gpu.memory_bytes <= gpu.budget_bytes


@pytest.mark.parametrize("architecture", ["qwen3next", "gpt-oss"])  # recurrent layers, and a sliding window
def test_the_budget_covers_the_checkpoints_that_the_server_makes(architectures, architecture):
    path = architectures / f"{architecture}-moe.gguf"
    with Server(["-m", path, "-dev", "none", "-c", 1024, "-v"], {"ONEBIT_MOE_SLOTS": "auto"}) as server:
        server.complete(tokens_for(200, 100), 1)
        wait_until(lambda: "stop processing" in server.log(), 10)  # a thread writes the log
    made = max(map(float, re.findall(r"created context checkpoint.* size = ([\d.]+) MiB", server.log())))
    assert "(32 a sequence)" in server.log()

    def reserved(checkpoints, memory):
        wanted = [*small(micro_batch=512), *(["--ctx-checkpoints", str(checkpoints)] if checkpoints else [])]
        return budget.choose(path, wanted, Stream(), memory).memory.checkpoints / UPSTREAM_PARALLEL

    one = reserved(1, 1 << 30)
    assert 0 < made * 2**20 <= 1.01 * one
    tight = int(16 * UPSTREAM_PARALLEL * 5.5 * one)  # a sixteenth of it holds five for each sequence
    assert (reserved(None, tight), reserved(9, tight)) == (5 * one, 9 * one)


def test_the_budget_covers_a_draft_model(granite, tiny):
    alone, drafted = (
        budget.choose(granite, [*small(), *draft], Stream(), 800 << 20) for draft in ([], ["-md", str(tiny)])
    )
    assert alone.memory.companions == 0 and drafted.memory.companions > tiny.stat().st_size
    assert drafted.slots < alone.slots and drafted.memory_bytes <= drafted.budget_bytes
