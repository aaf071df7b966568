"""Write a synthetic model with a large public model's architecture, shapes and quant mix, whole or cut."""

from pathlib import Path
from typing import Literal

import numpy as np

from pymoe.errors import InputError
from pymoe.lab.samples import synthetic
from pymoe.lab.samples.giants.compressed import Compressed
from pymoe.lab.samples.giants.cut import Cut
from pymoe.lab.samples.giants.facts import GIANTS
from pymoe.lab.samples.giants.grouped import GptOss, MiniMax
from pymoe.lab.samples.giants.latent import Latent
from pymoe.lab.samples.giants.recurrent import Recurrent

Routes = np.ndarray | Literal["generated"] | None
ARCHITECTURES: dict[str, type[Cut]] = {
    "qwen4exp": Recurrent,
    "deepseek4": Compressed,
    "glm-dsa": Latent,
    "deepseek2": Latent,
    "minimax-m2": MiniMax,
    "gpt-oss": GptOss,
}


def cut_of(name: str, sizes: dict[str, int], table_bytes: int | None = None, seed: int = 0) -> Cut:
    architecture = ARCHITECTURES[GIANTS[name].architecture]
    if table_bytes is not None and architecture is not Recurrent:
        raise InputError(f"--table does not go with --geometry {name}")
    return architecture(GIANTS[name], sizes, table_bytes, seed)


def weight_bytes(name: str, table_bytes: int | None = None, **sizes: int) -> int:
    return synthetic.bytes_of(cut_of(name, sizes, table_bytes).tensors())


def write(
    path: str | Path,
    name: str,
    routes: Routes = None,
    seed: int = 0,
    header_only: bool = False,
    table_bytes: int | None = None,
    **sizes: int,
) -> None:
    """`name` is one of GIANTS, and `sizes` replace its own. `layers` counts those with experts, as routes do."""
    model = cut_of(name, sizes, table_bytes, seed)
    if isinstance(routes, str):
        routes = synthetic.generated_routes(model.g, seed, header_only)
    model.routes = synthetic.fit_routes(model.g, routes)
    w = synthetic.start(path, model.giant.architecture, model.g, model.routes, keys=model.keys())
    (synthetic.finish_header if header_only else synthetic.finish)(w, list(model.tensors()))
