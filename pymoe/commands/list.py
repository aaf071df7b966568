import argparse

from pymoe import downloaded
from pymoe.commands import Result
from pymoe.display import printable, size, table
from pymoe.folders import hub_folder, prompts_folder


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass


def describe(model: downloaded.Download) -> dict[str, object]:
    return {
        "model": model.name,
        "bytes": downloaded.bytes_of(model.files),
        "complete": model.whole,
        "path": str(model.shards[0]),
        "projector": model.projector and str(model.projector),
        "mtp": model.mtp and str(model.mtp),
    }


def row(model: downloaded.Download) -> tuple[object, ...]:
    notes = {"incomplete": not model.whole, "projector": model.projector, "MTP": model.mtp}
    return model.name, size(downloaded.bytes_of(model.files)), ", ".join(filter(notes.get, notes)), model.folder


def run(args: argparse.Namespace) -> Result:
    models = [model for repo in downloaded.repositories() for model in downloaded.models(repo)]
    prompts = downloaded.bytes_of(downloaded.files_under(prompts_folder()), follow=False)
    listing = table(("model", "size", "notes", "folder"), map(row, models))
    return Result(
        {"models": [describe(model) for model in models], "prompts": {"bytes": prompts, "path": str(prompts_folder())}},
        (listing if models else f"no models in {printable(hub_folder())}")
        + f"\n\nstored prompts: {size(prompts)} in {printable(prompts_folder())}",
    )
