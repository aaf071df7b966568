import argparse
import statistics
from itertools import product
from pathlib import Path
from typing import Any

from pymoe import display, hub, native
from pymoe.bench import drive, experts, model
from pymoe.commands import MODEL_HELP, SLOTS_HELP, Result, add_device, add_json_flag, number
from pymoe.display import size, spread, table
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


def plot_speed(path: Path, runs: dict[str, list[dict[str, Any]]], title: str) -> None:
    series: dict[str, list[tuple[float, float]]] = {}
    for name, rounds in runs.items():
        memory, rate = (statistics.median(each[key] for each in rounds) for key in ("peak_bytes", "decode_tok_s"))
        series.setdefault(name.partition("@")[0], []).append((memory / 2**30, rate))
    display.plot(path, series, "peak RSS, GiB", "decode tok/s", title)


def bench_model(args: argparse.Namespace, facts: dict[str, Any]) -> Result:
    if 0 < facts["replay_tokens"] <= args.prompt + args.decode:
        raise InputError(f"this model replays {facts['replay_tokens']} tokens: lower --prompt or --decode")
    device = native.find_device(args.device) if args.device else native.default_device()
    work = model.Workload(facts, device, args.threads or native.default_threads(), args.prompt, args.decode)
    chosen = choose_contenders(args, work)
    runs: dict[str, list[dict[str, Any]]] = {name: [] for name in chosen}
    drive_rates = []
    with display.progress("benchmarking", args.rounds * len(chosen)) as advance:
        for turn in range(args.rounds):
            drive_rates.append(drive.measure(Path(facts["shards"][-1]), seconds=1)["bytes_per_s"])
            for name in list(chosen)[:: -1 if turn % 2 else 1]:
                runs[name].append(model.run_once(work, chosen[name], args.warm_up))
                advance(1)

    if args.plot:
        plot_speed(args.plot, runs, f"{Path(facts['shards'][0]).name} on {device}")
    first, ours = next(iter(runs.items()))
    limit = model.limits(work, ours, statistics.median(drive_rates))
    results, rows = [], []
    for name, theirs in runs.items():
        ratios = {
            phase: [a[f"{phase}_tok_s"] / b[f"{phase}_tok_s"] for a, b in zip(ours, theirs, strict=True)]
            for phase in ("decode", "prompt")
        }
        same = all(each["tokens"] == ours[0]["tokens"] for each in theirs)
        kept = [{key: value for key, value in each.items() if key != "tokens"} for each in theirs]
        results.append({"contender": name, "ratios": ratios, "same_tokens": same, "runs": kept})
        rates = (
            text
            for phase in ratios
            for text in (spread([each[f"{phase}_tok_s"] for each in theirs], ".1f"), spread(ratios[phase]))
        )
        sizes = (
            size(statistics.median(each[key] for each in theirs))
            for key in ("load_bytes", "decode_bytes_per_token", "peak_bytes")
        )
        rows.append((name, *rates, *sizes, "yes" if same else "no"))
    header = (
        "",
        "decode tok/s",
        f"{first} / it",
        "prompt tok/s",
        f"{first} / it",
        "read to load",
        "read a token",
        "peak RSS",
        "same tokens",
    )
    ceilings = ", ".join(
        f"{limit[key]:.1f} tok/s in {phase}" for phase in ("decode", "prompt") if limit[key := f"{phase}_tok_s"]
    )
    footer = f"Medians of {args.rounds} rounds on {device}, with ranges. "
    footer += f"The drive gave {spread([rate / 1e9 for rate in drive_rates])} GB/s"
    return Result(
        {"device": device, "results": results, "limit": limit},
        f"{table(header, rows)}\n\n{footer}" + (f", which would allow {ceilings}." if ceilings else "."),
    )


def run(args: argparse.Namespace) -> Result:
    if not (args.model or args.path):
        raise InputError("name a model")
    facts = hub.inspect(hub.resolve(args.model or args.path))
    if not facts["layers"] and args.kind != "drive":
        raise InputError(f"{facts['shards'][0]} has no routed experts")
    return {"model": bench_model, "drive": bench_drive, "experts": bench_experts}[args.kind](args, facts)
