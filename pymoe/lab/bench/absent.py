"""The fewest bytes of experts that a card can lack in a replayed conversation, whatever it keeps or fetches ahead."""

import tempfile
from pathlib import Path

import numpy as np

from pymoe.lab.bench.reads import requests
from pymoe.lab.bench.workload import Workload
from pymoe.native import twin
from pymoe.native.traces import Trace


def needed_by_prompt(routes: np.ndarray, steps: list[int]) -> int:
    """Its last tokens may be a batch that the CPU takes, and the last layer computes only the very last."""
    used = routes[steps[: -twin.MOST_TOKENS], :-1]
    return sum(len(np.unique(used[:, layer])) for layer in range(used.shape[1]))


def missed_by_answer(work: Workload, routes: np.ndarray, steps: list[int], slots: int) -> int:
    """Belady's bound, from an empty cache. The further slots hold the experts that are used without being kept."""
    lines = [f"# pymoe-trace experts={work.facts.experts}"]
    for token, step in enumerate(steps):
        lines += (f"{token}\t{layer}\tD\t{','.join(map(str, ids))}" for layer, ids in enumerate(routes[step].tolist()))
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "trace.tsv")).write_text("\n".join(lines))
        outcome = Trace(path).simulate("opt", str(slots + work.facts.top_k))
    return round(outcome["misses_per_token"] * len(steps))


def by_phase(work: Workload, routes: np.ndarray, slots: int) -> dict[str, int]:
    """Each request finds the slots full of what it needs most."""
    found: dict[str, int] = {}
    for phase, batches in requests(work):
        steps = [step for batch in batches for step in batch]
        count = missed_by_answer(work, routes, steps, slots) if phase == "decode" else needed_by_prompt(routes, steps)
        found[phase] = found.get(phase, 0) + max(0, count - slots) * work.facts.expert_bytes // work.facts.total_experts
    return found
