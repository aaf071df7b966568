import argparse
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path

from pymoe import hub, programs
from pymoe.bench import drive
from pymoe.commands import Result
from pymoe.display import table
from pymoe.doctor import Check, gpu, storage
from pymoe.errors import Error
from pymoe.folders import cache_folder


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", nargs="?", help="a GGUF file whose drive to check; default: the drive that downloads go to"
    )


def check_download_drive() -> list[Check]:
    with ExitStack() as cleanup:
        try:
            probe, found = cleanup.enter_context(drive.probe_file(cache_folder())), []
        except Error as error:  # nothing else need be writable either, so read a file that is there
            probe = max(programs.folder().glob("*.so*"), key=lambda path: path.stat().st_size)
            detail = f"{error}, so the drive checked is that of {probe.parent}"
            found = [Check("cache folder", "warn", detail, "set XDG_CACHE_HOME to a folder on your fastest drive")]
        return [*found, *storage.checks(probe)]


def run(args: argparse.Namespace) -> Result:
    if args.model and not hub.parse(args.model):
        facts = hub.inspect(hub.resolve(args.model))
        checks = list(storage.checks(Path(facts.shards[-1]), storage.expert_places(facts)))
    else:
        checks = check_download_drive()
    checks += gpu.checks()
    rows = [
        row
        for each in checks
        for row in [(each.name, each.status, each.detail), *([("", "", f"fix: {each.fix}")] if each.fix else [])]
    ]
    return Result({"checks": [asdict(each) for each in checks]}, table(("check", "", ""), rows))
