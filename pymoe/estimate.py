"""The speed to expect, from a model's headers and short measurements of this machine."""

import ctypes
from collections.abc import Sequence

import numpy as np

from pymoe import expert_timing, native
from pymoe.budget import Plan
from pymoe.errors import InputError
from pymoe.facts import Facts
from pymoe.traces import Trace

# The default policy's miss rate by share of experts in slots: the best and the worst trace measured.
SHARES = (0, 0.05, 0.125, 0.25, 0.5, 0.75, 1)
FEWEST_MISSES = (1, 0.42, 0.25, 0.13, 0.03, 0.01, 0)
MOST_MISSES = (1, 0.87, 0.71, 0.5, 0.22, 0.06, 0)
OTHER_WORK = 1.1  # attention over a short context, norms and sampling, on top of the weights' own time
EXPOSED_READS = 0.85  # the rest hides behind compute
MARGIN = 1.2
HOP_S = 0.0005  # for a token to change machines on a wired network
RUNS = 6
SKEW_GAIN = 1.5  # real prompts give a few experts most of the rows, which the kernels run faster


def miss_rates(facts: Facts, share: float, trace: Trace | None) -> tuple[float, float]:
    """The highest to expect, and the lowest."""
    if not trace:
        return float(np.interp(share, SHARES, MOST_MISSES)), float(np.interp(share, SHARES, FEWEST_MISSES))
    if trace.summary["layers"] != facts.layers or trace.summary["experts"] > facts.experts:
        raise InputError("the trace is not of this model: its layers or experts differ")
    if share >= 1:
        return 0, 0
    warm = 0 if trace.summary["prompt_tokens"] else trace.summary["decode_tokens"] // 4
    missed = 1 - trace.simulate("default", str(max(1, int(share * facts.total_experts))), warm)["hit_rate"]
    return missed, missed


def speeds(facts: Facts, plan: Plan, drive_rate: float, threads: int, trace: Trace | None) -> dict[str, list[float]]:
    """Decode and prompt tok/s, each as a low and a high. Without `threads`, the plan is for another machine."""
    facts, plan = Facts.of(facts), Plan.of(plan)  # `plan | {...}` is a plain dict
    if not plan.slots:
        return {"decode_tok_s": [0, 0], "prompt_tok_s": [0, 0]}
    share = 1 if plan.resident else (plan.memory.slots + plan.tier_bytes) / facts.expert_bytes
    weights = facts.dense_bytes_per_token + facts.bytes_per_token

    def compute_s(tokens: int) -> float:
        block = expert_timing.time_block(facts, plan.device, threads, tokens, real_weights=False, seconds=0.25)
        return OTHER_WORK * weights / block["bytes_per_s"]

    one = compute_s(1) if threads else OTHER_WORK * plan.decode_compute_s
    slow, fast = (
        one + EXPOSED_READS * missed * facts.bytes_per_token / drive_rate for missed in miss_rates(facts, share, trace)
    )
    many = compute_s(plan.batch) if threads else OTHER_WORK * plan.prompt_compute_s
    reads = max(0, 1 - share) * facts.expert_bytes / drive_rate / plan.pass_tokens
    return ranges(slow, fast, many, reads)


def split_layers(facts: Facts, plans: Sequence[Plan], drive_rates: Sequence[float]) -> list[int]:
    """As `serve --rpc` would. Each plan is for the whole model on one of the machines."""
    doubles, fixed = ctypes.c_double * len(plans), plans[0].memory.dense + plans[0].memory.kv
    rooms = doubles(*map(room_for_layers, plans))
    layer_bytes = ctypes.c_double((facts.expert_bytes + fixed) / facts.layers)
    return native.call("count_layers", len(plans), rooms, doubles(*drive_rates), facts.layers, layer_bytes)["layers"]


def room_for_layers(plan: Plan) -> float:
    return max(1, sum(pool.slot_bytes for pool in plan.pools) + plan.tier_bytes + plan.memory.dense + plan.memory.kv)


def speeds_together(
    facts: Facts, plans: Sequence[Plan], drive_rates: Sequence[float], layers: Sequence[int], trace: Trace | None
) -> dict[str, list[float]]:
    """As `speeds`. A token visits the machines in turn, but in a prompt their drives all read at once."""
    slow = fast = many = reads = 0.0
    for plan, rate, count in zip(plans, drive_rates, layers, strict=True):
        if not (part := count / facts.layers):
            continue
        room = room_for_layers(plan) / part - plan.memory.dense - plan.memory.kv
        share = min(1, max(0, room / facts.expert_bytes))
        most, fewest = (
            part * (OTHER_WORK * plan.decode_compute_s + EXPOSED_READS * missed * facts.bytes_per_token / rate)
            for missed in miss_rates(facts, share, trace)
        )
        slow, fast, many = slow + most, fast + fewest, many + part * OTHER_WORK * plan.prompt_compute_s
        reads = max(reads, part * (1 - share) * facts.expert_bytes / rate / plans[0].pass_tokens)
    used = sum(map(bool, layers))
    hops = HOP_S * used * (RUNS if reads else 1) if used > 1 else 0
    return ranges(slow + hops, fast + hops, many, reads)


def ranges(slow: float, fast: float, many: float, reads: float) -> dict[str, list[float]]:
    """From the seconds of a decoded token at worst and at best, and those of a prompt token's compute and reads."""
    return {
        "decode_tok_s": [1 / slow / MARGIN, MARGIN / fast],
        "prompt_tok_s": [1 / (many + reads) / MARGIN, MARGIN / max(many / SKEW_GAIN, reads)],
    }
