"""The options that shape generated text, checked: samplers and stop strings."""

import codecs
import math
from collections.abc import Generator, Iterable, Mapping, Sequence
from numbers import Integral, Real
from typing import Any

from pymoe.errors import InputError
from pymoe.native.libllama import lib

MOST = 2**31 - 1
# llama-server's other samplers, by its names: the kind, the least and the most. Each is off until it is given.
SAMPLERS: dict[str, tuple[type, float, float]] = {
    "top_k": (int, 0, MOST),
    "min_p": (float, 0, 1),
    "typical_p": (float, 0, 1),
    "top_n_sigma": (float, -1, MOST),
    "repeat_penalty": (float, 0.001, MOST),
    "repeat_last_n": (int, 0, 1 << 24),
    "presence_penalty": (float, -MOST, MOST),
    "frequency_penalty": (float, -MOST, MOST),
    "dry_multiplier": (float, 0, MOST),
    "dry_base": (float, 1, MOST),
    "dry_allowed_length": (int, 0, MOST),
    "dry_penalty_last_n": (int, 0, 1 << 24),
    "xtc_probability": (float, 0, 1),
    "xtc_threshold": (float, 0, 1),
    "mirostat": (int, 0, 2),
    "mirostat_tau": (float, 0, MOST),
    "mirostat_eta": (float, 0, MOST),
}


def require_basics(temperature: float, top_p: float, seed: int | None) -> None:
    if not (isinstance(temperature, Real) and math.isfinite(temperature)):
        raise InputError(f"temperature must be a number, not {temperature!r}")
    if not (isinstance(top_p, Real) and 0 <= float(top_p) <= 1):
        raise InputError(f"top_p must be a number from 0 to 1, not {top_p!r}")
    if not (seed is None or isinstance(seed, Integral)):
        raise InputError(f"seed must be a whole number, not {seed!r}")


def native_seed(seed: int | None) -> int:
    return lib.LLAMA_DEFAULT_SEED if seed is None else int(seed) % lib.LLAMA_DEFAULT_SEED


def checked_sampler(name: str, value: Any) -> float:
    kind, least, most = SAMPLERS[name]
    if not (isinstance(value, Integral if kind is int else Real) and least <= float(value) <= most):
        raise InputError(f"{name} must be a {'whole ' * (kind is int)}number from {least} to {most}, not {value!r}")
    return kind(value)


def checked_biases(biases: Any, vocabulary_size: int) -> list[tuple[int, float]]:
    """A ban stays finite, so that a grammar is always left a token."""
    if not isinstance(biases, Mapping) or not all(
        str(token).isdecimal() and int(token) < vocabulary_size and isinstance(bias, Real) and float(bias) <= MOST
        for token, bias in biases.items()
    ):
        raise InputError(f"logit_bias must be a dict from tokens, 0 to {vocabulary_size - 1}, to numbers")
    return [(int(token), max(-MOST, float(bias))) for token, bias in biases.items()]


def sampling_body(
    vocabulary_size: int, temperature: float = 0, top_p: float = 1, seed: int | None = 0, **others: Any
) -> dict[str, Any]:
    """As fields of a request to llama-server. None is an option that was not given."""
    require_basics(temperature, top_p, seed)
    body: dict[str, Any] = {"temperature": max(0.0, float(temperature)), "top_p": float(top_p), "top_k": 0, "min_p": 0}
    for name, value in others.items():
        if name != "logit_bias" and name not in SAMPLERS:
            raise TypeError(f"unexpected keyword argument {name!r}: the samplers are {', '.join(SAMPLERS)}, logit_bias")
        if value is not None:
            body[name] = checked_sampler(name, value) if name in SAMPLERS else checked_biases(value, vocabulary_size)
    return body | {"seed": native_seed(seed)}


def stop_strings(stop: str | Sequence[str] | None) -> list[str]:
    stops = [] if stop is None else list(stop) if isinstance(stop, Iterable) and not isinstance(stop, str) else [stop]
    if not all(isinstance(each, str) and each for each in stops):
        raise InputError(f"stop must be a string or a list of strings, none of them empty, not {stop!r}")
    return stops


def text_until(stops: Sequence[str], pieces: Iterable[bytes]) -> Generator[str, None, None]:
    """The pieces as text, up to the first stop string. What may be the start of one is held back."""
    held, longest = "", max(map(len, stops), default=0)
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    for piece in pieces:
        held += decoder.decode(piece)
        if found := [held.index(stop) for stop in stops if stop in held]:
            yield held[: min(found)]
            return
        starts = range(max(0, len(held) - longest), len(held))
        certain = next((i for i in starts if any(stop.startswith(held[i:]) for stop in stops)), len(held))
        yield held[:certain]
        held = held[certain:]
    if held:
        yield held
