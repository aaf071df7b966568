import argparse
from dataclasses import asdict
from pathlib import Path

from pymoe import hub
from pymoe.bench import drive
from pymoe.commands import Result
from pymoe.display import table
from pymoe.doctor import gpu, storage
from pymoe.folders import cache_folder


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", nargs="?", help="a GGUF file whose drive to check; default: the drive that downloads go to"
    )


def run(args: argparse.Namespace) -> Result:
    if args.model and not hub.parse(args.model):
        checks = list(storage.checks(Path(hub.inspect(hub.resolve(args.model)).shards[-1])))
    else:
        with drive.probe_file(cache_folder()) as probe:
            checks = list(storage.checks(probe))
    checks += gpu.checks()
    rows = [
        row
        for each in checks
        for row in [(each.name, each.status, each.detail), *([("", "", f"fix: {each.fix}")] if each.fix else [])]
    ]
    return Result({"checks": [asdict(each) for each in checks]}, table(("check", "", ""), rows))
