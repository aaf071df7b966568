"""A whole conversation's limit, which depends on the machine and on nothing that a contender does."""

from collections.abc import Iterable

from pymoe import native
from pymoe.bench import card, model
from pymoe.bench.reads import Reads, read_replay
from pymoe.bench.workload import Figures, Workload


def usable_ram(memory: int | None) -> int:
    """What a plan may use once all but `memory` is held back."""
    with model.leave_only(memory):
        return int(native.call("host_memory")["usable"])


def cards(
    work: Workload, sizes: Iterable[int | None], memory: int | None, runs: Iterable[Figures] = ()
) -> dict[int | None, Figures]:
    """By the VRAM that is left, where None is all: the memory, and what the default policy would read with it."""
    # What is available drifts, and the limit must have no less than any of those runs found.
    ram = max([usable_ram(memory), *(run["plan"]["budget_bytes"] for run in runs if "plan" in run)])
    reads = Reads(work, read_replay(work.facts)) if work.facts.replay_tokens else None
    found = {}
    for left in dict.fromkeys(sizes):
        vram = (left or native.device_memory(work.device)[0]) if card.has_own_memory(work.device) else 0
        found[left] = {
            "vram_bytes": vram,
            "ram_bytes": ram,
            "slots": reads.slots(vram + ram) if reads else None,
            "bytes": reads.by_phase(vram + ram) if reads else None,
        }
    return found


def against_limit(run: Figures, residents: list[Figures], reads: dict[str, int] | None) -> dict[str, Figures]:
    """By phase, and under `whole` their sums. What is not known is None."""
    found, rate = {}, run["drive_bytes_per_s"]
    for phase, ours in run["phases"].items():
        compute = min((each["phases"][phase]["seconds"] for each in residents), default=None)
        reading = reads[phase] / rate if reads and rate else None
        found[phase] = {
            "seconds": ours["seconds"],
            "bytes": ours["bytes"],
            "resident_s": compute,
            "reads_s": reading,
            "limit_s": None if compute is None and reading is None else max(compute or 0, reading or 0),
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
