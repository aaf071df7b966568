import argparse
from pathlib import Path

import shtab

from pymoe.commands import Result, catalog

FILE_WORDS = {"MODEL", "FILE", "PATH", "FOLDER"}

DETAILS = """
Save the script where your shell looks for it, and make the folder if need be. Save it again after an upgrade.

    pymoe completion bash > ~/.local/share/bash-completion/completions/pymoe
    pymoe completion zsh > ~/.zfunc/_pymoe    # with fpath+=~/.zfunc before compinit
    pymoe completion fish > ~/.config/fish/completions/pymoe.fish

The script completes commands, flags, choices and file names, and runs no Python to do so. It does not know the flags
that `serve` passes on to `llama-server`.

The JSON has `shell` and `script`.
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = DETAILS
    parser.add_argument("shell", choices=["bash", "zsh", "fish"], help="the shell that will run the script")


def offer_files(parser: argparse.ArgumentParser) -> None:
    """Marked here, so that no other command imports shtab."""
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for subparser in action.choices.values():
                offer_files(subparser)
        elif action.type is Path or FILE_WORDS & set(str(action.metavar or action.dest).upper().split("|")):
            vars(action)["complete"] = shtab.FILE


def run(args: argparse.Namespace) -> Result:
    parser = catalog.make_parser(catalog.COMMANDS)
    offer_files(parser)
    script = shtab.complete(parser, args.shell)
    return Result({"shell": args.shell, "script": script}, script)
