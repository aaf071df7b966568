"""Interleaved rounds: the contenders take turns, in the opposite order each round."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from pymoe.errors import Error, InputError
from pymoe.lab.bench import crowd, drive, fastest, foreseen, limit, model, whole
from pymoe.lab.bench.lineup import Contender
from pymoe.lab.bench.workload import Figures, Workload
from pymoe.native.traces import Trace


class Race:
    """A contender that fails drops out, so that the others' rounds are not lost."""

    def __init__(
        self, work: Workload, chosen: dict[str, Contender], warm_up: bool, paced: bool, memory: int | None = None
    ) -> None:
        """`memory` is the RAM that a whole conversation's limit has."""
        self.work, self.chosen, self.warm_up = work, dict(chosen), warm_up
        ours = [each for each in chosen.values() if each.streamed]
        self.paced = paced or (bool(ours) and all(each.paced_bytes_per_s for each in ours))
        self.runs: dict[str, list[Figures]] = {name: [] for name in chosen}
        self.failed: dict[str, str] = {}
        self.drive_rates: list[float] = []
        self.fio_rates: list[float | None] = []
        self.rounds = 0
        self.cards: dict[int | None, Figures] = {}
        self.trials: dict[str, dict[str, float | None]] = {}  # by peer, its expected seconds on each back end
        self._memory = memory
        self._loaded: dict[str, model.Entrant] = {}

    @contextmanager
    def _or_drop(self, name: str) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except Error as error:
            self.failed[name] = str(error)
            del self.chosen[name], self.runs[name]
            if not self.chosen:
                raise Error("\n".join(f"{each}: {why}" for each, why in self.failed.items())) from error

    def choose_backends(self) -> None:
        for name, contender in list(self.chosen.items()):
            with self._or_drop(name):
                if seconds := fastest.try_each(self.work, contender):
                    self.trials[name] = seconds
                    best = min((time, device) for device, time in seconds.items() if time is not None)[1]
                    self.chosen[name] = replace(contender, device=best)

    @contextmanager
    def keeping_loaded(self) -> Iterator[None]:
        """Starts every server, side by side, for all the rounds."""
        model.evict(self.work)
        with ExitStack() as servers:

            def start(contender: Contender) -> model.Entrant:
                entrant = servers.enter_context(model.entered(self.work, contender))
                entrant.prepare(-self.work.length if self.warm_up else None)
                return entrant

            with ThreadPoolExecutor(len(self.chosen)) as pool:
                started = {name: pool.submit(start, each) for name, each in self.chosen.items()}
            for name, future in started.items():
                with self._or_drop(name):
                    self._loaded[name] = future.result()
            yield

    def _run(self, name: str) -> Figures:
        if self.work.crowd:
            return crowd.run_once(self.work, self.chosen[name])
        if name not in self._loaded:
            return model.run_once(self.work, self.chosen[name], self.warm_up)
        # Each round has tokens of its own: a repeat would find its experts cached and its routes remembered.
        run = self._loaded[name].time(self.rounds * self.work.length)
        self._loaded[name].rest()  # or it would fill its tier during the next one's turn
        return run

    def _measure_drives(self) -> dict[int, float]:
        if self.paced:
            return {}
        shard = Path(self.work.facts.shards[-1])
        measured = limit.measure_drives(self.work, self.chosen.values())
        self.drive_rates.append(measured[shard.stat().st_dev])
        self.fio_rates.append(drive.best_with_fio(shard))
        return measured

    def _warm_up_machine(self) -> None:
        """With the first contender that cannot rehearse on its own server."""
        if name := next((name for name, each in self.chosen.items() if not each.resident), None):
            with self._or_drop(name):
                (crowd.run_once if self.work.crowd else model.warm_up_machine)(self.work, self.chosen[name])

    def _against_limit(self, name: str) -> dict[str, Figures]:
        run, contender = self.runs[name][-1], self.chosen[name]
        if self.work.cold:
            residents = [self.runs[other][-1] for other, each in self.chosen.items() if each.resident]
            card, device = self.cards[contender.vram], run.get("plan", {}).get("device") or contender.setting("device")
            return whole.against_limit(run, residents, card["bytes"], whole.bus_seconds(card, device.lower() == "cpu"))
        return limit.against_limit(run, [self.runs[each][-1] for each in limit.yardsticks(contender, self.chosen)])

    @cached_property
    def _trace(self) -> Trace | None:
        return foreseen.trace_of(self.work) if self.work.facts.replay_tokens else None

    def _judge_conversations(self, names: Iterable[str]) -> None:
        runs = {name: self.runs[name][-1] for name in names}
        for name, run in runs.items():
            run |= whole.held(run, self.cards[self.chosen[name].vram]["slots"])
        if planned := [run for run in runs.values() if "plan" in run]:
            with ThreadPoolExecutor() as pool:  # each simulates the whole prompt, which takes seconds
                found = [pool.submit(foreseen.against_plan, self.work, run, self._trace) for run in planned]
            for run, future in zip(planned, found, strict=True):
                run["against_plan"] = future.result()

    def round(self) -> Iterator[str]:
        """Yields each contender's name after its turn."""
        if self.work.long_rounds and self.warm_up and not self.rounds:
            self._warm_up_machine()
        measured = self._measure_drives()
        for name in list(self.chosen)[:: -1 if self.rounds % 2 else 1]:
            with self._or_drop(name):
                rate = limit.drive_rate(self.work, self.chosen[name], measured)
                self.runs[name].append(self._run(name) | {"drive_bytes_per_s": rate})
            yield name
        ours = {name: each for name, each in self.chosen.items() if each.streamed and not self.work.crowd}
        if self.work.cold and ours and not self.cards:
            sizes, runs = [each.vram for each in ours.values()], [self.runs[name][-1] for name in ours]
            self.cards = whole.cards(self.work, sizes, self._memory, runs)
        for name in ours:
            self.runs[name][-1]["limit"] = self._against_limit(name)
        if self.work.cold:
            self._judge_conversations(ours)
        self.rounds += 1
