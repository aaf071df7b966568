import argparse
from pathlib import Path

import shtab

from pymoe import cli
from pymoe.commands import Result

FILE_WORDS = {"MODEL", "FILE", "PATH", "FOLDER"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("shell", choices=["bash", "zsh", "fish"])


def offer_files(parser: argparse.ArgumentParser) -> None:
    """Marked here, so that no other command imports shtab."""
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for subparser in action.choices.values():
                offer_files(subparser)
        elif action.type is Path or FILE_WORDS & set(str(action.metavar or action.dest).upper().split("|")):
            vars(action)["complete"] = shtab.FILE


def run(args: argparse.Namespace) -> Result:
    parser = cli.make_parser(cli.COMMANDS)
    offer_files(parser)
    script = shtab.complete(parser, args.shell)
    return Result({"shell": args.shell, "script": script}, script)
