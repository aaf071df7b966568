import argparse
from pathlib import Path

from pymoe.commands import Result
from pymoe.errors import Error, InputError
from pymoe.native.fork import Fork, ForkError

DETAILS = """
`fork` is for maintainers. It runs inside a checkout of pymoe, on Linux. See docs/dev/fork.md.

- `prepare` makes `vendor/llama.cpp` from the pinned commit and `patches/`.
- `export` writes that repository's commits back to `patches/`.
- `check` fails if the two differ.

The JSON has `message`.
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = DETAILS
    parser.add_argument("action", choices=("prepare", "export", "check"), help="what to do")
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
