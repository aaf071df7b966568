"""Upstream's programs, as built into this package, and the launchers that put them on the PATH."""

import os
import signal
import sys
from collections.abc import Mapping, Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import NoReturn

from pymoe import certificates
from pymoe.errors import Error


def folder() -> Path:
    """Holds the programs and libllama.so, so it also serves as LLAMA_CPP_LIB_PATH."""
    try:
        spec = find_spec("pymoe._native.bindings")
    except ModuleNotFoundError:
        spec = None
    if not spec or not spec.origin:
        raise Error("pymoe has no native build: run pip install . in its checkout")
    return Path(spec.origin).parent


def path(name: str) -> Path:
    return folder() / name


def become(name: str, arguments: Sequence[str] | None = None, env: Mapping[str, str] = os.environ) -> NoReturn:
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    words = [str(path(name)), *(sys.argv[1:] if arguments is None else arguments)]
    os.execve(path(name), words, certificates.added_to(env))


server = partial(become, "llama-server")
cli = partial(become, "llama-cli")
bench = partial(become, "llama-bench")
perplexity = partial(become, "llama-perplexity")
quantize = partial(become, "llama-quantize")
gguf_split = partial(become, "llama-gguf-split")
