"""One server's part in a benchmark: how it starts, and how its rounds are timed."""

import mmap
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path

from pymoe import system
from pymoe.errors import Error, InputError
from pymoe.lab.bench import bus, card, serve
from pymoe.lab.bench.cold import cold_cache
from pymoe.lab.bench.lineup import Contender
from pymoe.lab.bench.server import Server
from pymoe.lab.bench.workload import (
    CLIENTS,
    Figures,
    Workload,
    add_up,
    converse,
    rehearse,
    shorten,
    whole_text,
)
from pymoe.native import libllama

QUIET_S = 1.5  # an idle server starts to fill its memory after a second


@contextmanager
def leave_only(memory: int | None) -> Iterator[None]:
    """Holds the rest of the available memory, so that the page cache has a budget too."""
    surplus = libllama.call("host_memory")["available"] - memory if memory else 0
    if surplus <= 0:
        yield
        return
    if len(Path("/proc/swaps").read_text().splitlines()) > 1:
        raise InputError("--memory cannot hold memory back while swap is on: run swapoff -a")
    with mmap.mmap(-1, surplus, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS) as held:
        held.madvise(mmap.MADV_HUGEPAGE)
        for offset in range(0, surplus, mmap.PAGESIZE):
            held[offset] = 1
        yield


def evict(work: Workload) -> None:
    for shard in work.facts.shards:
        system.evict(Path(shard))


def server_flags(work: Workload) -> list[object]:
    batch = work.batch or max(512, work.prompt)
    flags: list[object] = ["-m", work.facts.shards[0], "-c", work.length + 64, "-t", work.threads]
    if work.crowd:  # as under serve, the seats share the context, and the long prompt is one batch
        flags += ["-np", CLIENTS, "--kv-unified", "-b", max(batch, work.length)]
    else:
        flags += ["-np", 1, "-b", batch]
    flags += ["-ub", batch, "--cache-ram", 0, "-fit", "off"]
    return [*flags, "-dev", "none" if work.device == "CPU" else work.device]


def streamer_figures(before: dict[str, int], after: dict[str, int]) -> Figures:
    """From the counters before and after decoding."""
    change = {name: after[name] - before[name] for name in after}
    return {
        "slots": after["slots"],
        "slot_bytes": after["slot_bytes"],
        "ram_slots": after.get("ram_slots", 0),
        "ram_resident": after.get("ram_resident", 0),
        "prompt_misses": before["misses"],
        "decode_stats": change,
        "waiting_bytes_per_s": change["bytes_read"] / change["drive_ms"] * 1000 if change["drive_ms"] else None,
    }


def settle(server: Server) -> float:
    """Waits until an idle server has stopped filling its memory, and returns the seconds that it took to fill."""
    start = changed = time.monotonic()
    last = None
    while time.monotonic() - changed < QUIET_S:
        counters = server.counters()
        state = counters["bytes_read"], counters.get("ram_resident", 0)
        if state != last:
            last, changed = state, time.monotonic()
        elif 0 < counters.get("ram_slots", 0) <= state[1]:
            break
        time.sleep(0.1)
    return changed - start


class Entrant:
    """A contender's running server."""

    def __init__(self, work: Workload, contender: Contender, cache: Mapping[str, str] | None = None) -> None:
        """`cache` holds the variables that give it a cache folder of its own."""
        work = replace(work, device=contender.device or work.device)
        self.work, self.contender = work, contender
        self.plan: Figures = {}
        # The user's config.ini would tune every contender.
        machine = {"XDG_CONFIG_HOME": os.devnull, **bus.variables(work), **(cache or {})}
        if contender.serves:
            self.server, self.plan = serve.start(work, contender, machine)
        else:
            self.server = Server([*server_flags(work), *contender.flags], {**contender.variables, **machine})
        self.fill_s = 0.0
        with self.watched():
            # A model that fits is loaded whole, and then has no counters.
            self.streams = contender.streamed and "bytes_read" in self.server.counters()
            self.load_bytes = self.server.proc("io", "read_bytes")

    @contextmanager
    def watched(self) -> Iterator[None]:
        """Whatever goes wrong ends the server, and a failed request comes with the end of its log."""
        try:
            yield
        except BaseException as error:
            self.server.kill()
            if isinstance(error, OSError):
                raise Error(f"llama-server failed: {error}\n{self.server.last_lines()}") from error
            raise

    @property
    def micro_batch(self) -> int | None:
        own = self.contender.options.number("--ubatch-size")
        return self.plan.get("batch") or own or self.work.batch

    def rest(self) -> None:
        if self.streams and (self.contender.has("ram") or self.contender.has("warm") or self.plan.get("tier_bytes")):
            with self.watched():
                self.fill_s = settle(self.server)

    def prepare(self, warm_up: int | None) -> None:
        """`warm_up` is where in the text an untimed conversation starts."""
        with self.watched():
            if self.work.device != "CPU":
                rehearse(self.server, self.work, self.micro_batch)
        if warm_up is not None:
            self.practise(self.work, warm_up)
        self.rest()

    def practise(self, work: Workload, start: int = 0) -> None:
        """An untimed conversation."""
        with self.watched():
            converse(self.server, work, whole_text(self.server, work, start), streamed=False)

    def time(self, start: int) -> Figures:
        """One conversation, from that place in the text."""
        with self.watched():
            text = whole_text(self.server, self.work, start)
            steps, tokens = converse(self.server, self.work, text, self.streams)
            counters = self.server.counters() if self.streams else {}
            peak = self.server.proc("status", "VmHWM")
        phases = add_up(steps)
        prompt, decode = phases["prompt"], phases["decode"]
        run = {
            "load_s": self.server.load_s,
            "load_bytes": self.load_bytes,
            "fill_s": self.fill_s,
            "whole_s": sum(phase["seconds"] for phase in phases.values()),
            **{f"{name}_tok_s": phase["tokens"] / phase["seconds"] for name, phase in phases.items()},
            "prompt_bytes": prompt["bytes"],
            "prompt_bytes_per_s": prompt["bytes"] / prompt["seconds"],
            "decode_bytes_per_token": decode["bytes"] / decode["tokens"],
            "peak_bytes": peak,
            "followed": tokens == text if self.work.facts.replay_tokens else None,
            "phases": phases,
            "requests": steps,
            "tokens": tokens[self.work.prompt :],
            **({"plan": self.plan} if self.plan else {}),
        }
        if counters:
            without_decode = {name: value - decode["stats"][name] for name, value in counters.items()}
            run |= streamer_figures(without_decode, counters) | {"prompt_misses": prompt["stats"]["misses"]}
        return run


@contextmanager
def entered(work: Workload, contender: Contender) -> Iterator[Entrant]:
    """Its server, in the memory that it is left, and without what earlier servers have kept."""
    keeps = contender.serves or (work.cold and contender.streamed)
    with (
        card.leave_only(work.device, contender.vram),
        leave_only(contender.memory),
        cold_cache() if keeps else nullcontext() as cache,
    ):
        entrant = Entrant(work, contender, cache)
        with entrant.server:
            yield entrant


def warm_up_machine(work: Workload, contender: Contender) -> None:
    """A short conversation on a server of its own, which leaves compiled shaders and the machine's measurements."""
    with entered(work, contender) as entrant:
        entrant.practise(shorten(work, entrant.micro_batch))
        entrant.server.stop()  # a driver may write its shaders only at the end


def run_once(work: Workload, contender: Contender, warm_up: bool) -> Figures:
    """On a cold server."""
    evict(work)
    with entered(work, contender) as entrant:
        if not work.cold:
            entrant.prepare(0 if warm_up else None)
        elif contender.resident:  # it has nothing to warm but its shaders
            entrant.prepare(None)
        return entrant.time(0)
