import argparse
import os
import re
import sys
import time
from collections import deque
from datetime import timedelta
from typing import Any

from pymoe import redact, server_client
from pymoe.commands import Result, number
from pymoe.display import printable, size
from pymoe.errors import Error
from pymoe.keyboard import quit_key

SHADES = " ▁▂▃▄▅▆▇█"
SAMPLE = re.compile(r'^pymoe_(\w+?)(?:_total)?(?:\{layer="(\d+)"\})? (\d+)$', re.MULTILINE)
WORKER = re.compile(r'^pymoe_worker_(\w+?)(?:_total)?\{worker="(.*)"\} (\d+)$', re.MULTILINE)
REQUESTS = re.compile(r"^llamacpp:requests_processing (\d+)$", re.MULTILINE)

PROGRESS = ("prompt_tokens_done", "prompt_tokens_left")
# An older server lacks them.
OPTIONAL = ("ram_slots", "ram_resident", "ram_filled", "mirror_bytes", "copy_wait_ms", "requests", *PROGRESS)
# A prompt advances a layer at a time, so one interval says little about its rate.
PROMPT_WINDOW_S = 30


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("url", nargs="?", default="http://127.0.0.1:9931")
    parser.add_argument("--interval", type=number(0.1, 3600, float), default=1.0, help="seconds between samples")
    parser.add_argument("--once", action="store_true", help="print one view; the default unless stdout is a terminal")
    parser.add_argument("--api-key", default=os.environ.get("LLAMA_API_KEY"))


def scrape(url: str, key: str | None) -> dict[str, Any]:
    address = server_client.address_of(url.rstrip("/").removesuffix("/metrics"))
    text = server_client.get(address, "/metrics", key, "start it with --metrics").decode(errors="replace")
    samples = SAMPLE.findall(text)
    figures: dict[str, Any] = {name: int(value) for name, layer, value in samples if not layer}
    if "slots" not in figures:
        raise Error(f"the server at {address} is not streaming: its model is resident, asleep or without a worker")
    workers: dict[str, dict[str, int]] = {}
    for name, worker, value in WORKER.findall(text):
        workers.setdefault(worker, {})[name] = int(value)
    return figures | {
        "workers": workers,
        "requests": sum(map(int, REQUESTS.findall(text))),
        "layers": {layer: int(value) for _, layer, value in samples if layer},
        "time": time.monotonic(),
    }


def in_one_prompt(before: dict[str, Any], now: dict[str, Any]) -> bool:
    done, left = PROGRESS
    return bool(before.get(left) and now.get(left)) and now[done] >= before[done]


def name_limit(view: dict[str, Any]) -> str:
    prompting = view.get("prompt_tokens_left") or view["prompt_tok_s"] > view["decode_tok_s"]
    working = prompting or view["used"] or view.get("requests")
    if not working and (view.get("filled") or not view["drive_bytes_per_s"]):
        return "nothing: the server is idle"
    if view["read_errors"]:
        return "read errors: check the drive, and the server's log"
    if view["waiting_share"] < 0.15:
        return "compute: the drive keeps up"
    if view.get("uploading_share", 0) > view["waiting_share"] / 2:
        return "uploads from the RAM tier: more slots or a smaller quant would help"
    if not view["direct_io"]:
        return "buffered reads: move the model to a filesystem that allows O_DIRECT"
    if prompting:
        return "the drive, in prompts: a larger --batch-size reads each expert for more tokens"
    return "the drive: more slots, a smaller quant or a faster drive would help"


def hit_rate(change: dict[str, int]) -> float | None:
    return 1 - max(0, change["misses"] - change["ram_hits"]) / change["used"] if change["used"] else None


def worker_view(before: dict[str, int], now: dict[str, int], seconds: float) -> dict[str, Any]:
    change = {name: max(0, value - before.get(name, value)) for name, value in now.items()}
    return {
        **{name: now[name] for name in ("layers", "slots", "slot_bytes")},
        "hit_rate": hit_rate(change),
        "drive_bytes_per_s": change["bytes_read"] / seconds,
        "drive_busy_share": min(1, change["drive_ms"] / (1000 * seconds)),
        "waiting_share": min(1, change["wait_ms"] / (1000 * seconds)),
    }


def difference(before: dict[str, Any], now: dict[str, Any]) -> dict[str, Any]:
    before, now = (dict.fromkeys(OPTIONAL, 0) | sample for sample in (before, now))
    seconds = now["time"] - before["time"]
    change = {name: max(0, now[name] - before[name]) for name in now if name not in ("layers", "time", "workers")}
    # Compute is added up when a batch ends, so in the middle of a long one take it from the clock.
    batches = change["decode_tokens"] + change["prompt_tokens"]
    counted = batches and not in_one_prompt(before, now)
    busy = max(1, change["remap_ms"] + change["between_ms"] if counted else 1000 * seconds)
    # So is a wait. If nothing has moved but the drive, the prompt is in the middle of one.
    only_reads = now["prompt_tokens_left"] and not (change["used"] or change["between_ms"] or change["wait_ms"])
    drive_share = min(1, change["drive_ms"] / (1000 * seconds))
    prompt_rate = change["prompt_tokens"] / seconds
    view = {
        "decode_tok_s": change["decode_tokens"] / seconds,
        "prompt_tok_s": prompt_rate,
        "prompt_seconds_left": now["prompt_tokens_left"] / prompt_rate
        if now["prompt_tokens_left"] and prompt_rate
        else None,
        "hit_rate": hit_rate(change),
        "ram_hit_rate": change["ram_hits"] / change["used"] if change["used"] else None,
        "drive_bytes_per_s": change["bytes_read"] / seconds,
        "drive_busy_share": drive_share,
        "mirror_share": change["mirror_bytes"] / max(1, change["bytes_read"]) if now["mirror_bytes"] else None,
        "filled": change["refilled"] + change["ram_filled"],
        "waiting_share": drive_share if only_reads and drive_share > 0.9 else min(1, change["wait_ms"] / busy),
        "uploading_share": min(1, change["copy_wait_ms"] / busy),
        "bookkeeping_share": min(1, max(0, change["remap_ms"] - change["wait_ms"]) / busy),
        **{name: change[name] for name in ("used", "read_errors")},
        **{name: now[name] for name in ("slots", "slot_bytes", "direct_io", "experts_per_layer", "layers")},
        **{name: now[name] for name in ("ram_slots", "ram_resident", "requests", *PROGRESS)},
        "workers": {
            address: worker_view(before.get("workers", {}).get(address, {}), figures, seconds)
            for address, figures in now.get("workers", {}).items()
        },
    }
    return view | {"limit": name_limit(view)}


def render_prompt(view: dict[str, Any]) -> str:
    done, left = (view.get(name, 0) for name in PROGRESS)
    if not left:
        return ""
    seconds = view["prompt_seconds_left"]
    estimate = "" if seconds is None else f", {timedelta(seconds=round(seconds))} left"
    return f"prompt    {done:,} of {done + left:,} tokens ({100 * done // (done + left)}%){estimate}\n"


def render_workers(view: dict[str, Any]) -> str:
    return "".join(
        f"worker    {printable(address)}: {each['layers']} layers, {each['slots']} slots, "
        f"hit rate {'-' if each['hit_rate'] is None else format(each['hit_rate'], '.1%')}, "
        f"{each['drive_bytes_per_s'] / 1e9:.2f} GB/s, waiting {each['waiting_share']:.0%} of the time\n"
        for address, each in view.get("workers", {}).items()
    )


def render(url: str, view: dict[str, Any]) -> str:
    shades = "".join(SHADES[min(8, -(-8 * count // view["experts_per_layer"]))] for count in view["layers"].values())
    compute = max(0, 1 - view["waiting_share"] - view["bookkeeping_share"])
    uploading = view.get("uploading_share", 0)
    split = f"{compute:.0%} compute, {max(0, view['waiting_share'] - uploading):.0%} waiting for the drive, "
    tier = mirrors = ""
    if view.get("ram_slots"):
        split += f"{uploading:.0%} for uploads, "
        served = "" if view["ram_hit_rate"] is None else f", serving {view['ram_hit_rate']:.1%} of those used"
        tier = f"RAM tier  {view['ram_resident']} of {view['ram_slots']} experts{served}\n"
    split += f"{view['bookkeeping_share']:.0%} bookkeeping"
    if view.get("mirror_share") is not None:
        mirrors = f", {view['mirror_share']:.0%} of it from mirrors"
    return (
        f"{printable(redact.urls(url))}: {view['slots']} slots, {size(view['slot_bytes'])}\n\n"
        f"{render_prompt(view)}"
        f"speed     {view['decode_tok_s']:.1f} tok/s decode, {view['prompt_tok_s']:.1f} tok/s prompt\n"
        f"hit rate  {'-' if view['hit_rate'] is None else format(view['hit_rate'], '.1%')}\n"
        f"{tier}drive     {view['drive_bytes_per_s'] / 1e9:.2f} GB/s{mirrors}\n"
        f"time      {split if view['used'] or view.get('prompt_tokens_left') else '-'}\n"
        f"{render_workers(view)}"
        f"layers    |{shades}|  share of each in slots\n\n"
        f"limited by {view['limit']}"
    )


def remember(samples: deque[dict[str, Any]], now: dict[str, Any]) -> None:
    """Keeps the previous sample, and the recent ones of a running prompt."""
    while len(samples) > 1 and not (
        in_one_prompt(samples[0], samples[1])
        and in_one_prompt(samples[-1], now)
        and now["time"] - samples[0]["time"] <= PROMPT_WINDOW_S
    ):
        samples.popleft()
    samples.append(now)


def run(args: argparse.Namespace) -> Result:
    live = sys.stdout.isatty() and not (args.once or args.json)
    samples = deque([scrape(args.url, args.api_key)])
    with quit_key(live) as quit_within:
        while not quit_within(args.interval):
            remember(samples, scrape(args.url, args.api_key))
            view = difference(samples[0], samples[-1])
            if not live:
                return Result(view, render(args.url, view))
            print(f"\033[H\033[J{render(args.url, view)}\n\nq quits", flush=True)
    return Result({}, "")
