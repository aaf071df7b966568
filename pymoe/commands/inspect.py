import argparse
import tempfile
from pathlib import Path

from pymoe.commands import MODEL_HELP, Result
from pymoe.models import lookup
from pymoe.terminal.display import printable, size, table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help=f"{MODEL_HELP}, of which only the headers are fetched")


def run(args: argparse.Namespace) -> Result:
    with tempfile.TemporaryDirectory() as scratch:
        facts = lookup.inspect(next(lookup.headers(args.model, Path(scratch), every_quant=False))[1])
    text = f"{printable(facts.architecture)}: {size(facts.dense_bytes)} of dense weights"
    if not facts.layers:
        return Result(facts, f"{text}, and no routed experts")
    rows = [
        (
            len(c.layers),
            size(c.expert_bytes),
            ", ".join(f"{p.name} {p.type} {p.rows}x{p.columns}" for p in c.parts),
        )
        for c in facts.size_classes
    ]
    return Result(
        facts,
        f"{text}, {size(facts.expert_bytes)} of experts\n"
        f"{facts.layers} layers of {facts.experts} experts; "
        f"a token uses {facts.top_k} in each, {size(facts.bytes_per_token)} in all\n\n"
        + table(("layers", "one expert", "parts"), rows),
    )
