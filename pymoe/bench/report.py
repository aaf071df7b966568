"""Turns the contenders' rounds into ratios, a table and a plot. The first contender is every ratio's numerator."""

import statistics
from pathlib import Path
from typing import Any

from pymoe.display import plot, size, spread, table

Runs = dict[str, list[dict[str, Any]]]  # by contender, then round
PHASES = ("decode", "prompt")
SIZES = {"load_bytes": "read to load", "decode_bytes_per_token": "read a token", "peak_bytes": "peak RSS"}


def compare(runs: Runs) -> list[dict[str, Any]]:
    ours = next(iter(runs.values()))
    return [
        {
            "contender": name,
            "ratios": {
                phase: [a[f"{phase}_tok_s"] / b[f"{phase}_tok_s"] for a, b in zip(ours, theirs, strict=True)]
                for phase in PHASES
            },
            "same_tokens": all(run["tokens"] == ours[0]["tokens"] for run in theirs),
            "runs": [{key: value for key, value in run.items() if key != "tokens"} for run in theirs],
        }
        for name, theirs in runs.items()
    ]


def against_fio(ours: list[dict[str, Any]], fio_rates: list[float | None]) -> list[float]:
    """The rate at which decode's reads came in, over fio's best in the same round."""
    pairs = zip((run.get("waiting_bytes_per_s") for run in ours), fio_rates, strict=True)
    return [rate / fio for rate, fio in pairs if rate and fio]


def tabulate(results: list[dict[str, Any]]) -> str:
    def row(result: dict[str, Any]) -> list[str]:
        cells = [result["contender"]]
        for phase in PHASES:
            cells += [spread([run[f"{phase}_tok_s"] for run in result["runs"]], ".1f"), spread(result["ratios"][phase])]
        cells += [size(statistics.median(run[key] for run in result["runs"])) for key in SIZES]
        return [*cells, "yes" if result["same_tokens"] else "no"]

    rates = (title for phase in PHASES for title in (f"{phase} tok/s", f"{results[0]['contender']} / it"))
    return table(("", *rates, *SIZES.values(), "same tokens"), map(row, results))


def describe_drive(rates: list[float], limit: dict[str, float | None], fio_ratios: list[float]) -> str:
    text = f"The drive gave {spread([rate / 1e9 for rate in rates])} GB/s"
    if ceilings := [f"{limit[key]:.1f} tok/s in {phase}" for phase in PHASES if limit[key := f"{phase}_tok_s"]]:
        text += f", which would allow {', '.join(ceilings)}"
    if fio_ratios:
        text += f". Decode's reads came in at {spread(fio_ratios)} of fio's best rate"
    return f"{text}."


def plot_speed(path: Path, runs: Runs, title: str) -> None:
    series: dict[str, list[tuple[float, float]]] = {}
    for name, rounds in runs.items():
        memory, rate = (statistics.median(each[key] for each in rounds) for key in ("peak_bytes", "decode_tok_s"))
        series.setdefault(name.partition("@")[0], []).append((memory / 2**30, rate))
    plot(path, series, "peak RSS, GiB", "decode tok/s", title)
