import argparse
import tempfile
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from pymoe import backends, budget, drives, estimate, hub, limits, native, stream
from pymoe.clusters import Cluster, add_machines, describe
from pymoe.commands import MODEL_HELP, Result, add_device, number
from pymoe.display import progress, size, table
from pymoe.errors import InputError
from pymoe.folders import cache_folder
from pymoe.traces import Trace


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("models", nargs="+", metavar="MODEL", help=f"{MODEL_HELP}; a bare repo plans every quant")
    parser.add_argument(
        "--memory", metavar="SIZE", help="the RAM to use in all; default: what is available, less room for the desktop"
    )
    parser.add_argument(
        "--machine",
        metavar="NAME|FILE",
        action="append",
        help="plan for another machine: strix-halo-128, nvidia-12-32, amd-16-32, laptop-16, ... or a doctor's report; "
        "repeat it for a server and its workers",
    )
    parser.add_argument("--trace", type=Path, metavar="FILE", help="the model's own routes, for a narrower range")
    parser.add_argument(
        "-c", "--ctx-size", type=number(1, limits.MOST_CONTEXT), help="default: what serve would choose"
    )
    parser.add_argument("-ub", "--ubatch-size", type=number(1), help="default: what serve would choose")
    parser.add_argument("--cache-ram", type=number(0), metavar="MIB", help="the server's prompt cache")
    add_device(parser)


@cache
def drive_rate(path: Path | None) -> float:
    """Of a local model's file, or of the drive that downloads go to."""
    if path and path.stat().st_size > 1 << 20:
        return drives.measure(path)["bytes_per_s"]
    with drives.probe_file(cache_folder()) as probe:
        return drives.measure(probe)["bytes_per_s"]


@dataclass(frozen=True, eq=False)
class Forecast(budget.Plan):
    """A plan, with the speed to expect of it."""

    model: str
    file_bytes: int
    drive_bytes_per_s: float
    decode_tok_s: list[float]  # a low and a high
    prompt_tok_s: list[float]


def row(plan: Forecast) -> list[object]:
    held, rates = "does not fit", ["-", "-"]
    if plan.fits:
        held = "resident" if plan.resident else f"{plan.slots} ({plan.slots / plan.experts:.0%})"
        held += f" on {plan.device}" + (f", {size(plan.tier_bytes)} tier" if plan.tier_bytes else "")
        rates = [f"{low:.1f}-{high:.1f}" for low, high in (plan.decode_tok_s, plan.prompt_tok_s)]
    return [plan.model, size(plan.file_bytes), held, size(plan.memory_bytes), plan.context, plan.pass_tokens, *rates]


def run(args: argparse.Namespace) -> Result:
    memory = native.parse_size(args.memory) if args.memory else 0
    if args.memory and not memory:
        raise InputError("--memory must be more than 0")
    trace = Trace(args.trace) if args.trace else None
    server = budget.Server(args.ctx_size, args.ubatch_size, args.cache_ram, args.device)
    plans: list[Forecast] = []
    clusters: list[Cluster] = []
    settings = budget.with_prompt_store(stream.from_environment(slots="auto", machine=args.machine and args.machine[0]))
    other = native.call("machine", settings.machine) if settings.machine else None
    backends.require_devices([] if other else [settings.device])
    threads = 0 if other else args.threads or native.default_threads()
    with tempfile.TemporaryDirectory() as scratch, progress("planning", len(args.models)) as advance:
        for model in args.models:
            for name, path in hub.headers(model, Path(scratch), every_quant=True):
                facts = hub.inspect_moe(path)
                plan = budget.choose(path, server, settings, memory)
                local = None if hub.parse(model) else Path(facts.shards[-1])
                rate = other["drive_rate"] if other else drive_rate(local)
                speeds = estimate.speeds(facts, plan, rate, threads, trace)
                plans.append(
                    Forecast(
                        **plan,
                        model=name,
                        file_bytes=facts.weight_bytes,
                        drive_bytes_per_s=rate,
                        decode_tok_s=speeds["decode_tok_s"],
                        prompt_tok_s=speeds["prompt_tok_s"],
                    )
                )
                if len(args.machine or ()) > 1:
                    each = [budget.choose(path, server, replace(settings, machine=m), memory) for m in args.machine]
                    clusters += add_machines(name, facts, args.machine, each, trace)
            advance(1)

    assumptions = [
        f"{size(plans[0].budget_bytes)} of RAM may be used, with the context and the prompt cache full",
        f"the drive reads {plans[0].drive_bytes_per_s / 1e9:.1f} GB/s, "
        f"and {plans[0].device} computes "
        + (f"at the rates that {settings.machine} states" if other else "as it did just now on blank weights"),
        f"hit rates are those of {args.trace}"
        if trace
        else "hit rates lie between the best and the worst model measured; --trace narrows this",
        "the context is short: attention slows a long one down",
    ]
    if clusters:
        assumptions.append(f"a token takes {1000 * estimate.HOP_S:g} ms to change machines")
    header = ("model", "file", "slots", "memory", "context", "batch", "decode tok/s", "prompt tok/s")
    return Result(
        {"plans": plans, "clusters": clusters, "assumptions": assumptions},
        table(header, map(row, plans)) + describe(clusters) + "\n\nAssuming that\n- " + "\n- ".join(assumptions),
    )
