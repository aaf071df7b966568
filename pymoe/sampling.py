"""From logits to text: upstream's samplers, and stop strings."""

import codecs
import math
import weakref
from collections.abc import Iterable, Iterator, Sequence
from numbers import Integral, Real
from typing import Any

from pymoe.errors import InputError
from pymoe.native import lib


class Sampler:
    """Applies `top_p` before the temperature, as llama-server does. A seed of None is a random one."""

    def __init__(self, temperature: float, top_p: float, seed: int | None) -> None:
        if not (isinstance(temperature, Real) and math.isfinite(temperature)):
            raise InputError(f"temperature must be a number, not {temperature!r}")
        if not (isinstance(top_p, Real) and 0 <= float(top_p) <= 1):
            raise InputError(f"top_p must be a number from 0 to 1, not {top_p!r}")
        if not (seed is None or isinstance(seed, Integral)):
            raise InputError(f"seed must be a whole number, not {seed!r}")
        if temperature > 0:
            random_seed = lib.LLAMA_DEFAULT_SEED
            stages = [
                lib.llama_sampler_init_top_p(top_p, 1),
                lib.llama_sampler_init_temp(temperature),
                lib.llama_sampler_init_dist(random_seed if seed is None else int(seed) % random_seed),
            ]
        else:
            stages = [lib.llama_sampler_init_greedy()]
        self._chain: Any = lib.llama_sampler_chain_init(lib.llama_sampler_chain_default_params())
        weakref.finalize(self, lib.llama_sampler_free, self._chain)
        for stage in stages:
            lib.llama_sampler_chain_add(self._chain, stage)

    def pick(self, context: Any) -> int:
        """The token to follow the context's last batch."""
        return lib.llama_sampler_sample(self._chain, context, -1)


def stop_strings(stop: str | Sequence[str] | None) -> list[str]:
    stops = [] if stop is None else list(stop) if isinstance(stop, Iterable) and not isinstance(stop, str) else [stop]
    if not all(isinstance(each, str) and each for each in stops):
        raise InputError(f"stop must be a string or a list of strings, none of them empty, not {stop!r}")
    return stops


def text_until(stops: Sequence[str], pieces: Iterable[bytes]) -> Iterator[str]:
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
