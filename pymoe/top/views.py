"""Rates and shares from a server's samples, and what limits its speed. A view is what `top --json` prints."""

from collections import deque
from typing import Any

from pymoe.top.samples import Figures, Sample

PROGRESS = ("prompt_tokens_done", "prompt_tokens_left")
CPU = ("cpu_computed", "cpu_bytes", "cpu_ms", "cpu_wait_ms")
# An older server lacks them.
OPTIONAL = ("ram_slots", "ram_resident", "ram_filled", "mirror_bytes", "copy_wait_ms", "requests", *PROGRESS, *CPU)
# A prompt advances a layer at a time, so one interval says little about its rate.
PROMPT_WINDOW_S = 30
IDLE = "nothing: the server is idle"


def in_one_prompt(before: dict[str, Any], now: dict[str, Any]) -> bool:
    done, left = PROGRESS
    return bool(before.get(left) and now.get(left)) and now[done] >= before[done]


def waits(view: Figures) -> tuple[float, float, float]:
    """The shares of the time spent waiting for the drive, for uploads and for the CPU."""
    uploads, cpu = view.get("uploading_share", 0), view.get("cpu_waiting_share", 0)
    return max(0, view["waiting_share"] - uploads - cpu), uploads, cpu


def name_limit(view: dict[str, Any]) -> str:
    prompting = view.get("prompt_tokens_left") or view["prompt_tok_s"] > view["decode_tok_s"]
    working = prompting or view["used"] or view.get("requests")
    if not working and (view.get("filled") or not view["drive_bytes_per_s"]):
        return IDLE
    if view["read_errors"]:
        return "read errors: check the drive, and the server's log"
    if view["waiting_share"] < 0.15:
        return "compute: the drive keeps up"
    drive, uploads, cpu = waits(view)
    if cpu > max(drive, uploads):
        return "the CPU: more slots, faster RAM or fewer other programs would help"
    if uploads > drive:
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


def cpu_view(change: dict[str, int], seconds: float) -> Figures:
    absent = change["misses"] + change["prefetch_hits"]
    return {
        "cpu_share": min(1, change["cpu_computed"] / absent) if absent else None,
        "cpu_bytes_per_s": change["cpu_bytes"] / seconds,
        "cpu_busy_share": min(1, change["cpu_ms"] / (1000 * seconds)),
    }


def speeds(decoded: int, prompted: int, seconds: float, left: int) -> Figures:
    return {
        "decode_tok_s": decoded / seconds,
        "prompt_tok_s": prompted / seconds,
        "prompt_seconds_left": left * seconds / prompted if left and prompted else None,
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
    view = {
        **speeds(change["decode_tokens"], change["prompt_tokens"], seconds, now["prompt_tokens_left"]),
        "hit_rate": hit_rate(change),
        "ram_hit_rate": change["ram_hits"] / change["used"] if change["used"] else None,
        "drive_bytes_per_s": change["bytes_read"] / seconds,
        "drive_busy_share": drive_share,
        "mirror_share": change["mirror_bytes"] / max(1, change["bytes_read"]) if now["mirror_bytes"] else None,
        "filled": change["refilled"] + change["ram_filled"],
        "waiting_share": drive_share if only_reads and drive_share > 0.9 else min(1, change["wait_ms"] / busy),
        "uploading_share": min(1, change["copy_wait_ms"] / busy),
        "cpu_waiting_share": min(1, change["cpu_wait_ms"] / busy),
        **cpu_view(change, seconds),
        "bookkeeping_share": min(1, max(0, change["remap_ms"] - change["wait_ms"]) / busy),
        **{name: change[name] for name in ("used", "read_errors")},
        **{name: now[name] for name in ("slots", "slot_bytes", "direct_io", "experts_per_layer", "layers")},
        **{name: now[name] for name in ("ram_slots", "ram_resident", "cpu_computed", "requests", *PROGRESS)},
        "workers": {
            address: worker_view(before.get("workers", {}).get(address, {}), figures, seconds)
            for address, figures in now.get("workers", {}).items()
        },
    }
    return view | {"limit": name_limit(view)}


def resident_difference(before: Figures, now: Figures) -> Figures:
    before, now = (dict.fromkeys(OPTIONAL, 0) | sample for sample in (before, now))
    decoded, booked, done = (now[name] - before[name] for name in ("decoded", "booked", "prompt_tokens_done"))
    # Upstream books a prompt's tokens when it ends, or earlier if an answer shares their batch.
    prompted = done if in_one_prompt(before, now) else booked + done
    view = speeds(max(0, decoded), max(0, prompted), now["time"] - before["time"], now["prompt_tokens_left"])
    working = now["requests"] or decoded > 0 or prompted > 0
    limit = "compute: the model is resident" if working else IDLE
    return view | {name: now[name] for name in ("requests", *PROGRESS)} | {"limit": limit}


def remember(samples: deque[dict[str, Any]], now: dict[str, Any]) -> None:
    """Keeps the previous sample, and the recent ones of a running prompt."""
    while len(samples) > 1 and not (
        in_one_prompt(samples[0], samples[1])
        and in_one_prompt(samples[-1], now)
        and now["time"] - samples[0]["time"] <= PROMPT_WINDOW_S
    ):
        samples.popleft()
    samples.append(now)


def counts(sample: Sample) -> Figures:
    """Its figures, with upstream's counts of tokens. Those lack the answers under way."""
    under_way = sum(each["answered_tokens"] for each in sample.active)
    return sample.figures | {
        "decoded": sample.totals.get("tokens_predicted", 0) + under_way,
        "booked": sample.totals.get("prompt_tokens", 0),
    }


def goes_on(before: Sample, now: Sample) -> bool:
    """Whether the model has stayed loaded, so that their counters can be compared."""
    return (
        (before.model, before.state, before.figures.keys()) == (now.model, now.state, now.figures.keys())
        and before.figures.get("used", 0) <= now.figures.get("used", 0)
        and before.totals.get("n_decode", 0) <= now.totals.get("n_decode", 0)
    )


def with_speeds(before: Sample | None, now: Sample) -> list[Figures]:
    """Its requests. One that was not seen before has no speed yet."""
    if before is None:
        return [each | {"tok_s": None} for each in now.active]
    earlier = {each["id"]: each["answered_tokens"] for each in before.active}

    def speed(request: Figures) -> float | None:
        if request["id"] not in earlier:
            return None
        return (request["answered_tokens"] - earlier[request["id"]]) / (now.figures["time"] - before.figures["time"])

    return [each | {"tok_s": speed(each)} for each in now.active]


class History:
    """One model's recent samples."""

    def __init__(self) -> None:
        self.last: Sample | None = None
        self.window: deque[Figures] = deque()

    def view(self, now: Sample) -> Figures:
        """The first after a load has no rates."""
        before = self.last if self.last and goes_on(self.last, now) else None
        self.last = now
        view: Figures = {"model": now.model, "state": now.state, "context": now.context, "problem": now.problem}
        if before is None:
            self.window.clear()
        if not now.figures:
            return view
        remember(self.window, counts(now))
        reused = now.totals.get("prompt_tokens_cached", 0)
        view |= {
            "requests": now.figures["requests"],
            "queued": now.totals.get("requests_deferred", 0),
            "active": with_speeds(before, now),
            "reused_tokens": reused,
            "reused_share": reused / total if (total := reused + now.totals.get("prompt_tokens", 0)) else None,
        }
        if before is None:
            return view
        return view | (difference if now.state == "streaming" else resident_difference)(self.window[0], self.window[-1])


class Viewer:
    """Follows a server's model, or each of a router's."""

    def __init__(self) -> None:
        self.histories: dict[str, History] = {}

    def view(self, found: Sample | list[Sample]) -> Figures:
        samples = found if isinstance(found, list) else [found]
        self.histories = {each.model: self.histories.get(each.model) or History() for each in samples}
        views = [self.histories[each.model].view(each) for each in samples]
        return {"state": "router", "models": views} if isinstance(found, list) else views[0]


def lacks_rates(view: Figures) -> bool:
    return any("active" in each and "limit" not in each for each in view.get("models", [view]))
