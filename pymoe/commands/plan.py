import argparse
import re
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

from pymoe.commands import MODEL_HELP, Result, add_device, number, serve
from pymoe.errors import InputError
from pymoe.models import lookup
from pymoe.native import backends, libllama, limits
from pymoe.native.traces import Trace
from pymoe.planning import budget, estimate, rates
from pymoe.planning.clusters import Cluster, add_machines, describe
from pymoe.serving.invocation import Invocation
from pymoe.serving.lines import context_hint, draft_hint
from pymoe.system.folders import cache_folder
from pymoe.terminal.display import printable, progress, size, table

AGENT_CONTEXT = 65536
COMFORTABLE_TOK_S = 20
NO_MODEL = re.compile(r"(?i)mmproj|imatrix|^mtp-|-(?!00001)\d{5}-of-\d{5}\.gguf$")

DETAILS = """
`plan` reads only a model's headers. It shows what `serve` would choose, with the VRAM and the RAM that this takes. It
also estimates the speeds, and the time of a coding agent's conversation, and lists its assumptions. After the models,
every other flag counts as it would for `serve`.

    pymoe plan ~/models --machine nvidia-12-64 --drive 7 -ctk q8_0 -ctv q8_0

Among several quants, `plan` recommends the largest that decodes 20 tok/s with a context of 65,536. If none does, it
recommends the fastest.

Each speed is the likeliest figure and a range. Without `--trace`, the range spans the models whose use of experts was
measured.

This machine's speeds are measured once, and remembered. `--machine` plans for another machine, from nominal speeds. It
takes a file that `doctor --report` wrote, or one of these names. A named machine has 3 GiB in use by a desktop.

- `strix-halo-128`: 128 GiB and a 5 GB/s drive. The GPU may use half of the RAM, which is the default size of the GTT.
- `strix-halo-128-tuned`: the same, with a GTT of 120 GiB.
- `nvidia-V-R` or `amd-V-R`, such as `nvidia-12-32`: V GiB of VRAM (1 to 1,024), R GiB of RAM (4 to 16,384) and a 3.5
  GB/s drive. A card's speed is taken to grow with its memory. An NVIDIA card is taken to run CUDA, where the CPU
  computes some of the experts.
- The same with a bus, such as `nvidia-8-32-pcie4x8`: PCIe 3, 4 or 5, with 1 to 16 lanes. PCIe 4 x16 carries 26 GB/s. A
  name without a bus gets 20 GB/s.
- `laptop-16`: 16 GiB, no GPU and a 2.5 GB/s drive.

The JSON has `recommended`, which names a model, and `plans`. With several machines it has their estimates in
`clusters`. Each plan includes:

- `model`, `slots`, `resident`: the model, its slots, and whether it is loaded whole instead.
- `memory_bytes`, `pools`: the memory that it takes in all, and in RAM and on each GPU.
- `idle_bytes`: memory that holds experts until the context or a prompt needs it.
- `decode_tok_s`, `prompt_tok_s`: the low and the high end of each speed's range.
- `conversation`: the likeliest times of the agent's conversation.
- `context_cost`: how many times as long a conversation takes with this context as with one of 32,768.
- `drafted`, `draft_gain`: the best `--spec-draft-n-max` for a typical MTP head, and how many times as fast it would
  make the answers.
- `reread_layers`: the layers whose experts a long prompt reads again for every micro-batch. It is 0 if prompts take one
  pass.
"""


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
        help="plan for another machine: a name from the list below, or a file that doctor --report wrote; repeat"
        " it for a server and its workers",
    )
    parser.add_argument(
        "--drive", metavar="RATE|FOLDER", help="the drive's speed in GB/s, or a folder on the drive to measure"
    )
    parser.add_argument(
        "--trace",
        type=Path,
        metavar="FILE",
        help="a trace of this model from pymoe trace, which narrows the range of speeds",
    )
    parser.add_argument(
        "-c",
        "--ctx-size",
        type=number(1, limits.MOST_CONTEXT),
        metavar="N",
        help="the context, in tokens; default: what serve would choose",
    )
    parser.add_argument(
        "-ub",
        "--ubatch-size",
        type=number(1),
        metavar="N",
        help="the tokens in a micro-batch; default: what serve would choose",
    )
    parser.add_argument(
        "--cache-ram", type=number(0), metavar="MIB", help="the size of llama-server's prompt cache in RAM"
    )
    add_device(parser)
    serve.add_settings(parser)
    parser.epilog = DETAILS


def flags_of(args: argparse.Namespace) -> list[str]:
    """Those that `plan` shares with llama-server, as it takes them."""
    on_cpu = args.device and args.device.strip().lower() == "cpu"
    values = {
        "-c": args.ctx_size,
        "-ub": args.ubatch_size,
        "--cache-ram": args.cache_ram,
        "-dev": "none" if on_cpu else args.device and libllama.find_device(args.device),
        "-t": args.threads,
    }
    return [word for flag, value in values.items() if value is not None for word in (flag, str(value))]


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
    asked = Invocation.read(args, slots="auto", machine=args.machine and args.machine[0], pace=given_pace(args.drive))
    settings, flags = asked.settings, [*flags_of(args), *asked.passed]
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
                plan = budget.choose(path, flags, own, memory, measured=True)
                about = {"model": name, "file_bytes": facts.weight_bytes, "drive_bytes_per_s": plan.drive_rate}
                plans.append(Forecast.of({**plan, **about, **estimate.forecast(facts, plan, plan.drive_rate, trace)}))
                hints = [*context_hint(plan), *(draft_hint(plan, asked.options) if facts.has_mtp_head else [])]
                notes += [f"{name}: {hint}" for hint in hints]
                if len(args.machine or ()) > 1:
                    each = [budget.choose(path, flags, replace(own, machine=m), memory) for m in args.machine]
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
