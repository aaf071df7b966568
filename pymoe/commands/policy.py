import argparse
from pathlib import Path
from typing import Any

from pymoe.commands import Result, number
from pymoe.errors import InputError
from pymoe.native import libllama
from pymoe.native.traces import Trace
from pymoe.terminal import display


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("trace", type=Path)
    parser.add_argument(
        "--slots", nargs="+", action="extend", metavar="N", help="counts over all layers, shares or sizes"
    )
    parser.add_argument("--policy", nargs="+", action="extend", metavar="NAME", help="default: all")
    parser.add_argument(
        "--warm", type=number(0), default=0, metavar="N", help="decoded tokens that only warm the cache"
    )
    parser.add_argument(
        "--mtp", type=number(0, 64), default=0, metavar="N", help="route N drafted tokens with each step"
    )
    parser.add_argument(
        "--accepted", type=number(1, 65, float), help="tokens that such a step yields; default: 55%% of them"
    )
    parser.add_argument(
        "--cpu-share",
        type=number(0, 1, float),
        default=0,
        metavar="R",
        help="above 0, misses are computed from RAM and must earn their slots, as with ONEBIT_MOE_CPU_SHARE",
    )
    parser.add_argument(
        "--drive-gb-s", type=number(0.001, 1000, float), default=3.7, metavar="RATE", help="for the ceilings"
    )
    parser.add_argument("--expert-size", metavar="SIZE", help="for the ceilings, if the trace does not give it")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="hit rate against memory, as .svg or .png")


def run(args: argparse.Namespace) -> Result:
    trace = Trace(args.trace)
    summary = dict(trace.summary)
    known = summary.pop("policies")
    policies = [name.strip().lower() for name in args.policy or known]
    if unknown := set(policies) - set(known):
        raise InputError(f"there is no policy {min(unknown)!r}: use {', '.join(known)}")
    experts = summary["layers"] * summary["experts"]
    budgets = args.slots or [str(n) for n in sorted({max(1, experts * eighths // 8) for eighths in (1, 2, 4, 6)})]
    expert_bytes = libllama.parse_size(args.expert_size) if args.expert_size else summary["expert_bytes"]
    window, tokens = args.mtp + 1, summary["decode_tokens"] - args.warm

    results: list[dict[str, Any]] = []
    with display.progress("simulating", len(policies) * len(budgets)) as advance:
        for policy in policies:
            for slots in budgets:
                row = trace.simulate(
                    policy, slots, args.warm, window, args.accepted or max(1, 0.55 * window), args.cpu_share
                )
                if args.cpu_share:
                    row["admitted_per_token"] = row["admitted"] / max(1, tokens)
                read = row["misses_per_token"] * expert_bytes
                results.append(row | {"drive_ceiling_tok_s": args.drive_gb_s * 1e9 / read if read else None})
                advance(1)
    by_policy = {policy: [row for row in results if row["policy"] == policy][: len(budgets)] for policy in policies}

    if args.plot:
        scale, unit = (expert_bytes / 2**30, "slots, GiB") if expert_bytes else (100 / experts, "experts in memory, %")
        series = {
            name: [(row["slots"] * scale, 100 * row["hit_rate"]) for row in rows] for name, rows in by_policy.items()
        }
        display.plot(args.plot, series, unit, "decode hit rate, %", args.trace.name)

    def cell(row: dict) -> str:
        ceiling = f" ({row['drive_ceiling_tok_s']:.0f})" if row["drive_ceiling_tok_s"] else ""
        return f"{row['hit_rate']:.1%}{ceiling}" + (f", {row['admitted_per_token']:.1f}" if args.cpu_share else "")

    text = f"Decode hit rate over {tokens} tokens"
    text += f" (and the tok/s that a drive of {args.drive_gb_s} GB/s allows)" if expert_bytes else ""
    text += ", and admissions a token\n" if args.cpu_share else "\n"
    header = ["slots", *(f"{row['slots']} ({row['slots'] / experts:.0%})" for row in by_policy[policies[0]])]
    text += display.table(header, ([name, *map(cell, rows)] for name, rows in by_policy.items()))
    if summary["predictors"]:
        scores = ((p["predictor"], f"{p['recall']:.1%}", f"{p['waste']:.1%}") for p in summary["predictors"])
        text += "\n\n" + display.table(("predictor", "recall", "waste"), scores)
    return Result(summary | {"results": results}, text)
