import argparse
import contextlib
import os
import signal
import subprocess
import sys
import time

from pymoe.commands import Result
from pymoe.errors import Error, InputError
from pymoe.native import libllama
from pymoe.terminal.display import size

POLL_S = 0.02  # a model that is loading takes gigabytes a second

DETAILS = """
`guard` runs a command and watches the machine's available memory. If that falls below the floor, `guard` kills the
command's process group and exits with 1. Otherwise it exits as the command does. It needs Linux.

    pymoe guard --floor 2G -- pymoe serve -m MODEL

The JSON has `killed`, `returncode` and `lowest_available_bytes`.
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = DETAILS
    parser.add_argument(
        "--floor", required=True, metavar="SIZE", help="the least available memory to allow, such as 2G"
    )
    parser.add_argument("command", nargs="+", metavar="-- COMMAND", help="the command to run, with its arguments")


def available() -> int:
    return libllama.call("host_memory")["available"]


def signal_group(group: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(group, number)


def is_running(child: subprocess.Popen[bytes]) -> bool:
    """The command, or anything that it left behind in its group."""
    try:
        if child.poll() is not None:
            os.killpg(child.pid, 0)
    except ProcessLookupError:
        return False
    return True


def run(args: argparse.Namespace) -> Result:
    floor, lowest = libllama.parse_size(args.floor), available()
    if lowest < floor:
        raise Error(f"only {size(lowest)} is available, which is already below the floor: the command was not started")
    try:
        child = subprocess.Popen(args.command, start_new_session=True, stdout=sys.stderr if args.json else None)
    except OSError as error:
        raise InputError(f"cannot run {args.command[0]}: {error.strerror}") from error
    for forwarded in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
        signal.signal(forwarded, lambda number, _: signal_group(child.pid, number))

    while lowest >= floor and is_running(child):
        time.sleep(POLL_S)
        lowest = min(lowest, available())
    killed = lowest < floor and is_running(child)
    if killed:
        signal_group(child.pid, signal.SIGKILL)  # there is no time for a clean exit
        print(
            f"pymoe: ended {args.command[0]}: available memory fell to {size(lowest)}, below the floor", file=sys.stderr
        )
    code = child.wait()
    return Result(
        {"killed": killed, "returncode": code, "lowest_available_bytes": lowest},
        "",
        1 if killed else code if code >= 0 else 128 - code,
    )
