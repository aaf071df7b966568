"""A crowd's rounds as tables and JSON. The first contender is the numerator of the ratios between contenders."""

from collections.abc import Callable
from typing import Any

from pymoe.lab.bench import report
from pymoe.lab.bench.crowd import SHORT
from pymoe.lab.bench.race import Race
from pymoe.lab.bench.workload import CLIENTS, Figures, Workload
from pymoe.terminal.display import spread, table


def compare(runs: report.Runs) -> list[Figures]:
    ours = next(iter(runs.values()))

    def result(name: str) -> Figures:
        pairs = list(zip(ours, runs[name], strict=True))
        return {
            "contender": name,
            "ratios": {part: [a[part]["tok_s"] / b[part]["tok_s"] for a, b in pairs] for part in ("apart", "together")},
            "same_tokens": all(a["tokens"] == b["tokens"] for a, b in pairs),
            "runs": [{key: value for key, value in run.items() if key != "tokens"} for run in runs[name]],
        }

    return list(map(result, runs))


def tabulate(work: Workload, results: list[Figures]) -> list[str]:
    def median(part: str, key: str, pattern: str = ".2f", unit: float = 1) -> Callable[[Figures], str]:
        return lambda result: spread([run[part][key] / unit for run in result["runs"]], pattern)

    def rounds(key: str) -> Callable[[Figures], str]:
        return lambda result: f"{sum(run['short'][key] for run in result['runs'])} of {len(result['runs'])}"

    tables: dict[str, dict[str, Callable[[Figures], str]]] = {
        f"{CLIENTS} conversations": {
            "apart tok/s": median("apart", "tok_s", ".1f"),
            "together tok/s": median("together", "tok_s", ".1f"),
            "together / apart": median("together", "over_apart"),
            "first / it": lambda result: spread(result["ratios"]["together"]),
            "apart MB a token": median("apart", "bytes_per_token", ".1f", 1e6),
            "together MB a token": median("together", "bytes_per_token", ".1f", 1e6),
            "longest silence s": median("together", "longest_silence_s"),
            "same tokens": lambda result: "yes" if result["same_tokens"] else "no",
        },
        f"a prompt of {work.prompt}": {
            "alone s": median("prompt_alone", "seconds"),
            "beside a reply s": median("prompt_beside", "seconds"),
            "beside / alone": median("prompt_beside", "over_alone"),
            "alone GB": median("prompt_alone", "bytes", unit=1e9),
            "beside GB": median("prompt_beside", "bytes", unit=1e9),
            "reply's longest wait s": median("prompt_beside", "longest_wait_s"),
            "its tokens meanwhile": median("prompt_beside", "reply_tokens", ".0f"),
        },
        f"{SHORT} tokens just after it": {
            "first token s": median("short", "first_token_s"),
            "whole answer s": median("short", "seconds"),
            "the prompt s": median("short", "prompt_s"),
            "began first": rounds("began_first"),
            "ended first": rounds("ended_first"),
        },
    }
    return [
        table((title, *columns), ([each["contender"], *(cell(each) for cell in columns.values())] for each in results))
        for title, columns in tables.items()
    ]


def describe_run(name: str, run: Figures) -> str:
    """One contender's turn, as soon as it has ended."""
    together, beside = run["together"], run["prompt_beside"]
    return (
        f"{name}: together {together['tok_s']:.1f} tok/s, {together['over_apart']:.2f} of apart, "
        f"silent for up to {together['longest_silence_s']:.2f} s; "
        f"the prompt {beside['seconds']:.2f} s, {beside['over_alone']:.2f} of alone, "
        f"with a wait of {beside['longest_wait_s']:.2f} s; the short request {run['short']['seconds']:.2f} s"
    )


def summarize(race: Race, left_out: dict[str, str]) -> tuple[dict[str, Any], str]:
    """The rounds so far, as JSON and as text."""
    results = [each | report.settings_of(race, each["contender"]) for each in compare(race.runs)]
    drive = "Reads were paced." if race.paced else report.describe_drive(race.drive_rates, {}, [])
    return report.assemble(race, left_out, {"results": results}, tabulate(race.work, results), drive)
