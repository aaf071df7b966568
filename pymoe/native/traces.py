"""Recorded routes, and what the cache's policies make of them."""

import os
import tempfile
import weakref
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from pymoe.errors import InputError
from pymoe.native import libllama
from pymoe.native.libllama import lib

MOST_NPZ_BYTES = 1 << 30


def npz_as_text(path: Path) -> str:
    """An archive whose `routes` is [tokens, layers, top-k], with `n_prompt` and `n_expert` if it has them."""
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(entry.file_size for entry in archive.infolist()) > MOST_NPZ_BYTES:
                raise ValueError("it unpacks to more than the limit of 1 GiB")
        with np.load(path) as arrays:
            routes, prompt = arrays["routes"].tolist(), int(arrays.get("n_prompt", 0))
            lines = [f"# pymoe-trace experts={int(arrays['n_expert'])}"] if "n_expert" in arrays else []
        for step, token in enumerate(routes):
            lines += (
                f"{step}\t{layer}\t{'P' if step < prompt else 'D'}\t{','.join(map(str, ids))}"
                for layer, ids in enumerate(token)
            )
    except (KeyError, ValueError, TypeError, MemoryError, zipfile.BadZipFile) as error:
        raise InputError(f"{path} does not hold routes of shape [tokens, layers, top-k]: {error}") from error
    return "\n".join(lines)


class Trace:
    def __init__(self, path: Path) -> None:
        with tempfile.NamedTemporaryFile("w") as converted:
            if path.suffix == ".npz":
                converted.write(npz_as_text(path))
                converted.flush()
            self.handle = lib.pymoe_trace_open(os.fsencode(converted.name if path.suffix == ".npz" else path))
        if not self.handle:
            raise InputError(libllama.text_of(lib.pymoe_error()).replace(converted.name, str(path)))
        weakref.finalize(self, lib.pymoe_trace_close, self.handle)
        self.summary = libllama.call("trace_summary", self.handle)

    def simulate(
        self, policy: str, slots: str, warm: int = 0, window: int = 1, accepted: float = 1, cpu_share: float = 0
    ) -> dict[str, Any]:
        options = lib.pymoe_simulation(
            lib.String(os.fsencode(policy)), lib.String(os.fsencode(slots)), warm, window, accepted, cpu_share=cpu_share
        )
        return {"policy": policy} | libllama.call("simulate", self.handle, options)

    def routes(self) -> np.ndarray:
        """[tokens, layers, top-k], over the final tokens that every layer has."""
        by_layer = libllama.call("trace_routes", self.handle)["by_layer"]
        if {len(ids) for layer in by_layer for ids in layer} != {self.summary["top_k"]}:
            raise InputError("the trace's lines differ in their number of experts")
        tokens = min(map(len, by_layer))
        return np.array([layer[-tokens:] for layer in by_layer]).swapaxes(0, 1)
