import argparse
from pathlib import Path
from typing import Any

from pymoe.commands import Result, number
from pymoe.errors import InputError
from pymoe.native import libllama
from pymoe.native.traces import Trace
from pymoe.terminal import display

DETAILS = """
`policy` simulates the cache of experts, and needs no model. For each policy and number of slots it prints the hit rate,
and the ceiling that the drive then puts on tok/s. It also prints the recall and the waste of each predictor in the
trace. Prompt tokens only warm the cache. See docs/dev/lab.md#comparing-eviction-policies.

The policies are:

- `default`, or `forecast`: the policy that pymoe runs with.
- `lru`, `lfu`, `slru`: one cache for each layer.
- `g-lru`, `g-lfu`, `arc`, `lru2`, `w-tinylfu`: one cache that all layers share. `g-lfu` halves its counts every 64
  tokens.
- `opt`: Belady's bound on the shared cache. It needs to know the future, so only the simulator has it.

With `--cpu-share` above 0, an expert that is not in a slot is computed from RAM. It gets a slot only if the policy
expects it to outlive the expert that it evicts. Each cell then ends with the number of such admissions for each decoded
token.

The JSON has `results`, each with `policy`, `slots` and `hit_rate`. With `--cpu-share`, `admitted_per_token` is that
last figure, and `admitted` is the total.
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = DETAILS
    parser.add_argument("trace", type=Path, help="a trace, such as one that pymoe trace wrote")
    parser.add_argument(
        "--slots",
        nargs="+",
        action="extend",
        metavar="N",
        help="counts over all layers, shares or sizes; default: 1/8, 1/4, 1/2 and 3/4 of the experts",
    )
    parser.add_argument(
        "--policy", nargs="+", action="extend", metavar="NAME", help="the policies to compare; default: all"
    )
    parser.add_argument(
        "--warm",
        type=number(0),
        default=0,
        metavar="N",
        help="how many of the first decoded tokens only warm the cache",
    )
    parser.add_argument(
        "--mtp",
        type=number(0, 64),
        default=0,
        metavar="N",
        help="simulate speculative decoding, with N drafted tokens in each step",
    )
    parser.add_argument(
        "--accepted", type=number(1, 65, float), help="how many tokens such a step yields; default: 55%% of its N + 1"
    )
    parser.add_argument(
        "--cpu-share",
        type=number(0, 1, float),
        default=0,
        metavar="R",
        help="above 0, let the CPU compute missing experts, as with ONEBIT_MOE_CPU_SHARE",
    )
    parser.add_argument(
        "--drive-gb-s",
        type=number(0.001, 1000, float),
        default=3.7,
        metavar="RATE",
        help="the drive's speed in GB/s, for the ceilings",
    )
    parser.add_argument(
        "--expert-size", metavar="SIZE", help="the size of one expert, for the ceilings; default: what the trace says"
    )
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw hit rate against memory, as .svg or .png")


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
