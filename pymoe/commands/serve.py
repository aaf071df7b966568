import argparse
import json
import os
import shlex
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from pymoe import backends, budget, hub, native, network, programs, redact, server_flags, stream
from pymoe.arguments import two_models
from pymoe.commands import MODEL_HELP, SLOTS_HELP, Result
from pymoe.display import printable, size
from pymoe.errors import Error, InputError
from pymoe.folders import prompts_folder
from pymoe.server_flags import given
from pymoe.server_flags import given_number as given_number

ALIASES = {"-m": "--model", "-hf": "--model", "-hfr": "--model", "--hf-repo": "--model", "-hff": "--hf-file"}
OWN_FLAGS = (
    *ALIASES,
    *("--model", "--hf-file", "--prompt-store"),
    *("--moe-slots", "--moe-subst", "--moe-prefetch", "--moe-ram", "--moe-mirror"),
)
OWN_SWITCHES = ("-h", "--help", "--json", "--dry-run", "serve")
ROUTER_FLAGS = {"MODELS_DIR": "--models-dir", "MODELS_PRESET": "--models-preset", "MODELS_MAX": "--models-max"}
WORTH_A_HINT, WORTH_MENTIONING = 1.1, 1.02


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-m", "--model", help=f"{MODEL_HELP}; -hf means the same")
    parser.add_argument("--hf-file", metavar="NAME", help="a file of that repository, in place of a quant")
    parser.add_argument("--moe-slots", metavar="N", help=f"{SLOTS_HELP} (the default)")
    add_settings(parser)
    parser.add_argument("--dry-run", action="store_true", help="print the decision and the command, and stop")
    parser.epilog = "Every other flag goes to llama-server."


def add_settings(parser: argparse.ArgumentParser) -> None:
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
    parser.add_argument(
        "--prompt-store",
        metavar="SIZE",
        help="the most to keep of conversations on the drive, or 0; default: a tenth of its free space, up to 32G",
    )


def settings_of(args: argparse.Namespace, **others: Any) -> stream.Stream:
    flags = {"subst": args.moe_subst, "prefetch": args.moe_prefetch, "ram": args.moe_ram, "mirrors": args.moe_mirror}
    return budget.with_prompt_store(stream.from_environment(**flags, prompt_store=args.prompt_store, **others))


def parse(parser: argparse.ArgumentParser, argv: Sequence[str]) -> argparse.Namespace:
    """By hand, because argparse would read llama-server's -mg or -md as our -m."""
    own, passed, words = [], [], iter(argv)
    for word in words:
        flag, equals, value = word.partition("=")
        flag = flag.replace("_", "-") if flag.startswith("--") else flag  # as llama-server reads it
        if redact.FLAG.fullmatch(flag):  # llama-server would refuse the form with =, and quote it
            passed += [flag, *([value] if equals else islice(words, 1))]
        elif flag in OWN_FLAGS:
            own.append(f"{ALIASES.get(flag, flag)}={value if equals else next(words, '')}")
        elif word in OWN_SWITCHES and word not in own:
            own.append(word)
        elif word != "--":
            passed.append(word)
    return parser.parse_args(own, argparse.Namespace(passed=passed))


def model_flags(args: argparse.Namespace) -> list[str]:
    """Downloads the model if need be. A router has none."""
    if args.model is None:
        if all(given(args.passed, variable, flag) is None for variable, flag in ROUTER_FLAGS.items()):
            raise InputError(f"serve needs -m MODEL, or for router mode one of {', '.join(ROUTER_FLAGS.values())}")
        return []
    if other := given(args.passed, "DOCKER_REPO", "-dr", "--docker-repo"):
        raise InputError(two_models(args.model, other))
    if args.hf_file and not hub.parse(args.model):
        print(f"pymoe: --hf-file is ignored, because {printable(args.model)} is no repository", file=sys.stderr)
    for flag in ("--models-dir", "--models-preset"):
        if flag in (word.replace("_", "-") for word in args.passed):
            print(f"pymoe: {flag} is ignored beside -m: leave -m out for router mode", file=sys.stderr)
    fetched = hub.fetch(args.model, args.hf_file)
    if given_number(args.passed, "CTX_SIZE", "-c", "--ctx-size") == 0:
        budget.require_own_context(fetched.path)
    unnamed = hub.parse(args.model) and given(args.passed, "ALIAS", "-a", "--alias") is None
    alias = ["--alias", args.model] if unnamed else []
    return ["-m", str(fetched.path), *server_flags.sidecars(fetched, args.passed), *alias]


def describe(plan: budget.Plan, settings: stream.Stream, automatic: bool) -> str:
    held = f"{plan.slots} of {plan.experts} experts in slots ({size(plan.memory.slots)})"
    return (
        f"{'resident' if plan.resident and automatic else held} on {'the machines' if plan.split else plan.device}; "
        f"context {plan.context} tokens for one request, prompt batches of {plan.pass_tokens} in steps of {plan.batch}"
        + (f", RAM tier {settings.ram}" if settings.ram else "")
    )


def require_room(plan: budget.Plan, automatic: bool) -> None:
    """Slots that the user has sized may take from the margins that a plan leaves."""
    for pool in plan.pools if plan.experts and not plan.fits else ():
        needed = pool.used_bytes if automatic else pool.slot_bytes
        if needed > pool.room_bytes or (automatic and pool.expert_bytes):
            advice = "--ctx-size, --ubatch-size or --cache-ram" if automatic else "--moe-slots"
            raise Error(
                f"there is no memory left for experts: {pool.device} has {size(max(0, pool.room_bytes))} to use, and "
                f"these settings take {size(needed)} of it. Lower {advice}, or use a smaller quant"
            )


def kv_hint(plan: budget.Plan, flags: list[str], variables: Mapping[str, str]) -> list[str]:
    if plan.resident or plan.memory.kv / 2 < (WORTH_A_HINT - 1) * plan.memory.slots:
        return []
    try:
        slots = budget.ask([*flags, "-ctk", "q8_0", "-ctv", "q8_0"], variables)["slots"]
    except InputError:  # not every model's heads can be quantized
        return []
    hint = f"-ctk q8_0 -ctv q8_0 would leave room for {slots} experts, at some cost in accuracy"
    return [hint] if slots >= WORTH_A_HINT * plan.slots else []


def context_hint(plan: budget.Plan) -> list[str]:
    cost = f"with this context a conversation takes {plan.context_cost:.2f} times as long as with -c 32768"
    return [cost] if plan.context_cost >= WORTH_MENTIONING else []


def address_lines(server: Mapping[str, Any]) -> list[str]:
    def address(host: str) -> str:
        name, scheme = f"[{host}]" if ":" in host else host, "https" if server["https"] else "http"
        return host if host.endswith(".sock") else f"{scheme}://{name}:{server['port']}{server['prefix']}"

    hosts = server["hosts"].split(",")
    lines = [f"serving at {' and '.join(map(address, hosts))}"]
    if not all(map(network.is_local, hosts)) and not server["has_key"]:
        lines.append("warning: anyone who can reach that address can use the server. Set a key with --api-key KEY")
    return lines


def store_lines(settings: stream.Stream) -> list[str]:
    most = native.parse_size(settings.variables()["ONEBIT_MOE_PROMPT_STORE"].strip() or "0")
    kept = f"conversations are kept on the drive, unencrypted: up to {size(most)} in {printable(prompts_folder())}"
    return [f"{kept}. --prompt-store 0 turns that off"] if most else []


def run(args: argparse.Namespace) -> Result:
    settings = settings_of(args, slots=args.moe_slots)
    sizes = server_flags.sizes(args.passed)
    server_flags.require_backends(args.passed, settings.device)
    passed, token = server_flags.take_token(args.passed)
    if token is not None:
        os.environ["HF_TOKEN"] = token
    flags = [*model_flags(args), "--metrics"]
    rest = [*(["--host", "127.0.0.1"] if given(args.passed, "HOST", "--host") is None else []), *passed]
    automatic = native.call("check_variables", native.variable_list(settings.variables()))["auto"]
    if args.model is not None and given(rest, "RPC", "--rpc"):
        os.environ.update(network.drive_variable(Path(flags[1]), settings))
    answer = budget.ask_measured(flags + rest, settings.variables())

    data: dict[str, Any]
    if args.model is None:
        # Each model is planned as it is loaded, and would find the memory taken by another.
        flags += ["--models-max", "1"] if automatic and given(rest, "MODELS_MAX", "--models-max") is None else []
        data, lines, variables = {}, ["router mode"], settings.variables() | {"PYMOE_PLAN": "choose"}
    else:
        data = plan = budget.Plan.of(answer)
        require_room(plan, automatic)
        chosen = {"-c": plan.total_context, "-ub": plan.batch, "-b": plan.pass_tokens}
        flags += [word for flag, value in chosen.items() if sizes[flag] is None for word in (flag, str(value))]
        hints = kv_hint(plan, flags + rest, settings.variables()) if automatic and answer["server"]["plain_kv"] else []
        if settings.ram is None and plan.tier_bytes:
            settings = replace(settings, ram=f"{plan.tier_bytes >> 20}M")
        lines = [
            describe(plan, settings, automatic),
            *([plan.split] if plan.split else []),
            *context_hint(plan),
            *hints,
        ]
        variables = settings.variables()

    lines += backends.hints(native.cuda_devices)
    flags += rest
    shown = redact.words(flags)
    lines.append(shlex.join([*(f"{name}={value}" for name, value in variables.items()), "llama-server", *shown]))
    text = "\n".join(f"pymoe: {line}" for line in lines + store_lines(settings) + address_lines(answer["server"]))
    result = Result(data | {"variables": variables, "arguments": shown}, text)
    if args.dry_run:
        return result
    if args.json:
        print(json.dumps(result.data), flush=True)
    print(result.text, file=sys.stderr, flush=True)
    programs.become("llama-server", flags, os.environ | variables)
