"""A conversation's times against those that `pymoe plan` predicts from the server's own plan."""

import tempfile
from pathlib import Path

from pymoe.lab.bench.reads import read_replay
from pymoe.lab.bench.workload import Figures, Workload, replayed_conversation
from pymoe.lab.samples.synthetic import FIRST
from pymoe.native.traces import Trace
from pymoe.planning import estimate
from pymoe.planning.budget import Plan

PLANNED_TURN = 400  # tokens, as in estimate.Conversation


def trace_of(work: Workload) -> Trace:
    """What a recording of a replaying model's conversation would hold."""
    routes = read_replay(work.facts).routes.tolist()
    # A draft head's layer routes as the first does.
    layers = [(layer, layer % len(routes[0])) for layer in range(work.facts.layers)]
    ids = [[",".join(map(str, used)) for used in step] for step in routes]
    period = 1 + work.decode + work.turn
    with tempfile.TemporaryDirectory() as folder:
        with (path := Path(folder, "trace.tsv")).open("w") as file:
            file.write(f"# pymoe-trace experts={work.facts.experts}\n")
            for place, token in enumerate(replayed_conversation(work)[: work.length - 1]):
                phase = "D" if place >= work.prompt and (place - work.prompt) % period < work.decode else "P"
                step = ids[token - FIRST]
                file.write("".join(f"{place}\t{layer}\t{phase}\t{step[own]}\n" for layer, own in layers))
        return Trace(path)


def compare(work: Workload, run: Figures, likely: estimate.Conversation) -> dict[str, Figures]:
    """By phase, and under `whole` their sums. The plan's own conversation is scaled to this one's tokens."""
    predicted = {
        "prompt": likely.prompt_s * work.prompt / likely.prompt_tokens,
        "turn": likely.turn_s * (work.turns - 1) * work.turn / PLANNED_TURN,
        "decode": likely.token_s * work.turns * work.decode,
    }
    measured = {phase: run["phases"][phase]["seconds"] for phase in predicted}
    for each in (predicted, measured):
        each["whole"] = sum(each.values())
    return {phase: {"predicted_s": s, "over_predicted": measured[phase] / s} for phase, s in predicted.items()}


def against_plan(work: Workload, run: Figures, trace: Trace | None) -> Figures:
    """Without a trace, and with it if there is one. A plan that does not fit predicts nothing."""
    plan, found = Plan.of(run["plan"]), Figures()
    for name, each in {"without_trace": None, **({"with_trace": trace} if trace else {})}.items():
        if likely := estimate.forecast(work.facts, plan, plan.drive_rate, each)["conversation"]:
            found[name] = compare(work, run, likely)
            found["scaled"] = (work.prompt, work.turn) != (likely.prompt_tokens, PLANNED_TURN)
    return found
