"""One model on one device, resident and then streamed: are the logits equal, and how fast does each run?"""

import sys
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from pymoe.api.model import Model
from pymoe.api.stream import Stream
from pymoe.doctor import isolated
from pymoe.errors import Error
from pymoe.lab import quality
from pymoe.native import libllama

SLOTS = "25%"
TIMEOUT_S = 300


@dataclass(frozen=True)
class Speed:
    prompt_tok_s: float
    decode_tok_s: float


@dataclass(frozen=True)
class Trial:
    device: str
    exact: bool = False
    error: str = ""
    hardware: str = ""
    resident: Speed | None = None
    streamed: Speed | None = None
    stats: dict[str, object] | None = None


def measure(model: Model, prompt: int, decode: int) -> tuple[np.ndarray, Speed]:
    tokens = np.random.default_rng(0).integers(model.vocabulary_size, size=prompt).tolist()
    warm_up = [model.logits(tokens), model.logits(tokens[:2], 1)]  # a GPU compiles its shaders
    start = time.perf_counter()
    whole = model.logits(tokens)
    middle = time.perf_counter()
    singly = model.logits(tokens[:decode], 1)
    speed = Speed(prompt / (middle - start), decode / (time.perf_counter() - middle))
    return np.concatenate([*warm_up, whole, singly]), speed


def compare(path: str, device: str, prompt: int, decode: int) -> Trial:
    with Model(path, None, device, context=prompt) as model:
        expected, resident = measure(model, prompt, decode)
    if not (np.isfinite(expected).all() and expected.std() > 0):
        raise Error("the resident model's logits are constant or not finite")
    with Model(path, Stream(slots=SLOTS, warm=False), device, context=prompt) as model:
        logits, streamed = measure(model, prompt, decode)
    hardware = libllama.describe_device(device).strip()
    return Trial(device, quality.identical(logits, expected), "", hardware, resident, streamed, asdict(model.stats))


def run(path: Path, device: str, prompt: int, decode: int) -> Trial:
    try:
        result: Any = isolated.ask(__name__, path, device, prompt, decode, timeout_s=TIMEOUT_S)
    except Error as error:
        return Trial(device, error=str(error))
    return Trial(**result | {key: Speed(**result[key]) for key in ("resident", "streamed")})


if __name__ == "__main__":
    isolated.answer(lambda: asdict(compare(sys.argv[1], sys.argv[2], int(sys.argv[3]), int(sys.argv[4]))))
