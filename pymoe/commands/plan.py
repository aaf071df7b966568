import argparse
import re
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import islice
from pathlib import Path

from pymoe.commands import MODEL_HELP, Result, add_device, number, serve
from pymoe.errors import InputError
from pymoe.models import lookup
from pymoe.native import backends, libllama, limits
from pymoe.native.traces import Trace
from pymoe.planning import budget, estimate, rates
from pymoe.planning.clusters import Cluster, add_machines, describe
from pymoe.serving import server_flags
from pymoe.serving.serve_lines import context_hint, draft_hint
from pymoe.system.folders import cache_folder
from pymoe.terminal.display import printable, progress, size, table

AGENT_CONTEXT = 65536
COMFORTABLE_TOK_S = 20
NO_MODEL = re.compile(r"(?i)mmproj|imatrix|^mtp-|-(?!00001)\d{5}-of-\d{5}\.gguf$")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "models", nargs="+", metavar="MODEL", help=f"{MODEL_HELP}; a bare repo or a folder plans every quant in it"
    )
    parser.add_argument(
        "--memory", metavar="SIZE", help="the RAM to use in all; default: what is available, less room for the desktop"
    )
    parser.add_argument(
        "--machine",
        metavar="NAME|FILE",
        action="append",
        help="plan for another machine: nvidia-V-R or amd-V-R with V GiB of VRAM and R of RAM, which may end in "
        "a bus such as -pcie4x8; strix-halo-128, laptop-16, ... or a doctor's report; "
        "repeat it for a server and its workers",
    )
    parser.add_argument(
        "--drive", metavar="RATE|FOLDER", help="GB/s, or a folder on the drive that will hold the model"
    )
    parser.add_argument("--trace", type=Path, metavar="FILE", help="the model's own routes, for a narrower range")
    parser.add_argument(
        "-c", "--ctx-size", type=number(1, limits.MOST_CONTEXT), help="default: what serve would choose"
    )
    parser.add_argument("-ub", "--ubatch-size", type=number(1), help="default: what serve would choose")
    parser.add_argument("--cache-ram", type=number(0), metavar="MIB", help="the server's prompt cache")
    add_device(parser)
    serve.add_settings(parser)
    parser.epilog = "After the models, every other flag counts as it would for serve."
    parser.set_defaults(passed=[], own_flags=tuple(parser._option_string_actions))


def parse(parser: argparse.ArgumentParser, argv: Sequence[str]) -> argparse.Namespace:
    """By hand, because argparse would read llama-server's -ctk as our -c, and its value as a model."""
    flags = parser.parse_args(["plan", "MODEL"]).own_flags
    own: list[str] = []
    passed: list[str] = []
    words, is_passing = iter(argv), False
    for word in words:
        if word.startswith("-") and not re.fullmatch(r"-[\d.]+", word):
            flag = word.partition("=")[0]
            abbreviates = word.startswith("-c") and word[2:].isdigit()
            is_passing = flag not in flags and word != "--" and not abbreviates
            if flag in flags and flag == word and flag not in ("-h", "--help", "--json"):
                own += [word, *islice(words, 1)]
                continue
        (passed if is_passing else own).append(word)
    args = parser.parse_args(own)
    args.passed = passed
    return args


@cache
def drive_rate(path: Path | None) -> float:
    """Of a local model's file, or of the drive that downloads go to."""
    return rates.measure_drive(path or cache_folder())["drive_rate"]


def given_pace(drive: str | None) -> float | None:
    """GB/s."""
    if drive is None or Path(drive).is_dir():
        return None if drive is None else max(0.001, drive_rate(Path(drive)) / 1e9)
    if not re.fullmatch(r"\d*\.?\d+", drive) or not 0.001 <= float(drive) <= 1000:
        raise InputError(f"--drive takes GB/s from 0.001 to 1000, such as 3.5, or a folder, and {drive!r} is neither")
    return float(drive)


def headers(model: str, scratch: Path) -> Iterator[tuple[str, Path]]:
    if not Path(model).is_dir():
        yield from lookup.headers(model, scratch, every_quant=True)
        return
    files = [path for path in sorted(Path(model).rglob("*.gguf")) if not NO_MODEL.search(path.name)]
    if not (found := [(str(path), path) for path in files if lookup.inspect(path).layers]):
        raise InputError(f"{model} holds no GGUF of a model with experts")
    yield from found


@dataclass(frozen=True, eq=False)
class Forecast(budget.Plan):
    """A plan, with the speed to expect of it."""

    model: str
    file_bytes: int
    drive_bytes_per_s: float
    decode_tok_s: list[float]  # a low and a high
    prompt_tok_s: list[float]
    conversation: dict[str, float] | None = field(default=None, kw_only=True)  # the likeliest: estimate.Conversation


def row(plan: Forecast) -> list[object]:
    if not plan.fits or not plan.conversation:
        return [plan.model, size(plan.file_bytes), "does not fit", *"------"]
    held = "resident" if plan.resident else f"{plan.slots} ({plan.slots / plan.experts:.0%})"
    held += f" on {plan.device}" + (f", {size(plan.tier_bytes)} tier" if plan.tier_bytes else "")
    vram = sum(pool.used_bytes for pool in plan.pools if not pool.shares_ram)
    likely = plan.conversation
    speeds = (
        (1 / likely["token_s"], plan.decode_tok_s),
        (likely["prompt_tokens"] / likely["prompt_s"], plan.prompt_tok_s),
    )
    return [
        *(plan.model, size(plan.file_bytes), held, size(vram) if vram else "-", size(plan.pools[0].used_bytes)),
        plan.context,
        *(
            f"{usual:.{usual < 100:d}f} ({low:.{low < 100:d}f}-{high:.{high < 100:d}f})"
            for usual, (low, high) in speeds
        ),
        f"{likely['conversation_s']:.0f} s",
    ]


def recommend(plans: Sequence[Forecast]) -> tuple[Forecast, str] | None:
    """Among several, with the reason."""
    fitting = [(plan, plan.conversation) for plan in plans if plan.fits and plan.conversation]
    if len(plans) < 2 or not fitting:
        return None
    context = min(AGENT_CONTEXT, max(plan.context for plan, _ in fitting))
    roomy = [(plan, likely) for plan, likely in fitting if plan.context >= context]
    if quick := [plan for plan, likely in roomy if 1 / likely["token_s"] >= COMFORTABLE_TOK_S]:
        return max(quick, key=lambda plan: plan.file_bytes), f"the largest that decodes {COMFORTABLE_TOK_S} tok/s"
    fastest, _ = min(roomy, key=lambda each: each[1]["conversation_s"])
    return fastest, f"the fastest, since none decodes {COMFORTABLE_TOK_S} tok/s"


def assumptions_of(args: argparse.Namespace, first: Forecast, machine: object) -> list[str]:
    tokens = first.conversation["prompt_tokens"] if first.conversation else 0
    return [
        f"{size(first.budget_bytes)} of RAM may be used, with the context and the prompt cache full",
        f"the drive reads {first.drive_bytes_per_s / 1e9:.1f} GB/s, and {first.device} computes "
        + (f"at the rates that {machine} states" if machine else f"at the rates in {rates.file()}, or nominal ones"),
        f"hit rates are those of {args.trace}"
        if args.trace
        else "the model routes as most do, and the ranges span the best and the worst measured; --trace narrows them",
        *(
            [f"a conversation starts cold, with {tokens:,.0f} tokens, three short answers and two turns"]
            if tokens
            else []
        ),
    ]


def run(args: argparse.Namespace) -> Result:
    memory = libllama.parse_size(args.memory) if args.memory else 0
    if args.memory and not memory:
        raise InputError("--memory must be more than 0")
    trace = Trace(args.trace) if args.trace else None
    server = budget.Server(args.ctx_size, args.ubatch_size, args.cache_ram, args.device)
    flags = [*(["-t", str(args.threads)] if args.threads else []), *args.passed]
    server_flags.sizes(flags)
    machine = args.machine and args.machine[0]
    settings = serve.settings_of(args, slots="auto", machine=machine, pace=given_pace(args.drive))
    if settings.machine:
        libllama.call("machine", settings.machine)
    backends.require_devices([] if settings.machine else [settings.device])
    plans: list[Forecast] = []
    clusters: list[Cluster] = []
    notes: list[str] = []
    with tempfile.TemporaryDirectory() as scratch, progress("planning", len(args.models)) as advance:
        for model in args.models:
            for name, path in headers(model, Path(scratch)):
                facts, own = lookup.inspect_moe(path), settings
                if path.is_relative_to(scratch) and not (settings.machine or settings.pace):
                    own = replace(settings, pace=drive_rate(None) / 1e9)  # only its headers are here
                plan = budget.choose(path, server, own, memory, flags, measured=True)
                about = {"model": name, "file_bytes": facts.weight_bytes, "drive_bytes_per_s": plan.drive_rate}
                plans.append(Forecast.of({**plan, **about, **estimate.forecast(facts, plan, plan.drive_rate, trace)}))
                hints = [*context_hint(plan), *(draft_hint(plan, flags) if facts.has_mtp_head else [])]
                notes += [f"{name}: {hint}" for hint in hints]
                if len(args.machine or ()) > 1:
                    each = [budget.choose(path, server, replace(own, machine=m), memory, flags) for m in args.machine]
                    clusters += add_machines(name, facts, args.machine, each, trace)
            advance(1)

    assumptions = assumptions_of(args, plans[0], settings.machine)
    if clusters:
        assumptions.append(f"a token takes {1000 * estimate.HOP_S:g} ms to change machines")
    best = recommend(plans)
    notes += [f"Recommended: {best[0].model}, {best[1]}."] if best else []
    header = ("model", "file", "slots", "VRAM", "RAM", "context", "decode tok/s", "prompt tok/s", "conversation")
    parts = [table(header, map(row, plans)) + describe(clusters), "\n".join(map(printable, notes))]
    parts.append("Assuming that\n- " + "\n- ".join(assumptions))
    return Result(
        {"plans": plans, "clusters": clusters, "assumptions": assumptions, "recommended": best and best[0].model},
        "\n\n".join(filter(None, parts)),
    )
