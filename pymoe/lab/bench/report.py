"""Turns the contenders' rounds into ratios, tables and a plot. The first contender is every ratio's numerator."""

import re
import statistics
from pathlib import Path
from typing import Any

from pymoe.lab.bench import serve
from pymoe.lab.bench.limit import limits
from pymoe.lab.bench.race import Race
from pymoe.native import backends, libllama
from pymoe.terminal import redact
from pymoe.terminal.display import plot, size, spread, table

Runs = dict[str, list[dict[str, Any]]]  # by contender, then round
PHASES = ("decode", "prompt")
CONVERSATION_PHASES = ("prompt", "turn", "decode", "whole")
SIZES = {"load_bytes": "read to load", "decode_bytes_per_token": "read a token", "peak_bytes": "peak RSS"}
WAITS = ("wait_ms", "drive_wait_ms", "copy_wait_ms", "cpu_wait_ms")  # the whole, and its parts
TIMERS = (*WAITS, "remap_ms", "between_ms", "drive_ms", "cpu_ms", "predict_ms", "gpu_wait_ms")
COUNTS = ("misses", "ram_hits", "prefetch_hits", "prefetch_wasted", "cpu_computed", "promoted")
VOLUMES = ("bytes_read", "needed_bytes", "mirror_bytes", "uploaded_bytes", "downloaded_bytes", "cpu_bytes")


def phases_of(runs: list[dict[str, Any]]) -> list[str]:
    return [*PHASES, *(["turn"] if "turn_tok_s" in runs[0] else [])]


def rates(runs: list[dict[str, Any]], phase: str) -> list[float]:
    return [run[f"{phase}_tok_s"] for run in runs]


def ratios(ours: list[dict[str, Any]], theirs: list[dict[str, Any]], phase: str) -> list[float]:
    return [a / b for a, b in zip(rates(ours, phase), rates(theirs, phase), strict=True)]


def compare(runs: Runs) -> list[dict[str, Any]]:
    ours = next(iter(runs.values()))
    return [
        {
            "contender": name,
            "ratios": {phase: ratios(ours, theirs, phase) for phase in phases_of(ours)}
            | {"whole": [b["whole_s"] / a["whole_s"] for a, b in zip(ours, theirs, strict=True)]},
            "same_tokens": all(a["tokens"] == b["tokens"] for a, b in zip(ours, theirs, strict=True)),
            "runs": [{key: value for key, value in run.items() if key != "tokens"} for run in theirs],
        }
        for name, theirs in runs.items()
    ]


def against_best(ours: list[dict[str, Any]], peers: Runs) -> dict[str, Any]:
    """In each phase, the peer with the highest median, and the rounds' ratios to it."""
    best = {
        phase: max((statistics.median(rates(runs, phase)), name) for name, runs in peers.items())[1]
        for phase in (phases_of(ours) if peers else [])
    }
    return {phase: {"peer": name, "ratios": ratios(ours, peers[name], phase)} for phase, name in best.items()}


def against_fio(ours: list[dict[str, Any]], fio_rates: list[float | None]) -> list[float]:
    """The rate at which decode's reads came in, over fio's best in the same round."""
    pairs = zip((run.get("waiting_bytes_per_s") for run in ours), fio_rates, strict=True)
    return [rate / fio for rate, fio in pairs if rate and fio]


def tabulate(results: list[dict[str, Any]]) -> str:
    phases = phases_of(results[0]["runs"])

    def row(result: dict[str, Any]) -> list[str]:
        cells = [result["contender"]]
        for phase in phases:
            cells += [spread(rates(result["runs"], phase), ".1f"), spread(result["ratios"][phase])]
        cells += [size(statistics.median(run[key] for run in result["runs"])) for key in SIZES]
        return [*cells, "yes" if result["same_tokens"] else "no"]

    titles = (title for phase in phases for title in (f"{phase} tok/s", "first / it"))
    return table(("", *titles, *SIZES.values(), "same tokens"), map(row, results))


def tabulate_limits(ours: list[dict[str, Any]]) -> str:
    def row(result: dict[str, Any], phase: str) -> list[str]:
        figures = [run["phases"][phase] | run["limit"][phase] for run in result["runs"]]

        def known(key: str) -> list[float]:
            return [each[key] for each in figures if each[key] is not None]

        cells = [result["contender"], phase]
        cells += [
            f"{statistics.median(known(key)):.3f}" if known(key) else "-"
            for key in ("seconds", "resident_s", "reads_s")
        ]
        cells += [spread(known(key)) if known(key) else "-" for key in ("share", "over_sum")]
        cells.append(spread([each["bytes"] / each["seconds"] / 1e9 for each in figures]))
        best = result["against_best_peer"].get(phase)
        return [*cells, f"{spread(best['ratios'])} {best['peer']}" if best else "-"]

    header = ("", "", "s", "resident s", "reads s", "share of limit", "s / (resident + reads)", "GB/s", "/ best peer")
    return table(header, (row(result, phase) for phase in phases_of(ours[0]["runs"]) for result in ours))


def tabulate_conversations(results: list[dict[str, Any]]) -> str:
    def row(result: dict[str, Any], phase: str) -> list[str]:
        def figures(run: dict[str, Any]) -> dict[str, Any]:
            if "limit" in run:
                return run["limit"][phase]
            parts = run["phases"].values() if phase == "whole" else [run["phases"][phase]]
            return {key: sum(part[key] for part in parts) for key in ("seconds", "bytes")}

        def cell(key: str, unit: float = 1) -> str:
            known = [value / unit for run in result["runs"] if (value := figures(run).get(key)) is not None]
            return "-" if not known else spread(known) if key == "share" else f"{statistics.median(known):.2f}"

        cells = [result["contender"], phase, cell("seconds"), cell("bytes", 1e9), cell("resident_s")]
        cells += [cell("limit_bytes", 1e9), cell("bus_s")]
        return [*cells, cell("limit_s"), cell("share"), spread(result["ratios"][phase])]

    header = ("", "", "s", "GB", "resident s", "limit GB", "bus s", "limit s", "share of limit", "s / first's")
    return table(header, (row(result, phase) for result in results for phase in CONVERSATION_PHASES))


def tabulate_held(results: list[dict[str, Any]]) -> str:
    def row(name: str, runs: list[dict[str, Any]]) -> list[str]:
        shares = [run["held_over_limit"] for run in runs if run["held_over_limit"] is not None]
        return [name, spread([run["held_experts"] for run in runs], ".0f"), spread(shares) if shares else "-"]

    known = {result["contender"]: [run for run in result["runs"] if "held_experts" in run] for result in results}
    rows = [row(name, runs) for name, runs in known.items() if runs]
    return table(("", "experts held", "held / limit's"), rows) if rows else ""


def tabulate_predictions(results: list[dict[str, Any]]) -> str:
    rows = [
        [result["contender"], kind.replace("_", " a ")]
        + [spread([each[phase]["over_predicted"] for each in rounds]) for phase in CONVERSATION_PHASES]
        for result in results
        for kind in ("with_trace", "without_trace")
        if (rounds := [run["against_plan"][kind] for run in result["runs"] if kind in run.get("against_plan", {})])
    ]
    return table(("s / plan's", "", *CONVERSATION_PHASES), rows) if rows else ""


def describe_run(name: str, run: dict[str, Any]) -> str:
    """One conversation, as soon as it has ended."""
    phases = (f"{phase} {each['seconds']:.2f} s, {each['bytes'] / 1e9:.2f} GB" for phase, each in run["phases"].items())
    plan = [serve.describe(run["plan"])] if "plan" in run else []
    return "; ".join([f"{name}: {run['whole_s']:.2f} s after a load of {run['load_s']:.1f} s", *phases, *plan])


def describe_choices(runs: Runs) -> list[str]:
    plans = {name: [serve.describe(run["plan"]) for run in each if "plan" in run] for name, each in runs.items()}
    return [f"{name} chose {'; then '.join(dict.fromkeys(each))}." for name, each in plans.items() if each]


def describe_trials(race: Race) -> list[str]:
    def outcomes(seconds: dict[str, float | None]) -> str:
        return ", ".join(f"{device} {'failed' if s is None else f'{s:.2f} s'}" for device, s in seconds.items())

    return [
        f"{name} ran on {race.chosen[name].device}, its fastest back end in a trial: {outcomes(seconds)}."
        for name, seconds in race.trials.items()
        if name in race.chosen
    ]


def lacks_cuda(device: str) -> bool:
    hardware = libllama.describe_device(device)
    return "NVIDIA" in hardware and not any(map(backends.is_cuda, libllama.backends_of_card(device)))


def describe_card(card: dict[str, Any]) -> str:
    vram = f"{size(card['vram_bytes'])} of VRAM and " if card["vram_bytes"] else ""
    text = f"With {vram}{size(card['ram_bytes'])} of RAM, the limit has room for {card['slots']} experts"
    if bus := card["bus_bytes_per_s"]:
        text += f", a bus of {bus / 1e9:.1f} GB/s, and a CPU that reads {card['cpu_bytes_per_s'] / 1e9:.1f}"
    elif card["absent_bytes"]:
        text += ", and leaves out the bus, which could not be measured"
    return f"{text}."


def drive_wait_ms(stats: dict[str, int]) -> int:
    return max(0, stats.get("wait_ms", 0) - stats.get("copy_wait_ms", 0) - stats.get("cpu_wait_ms", 0))


def tabulate_decode(ours: list[dict[str, Any]]) -> str:
    """The mean decoded token over all rounds, without the counters that nobody moved."""

    def per_token(result: dict[str, Any]) -> dict[str, float]:
        phases = [run["phases"]["decode"] for run in result["runs"]]
        rounds = [
            {**each["stats"], **each, "ms": 1000 * each["seconds"], "drive_wait_ms": drive_wait_ms(each["stats"])}
            for each in phases
        ]
        tokens = sum(each["tokens"] for each in rounds)
        return {
            key.replace("bytes", "MB"): sum(each.get(key, 0) for each in rounds)
            / tokens
            / (1e6 if key in VOLUMES else 1)
            for key in ("ms", *TIMERS, *COUNTS, *VOLUMES, "drafted", "accepted")
        }

    rows = {result["contender"]: per_token(result) for result in ours}
    moved = [key for key in next(iter(rows.values())) if any(row[key] for row in rows.values())]
    return table(
        ("a decoded token", *moved), ([name, *(f"{row[key]:.2f}" for key in moved)] for name, row in rows.items())
    )


def read_a_mirror(run: dict[str, Any]) -> bool:
    return any(part["stats"].get("mirror_bytes") for part in run.get("requests") or [run["apart"], run["together"]])


def caveats(race: Race) -> list[str]:
    """What a reader must know before quoting a figure."""
    replays = bool(race.work.facts.replay_tokens)
    ours = {name: each for name, each in race.chosen.items() if each.streamed}
    limited = [] if race.work.crowd else list(ours)
    unmatched = not any(each.resident for each in race.chosen.values())
    concerned = {
        "prediction is perfect on a model that replays routes, so this is an upper bound": [
            name for name, each in ours.items() if replays and each.foresees
        ],
        **{
            f"prediction is made to miss, with a recall of {recall} one layer ahead": [
                name
                for name, each in ours.items()
                if each.setting("recall") == recall and each.setting("prefetch") != "0" and not each.foresees
            ]
            for recall in dict.fromkeys(each.setting("recall") for each in ours.values())
        },
        "this model replays no routes to simulate, so the limit is the resident model's alone": [
            name for name in ours if race.work.cold and not replays
        ],
        "without --warm-up, the first round may include compiling shaders": [
            name for name in ours if race.work.long_rounds and race.work.device != "CPU" and not race.warm_up
        ],
        "the drafts that synthetic acceptance rejects are right here, and read ahead, so this is an upper bound": [
            name for name, each in ours.items() if replays and any("--spec-synth" in flag for flag in each.flags)
        ],
        "no resident contender ran, so the limit is the drive's alone, and the true share may be higher": [
            name for name in limited if unmatched
        ],
        "it was not paced, and the drive was not measured, so the limit is the resident model's alone": [
            name for name in limited if not race.runs[name][0]["drive_bytes_per_s"]
        ],
        "upstream is faster on CUDA, which is not in use here, so this peer is handicapped": [
            name for name, each in race.chosen.items() if not each.streamed and lacks_cuda(race.work.device)
        ],
        "the plan predicts a prompt or turns of other lengths, so its times were scaled by the tokens": [
            name for name in ours if any(run.get("against_plan", {}).get("scaled") for run in race.runs[name])
        ],
        "no read went to a mirror": [
            name for name, each in ours.items() if each.mirrors and not any(map(read_a_mirror, race.runs[name]))
        ],
        "the answers left the replayed routes": [
            name for name, runs in race.runs.items() if replays and not all(run["followed"] for run in runs)
        ],
    }
    return [f"{', '.join(names)}: {caveat}." for caveat, names in concerned.items() if names]


def describe_drive(rates: list[float], limit: dict[str, float | None], fio_ratios: list[float]) -> str:
    text = f"The drive gave {spread([rate / 1e9 for rate in rates])} GB/s"
    if ceilings := [f"{limit[key]:.1f} tok/s in {phase}" for phase in PHASES if limit.get(key := f"{phase}_tok_s")]:
        text += f", which would allow {', '.join(ceilings)}"
    if fio_ratios:
        text += f". Decode's reads came in at {spread(fio_ratios)} of fio's best rate"
    return f"{text}."


def plot_speed(path: Path, runs: Runs, title: str) -> None:
    series: dict[str, list[tuple[float, float]]] = {}
    for name, rounds in runs.items():
        memory, rate = (statistics.median(each[key] for each in rounds) for key in ("peak_bytes", "decode_tok_s"))
        series.setdefault(re.sub(r"@[^:]*", "", name, count=1), []).append((memory / 2**30, rate))
    plot(path, series, "peak RSS, GiB", "decode tok/s", title)


def settings_of(race: Race, name: str) -> dict[str, Any]:
    contender = race.chosen[name]
    return {
        "flags": redact.words(contender.flags),
        "variables": contender.variables,
        "vram": contender.vram,
        "device": contender.device or race.work.device,
    } | ({"trial_s": race.trials[name]} if name in race.trials else {})


def assemble(
    race: Race, left_out: dict[str, str], figures: dict[str, Any], tables: list[str], drive: str
) -> tuple[dict[str, Any], str]:
    """A workload's own figures and tables, with what every report says."""
    notes = [*caveats(race), *(f"{name} is left out: {why}." for name, why in left_out.items())]
    errors = [f"{name} dropped out: {why}" for name, why in race.failed.items()]
    footer = [f"Medians of {race.rounds} rounds on {race.work.device}, with ranges. {drive}"]
    if race.work.bus_divisor > 1:
        footer.append(f"Every contender's bus was {race.work.bus_divisor} times narrower than the card's own.")
    footer += describe_trials(race)
    footer += [*describe_choices(race.runs), *(describe_card(each) for each in race.cards.values() if each["slots"])]
    footer += [*notes, *errors]
    data = {
        "device": race.work.device,
        "bus_divisor": race.work.bus_divisor,
        "workload": {key: value for key, value in vars(race.work).items() if key not in ("facts", "device")},
        "rounds": race.rounds,
        **figures,
        "notes": notes,
    }
    return data | ({"error": "\n".join(errors)} if errors else {}), "\n\n".join([*tables, "\n".join(footer)])


def summarize(race: Race, left_out: dict[str, str]) -> tuple[dict[str, Any], str]:
    """The rounds so far, as JSON and as text."""
    results = compare(race.runs)
    peers = {name: race.runs[name] for name, each in race.chosen.items() if not each.streamed and not each.resident}
    for result in results:
        result |= settings_of(race, result["contender"])
        if race.chosen[result["contender"]].streamed:
            result["against_best_peer"] = against_best(result["runs"], peers)

    first = results[0]["runs"]
    known_rates = [run["drive_bytes_per_s"] for run in first if run["drive_bytes_per_s"]]
    limit = limits(race.work, first, statistics.median(known_rates) if known_rates else None)
    fio_ratios = against_fio(first, race.fio_rates) if race.fio_rates else []
    if not race.chosen[results[0]["contender"]].paced_bytes_per_s and race.drive_rates:
        drive = describe_drive(known_rates, limit, fio_ratios)
    else:
        drive, fio_ratios = "Reads were paced.", []

    ours = [result for result in results if "against_best_peer" in result]
    tables = [tabulate(results)]
    if race.work.cold:
        tables += filter(
            None, (each(results) for each in (tabulate_conversations, tabulate_held, tabulate_predictions))
        )
    elif ours:
        tables.append(tabulate_limits(ours))
    tables += [tabulate_decode(ours)] if ours else []
    figures = {
        "results": results,
        "limit": limit,
        "cards": list(race.cards.values()),
        "read_rate_against_fio": fio_ratios,
    }
    return assemble(race, left_out, figures, tables, drive)
