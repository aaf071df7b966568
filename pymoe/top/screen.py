"""A view as text. Whatever a server names is shown without its control characters."""

import shutil
import textwrap
from datetime import timedelta
from typing import Any

from pymoe.terminal import redact
from pymoe.terminal.display import printable, size, table
from pymoe.top.samples import Figures
from pymoe.top.views import PROGRESS, waits

SHADES = " ▁▂▃▄▅▆▇█"
INDENT = " " * 10
STATES = {"resident": "resident, so no experts are read", "asleep": "asleep until the next request"}
NOT_LOADED = ("unloaded", "downloaded", "incomplete")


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


def render_cpu(view: Figures) -> str:
    share = "" if view["cpu_share"] is None else f"{view['cpu_share']:.0%} of the absent experts, "
    return f"CPU       {share}{view['cpu_bytes_per_s'] / 1e9:.2f} GB/s, busy {view['cpu_busy_share']:.0%} of the time\n"


def render_streaming(view: dict[str, Any]) -> str:
    shades = "".join(SHADES[min(8, -(-8 * count // view["experts_per_layer"]))] for count in view["layers"].values())
    compute = max(0, 1 - view["waiting_share"] - view["bookkeeping_share"])
    drive, uploading, cpu = waits(view)
    split = f"{compute:.0%} compute, {drive:.0%} waiting for the drive, "
    tier = mirrors = ""
    if view.get("ram_slots"):
        split += f"{uploading:.0%} for uploads, "
        served = "" if view["ram_hit_rate"] is None else f", serving {view['ram_hit_rate']:.1%} of those used"
        tier = f"RAM tier  {view['ram_resident']} of {view['ram_slots']} experts{served}\n"
    if view.get("cpu_computed"):
        split += f"{cpu:.0%} for the CPU, "
        tier += render_cpu(view)
    split += f"{view['bookkeeping_share']:.0%} bookkeeping"
    if view.get("mirror_share") is not None:
        mirrors = f", {view['mirror_share']:.0%} of it from mirrors"
    return (
        f"hit rate  {'-' if view['hit_rate'] is None else format(view['hit_rate'], '.1%')}\n"
        f"{tier}drive     {view['drive_bytes_per_s'] / 1e9:.2f} GB/s{mirrors}\n"
        f"time      {split if view['used'] or view.get('prompt_tokens_left') else '-'}\n"
        f"{render_workers(view)}"
        f"layers    |{shades}|  share of each in slots\n"
    )


def render_requests(view: Figures) -> str:
    def row(each: Figures) -> list[object]:
        share = "" if each["reused_share"] is None else f" ({each['reused_share']:.0%})"
        cells = [each["id"], each["seat"], each["state"], f"{each['context_tokens']:,}"]
        speed = "-" if each["tok_s"] is None or not each["answered_tokens"] else f"{each['tok_s']:.1f}"
        return [*cells, f"{each['reused_tokens']:,}{share}", f"{each['answered_tokens']:,}", speed]

    text = ""
    if view["reused_share"] is not None:
        text += f"reuse     {view['reused_share']:.0%} of all prompts' tokens ({view['reused_tokens']:,} reused)\n"
    text += f"requests  {view['requests']} running, {view['queued']} queued\n"
    if view["active"]:
        rows = table(("id", "seat", "state", "context", "reused", "answered", "tok/s"), map(row, view["active"]))
        text += textwrap.indent(rows, INDENT) + "\n"
    return text


def render_model(title: str, view: Figures) -> list[str]:
    """Its paragraphs."""
    state = f"{view['slots']} slots, {size(view['slot_bytes'])}" if "slots" in view else view["state"]
    text = ""
    if view.get("context"):
        name = "" if view["model"] == title else f"{printable(view['model'])}, "
        text += f"model     {name}a context of {view['context']:,} tokens\n"
    if view.get("problem"):
        text += f"problem   {printable(view['problem'])}\n"
    if "limit" in view:
        text += render_prompt(view)
        text += f"speed     {view['decode_tok_s']:.1f} tok/s decode, {view['prompt_tok_s']:.1f} tok/s prompt\n"
    if "slots" in view:
        text += render_streaming(view)
    if "active" in view:
        text += render_requests(view)
    limit = f"limited by {view['limit']}" if "limit" in view else ""
    return list(filter(None, [printable(f"{title}: {STATES.get(state, state)}"), text.rstrip("\n"), limit]))


def render_router(title: str, models: list[Figures]) -> list[str]:
    """A paragraph for each model, the busy ones first, since a terminal may not hold them all."""
    away = [printable(each["model"]) for each in models if each["state"] in NOT_LOADED]
    shown = sorted((each for each in models if each["state"] not in NOT_LOADED), key=lambda e: not e.get("requests"))
    loaded = sum("active" in each for each in models)
    return [
        f"{printable(title)}: a router, with {loaded} of {len(models)} models loaded",
        *("\n".join(render_model(each["model"], each)) for each in shown),
        *([f"not loaded: {', '.join(away)}"] if away else []),
    ]


def render(url: str, view: dict[str, Any]) -> str:
    title = redact.urls(url)
    return "\n\n".join(render_router(title, view["models"]) if "models" in view else render_model(title, view))


def frame(text: str) -> str:
    """What repaints the terminal. Text that scrolled would lose its first lines, so the last are left out."""
    columns, lines = shutil.get_terminal_size()
    rows = [line[at : at + columns] for line in text.split("\n") for at in range(0, len(line) or 1, columns)]
    room = max(1, lines - 3)
    footer = f"{len(rows) - room} more lines; q quits" if len(rows) > room else "q quits"
    return "\033[H\033[J" + "\n".join([*rows[:room], "", footer])
