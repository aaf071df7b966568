import argparse
import json
import os
import shlex
import sys
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

from pymoe import budget, hub, limits, native, programs, stream
from pymoe.commands import SLOTS_HELP, Result, add_model
from pymoe.display import size
from pymoe.errors import InputError

OWN_FLAGS = ("-m", "--model", "--moe-slots", "--moe-subst", "--moe-prefetch", "--moe-ram", "--moe-mirror")
OWN_SWITCHES = ("-h", "--help", "--json", "--dry-run", "serve")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument("--moe-slots", metavar="N", help=f"{SLOTS_HELP} (the default)")
    parser.add_argument("--moe-subst", metavar="R", help="substitute missing experts; not exact")
    parser.add_argument("--moe-prefetch", metavar="N", help="layers to predict ahead, or auto")
    parser.add_argument("--moe-ram", metavar="SIZE", help="a RAM tier under a discrete GPU; default: the RAM left over")
    parser.add_argument(
        "--moe-mirror",
        metavar="PATH",
        action="append",
        type=os.path.expanduser,
        help="a copy of the model on another drive, or a folder that pymoe mirror filled; repeatable",
    )
    parser.add_argument("--dry-run", action="store_true", help="print the decision and the command, and stop")
    parser.epilog = "Every other flag goes to llama-server."


def parse(parser: argparse.ArgumentParser, argv: Sequence[str]) -> argparse.Namespace:
    """By hand, because argparse would read llama-server's -mg or -md as our -m."""
    own, passed, words = [], [], iter(argv)
    for word in words:
        if word in OWN_FLAGS:
            own.append(f"{'--model' if word == '-m' else word}={next(words, '')}")
        elif (word in OWN_SWITCHES and word not in own) or word.split("=")[0] in OWN_FLAGS:
            own.append(word)
        elif word != "--":
            passed.append(word)
    return parser.parse_args(own, argparse.Namespace(passed=passed))


def given(passed: list[str], variable: str, *flags: str) -> str | None:
    """What the user has told llama-server, by flag or by its own variable."""
    values = [value for word, value in pairwise(passed) if word.replace("_", "-") in flags]  # as upstream reads them
    return values[-1] if values else os.environ.get(f"LLAMA_ARG_{variable}")


def given_number(passed: list[str], variable: str, *flags: str) -> int | None:
    value = given(passed, variable, *flags)
    try:
        return None if value is None else int(value)
    except ValueError:
        raise InputError(f"{flags[-1]} takes a whole number, not {value!r}") from None


def check_batches(passed: list[str], context: int | None) -> None:
    """Sizes that a plan can be made for, but that llama-server aborts on. It starts by decoding two tokens."""
    if context:
        limits.require("the context (-c)", context, 2, limits.MOST_CONTEXT)
    sequences = given_number(passed, "N_PARALLEL", "-np", "--parallel")
    sequences = budget.UPSTREAM_PARALLEL if sequences is None or sequences < 0 else sequences
    limits.require("the number of sequences (-np)", sequences, 1, limits.MOST_SEQUENCES)
    if (batch := given_number(passed, "BATCH", "-b", "--batch-size")) is not None:
        limits.require("the batch (-b)", batch, 2, limits.MOST_BATCH)
        limits.require_token_each("the batch (-b)", batch, sequences)


def run(args: argparse.Namespace) -> Result:
    settings = stream.from_environment(
        slots=args.moe_slots,
        subst=args.moe_subst,
        prefetch=args.moe_prefetch,
        ram=args.moe_ram,
        mirrors=args.moe_mirror,
    )
    device = given(args.passed, "DEVICE", "-dev", "--device")
    server = budget.Server(
        given_number(args.passed, "CTX_SIZE", "-c", "--ctx-size"),
        given_number(args.passed, "UBATCH", "-ub", "--ubatch-size"),
        given_number(args.passed, "CACHE_RAM", "-cram", "--cache-ram"),
        "cpu" if device == "none" else None if device is None or "," in device else device,
        given_number(args.passed, "CTX_CHECKPOINTS", "-ctxcp", "--swa-checkpoints", "--ctx-checkpoints"),
        given(args.passed, "SPEC_DRAFT_MODEL", "-md", "--model-draft", "--spec-draft-model"),
    )
    check_batches(args.passed, server.context)
    path = hub.resolve(args.model)
    plan = budget.choose(path, server, settings)
    automatic = native.call("check_variables", native.variable_list(settings.variables()))["auto"]
    if automatic and settings.ram is None and plan.spare_ram_bytes >= 1 << 30:
        settings = replace(settings, ram=f"{plan.spare_ram_bytes >> 20}M")

    flags = ["-m", str(path), "--metrics"]
    flags += ["-c", str(plan.context)] if server.context is None else []
    flags += ["-ub", str(plan.batch)] if server.batch is None else []
    flags += ["-b", str(max(2048, plan.batch))] if given(args.passed, "BATCH", "-b", "--batch-size") is None else []
    flags += ["--host", "127.0.0.1"] if given(args.passed, "HOST", "--host") is None else []
    flags += (
        ["--alias", args.model]
        if hub.parse(args.model) and given(args.passed, "ALIAS", "-a", "--alias") is None
        else []
    )
    flags += args.passed

    experts = (
        "resident" if plan.resident else f"{plan.slots} of {plan.experts} experts in slots ({size(plan.memory.slots)})"
    )
    decision = (
        f"pymoe: {experts if automatic else f'{settings.slots} slots'} on {plan.device}; "
        f"context {plan.context} tokens, prompt batches of {plan.batch}"
        + (f", RAM tier {settings.ram}" if settings.ram else "")
    )
    command = shlex.join([*(f"{name}={value}" for name, value in settings.variables().items()), "llama-server", *flags])
    result = Result(plan | {"variables": settings.variables(), "arguments": flags}, f"{decision}\npymoe: {command}")
    if args.dry_run:
        return result
    if args.json:
        print(json.dumps(result.data), flush=True)
    print(result.text, file=sys.stderr, flush=True)
    programs.become("llama-server", flags, os.environ | settings.variables())
