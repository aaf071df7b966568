"""The `pymoe` command. Each module in `commands` adds its arguments and returns a result to print."""

import argparse
import io
import json
import logging
import os
import sys
from collections.abc import Container, Sequence
from importlib import import_module
from importlib.metadata import version

from pymoe import system
from pymoe.errors import Error, InputError
from pymoe.terminal import redact
from pymoe.terminal.arguments import Parser

COMMANDS = {
    "serve": "size the budget and become llama-server",
    "worker": "serve some of a model's layers to a server on another machine",
    "launch": "start a coding agent against the server",
    "pull": "download a model",
    "list": "the models and stored prompts on this machine",
    "rm": "remove a downloaded model, or stored prompts",
    "run": "generate, then print rates and hits",
    "verify": "compare streamed with resident",
    "inspect": "layers, experts, size classes, bytes per token",
    "plan": "what fits, and the speed to expect",
    "doctor": "check the drive, the filesystem, the GPU and the limits",
    "mirror": "copy the experts to another drive, to read from both",
    "trace": "record routes and predictions",
    "policy": "hit rates and drive ceilings of a trace",
    "moe-cache": "replay a trace through the real cache with real reads",
    "bench": "time a model against its peers, the drive, or one layer's experts",
    "sweep": "quants by slots by substitution: KL against speed",
    "top": "live view of a running server",
    "guard": "end a command if available memory falls below a floor",
    "sample": "fetch the small real model, or write a synthetic one",
    "fork": "materialise the llama.cpp fork, export its patches, or check them",
    "completion": "print the script that completes these commands in a shell",
}
UNAVAILABLE = ("bench", "guard", "fork") if system.WINDOWS else ()


def make_parser(detailed: Container[str | None]) -> argparse.ArgumentParser:
    """Only the `detailed` commands get their arguments: the others' imports would slow them down."""
    parser = Parser(prog="pymoe", description="Run MoE models that do not fit in memory.")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND", dest="name")
    for name, summary in COMMANDS.items():
        subparser = subparsers.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if name in detailed and name not in UNAVAILABLE:
            module = import_module(f"pymoe.commands.{name.replace('-', '_')}")
            import_module("pymoe.commands").add_json_flag(subparser)
            module.add_arguments(subparser)
            subparser.set_defaults(module=module)
    return parser


def command_in(argv: Sequence[str]) -> str | None:
    return next((word for word in argv if not word.startswith("-")), None)


def parse(argv: Sequence[str]) -> argparse.Namespace:
    if "--version" in argv[:1]:
        print(f"pymoe {version('pymoe-stream')}")
        sys.exit(0)
    chosen = command_in(argv)
    if chosen in UNAVAILABLE:
        raise InputError(f"{chosen} needs Linux")
    parser = make_parser([chosen])
    if chosen in ("serve", "plan"):  # they take llama-server's flags too
        return import_module(f"pymoe.commands.{chosen}").parse(parser, argv)
    return parser.parse_args(argv)


def show_commands(as_json: bool) -> None:
    print(json.dumps({"commands": COMMANDS}) if as_json else make_parser([]).format_help().rstrip(), flush=True)


def main(argv: Sequence[str] | None = None) -> int:
    logging.basicConfig(format="%(message)s")
    system.prepare_output()
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="surrogateescape")  # a file's name need not be UTF-8
    argv = sys.argv[1:] if argv is None else argv
    as_json = "--json" in argv and command_in(argv) in UNAVAILABLE  # the others' flags are parsed
    try:
        if set(argv) <= {"--json"}:
            show_commands(bool(argv))
            return 0
        args = parse(argv)
        as_json = args.json
        result = args.module.run(args)
        if as_json or result.text:
            print(json.dumps(result.data) if as_json else result.text, flush=True)
        return result.status
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (Error, OSError, MemoryError) as error:
        message = redact.text(str(error), argv)
        print(f"pymoe: {message}", file=sys.stderr)
        if as_json:
            print(json.dumps({"error": message}))
        usage = (InputError, FileNotFoundError, IsADirectoryError, NotADirectoryError, PermissionError)
        return 2 if isinstance(error, usage) else 1
