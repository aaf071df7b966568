import argparse

from pymoe.commands import Result
from pymoe.errors import InputError
from pymoe.models import lookup


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="repo or repo:quant on Hugging Face")


def run(args: argparse.Namespace) -> Result:
    if not (named := lookup.parse(args.model)):
        raise InputError(f"{args.model} is a path, or no repository's name: give owner/repo or owner/repo:quant")
    fetched = lookup.pull(*named)
    files = {"path": fetched.path, "projector": fetched.projector, "mtp": fetched.mtp}
    paths = {kind: path and str(path) for kind, path in files.items()}
    return Result({"model": args.model} | paths, str(fetched.path))
