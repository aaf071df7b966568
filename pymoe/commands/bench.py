import argparse
import json
import sys
from contextlib import nullcontext
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

from pymoe.commands import MODEL_HELP, SLOTS_HELP, Result, add_device, add_json_flag, number
from pymoe.errors import InputError
from pymoe.lab.bench import bus, crowd, crowd_report, drive, report
from pymoe.lab.bench.lineup import Contender, Lineup
from pymoe.lab.bench.race import Race
from pymoe.lab.bench.workload import Workload, check_replay
from pymoe.models import lookup
from pymoe.native import libllama
from pymoe.native.facts import Facts
from pymoe.planning import expert_timing
from pymoe.system.files import drafting
from pymoe.terminal import display
from pymoe.terminal.arguments import Parser, two_models
from pymoe.terminal.display import printable, table

AGENT_PROMPT, AGENT_TURN, AGENT_TURNS, AGENT_BATCH = 8192, 200, 3, 4096
DECODE = 128
CONVERSATION = {"prompt": 28000, "decode": 96, "turn": 400, "turns": 3, "batch": 2048}
CONVERSATION_RECALL = 0.75
CROWD = {"prompt": 8192, "decode": 200, "batch": 512}


class PassingParser(Parser):
    """Keeps what follows `--` as `passed`, if this parser has such a default."""

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        passes = "--" in args and self.get_default("passed") is not None
        end = args.index("--") if passes else len(args)
        parsed, unknown = super().parse_known_args(args[:end], namespace)
        parsed.passed = args[end + 1 :]
        return parsed, unknown


def add_model_arguments(whole: argparse.ArgumentParser) -> None:
    whole.add_argument("--moe-slots", "--slots", default="auto", help=SLOTS_HELP)
    whole.add_argument("--memory", metavar="SIZE", help="leave only this much to contenders that read as they go")
    whole.add_argument("--map-memory", metavar="SIZE", help="leave this much to the memory map instead")
    whole.add_argument(
        "--vram", metavar="SIZE[,SIZE]", help="leave only this much of the card to contenders that are not resident"
    )
    whole.add_argument(
        "--bus-divisor",
        type=number(1, bus.MOST_DIVISOR),
        default=1,
        metavar="N",
        help="make every contender's bus N times narrower, on CUDA: from PCIe 5 x16, 2 is PCIe 4 x16 and 4 is x8",
    )
    whole.add_argument(
        "--contenders",
        nargs="+",
        metavar="NAME",
        help="each KIND[@SLOTS][:SETTING=VALUE...]; the first is the ratios' numerator; see docs/benchmark.md",
    )
    whole.add_argument("--drive", metavar="RATE[,RATE]", help="pace reads like NVMe drives of so many GB/s")
    whole.add_argument("--mirror", action="append", metavar="PATH", help="a copy on another drive; repeatable")
    whole.add_argument(
        "--recall",
        type=number(0, 1, float),
        metavar="R",
        help=f"how many of a replay's guesses are right; default: {CONVERSATION_RECALL} for a conversation",
    )
    whole.add_argument(
        "--workload",
        choices=("single", "agent", "conversation", "crowd"),
        default="single",
        help="one answer; answers with tools' results between them; those from a cold start, as a client sees them; "
        "or several clients at once",
    )
    for name, least, meaning in (
        ("prompt", 1, f"tokens; default: 256, {AGENT_PROMPT} for an agent"),
        ("decode", 2, f"tokens of each answer; default: {DECODE}"),
        ("turn", 1, f"tokens of a follow-up; default: {AGENT_TURN} for an agent"),
        ("turns", 2, f"answers; default: {AGENT_TURNS} for an agent"),
        ("batch", 1, f"tokens, for all but serve; default: the prompt, to {AGENT_BATCH} for an agent"),
    ):
        meaning += f", {CONVERSATION[name]} for a conversation"
        meaning += f", {CROWD[name]} for a crowd" if name in CROWD else ""
        whole.add_argument(f"--{name}", type=number(least), help=meaning)
    whole.add_argument("--rounds", type=number(1), default=5)
    whole.add_argument(
        "--keep-loaded", action="store_true", help="start each server once, and use new tokens each round"
    )
    whole.add_argument(
        "--warm-up",
        action="store_true",
        help="an untimed round first: the same tokens, or others with --keep-loaded; "
        "for a conversation, a short one on a further server; for a crowd, the first contender's",
    )
    whole.add_argument("--plot", type=Path, metavar="FILE", help="decode speed against peak memory, as .svg or .png")
    whole.add_argument("--save", type=Path, metavar="FILE", help="write the JSON here after every round")
    add_device(whole)
    whole.set_defaults(passed=[])
    whole.epilog = "Flags after -- go to every contender's llama-server."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    kinds = parser.add_subparsers(required=True, dest="kind", parser_class=PassingParser)
    whole = kinds.add_parser("model", help="the whole model against its peers, interleaved")
    add_model_arguments(whole)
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


def bench_drive(args: argparse.Namespace, facts: Facts) -> Result:
    path = max(map(Path, facts.shards), key=lambda shard: shard.stat().st_size)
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


def bench_experts(args: argparse.Namespace, facts: Facts) -> Result:
    devices = [libllama.find_device(args.device)] if args.device else libllama.devices()
    results = [
        expert_timing.time_block(facts, device, args.threads or libllama.default_threads()) for device in devices
    ]
    rows = ((each["device"], f"{each['ms']:.3f}", f"{each['bytes_per_s'] / 1e9:.1f}") for each in results)
    return Result({"results": results}, table(("device", "ms for one token", "GB/s of weights"), rows))


def choose_workload(args: argparse.Namespace, facts: Facts) -> Workload:
    device = libllama.find_device(args.device) if args.device else libllama.default_device()
    threads = args.threads or libllama.default_threads()
    decode = args.decode or DECODE
    if args.workload == "conversation":
        if args.keep_loaded:
            raise InputError("a conversation starts cold in every round: drop --keep-loaded")
        sizes: dict[str, Any] = {name: getattr(args, name) or usual for name, usual in CONVERSATION.items()}
        work = Workload(facts, device, threads, cold=True, **sizes)
    elif args.workload == "agent":
        prompt, turn, turns = args.prompt or AGENT_PROMPT, args.turn or AGENT_TURN, args.turns or AGENT_TURNS
        batch = args.batch or min(max(512, prompt, turn + 1), AGENT_BATCH)
        work = Workload(facts, device, threads, prompt, decode, turn, turns, batch)
    elif args.turn or args.turns:
        raise InputError("--turn and --turns need --workload agent or conversation")
    elif args.workload == "crowd":
        if args.keep_loaded:
            raise InputError("a crowd needs new servers in every round: drop --keep-loaded")
        if args.plot:
            raise InputError("a crowd has no plot: drop --plot")
        sizes = {name: getattr(args, name) or usual for name, usual in CROWD.items()}
        work = Workload(facts, device, threads, crowd=True, **sizes)
        crowd.check_replay(work)
        return work
    else:
        work = Workload(facts, device, threads, args.prompt or 256, decode, batch=args.batch)
    check_replay(work, args.rounds + args.warm_up if args.keep_loaded else 1)
    return work


def line_up(args: argparse.Namespace, work: Workload) -> Lineup:
    memory, map_memory = (libllama.parse_size(text) if text else None for text in (args.memory, args.map_memory))
    vram, recall = getattr(args, "vram", None), getattr(args, "recall", None)
    if recall is None and work.cold and work.facts.replay_tokens:
        recall = CONVERSATION_RECALL
    given = {"pace": args.drive, "mirrors": args.mirror} | ({} if recall is None else {"recall": recall})
    return Lineup(work, args.moe_slots, memory, map_memory, args.passed, vram.split(",") if vram else (), **given)


def choose_contenders(args: argparse.Namespace, work: Workload) -> dict[str, Contender]:
    """Without the reasons for leaving any out."""
    return line_up(args, work).choose(args.contenders)[0]


def check_side_by_side(lineup: Lineup, chosen: dict[str, Contender]) -> None:
    if any(lineup.memories) or any(each.vram for each in chosen.values()):
        raise InputError("--keep-loaded cannot hold memory back for one server: drop --memory, --map-memory and --vram")
    if any(each.setting("slots").lower() == "auto" for each in chosen.values()):
        raise InputError(
            "--keep-loaded needs --slots, and serve@SLOTS: with auto, each server would take all the memory"
        )
    if lack := lineup.lack(list(chosen.values())):
        raise InputError(f"these contenders do not fit in {lack} together: name fewer, or drop --keep-loaded")


def save(path: Path, data: dict[str, Any]) -> None:
    with drafting(path) as draft:
        draft.write_text(json.dumps(data))


def bench_model(args: argparse.Namespace, facts: Facts) -> Result:
    lineup = line_up(args, replace(choose_workload(args, facts), bus_divisor=args.bus_divisor))
    chosen, left_out = lineup.choose(args.contenders)
    bus.require(lineup.work, chosen)
    if args.keep_loaded:
        check_side_by_side(lineup, chosen)
    if args.save:
        save(args.save, {})  # so that a wrong path fails now, and not after a round
    race = Race(lineup.work, chosen, args.warm_up, paced=bool(args.drive), memory=lineup.memories[0])
    race.choose_backends()
    reporter = crowd_report if race.work.crowd else report
    with (
        display.progress("benchmarking", args.rounds * len(chosen)) as advance,
        race.keeping_loaded() if args.keep_loaded else nullcontext(),
    ):
        for _ in range(args.rounds):
            for name in race.round():
                if race.work.long_rounds and name in race.runs:
                    print(printable(reporter.describe_run(name, race.runs[name][-1])), file=sys.stderr, flush=True)
                advance(1)
            data, text = reporter.summarize(race, left_out)
            if args.save:
                save(args.save, data)

    if args.plot:
        report.plot_speed(args.plot, race.runs, f"{Path(facts.shards[0]).name} on {race.work.device}")
    return Result(data, text, 1 if race.failed else 0)


def run(args: argparse.Namespace) -> Result:
    if not (args.model or args.path):
        raise InputError("name a model")
    if args.model and args.path and args.model != args.path:
        raise InputError(two_models(args.path, args.model))
    name = args.model or args.path
    facts = lookup.inspect(lookup.resolve(name)) if args.kind == "drive" else lookup.inspect_moe(name)
    return {"model": bench_model, "drive": bench_drive, "experts": bench_experts}[args.kind](args, facts)
