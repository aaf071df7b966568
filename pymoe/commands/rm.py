import argparse

from pymoe import downloaded, hub
from pymoe.commands import Result
from pymoe.display import printable, size
from pymoe.errors import InputError
from pymoe.folders import prompts_folder


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", nargs="?", help="repo:quant, as pymoe list shows it")
    parser.add_argument("--prompts", action="store_true", help="remove the stored prompts")


def remove_model(model: str) -> tuple[str, int]:
    """Only an exact name will do: a looser match could take another model when the command is repeated."""
    named = hub.REPO.fullmatch(model)
    here = list(downloaded.models(named["repo"])) if named else []
    if not named or not here:
        raise InputError(f"{model} is not a downloaded model: pymoe list shows them")
    names = sorted({each.name for each in here})
    matches = [name for name in names if not named["quant"] or name.lower() == model.lower()]
    matches = [model] if model in names else matches
    if len(matches) != 1:
        raise InputError(printable(f"nothing was removed: name one of {', '.join(names)}"))
    doomed = [each for each in here if each.name == matches[0]]
    return matches[0], downloaded.remove(doomed, [each for each in here if each not in doomed])


def remove_prompts() -> tuple[str, int]:
    """The folders stay, for a server that is writing to them."""
    files = downloaded.files_under(prompts_folder())
    freed = downloaded.bytes_of(files, follow=False)
    for path in files:
        path.unlink(missing_ok=True)
    return "prompts", freed


def run(args: argparse.Namespace) -> Result:
    if args.model is None and not args.prompts:
        raise InputError("name a model to remove, or give --prompts")
    removed = [] if args.model is None else [remove_model(args.model)]
    removed += [remove_prompts()] if args.prompts else []
    return Result(
        {"removed": [name for name, _ in removed], "freed_bytes": sum(freed for _, freed in removed)},
        "\n".join(f"removed {printable(name)}: {size(freed)} freed" for name, freed in removed),
    )
