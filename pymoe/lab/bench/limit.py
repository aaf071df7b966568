"""How fast a streamed model could be: the slower of the resident model and its needed bytes at the drives' rate."""

import statistics
from collections.abc import Iterable, Mapping
from pathlib import Path

from pymoe.lab.bench.lineup import Contender
from pymoe.lab.bench.workload import Figures, Workload
from pymoe.planning import drives


def measure_drives(work: Workload, chosen: Iterable[Contender]) -> dict[int, float]:
    """Bytes per second of each filesystem that holds a shard or a mirror, by device number."""
    files = {device: file for each in chosen for device, file in files_by_device(work, each).items()}
    return {device: drives.measure(file, seconds=1)["bytes_per_s"] for device, file in files.items()}


def files_by_device(work: Workload, contender: Contender) -> dict[int, Path]:
    """The largest on each."""
    places = map(Path, [*work.facts.shards, *contender.mirrors])
    files = [file for place in places for file in (place.iterdir() if place.is_dir() else [place]) if file.is_file()]
    return {file.stat().st_dev: file for file in sorted(files, key=lambda file: file.stat().st_size)}


def drive_rate(work: Workload, contender: Contender, measured: Mapping[int, float]) -> float | None:
    """Bytes per second of all of a contender's drives together, if that is known."""
    if contender.paced_bytes_per_s or not measured:
        return contender.paced_bytes_per_s
    return sum(measured[device] for device in files_by_device(work, contender))


def yardsticks(contender: Contender, chosen: Mapping[str, Contender]) -> list[str]:
    """The resident contenders to hold it against: those with its flags, since a draft speeds them up too."""
    residents = [name for name, each in chosen.items() if each.resident]
    return [name for name in residents if chosen[name].own_flags == contender.own_flags] or residents


def against_limit(run: Figures, residents: list[Figures]) -> dict[str, Figures]:
    """By phase, against the fastest of the same round's resident runs. What was not measured is None."""
    found = {}
    for phase, ours in run["phases"].items():
        compute = min((each["phases"][phase]["seconds"] for each in residents), default=None)
        reads = ours["needed_bytes"] / run["drive_bytes_per_s"] if run["drive_bytes_per_s"] else None
        limit = max(compute or 0, reads or 0)
        found[phase] = {
            "resident_s": compute,
            "reads_s": reads,
            "share": limit / ours["seconds"] if limit else None,
            "over_sum": None if compute is None or reads is None else ours["seconds"] / (compute + reads),
        }
    return found


def limits(work: Workload, runs: list[Figures], drive_rate: float | None) -> dict[str, float | None]:
    """The rates at which the drive could deliver what pymoe had to read, were it never idle."""

    def ceiling(phase: str) -> float | None:
        phases = [run["phases"][phase] | run.get("limit", {}).get(phase, {}) for run in runs]
        key = "limit_bytes" if work.cold else "needed_bytes"
        needed = statistics.median((each.get(key) or 0) / each["tokens"] for each in phases)
        return drive_rate / needed if drive_rate and needed else None

    return {"drive_bytes_per_s": drive_rate, "decode_tok_s": ceiling("decode"), "prompt_tok_s": ceiling("prompt")}
