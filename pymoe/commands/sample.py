import argparse
from pathlib import Path

from pymoe.commands import Result, add_json_flag, number
from pymoe.errors import InputError
from pymoe.samples import synthetic


def add_arguments(parser: argparse.ArgumentParser) -> None:
    kinds = parser.add_subparsers(required=True, dest="kind")
    real = kinds.add_parser("granite", help="fetch and quantize Granite 3.1 1B-A400M, once, and print its path")
    real.add_argument("--quant", default="Q4_K_M", choices=("Q2_K", "Q3_K_M", "Q4_K_M", "Q5_K_M", "Q6_K", "Q8_0"))
    made = kinds.add_parser("synthetic", help="write a model with random weights")
    made.add_argument("out", type=Path)
    made.add_argument("--geometry", choices=synthetic.GEOMETRIES, default="tiny")
    made.add_argument("--routes", type=Path, help="a trace for the model to replay; it sets layers, experts and top-k")
    made.add_argument("--seed", type=number(0), default=0)
    for key in synthetic.GEOMETRIES["tiny"]:
        made.add_argument(f"--{key.replace('_', '-')}", type=number(1))
    for kind in (real, made):
        add_json_flag(kind)


def write_synthetic(args: argparse.Namespace) -> Path:
    geometry, routes = dict(synthetic.GEOMETRIES[args.geometry]), None
    if args.routes:
        from pymoe.traces import Trace

        trace = Trace(args.routes)
        routes = trace.routes()
        geometry |= {"layers": routes.shape[1], "used": routes.shape[2], "experts": trace.summary["experts"]}
    geometry |= {key: getattr(args, key) for key in geometry if getattr(args, key)}
    if (
        geometry["embd"] % 256
        or geometry["ff"] % 256
        or geometry["used"] > geometry["experts"]
        or geometry["vocab"] <= synthetic.FIRST
    ):
        raise InputError(
            f"--embd and --ff must be multiples of 256, --used at most --experts, and --vocab above {synthetic.FIRST}"
        )
    if args.out.exists():
        raise InputError(f"{args.out} exists already")
    synthetic.write(args.out, geometry, routes, args.seed)
    return args.out


def run(args: argparse.Namespace) -> Result:
    if args.kind == "granite":
        from pymoe.samples import granite

        path = granite.fetch(args.quant)
    else:
        path = write_synthetic(args)
    return Result({"path": str(path)}, str(path))
