import argparse
import statistics
from itertools import product
from pathlib import Path
from typing import Any

from pymoe import display, hub, native
from pymoe.bench import drive, experts, model, report
from pymoe.commands import MODEL_HELP, SLOTS_HELP, Result, add_device, add_json_flag, number
from pymoe.display import size, table
from pymoe.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    kinds = parser.add_subparsers(required=True, dest="kind")
    whole = kinds.add_parser("model", help="the whole model against its peers, interleaved")
    whole.add_argument("--moe-slots", "--slots", default="auto", help=SLOTS_HELP)
    whole.add_argument("--memory", metavar="SIZE", help="leave only this much to all but the resident contenders")
    whole.add_argument("--map-memory", metavar="SIZE", help="leave this much to the memory map instead")
    whole.add_argument(
        "--contenders", nargs="+", metavar="NAME", help="the first is the ratios' numerator; see docs/performance.md"
    )
    whole.add_argument("--prompt", type=number(1), default=256, help="tokens")
    whole.add_argument("--decode", type=number(2), default=128, help="tokens")
    whole.add_argument("--rounds", type=number(1), default=3)
    whole.add_argument("--warm-up", action="store_true", help="run the same tokens once before timing them")
    whole.add_argument("--plot", type=Path, metavar="FILE", help="decode speed against peak memory, as .svg or .png")
    add_device(whole)
    raw = kinds.add_parser("drive", help="read sizes and depths on the model's own file, beside fio if it is installed")
    raw.add_argument("--chunk-kb", nargs="+", type=number(4, 1 << 16), default=[64, 256, 1024])
    raw.add_argument("--depth", nargs="+", type=number(1, 256), default=[1, 4, 16, 64])
    raw.add_argument("--seconds", type=number(0.01, 600, float), default=0.5, help="for each measurement")
    block = kinds.add_parser("experts", help="one layer's expert block on each device")
    add_device(block)
    for kind in (whole, raw, block):
        kind.add_argument("path", nargs="?", metavar="MODEL", help=MODEL_HELP)
        kind.add_argument("-m", "--model", help="the same")
        add_json_flag(kind)


def bench_drive(args: argparse.Namespace, facts: dict[str, Any]) -> Result:
    path = max(map(Path, facts["shards"]), key=lambda shard: shard.stat().st_size)
    results: list[dict[str, Any]] = []
    rows = []
    with display.progress("reading", len(args.chunk_kb) * len(args.depth)) as advance:
        for chunk, depth in product(args.chunk_kb, args.depth):
            ours = [drive.measure(path, chunk, depth, engine, args.seconds) for engine in ("uring", "threads")]
            peer = drive.measure_with_fio(path, chunk, depth, args.seconds)
            results += [each | {"fio_bytes_per_s": peer} for each in ours]
            rows.append(
                (
                    chunk,
                    depth,
                    *(f"{each['bytes_per_s'] / 1e9:.2f}" for each in ours),
                    f"{peer / 1e9:.2f}" if peer else "-",
                )
            )
            advance(1)
    best = max(results, key=lambda each: each["bytes_per_s"])
    advice = "fastest: ONEBIT_MOE_CHUNK_KB={chunk_kb} ONEBIT_MOE_IO={depth} ONEBIT_MOE_ENGINE={engine}".format(**best)
    return Result(
        {"results": results, "best": best},
        f"{table(('KiB', 'depth', 'uring GB/s', 'threads GB/s', 'fio GB/s'), rows)}\n{advice}",
    )


def bench_experts(args: argparse.Namespace, facts: dict[str, Any]) -> Result:
    devices = [native.find_device(args.device)] if args.device else native.devices()
    results = [experts.time_block(facts, device, args.threads or native.default_threads()) for device in devices]
    rows = ((each["device"], f"{each['ms']:.3f}", f"{each['bytes_per_s'] / 1e9:.1f}") for each in results)
    return Result({"results": results}, table(("device", "ms for one token", "GB/s of weights"), rows))


def choose_contenders(args: argparse.Namespace, work: model.Workload) -> dict[str, model.Contender]:
    memory, map_memory = (native.parse_size(text) if text else None for text in (args.memory, args.map_memory))
    available, experts_bytes = native.call("host_memory")["available"], work.facts["expert_bytes"]
    room = available if work.device == "CPU" else native.device_memory(work.device)[0]
    slots = args.moe_slots
    slot_bytes = (
        min(experts_bytes, room * 3 // 4)
        if slots == "auto"
        else native.call("size_slots", work.facts["shards"][0], slots)["bytes"]
    )
    known = model.contenders(work, slots, memory, map_memory, slot_bytes)
    fits = (experts_bytes + work.facts["dense_bytes"]) * 1.1 < room
    resident = ["resident", *(["resident-repack"] if work.device == "CPU" else [])] if fits else []
    names = args.contenders or [
        "pymoe",
        *resident,
        "mmap",
        *(["moe-cache"] if "moe-cache" in known else []),
        "prior-art",
    ]
    for name in names:
        kind, _, budget = name.partition("@")  # pymoe@25% has its own slots, and no limit on memory
        if budget and kind in known:
            known[name] = model.contenders(work, budget, None, None, slot_bytes)[kind]
        if name not in known:
            raise InputError(f"there is no contender {name!r} on {work.device}: use {', '.join(known)}")
        if name.startswith("resident") and not fits:
            raise InputError(f"the model does not fit in {size(room)}, so it cannot run resident")
    return {name: known[name] for name in names}


def bench_model(args: argparse.Namespace, facts: dict[str, Any]) -> Result:
    if 0 < facts["replay_tokens"] <= args.prompt + args.decode:
        raise InputError(f"this model replays {facts['replay_tokens']} tokens: lower --prompt or --decode")
    device = native.find_device(args.device) if args.device else native.default_device()
    work = model.Workload(facts, device, args.threads or native.default_threads(), args.prompt, args.decode)
    chosen = choose_contenders(args, work)
    runs: report.Runs = {name: [] for name in chosen}
    drive_rates, fio_rates = [], []
    with display.progress("benchmarking", args.rounds * len(chosen)) as advance:
        for turn in range(args.rounds):
            drive_rates.append(drive.measure(Path(facts["shards"][-1]), seconds=1)["bytes_per_s"])
            fio_rates.append(drive.best_with_fio(Path(facts["shards"][-1])))
            for name in list(chosen)[:: -1 if turn % 2 else 1]:
                runs[name].append(model.run_once(work, chosen[name], args.warm_up))
                advance(1)

    if args.plot:
        report.plot_speed(args.plot, runs, f"{Path(facts['shards'][0]).name} on {device}")
    ours = next(iter(runs.values()))
    results = report.compare(runs)
    limit = model.limits(work, ours, statistics.median(drive_rates))
    against_fio = report.against_fio(ours, fio_rates)
    return Result(
        {"device": device, "results": results, "limit": limit, "read_rate_against_fio": against_fio},
        f"{report.tabulate(results)}\n\nMedians of {args.rounds} rounds on {device}, with ranges. "
        + report.describe_drive(drive_rates, limit, against_fio),
    )


def run(args: argparse.Namespace) -> Result:
    if not (args.model or args.path):
        raise InputError("name a model")
    name = args.model or args.path
    facts = hub.inspect(hub.resolve(name)) if args.kind == "drive" else hub.inspect_moe(name)
    return {"model": bench_model, "drive": bench_drive, "experts": bench_experts}[args.kind](args, facts)
