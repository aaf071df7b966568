"""A whole conversation's limit, which depends on the machine and on nothing that a contender does."""

import statistics
from collections.abc import Iterable
from contextlib import suppress
from subprocess import TimeoutExpired

from pymoe.errors import Error
from pymoe.lab.bench import absent, card, model, ram_rates
from pymoe.lab.bench.reads import Reads, read_replay
from pymoe.lab.bench.workload import HELD, Figures, Workload
from pymoe.native import libllama


def usable_ram(memory: int | None) -> int:
    """What a plan may use once all but `memory` is held back."""
    with model.leave_only(memory):
        return int(libllama.call("host_memory")["usable"])


def rates_from_ram(work: Workload) -> Figures:
    """None where they are not needed or not known. A failure must not cost the round that has just run."""
    if work.facts.replay_tokens and card.has_own_memory(work.device):
        with suppress(Error, OSError, TimeoutExpired):
            return ram_rates.measure(work)
    return {"bus_bytes_per_s": None, "cpu_bytes_per_s": None}


def cards(
    work: Workload, sizes: Iterable[int | None], memory: int | None, runs: Iterable[Figures] = ()
) -> dict[int | None, Figures]:
    """By the VRAM that is left, where None is all: the memory, and what must be read and cross the bus with it."""
    # What is available drifts, and the limit must have no less than any of those runs found.
    ram = max([usable_ram(memory), *(run["plan"]["budget_bytes"] for run in runs if "plan" in run)])
    replay = read_replay(work.facts) if work.facts.replay_tokens else None
    reads = Reads(work, replay) if replay else None
    found, rates = {}, rates_from_ram(work)
    for left in dict.fromkeys(sizes):
        vram = (left or libllama.device_memory(work.device)[0]) if card.has_own_memory(work.device) else 0
        found[left] = {
            "vram_bytes": vram,
            "ram_bytes": ram,
            "slots": reads.slots(vram + ram) if reads else None,
            "bytes": reads.by_phase(vram + ram) if reads else None,
            "absent_bytes": absent.by_phase(work, replay.routes, reads.slots(vram))
            if reads and replay and vram
            else None,
            **rates,
        }
    return found


def bus_seconds(figures: Figures, experts_on_cpu: bool) -> dict[str, float] | None:
    """By phase, from one of `cards`. Where the CPU can take experts too, both go at their full rates."""
    if not (figures["absent_bytes"] and (bus := figures["bus_bytes_per_s"])):
        return None
    return {
        phase: count / (bus + (figures["cpu_bytes_per_s"] if experts_on_cpu or phase == "decode" else 0))
        for phase, count in figures["absent_bytes"].items()
    }


def held(run: Figures, slots: int | None) -> Figures:
    """The experts in memory after an answer, and that over the limit's `slots`. Nothing if the server does not say."""
    counts = [step[HELD] for step in run["requests"] if step["phase"] == "decode" and HELD in step]
    if not counts:
        return {}
    mean = statistics.fmean(counts)
    return {HELD: mean, "held_over_limit": mean / slots if slots else None}


def against_limit(
    run: Figures, residents: list[Figures], reads: dict[str, int] | None, bus: dict[str, float] | None = None
) -> dict[str, Figures]:
    """By phase, and under `whole` their sums. What is not known is None."""
    found, rate = {}, run["drive_bytes_per_s"]
    for phase, ours in run["phases"].items():
        compute = min((each["phases"][phase]["seconds"] for each in residents), default=None)
        reading = reads[phase] / rate if reads and rate else None
        crossing = bus[phase] if bus else None
        found[phase] = {
            "seconds": ours["seconds"],
            "bytes": ours["bytes"],
            "resident_s": compute,
            "reads_s": reading,
            "bus_s": crossing,
            "limit_s": max((each for each in (compute, reading, crossing) if each is not None), default=None),
            "limit_bytes": reads[phase] if reads else None,
        }
    found["whole"] = {
        key: None if value is None else sum(phase[key] for phase in found.values())
        for key, value in found["prompt"].items()
    }
    for each in found.values():
        both = None if None in (each["resident_s"], each["reads_s"]) else each["resident_s"] + each["reads_s"]
        each["share"] = None if each["limit_s"] is None else each["limit_s"] / each["seconds"]
        each["over_sum"] = None if both is None else each["seconds"] / both
    return found
