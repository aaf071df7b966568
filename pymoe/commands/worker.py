import argparse
import json
import os
import socket
import sys
from pathlib import Path

from pymoe import programs
from pymoe.api import stream
from pymoe.commands import SLOTS_HELP, Result, add_device, add_model, number
from pymoe.errors import InputError
from pymoe.models import lookup
from pymoe.native import backends, libllama
from pymoe.serving import network

DETAILS = """
A worker streams its layers from its own drive, for a server that was started with `serve --rpc`. It has no
authentication or encryption, so use it only on a private link. See docs/reference/server.md#workers.

The JSON has `host`, `port`, `model` and `variables`. It is printed before the worker starts to listen.
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = DETAILS
    add_model(parser)
    parser.add_argument("--host", default="127.0.0.1", help="the IPv4 address of this machine to listen on")
    parser.add_argument("--port", type=number(1, 65535), default=50052, help="the port to listen on")
    add_device(parser)
    parser.add_argument(
        "--moe-slots", metavar="N", help=f"{SLOTS_HELP} (the default); a share is of this worker's layers"
    )


def run(args: argparse.Namespace) -> Result:
    backends.WORKERS.require("pymoe worker")
    settings = stream.from_environment(slots=args.moe_slots)
    try:
        address = socket.gethostbyname(args.host)
    except (OSError, UnicodeError) as error:
        raise InputError(f"--host {args.host!r} is no IPv4 address, nor the name of one: {error}") from error
    # Not hub.resolve for a file: its other shards may be absent.
    model = lookup.resolve(args.model) if lookup.may_be_name(args.model) else Path(args.model).expanduser()
    if not model.is_file():
        raise InputError(f"there is no file {model}")
    named = args.device or settings.device
    device = libllama.find_device(named) if named else ""
    variables = settings.variables() | network.drive_variable(model, settings)

    if not network.is_local(address):
        print(
            f"pymoe: warning: a worker has no authentication or encryption. Anyone who can reach {address}:{args.port} "
            "can read its conversations and run code as this user. Use a private link, WireGuard or an SSH tunnel",
            file=sys.stderr,
            flush=True,
        )
    if args.json:
        print(json.dumps({"host": address, "port": args.port, "model": str(model), "variables": variables}), flush=True)
    threads = args.threads or libllama.default_threads()
    arguments = [str(model), f"{address}:{args.port}", device, str(threads)]
    programs.become("pymoe-worker", arguments, os.environ | variables)
