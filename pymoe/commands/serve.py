import argparse
import json
import os
import sys
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice, pairwise
from pathlib import Path
from typing import Any

from pymoe import programs, system
from pymoe.api import stream
from pymoe.commands import MODEL_HELP, SLOTS_HELP, Result
from pymoe.errors import Error, InputError
from pymoe.models import lookup, model_ids
from pymoe.native import backends, libllama
from pymoe.planning import budget
from pymoe.serving import config_file, network, server_flags
from pymoe.serving.serve_lines import WORTH_A_HINT as WORTH_A_HINT
from pymoe.serving.serve_lines import WORTH_MENTIONING as WORTH_MENTIONING
from pymoe.serving.serve_lines import address_lines as address_lines
from pymoe.serving.serve_lines import context_hint as context_hint
from pymoe.serving.serve_lines import describe as describe
from pymoe.serving.serve_lines import draft_hint, router_lines, store_lines
from pymoe.serving.serve_lines import kv_hint as kv_hint
from pymoe.serving.server_flags import given
from pymoe.serving.server_flags import given_number as given_number
from pymoe.terminal import redact
from pymoe.terminal.arguments import two_models
from pymoe.terminal.display import printable, size

ALIASES = {"-m": "--model", "-hf": "--model", "-hfr": "--model", "--hf-repo": "--model", "-hff": "--hf-file"}
OWN_FLAGS = (
    *ALIASES,
    *("--model", "--hf-file", "--prompt-store"),
    *("--moe-slots", "--moe-subst", "--moe-prefetch", "--moe-ram", "--moe-mirror"),
)
OWN_SWITCHES = ("-h", "--help", "--json", "--dry-run", "serve")
ROUTER_FLAGS = {"MODELS_DIR": "--models-dir", "MODELS_PRESET": "--models-preset", "MODELS_MAX": "--models-max"}
LONGEST_LISTED = 255  # of a folder's path, for GCC's library on Windows
# By the field of a Stream. llama-server takes them too, as do its presets and config.ini.
SETTING_FLAGS = {
    "slots": "--moe-slots",
    "ram": "--moe-ram",
    "subst": "--moe-subst",
    "prefetch": "--moe-prefetch",
    "mirrors": "--moe-mirror",
    "prompt_store": "--prompt-store",
}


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


def flagged_settings(args: argparse.Namespace) -> dict[str, Any]:
    values = {field: getattr(args, flag[2:].replace("-", "_"), None) for field, flag in SETTING_FLAGS.items()}
    return {field: value for field, value in values.items() if value is not None}


def settings_of(args: argparse.Namespace, **others: Any) -> stream.Stream:
    """From the flags, else the variables, else config.ini."""
    in_file = dict(pairwise(config_file.words()))
    configured = {field: in_file[flag] for field, flag in SETTING_FLAGS.items() if in_file.get(flag)}
    given_here = {field: value for field, value in others.items() if value is not None}
    return budget.with_prompt_store(stream.from_environment(**configured | flagged_settings(args) | given_here))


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


def model_flags(args: argparse.Namespace, configured: Sequence[str] = ()) -> tuple[list[str], lookup.Fetched | None]:
    """With the model, which it downloads if need be. A router has none. `configured` are config.ini's flags."""
    told, model, file = [*configured, *args.passed], args.model, args.hf_file
    repository = given(told, "HF_REPO", "--hf-repo")
    if model is None:
        model = repository or given(told, "MODEL", "--model") or None
        file = file or (given(told, "HF_FILE", "--hf-file") if repository else None)
    if model is None:
        if all(given(told, variable, flag) is None for variable, flag in ROUTER_FLAGS.items()):
            raise InputError(f"serve needs -m MODEL, or for router mode one of {', '.join(ROUTER_FLAGS.values())}")
        folder = given(told, "MODELS_DIR", "--models-dir")
        if system.WINDOWS and folder and len(os.path.abspath(folder)) > LONGEST_LISTED:
            raise InputError(
                f"--models-dir can have {LONGEST_LISTED} characters at most: use --models-preset, or subst"
            )
        return [], None
    if other := given(told, "DOCKER_REPO", "-dr", "--docker-repo"):
        raise InputError(two_models(model, other))
    if file and not lookup.parse(model):
        print(f"pymoe: --hf-file is ignored, because {printable(model)} is no repository", file=sys.stderr)
    source = "-m" if args.model else "the model that config.ini or a variable names"
    for flag in ("--models-dir", "--models-preset"):
        if flag in (word.replace("_", "-") for word in (args.passed if args.model else told)):
            print(f"pymoe: {flag} is ignored beside {source}: leave that out for router mode", file=sys.stderr)
    fetched = lookup.fetch(model, file)
    if given_number(told, "CTX_SIZE", "-c", "--ctx-size") == 0:
        budget.require_own_context(fetched.path)
    alias = ["--alias", model_ids.id_of(model, fetched)] if given(told, "ALIAS", "-a", "--alias") is None else []
    no_repository = ["--hf-repo", ""] if repository else []  # which llama-server would prefer to -m
    return ["-m", str(fetched.path), *no_repository, *server_flags.sidecars(fetched, told), *alias], fetched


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


def check_presets(answer: dict[str, Any], dry_run: bool) -> None:
    """A model may be on a drive that is mounted later, so only a dry run fails for want of its file."""
    if answer["presets"]["has_key"] and not answer["server"]["has_key"]:
        raise InputError("an api-key in a preset protects nothing: give it to serve, or in the config file")
    if dry_run and answer["presets"]["missing"]:
        raise InputError("\n".join(map(printable, answer["presets"]["missing"])))
    for line in answer["presets"]["missing"]:
        print(f"pymoe: {printable(line)}", file=sys.stderr)


def above_presets(args: argparse.Namespace, settings: stream.Stream) -> list[str]:
    """A router's flags come before its presets, and its variables after them."""
    values = {field: settings.variables()[f"ONEBIT_MOE_{field.upper()}"] for field in flagged_settings(args)}
    return [word for field, value in values.items() for word in (SETTING_FLAGS[field], value)]


def run(args: argparse.Namespace) -> Result:
    settings, configured = settings_of(args), config_file.words()
    told = [*configured, *args.passed]
    sizes = server_flags.sizes(told)
    server_flags.require_backends(told, settings.device)
    passed, token = server_flags.take_token(args.passed)
    if token := token or server_flags.take_token(configured)[1]:
        os.environ["HF_TOKEN"] = token
    flags, fetched = model_flags(args, configured)
    flags.append("--metrics")
    is_router = fetched is None
    rest = [*(["--host", "127.0.0.1"] if given(told, "HOST", "--host") is None else []), *passed]
    automatic = libllama.call("check_variables", libllama.variable_list(settings.variables()))["auto"]
    if not is_router and given(told, "RPC", "--rpc"):
        os.environ.update(network.drive_variable(Path(flags[1]), settings))
    answer = budget.ask_measured(flags + rest, settings.variables())

    data: dict[str, Any]
    if fetched is None:
        check_presets(answer, args.dry_run)
        # Only a preset, or --models-max, says that some models belong together.
        unasked = given(told, "MODELS_MAX", "--models-max") is None and len(answer["presets"]["models"]) < 2
        flags += [*(["--models-max", "1"] if automatic and unasked else []), *above_presets(args, settings)]
        data, lines = {}, router_lines(answer["presets"], automatic and unasked)
        variables = settings.variables() | {"PYMOE_PLAN": "choose"}
    else:
        data = plan = budget.Plan.of(answer)
        require_room(plan, automatic)
        chosen = {"-c": plan.total_context, "-ub": plan.batch, "-b": plan.pass_tokens}
        flags += [word for flag, value in chosen.items() if sizes[flag] is None for word in (flag, str(value))]
        hints = kv_hint(plan, flags + rest, settings.variables()) if automatic and answer["server"]["plain_kv"] else []
        if settings.ram is None and plan.tier_bytes:
            settings = replace(settings, ram=f"{plan.tier_bytes + plan.idle_tier_bytes >> 20}M")
        lines = [
            describe(plan, settings, automatic),
            *([plan.split] if plan.split else []),
            *context_hint(plan),
            *hints,
            *(draft_hint(plan, told) if fetched.mtp or lookup.inspect(fetched.path).has_mtp_head else []),
        ]
        variables = settings.variables()

    lines += backends.hints(libllama.cuda_devices)
    flags += rest
    shown = redact.words(flags)
    lines.append(system.shell_command(["llama-server", *shown], variables))
    text = "\n".join(f"pymoe: {line}" for line in lines + store_lines(settings) + address_lines(answer["server"]))
    result = Result(data | {"variables": variables, "arguments": shown}, text)
    if args.dry_run:
        return result
    if args.json:
        print(json.dumps(result.data), flush=True)
    print(result.text, file=sys.stderr, flush=True)
    unshown = {"PYMOE_ANNOUNCE": "1"} | (model_ids.installed_variable() if is_router else {})
    programs.become("llama-server", flags, os.environ | variables | unshown)
