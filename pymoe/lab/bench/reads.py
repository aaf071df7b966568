"""What the default policy would read in a conversation with a replaying model, by the project's simulator."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import gguf
import numpy as np

from pymoe.lab.bench.workload import POLICY_MEMORY, Workload, replayed_conversation
from pymoe.lab.samples.synthetic import FIRST
from pymoe.native.facts import Facts
from pymoe.native.traces import Trace

POLICY = "forecast"
KV_VALUE_BYTES = 2  # F16


@dataclass(frozen=True)
class Replay:
    routes: np.ndarray  # [steps, layers, top-k], best first
    kv_bytes_per_token: int


def read_replay(facts: Facts) -> Replay:
    """Column t of each router holds step t's experts. A draft head's layer is no part of the conversation."""
    tensors = {tensor.name: tensor for shard in facts.shards for tensor in gguf.GGUFReader(shard).tensors}
    blocks = [f"blk.{layer}." for layer in range(facts.layers) if f"blk.{layer}.nextn.eh_proj.weight" not in tensors]
    routes = []
    for block in blocks:
        scores = -np.ascontiguousarray(tensors[f"{block}ffn_gate_inp.weight"].data[:, : facts.replay_tokens].T)
        best = np.argpartition(scores, facts.top_k - 1)[:, : facts.top_k]
        routes.append(np.take_along_axis(best, np.take_along_axis(scores, best, 1).argsort(), 1))
    cached = [tensors[name] for block in blocks for part in "kv" if (name := f"{block}attn_{part}.weight") in tensors]
    return Replay(np.stack(routes, 1), KV_VALUE_BYTES * sum(int(tensor.shape[1]) for tensor in cached))


def condense(steps: Sequence[int]) -> list[int]:
    """A batch that the policy cannot tell from this one: the tokens that it remembers, after each of the others."""
    recent = list(steps[-POLICY_MEMORY:])
    earlier = list(dict.fromkeys(reversed(steps)))[len(set(recent)) :]
    return [*reversed(earlier), *recent]


def requests(work: Workload) -> list[tuple[str, list[list[int]]]]:
    """Each request's phase, and the replay's steps in each of its batches. An answer's last token opens the next."""
    steps, done = [token - FIRST for token in replayed_conversation(work)], 0
    found = []
    for turn in range(work.turns):
        end = done + (work.turn + 1 if turn else work.prompt)
        found.append(("turn" if turn else "prompt", [condense(steps[done:end])]))
        done = end + work.decode
        found.append(("decode", [[step] for step in steps[end:done]]))
    return found


def traces(work: Workload, routes: np.ndarray) -> list[tuple[str, Trace]]:
    """For each request, its phase and the conversation up to its end, since the simulator gives only a total.

    The simulator counts decoded tokens, and takes a run of them as one batch if its window is wide enough. So all
    tokens are written as decoded, and a prompt token in a further layer of one expert ends each batch.
    """
    layers, number = routes.shape[1], count()
    lines = [f"# pymoe-trace experts={work.facts.experts}"]
    found = []
    with tempfile.TemporaryDirectory() as folder:
        for phase, batches in requests(work):
            for batch in batches:
                for place, step in enumerate(batch, 1):
                    # The last layer computes only the token whose logits are wanted.
                    token, used = next(number), routes[step, : layers - (place < len(batch))].tolist()
                    lines += (f"{token}\t{layer}\tD\t{','.join(map(str, ids))}" for layer, ids in enumerate(used))
                lines.append(f"{next(number)}\t{layers}\tP\t0")
            (path := Path(folder, "trace.tsv")).write_text("\n".join(lines))
            found.append((phase, Trace(path)))
    return found


class Reads:
    """A conversation, ready to be simulated in any amount of memory."""

    def __init__(self, work: Workload, replay: Replay) -> None:
        self._traces = traces(work, replay.routes)
        self._expert_bytes = work.facts.expert_bytes / work.facts.total_experts
        self._taken = work.facts.dense_bytes + work.length * replay.kv_bytes_per_token
        self._facts = work.facts

    def slots(self, memory: int) -> int:
        room = int((memory - self._taken) / self._expert_bytes)
        return min(max(self._facts.top_k, room), self._facts.total_experts)

    def by_phase(self, memory: int) -> dict[str, int]:
        """Bytes, from an empty cache that has all of `memory` but the dense weights and the KV cache."""
        slots = self.slots(memory) + 1  # for the expert that ends each batch
        found: dict[str, int] = {}
        before = 0
        for phase, trace in self._traces:
            tokens = trace.summary["decode_tokens"]
            outcome = trace.simulate(POLICY, str(slots), window=tokens + 1, accepted=tokens + 1)
            misses = round(outcome["misses_per_token"] * tokens)
            found[phase] = found.get(phase, 0) + round((misses - before) * self._expert_bytes)
            before = misses
        return found
