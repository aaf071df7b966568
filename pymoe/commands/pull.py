import argparse

from pymoe.commands import Result
from pymoe.errors import InputError
from pymoe.models import lookup

DETAILS = """
`pull` downloads a model into Hugging Face's cache, or updates it to the newest revision, and prints its path. The
model's vision projector and its MTP head, a small draft model, come with it. An interrupted download resumes.

The JSON has `model`, and the files' paths in `path`, `projector` and `mtp`.
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = DETAILS
    parser.add_argument("model", help="repo or repo:quant on Hugging Face")


def run(args: argparse.Namespace) -> Result:
    if not (named := lookup.parse(args.model)):
        raise InputError(f"{args.model} is a path, or no repository's name: give owner/repo or owner/repo:quant")
    fetched = lookup.pull(*named)
    files = {"path": fetched.path, "projector": fetched.projector, "mtp": fetched.mtp}
    paths = {kind: path and str(path) for kind, path in files.items()}
    return Result({"model": args.model} | paths, str(fetched.path))
