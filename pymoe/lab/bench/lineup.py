"""The contenders, and how their names spell their settings: KIND[@SLOTS][:SETTING=VALUE…]."""

import os
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any

from pymoe.api.stream import Stream
from pymoe.errors import InputError
from pymoe.lab.bench import card
from pymoe.lab.bench.workload import Workload
from pymoe.native import libllama
from pymoe.planning.rates import HUGE_PAGES
from pymoe.serving.options import Options
from pymoe.terminal import redact
from pymoe.terminal.display import size

HEADROOM = 1.1  # for the context and the compute buffers
MOST_COLD_HEADROOM = 2 << 30  # a conversation's peers get only the context that it needs
CONDITIONS = ("pace", "mirrors", "recall")  # settings that describe the machine and the model, and tune nothing
OFF = ("0", "off", "no", "false")


@dataclass(frozen=True)
class Contender:
    flags: list[str]
    variables: dict[str, str] = field(default_factory=dict)
    memory: int | None = None  # what is left for it; None is all
    resident: bool = False
    mapped: bool = False  # it reads through the page cache, which nothing here can pace
    on_device: int = 0  # bytes of experts that it keeps there
    on_host: int = 0  # and in RAM, beside a GPU
    own_flags: tuple[str, ...] = ()  # those that its name gave
    vram: int | None = None  # what is left of the card for it; None is all
    plain_variables: dict[str, str] | None = None  # if it is `pymoe serve`: those that it has when nothing is tuned
    device: str | None = None  # a peer's own back end for the card; None is the workload's

    @cached_property
    def options(self) -> Options:
        """Kept, since reading them starts a process."""
        return Options(self.flags)

    def setting(self, name: str) -> str:
        return self.variables.get(f"ONEBIT_MOE_{name.upper()}", "").strip()

    def has(self, name: str) -> bool:
        return self.setting(name).lower() not in ("", *OFF)

    @property
    def streamed(self) -> bool:
        return bool(self.setting("slots"))

    @property
    def serves(self) -> bool:
        return self.plain_variables is not None

    @property
    def foresees(self) -> bool:
        """Whether its guesses of a replay's routes are all right."""
        return self.setting("prefetch") != "0" and float(self.setting("recall") or 1) >= 1

    @property
    def mirrors(self) -> list[str]:
        return [path for path in self.setting("mirrors").split(":") if path]

    @property
    def paced_bytes_per_s(self) -> float | None:
        """Of all its drives together."""
        rates = parse_rates(self.setting("pace"))
        return 1e9 * sum(rates[min(i, len(rates) - 1)] for i in range(1 + len(self.mirrors))) if rates else None


def parse_rates(text: str) -> list[float]:
    words = text.split(",") if text else []
    if not all(re.fullmatch(r"\s*\d*\.?\d+\s*", word) and float(word) > 0 for word in words):
        raise InputError(f"{text!r} is not a drive's rate: use GB/s above 0, such as 3.7, or 3.7,0.37 for two drives")
    return list(map(float, words))


def contenders(
    work: Workload, slots: str, memory: int | None, map_memory: int | None, gpu_cache: int, **given: Any
) -> dict[str, Contender]:
    """By kind. `gpu_cache` is the bytes that `slots` come to, and `given` overrides the streamed kinds' settings."""
    experts = work.facts.expert_bytes

    # A replaying model's routers are perfect predictors, so without a recall prefetch would flatter us.
    flattered = work.facts.replay_tokens and given.get("recall") in (None, "")
    usual: dict[str, Any] = {"slots": slots, "warm": False, "prefetch": 0 if flattered else None}

    def streamed(memory: int | None, **own: Any) -> Contender:
        plain = Contender([], Stream(**usual | own | given).variables())
        # The model stands in for the copy on each further paced drive.
        copies = [work.facts.shards[0]] * (len(parse_rates(plain.setting("pace"))) - 1 - len(plain.mirrors))
        mirrors: dict[str, Any] = {"mirrors": [*plain.mirrors, *copies]} if copies else {}
        return Contender(
            ["--repack" if plain.has("repack") else "--no-repack", "--metrics"],
            Stream(**usual | own | given | mirrors).variables(),
            memory,
            on_device=experts if plain.setting("slots") == "100%" else gpu_cache,
            on_host=min(experts, libllama.parse_size(plain.setting("ram") or "0")),
        )

    def serve() -> Contender:
        made = streamed(memory, warm=None, prefetch=None)
        conditions = {name: made.setting(name) or None for name in CONDITIONS if name in given}
        plain: dict[str, Any] = conditions | {"mirrors": made.mirrors or None}
        return replace(made, flags=[], plain_variables=Stream(**plain).variables())

    on_gpu = work.device != "CPU"
    mapped = ["--no-repack", "--load-mode", "mmap", *(["--cpu-moe"] if on_gpu else [])]
    found = {
        "serve": serve(),
        "pymoe": streamed(memory),
        "pymoe-no-prefetch": streamed(memory, prefetch=0),
        "pymoe-threads": streamed(memory, engine="threads"),
        "pymoe-full": streamed(None, slots="100%"),
        "pymoe-repack": streamed(memory, repack=True),
        "prior-art": streamed(memory, policy="lru", overlap=False, engine="threads", prefetch=0),
        "resident": Contender(["--no-repack", "--load-mode", "dio"], HUGE_PAGES, resident=True, on_device=experts),
        "resident-repack": Contender(["--load-mode", "dio"], HUGE_PAGES, resident=True, on_device=experts),
        "mmap": Contender(mapped, {}, map_memory or memory, mapped=True),
    }
    if on_gpu:
        # Without a map upstream pins the experts, which makes its uploads several times as fast.
        pinned, cache = ["--cpu-moe", "--load-mode", "none"], ["--moe-cache-mib", str(max(1, gpu_cache >> 20))]
        cached = Contender([*pinned, *cache], on_device=gpu_cache, on_host=experts)
        found |= {
            "pymoe-ram": streamed(memory, ram=experts),
            "pymoe-staging": streamed(memory, staging=True),
            "cpu-moe": Contender(pinned, on_host=experts),
            "moe-cache": cached,
            "moe-cache-cpu": replace(cached, flags=[*cached.flags, "--moe-cache-cpu-share", "0.5"]),
            "moe-cache-mmap": replace(found["mmap"], flags=[*mapped, *cache], on_device=gpu_cache),
        }
    return found


def parse_name(name: str) -> tuple[str, str, dict[str, str]]:
    """The kind, the slots and the settings. A colon that no `SETTING=` follows is part of a value."""
    head, *pairs = re.split(r":(?=[\w-]+=)", name)
    kind, _, slots = head.partition("@")
    settings = {key.lower().replace("-", "_"): value for key, _, value in (pair.partition("=") for pair in pairs)}
    known = [*(each.name for each in fields(Stream)), "flags", "vram"]
    if unknown := [key for key in settings if key not in known]:
        raise InputError(f"{name}: there is no setting {unknown[0]!r}: use {', '.join(known)}")
    return kind, slots, settings


class Lineup:
    """Makes contenders from their names, with what one invocation gives to all of them."""

    def __init__(
        self,
        work: Workload,
        slots: str,
        memory: int | None,
        map_memory: int | None,
        flags: Sequence[str],
        vram: Sequence[str] = (),
        **given: Any,
    ) -> None:
        self.work, self.slots, self.memories, self.flags, self.given = work, slots, (memory, map_memory), flags, given
        self.host_room = libllama.call("host_memory")["available"]
        self.room = self.host_room if work.device == "CPU" else libllama.device_memory(work.device)[0]
        self.vram = vram
        for each in vram:
            card.require(work.device, libllama.parse_size(each), self.room)

    def slot_bytes(self, slots: str, vram: int | None = None) -> int:
        if slots == "auto":
            return min(self.work.facts.expert_bytes, (vram or self.room) * 3 // 4)
        return libllama.call("size_slots", self.work.facts.shards[0], slots)["bytes"]

    def make(self, name: str, vram: str = "") -> Contender:
        """`vram` is for a contender that has none of its own, and is not resident."""
        kind, own_slots, settings = parse_name(name)
        try:
            own_flags = shlex.split(settings.pop("flags", ""))
        except ValueError as error:
            raise InputError(f"{name}: its flags do not parse: {error}") from error
        own_slots = settings.pop("slots", own_slots)
        slots, (memory, map_memory) = (own_slots, (None, None)) if own_slots else (self.slots, self.memories)
        if kind == "serve" and not own_slots:
            slots = "auto"
        own_vram = settings.pop("vram", None)
        left = libllama.parse_size(text) if (text := vram if own_vram is None else own_vram) else None
        if left is not None:
            card.require(self.work.device, left, self.room)
        known = contenders(self.work, slots, memory, map_memory, self.slot_bytes(slots, left), **self.given | settings)
        if kind not in known:
            raise InputError(f"there is no contender {name!r} on {self.work.device}: use {', '.join(known)}")
        contender = known[kind]
        if not contender.streamed and (own_device := settings.pop("device", None)):
            contender = replace(contender, device=self.same_card(name, own_device))
        if own_vram and contender.resident:
            raise InputError(f"{name}: a resident contender gets the whole card")
        if settings and not contender.streamed:
            besides = "" if contender.resident else ", besides vram"
            raise InputError(f"{name}: {kind} is upstream, so its only settings are flags and device{besides}")
        if contender.setting("recall") and not self.work.facts.replay_tokens:
            raise InputError("a recall can be set only for a model that replays routes")
        if missing := [path for path in contender.mirrors if not os.path.exists(path)]:
            raise InputError(f"the mirror {missing[0]} does not exist")
        Options([*self.flags, *own_flags]).require_backends(contender.setting("device"))
        flags = [*contender.flags, *self.flags, *own_flags]
        return replace(contender, flags=flags, own_flags=tuple(own_flags), vram=None if contender.resident else left)

    def same_card(self, name: str, device: str) -> str:
        if (found := libllama.find_device(device)) not in (choices := libllama.backends_of_card(self.work.device)):
            raise InputError(f"{name}: a peer runs on the benchmark's own card: use {' or '.join(choices)}")
        return found

    def on_each_card(self, name: str) -> dict[str, Contender]:
        """With several sizes of card, there is one for each, and its name says which."""
        first, shown = self.make(name, *self.vram[:1]), redact.word(name)
        if len(self.vram) < 2 or first.resident or "vram" in parse_name(name)[2]:
            return {shown: first}
        return {f"{shown}:vram={each}": self.make(name, each) for each in self.vram}

    def lack(self, loaded: Sequence[Contender]) -> str | None:
        """The memory that is too small for all of these at once, if any is."""
        weights = sum(each.on_device + self.work.facts.dense_bytes for each in loaded)
        needed = min(HEADROOM * weights, weights + MOST_COLD_HEADROOM) if self.work.cold else HEADROOM * weights
        if needed > (room := min((each.vram or self.room for each in loaded), default=self.room)):
            return f"{size(room)} on {self.work.device}"
        return f"{size(self.host_room)} of RAM" if sum(each.on_host for each in loaded) > self.host_room else None

    def objection(self, contender: Contender, paced: bool) -> str | None:
        if contender.mapped and paced:
            return "a memory map cannot be paced, so it would read a faster drive than pymoe does"
        if not contender.streamed and not contender.mapped and (lack := self.lack([contender])):
            return f"it loads the whole model, which does not fit in {lack}"
        return None

    def usual_names(self) -> list[str]:
        if self.work.cold:
            return ["serve", "resident"]
        if self.work.crowd:
            return ["pymoe", "pymoe:schedule=batch"]
        if self.work.device == "CPU":
            return ["pymoe", "resident", "resident-repack", "mmap", "prior-art"]
        unpinned = ["moe-cache-mmap"] if self.lack([self.make("moe-cache")]) or any(self.memories) else []
        return ["pymoe", "resident", "mmap", "moe-cache", "moe-cache-cpu", *unpinned, "prior-art"]

    def choose(self, names: Sequence[str] | None) -> tuple[dict[str, Contender], dict[str, str]]:
        """The contenders, and why any of the usual ones are left out. One that was named is refused instead."""
        made = {shown: each for name in names or self.usual_names() for shown, each in self.on_each_card(name).items()}
        paced = bool(self.given.get("pace")) or any(each.paced_bytes_per_s for each in made.values())
        left_out = {name: why for name, each in made.items() if (why := self.objection(each, paced))}
        if names and left_out:
            raise InputError("; ".join(f"{name} cannot run: {why}" for name, why in left_out.items()))
        return {name: each for name, each in made.items() if name not in left_out}, left_out
