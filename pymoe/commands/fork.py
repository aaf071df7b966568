import argparse
from pathlib import Path

from pymoe.commands import Result
from pymoe.errors import Error, InputError
from pymoe.native.fork import Fork, ForkError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", choices=("prepare", "export", "check"))
    parser.add_argument("--source", help="a llama.cpp checkout that has the pinned commit, or the pinned archive")


def run(args: argparse.Namespace) -> Result:
    root = next((folder for folder in (Path.cwd(), *Path.cwd().parents) if (folder / "vendor/pin.json").exists()), None)
    if not root:
        raise InputError("run this inside a pymoe checkout")
    try:
        message = getattr(Fork(root, args.source), args.action)()
    except ForkError as error:
        raise Error(str(error)) from error
    return Result({"message": message}, message)
