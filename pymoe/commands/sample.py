import argparse
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from pymoe.commands import Result, add_json_flag, number
from pymoe.errors import Error, InputError
from pymoe.lab.samples import drafts, giants, hybrid, limits, synthetic
from pymoe.native import libllama
from pymoe.system.files import drafting
from pymoe.terminal.display import size

MOST_LAYERS = 512  # llama.cpp's
SIZES = tuple(synthetic.GEOMETRIES["tiny"])  # a flag each
SIZE_HELP = {
    "layers": f"the layers with experts: at most {MOST_LAYERS}",
    "embd": "the model's width: a multiple of 256",
    "ff": "an expert's width: a multiple of 256",
    "experts": f"the experts in a layer: at most {limits.MOST_EXPERTS:,}",
    "used": "the experts that a token uses in a layer: at most --experts, and few enough for llama.cpp's graph, "
    "as 17 always is",
    "heads": "the attention heads: an even number",
    "kv_heads": "the key and value heads: a divisor of --heads",
    "vocab": f"the tokens in the vocabulary: above {synthetic.FIRST}",
    "context": "the context that the model declares, in tokens",
}

DETAILS = """
`sample` prints the model's path, which the JSON has in `path`. See docs/dev/lab.md#sample-models.
"""

SYNTHETIC_DETAILS = """
`--geometry` picks the sizes. The flags from `--layers` on change them, within what llama.cpp can load.

Six geometries have a large public model's architecture, shapes and usual 4-bit quantization: `gpt-oss-120b`,
`qwen3.8-flash-next`, `minimax-m2`, `deepseek-v4-flash`, `glm-5` and `kimi-k2`. `--layers` cuts them short. Their other
limits differ from those above, and a message names each.

`plan` and `serve --dry-run` take a file that was written with `--header-only`. Loading such a file is refused.
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = DETAILS
    kinds = parser.add_subparsers(required=True, dest="kind", help="which model")
    real = kinds.add_parser("granite", help="fetch and quantize Granite 3.1 1B-A400M, once, and print its path")
    real.add_argument(
        "--quant",
        default="Q4_K_M",
        choices=("Q2_K", "Q3_K_M", "Q4_K_M", "Q5_K_M", "Q6_K", "Q8_0"),
        help="the quantization to make",
    )
    made = kinds.add_parser("synthetic", help="write a model with random weights")
    made.epilog = SYNTHETIC_DETAILS
    made.add_argument("out", type=Path, help="the GGUF file to write, which must not exist")
    made.add_argument(
        "--geometry", choices=[*synthetic.GEOMETRIES, *giants.GIANTS], default="tiny", help="the model's sizes"
    )
    made.add_argument(
        "--routes",
        help="a trace whose choice of experts the model repeats, or the word generated; a trace also sets "
        "--layers, --experts and --used",
    )
    made.add_argument(
        "--mtp",
        type=number(0, 1, float),
        nargs="?",
        const=drafts.ACCEPTANCE,
        metavar="P",
        help=f"add a draft head (MTP) that guesses this share of the tokens right; without P, {drafts.ACCEPTANCE}",
    )
    made.add_argument("--window", type=number(1), metavar="TOKENS", help="give three layers in four a sliding window")
    made.add_argument("--table", metavar="SIZE", help="write a hybrid model with per-layer embeddings of this size")
    made.add_argument("--dense", metavar="SIZE", help="widen a hybrid model until its dense weights take this much")
    made.add_argument("--header-only", action="store_true", help="leave a hole in place of the weights")
    made.add_argument(
        "--seed", type=number(0), default=0, help="the seed of the random weights and of generated routes"
    )
    for key in SIZES:
        made.add_argument(f"--{key.replace('_', '-')}", type=number(1), metavar="N", help=SIZE_HELP[key])
    for kind in (real, made):
        add_json_flag(kind)


def most_used(layers: int) -> int:
    """llama.cpp sizes its graph from the number of tensors, and aborts if each expert's two nodes overflow it."""
    nodes = max(1024, 8 * (12 * layers + 3))
    table = 1 << (nodes - 1).bit_length()  # which holds the weights too
    return min((nodes - 9) // layers - 49, (table - 21) // layers - 61) // 2


def check_geometry(g: dict[str, int]) -> None:
    """Refuses what llama.cpp could not load. A quantized row is whole blocks of 256, and a head is 128 wide."""
    limits.check(
        g,
        ("embd", g["embd"] % 256 == 0, "a multiple of 256"),
        ("ff", g["ff"] % 256 == 0, "a multiple of 256"),
        ("heads", g["heads"] % 2 == 0, "even"),
        ("layers", g["layers"] <= MOST_LAYERS, f"at most {MOST_LAYERS}"),
        ("used", g["used"] <= most_used(g["layers"]), f"at most {most_used(g['layers'])} with {g['layers']} layers"),
    )


def weight_bytes(
    geometry: dict[str, int], table: int | None = None, mtp: float | None = None, shared_ff: int | None = None
) -> int:
    rng = np.random.default_rng()
    if table is None:
        return synthetic.bytes_of(synthetic.tensors(geometry, None, rng, mtp))
    return synthetic.bytes_of(hybrid.tensors(geometry, table, None, rng, mtp, shared_ff))


@contextmanager
def drafting_model(args: argparse.Namespace, needed: int) -> Iterator[Path]:
    if args.out.exists():
        raise InputError(f"{args.out} exists already")
    with drafting(args.out) as draft:
        if not args.header_only and needed > (free := shutil.disk_usage(draft.parent).free):
            raise Error(f"cannot write {args.out}: no space left for its {size(needed)}, with {size(free)} free")
        yield draft


def write_giant(args: argparse.Namespace, sizes: dict[str, int], routes: np.ndarray | None, table: int | None) -> None:
    for flag in ("mtp", "window", "dense"):
        if getattr(args, flag) is not None:
            raise InputError(f"--{flag} does not go with --geometry {args.geometry}")
    with drafting_model(args, giants.weight_bytes(args.geometry, table, **sizes)) as draft:
        replayed: giants.Routes = "generated" if args.routes == "generated" else routes
        giants.write(draft, args.geometry, replayed, args.seed, args.header_only, table, **sizes)


def write_plain(args: argparse.Namespace, sizes: dict[str, int], routes: np.ndarray | None, table: int | None) -> None:
    geometry = synthetic.GEOMETRIES[args.geometry] | sizes
    check_geometry(geometry)
    if table is not None and args.window:
        raise InputError("--table does not go with --window")
    shared_ff = None
    if (dense := getattr(args, "dense", None)) is not None:
        if table is None:
            raise InputError("--dense needs --table: only a hybrid model has shared experts to widen")
        shared_ff = hybrid.shared_ff_for(geometry, table, libllama.parse_size(dense))
    with drafting_model(args, weight_bytes(geometry, table, args.mtp, shared_ff)) as draft:
        if args.routes == "generated":
            routes = synthetic.generated_routes(geometry, args.seed, args.header_only)
        if table is None:
            synthetic.write(draft, geometry, routes, args.seed, args.mtp, args.window, args.header_only)
        else:
            hybrid.write(draft, geometry, table, routes, args.seed, args.mtp, shared_ff, args.header_only)


def write_synthetic(args: argparse.Namespace) -> Path:
    sizes, routes = {}, None
    if args.routes and args.routes != "generated":
        from pymoe.native.traces import Trace

        trace = Trace(Path(args.routes))
        routes = trace.routes()
        sizes = {"layers": routes.shape[1], "used": routes.shape[2], "experts": trace.summary["experts"]}
    sizes |= {key: getattr(args, key) for key in SIZES if getattr(args, key)}
    table = None if args.table is None else libllama.parse_size(args.table)
    (write_giant if args.geometry in giants.GIANTS else write_plain)(args, sizes, routes, table)
    return args.out


def run(args: argparse.Namespace) -> Result:
    if args.kind == "granite":
        from pymoe.lab.samples import granite

        path = granite.fetch(args.quant)
    else:
        path = write_synthetic(args)
    return Result({"path": str(path)}, str(path))
