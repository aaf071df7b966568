import argparse
import os
from pathlib import Path

from pymoe.commands import Result
from pymoe.errors import InputError
from pymoe.models import downloaded, installed, lookup, stored_prompts
from pymoe.terminal.display import printable, size

DETAILS = """
`rm MODEL` removes a downloaded model. It refuses LM Studio's and Ollama's models. Stored prompts are the conversations
that the server has saved on the drive. They can be removed while a server is running.

The JSON has `removed` and `freed_bytes`.
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = DETAILS
    parser.add_argument("model", nargs="?", help="the model to remove: repo:quant, as pymoe list shows it")
    parser.add_argument("--prompts", action="store_true", help="remove the stored prompts of every model")
    parser.add_argument("--prompts-of", metavar="MODEL", help="remove one model's stored prompts, and keep the model")


def refuse_borrowed(model: str) -> None:
    library, named = installed.Library(), lookup.parse(model)
    for theirs in library.matches(model) or (library.copies(*named) if named else ()):
        how = f"ollama rm {theirs.name}" if theirs.program == installed.ollama.PROGRAM else theirs.program
        raise InputError(
            printable(f"{model} is {theirs.program}'s, and pymoe only reads it: remove it with {how}. ")
            + "For its stored prompts alone, use --prompts-of"
        )


def remove_model(model: str) -> tuple[str, int]:
    """Only an exact name will do: a looser match could take another model when the command is repeated."""
    named = lookup.REPO.fullmatch(model)
    here = list(downloaded.models(named["repo"])) if named else []
    if not named or not here:
        refuse_borrowed(model)
        raise InputError(f"{model} is not a downloaded model: pymoe list shows them")
    names = sorted({each.name for each in here})
    matches = [name for name in names if not named["quant"] or name.lower() == model.lower()]
    matches = [model] if model in names else matches
    if not matches:
        refuse_borrowed(model)
    if len(matches) != 1:
        raise InputError(printable(f"nothing was removed: name one of {', '.join(names)}"))
    doomed = [each for each in here if each.name == matches[0]]
    return matches[0], downloaded.remove(doomed, [each for each in here if each not in doomed])


def remove_prompts() -> tuple[str, int]:
    return "prompts", stored_prompts.remove_all()


def find_prompts(model: str) -> stored_prompts.StoredPrompts:
    """By the name that `list` shows, or else by any name or path of the model, which need not exist any more."""
    library = installed.Library()
    known = stored_prompts.known_models(downloaded.every_model(), library)
    groups = stored_prompts.by_model(known)
    paths = [path for name, path in known if name.lower() == model.lower()]
    paths += [each.path for each in library.matches(model) if each.shards]
    paths += [Path(os.path.expanduser(model))] if model else []
    matches = [each for each in groups if model == each.label or model in each.keys]
    matches = matches or [each for each in groups if model in each.names or any(map(each.is_of, paths))]
    if len(matches) == 1:
        return matches[0]
    choices = ", ".join(each.label for each in matches or groups)
    cause = f"{model} could be several models" if matches else f"no prompts of {model} are stored"
    raise InputError(printable(cause + (f": name one of {choices}" if choices else "")))


def run(args: argparse.Namespace) -> Result:
    if args.model is None and not args.prompts and args.prompts_of is None:
        raise InputError("name a model to remove, or give --prompts or --prompts-of MODEL")
    chosen = None if args.prompts_of is None else find_prompts(args.prompts_of)
    removed = [] if args.model is None else [remove_model(args.model)]
    removed += [(f"prompts of {chosen.label}", stored_prompts.remove(chosen.keys))] if chosen else []
    removed += [remove_prompts()] if args.prompts else []
    return Result(
        {"removed": [name for name, _ in removed], "freed_bytes": sum(freed for _, freed in removed)},
        "\n".join(f"removed {printable(name)}: {size(freed)} freed" for name, freed in removed),
    )
