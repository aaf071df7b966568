"""Chooses the context and batch sizes for a server. The memory arithmetic is libllama's own, as for SLOTS=auto."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

from pymoe import hub, limits, native
from pymoe.native import lib
from pymoe.record import Record
from pymoe.stream import Stream

UPSTREAM_PROMPT_CACHE_MIB = 8192
UPSTREAM_CHECKPOINTS = 32
UPSTREAM_PARALLEL = 4
CONTEXTS = (131072, 65536, 32768, 16384, 8192, 4096)
AGENT_CONTEXT = 32768  # what a coding agent needs to be of use
BATCHES = (4096, 2048, 1024, 512)
MOST_FOR_KV = 0.15
MOST_FOR_AGENT_KV = 0.4
MOST_FOR_COMPUTE = 0.12


@dataclass(frozen=True)
class Server:
    """llama-server's settings that take memory. None is ours to choose."""

    context: int | None = None
    batch: int | None = None
    prompt_cache_mib: int | None = None
    device: str | None = None
    checkpoints: int | None = None
    draft: str | None = None

    def __post_init__(self) -> None:
        limits.require("the context (-c)", self.context or 0, 0, limits.MOST_CONTEXT)
        limits.require("the micro-batch (-ub)", self.batch or 0, 0, limits.MOST_BATCH)


@dataclass(frozen=True, eq=False)
class Memory(Record):
    """Bytes, by what they hold."""

    dense: int
    kv: int
    compute: int
    prompt_cache: int
    checkpoints: int
    companions: int  # a draft model, an MTP context and a projector
    overhead: int
    slots: int


@dataclass(frozen=True, eq=False)
class Plan(Record):
    resident: bool
    slots: int  # 0 if the model does not fit
    experts: int  # over all layers
    context: int
    device: str
    budget_bytes: int  # the RAM that may be used
    memory_bytes: int  # the sum of `memory`
    spare_ram_bytes: int  # what a RAM tier under a discrete GPU could usefully take
    memory: Memory
    batch: int


def measure(path: Path, server: Server, stream: Stream, memory: int = 0) -> Plan:
    wanted = lib.llama_context_default_params()
    wanted.n_ctx, wanted.n_ubatch, wanted.n_batch = server.context, server.batch, max(2048, server.batch or 0)
    wanted.n_seq_max = wanted.n_outputs_max = UPSTREAM_PARALLEL
    wanted.kv_unified, wanted.swa_full = True, False
    variables = replace(stream, slots="auto").variables()
    needs = lib.pymoe_server(prompt_cache_mib=UPSTREAM_PROMPT_CACHE_MIB, checkpoints=UPSTREAM_CHECKPOINTS)
    if server.prompt_cache_mib is not None:
        needs.prompt_cache_mib, needs.prompt_cache_chosen = server.prompt_cache_mib, True
    if server.checkpoints is not None:
        needs.checkpoints, needs.checkpoints_chosen = server.checkpoints, True
    if server.draft:
        needs.draft = lib.String(os.fsencode(server.draft))
    with native.loading(variables, wanted, needs):
        plan = native.call("plan", path, native.variable_list(variables), native.model_params(server.device), memory)
    return Plan.of(plan | {"batch": server.batch})


def choose(path: Path, server: Server, stream: Stream, memory: int = 0) -> Plan:
    """The plan for the largest context and batch that take no more than their share from the experts."""
    trained = hub.inspect(path).context_length or CONTEXTS[-1]
    if server.context == 0:
        limits.require("the model's own context (-c 0)", trained, 1, limits.MOST_CONTEXT)
    batch = server.batch or BATCHES[-1]

    def plan_for(context: int, batch: int) -> Plan:
        return measure(path, replace(server, context=context, batch=batch), stream, memory)

    def room(plan: Plan) -> int:
        return plan.memory.kv + plan.memory.compute + plan.memory.slots

    contexts = (
        [server.context]
        if server.context is not None
        else sorted({min(trained, size) for size in CONTEXTS}, reverse=True)
    )
    fits = plan_for(min(contexts[0], AGENT_CONTEXT), batch).resident
    for context in contexts:
        plan = plan_for(context, batch)
        most = MOST_FOR_KV if context > AGENT_CONTEXT else MOST_FOR_AGENT_KV
        if plan.resident or (not fits and plan.slots and plan.memory.kv / room(plan) <= most):
            break
    # A prompt batch reads nearly every expert once, so a streamed prompt's speed grows with its size.
    for larger in BATCHES[:-1] if server.batch is None and not (plan.resident and stream.slots == "auto") else ():
        if (
            larger <= plan.context
            and (tried := plan_for(context, larger)).slots
            and tried.memory.compute / room(tried) <= MOST_FOR_COMPUTE
        ):
            return tried
    return plan
