"""The conversation that every contender holds, and what each of its requests took."""

import argparse
import inspect
import math
import time
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

from pymoe.errors import InputError
from pymoe.lab import samples
from pymoe.lab.bench.server import Server
from pymoe.lab.samples.synthetic import FIRST
from pymoe.native.facts import Facts

POLICY_MEMORY = 1024  # tokens whose routes the default policy remembers
REHEARSED_TOKENS = 12
REHEARSED_PROMPT = 4096  # attention picks other shaders as the context grows, but not beyond this
CYCLE = 600  # the steps of a replay that a conversation's prompt goes round
PIECE = 4096  # characters
CLIENTS = 4  # in a crowd
LEAST_LONG_REPLY = 2048
HELD = "held_experts"  # a gauge: the distinct experts in slots or in the RAM tier

Figures = dict[str, Any]


@dataclass(frozen=True)
class Workload:
    """A prompt and `turns` answers. Before each answer but the first come `turn` more tokens, as a tool's result."""

    facts: Facts
    device: str
    threads: int
    prompt: int
    decode: int
    turn: int = 0
    turns: int = 1
    batch: int | None = None  # None holds the whole prompt
    cold: bool = False  # a whole conversation: nothing precedes it on its server, and its times are the client's
    crowd: bool = False  # several clients: answers of `decode` tokens, and a long prompt beside a reply
    bus_divisor: int = 1  # how many times narrower the card's bus is made

    @property
    def long_rounds(self) -> bool:
        """They take minutes, so only the machine is warmed up, and not each contender."""
        return self.cold or self.crowd

    @property
    def longest_reply(self) -> int:
        """The room for a crowd's reply that has to outlast the prompt."""
        return max(self.prompt, LEAST_LONG_REPLY, CLIENTS * self.decode)

    @property
    def length(self) -> int:
        if self.crowd:
            return self.prompt + self.longest_reply + 256
        return self.prompt + self.turns * (1 + self.decode) + (self.turns - 1) * self.turn


def check_replay(work: Workload, conversations: int) -> None:
    """A replay may start over only if the policy has forgotten it by then."""
    steps = work.facts.replay_tokens
    needed = work.length - work.prompt + 2 if work.cold else conversations * work.length
    if 0 < steps < min(needed, POLICY_MEMORY):
        raise InputError(
            f"this model replays {steps} tokens, and each server would run {needed}: lower --prompt or --decode, "
            f"or replay at least {POLICY_MEMORY}, so that the eviction policy cannot learn the repeats"
        )


def text_tokens(server: Server, enough: float) -> list[int]:
    """The sample text and then a long program, in pieces: some tokenizers take quadratic time."""
    text = samples.text() + inspect.getsource(argparse)
    tokens: list[int] = []
    for start in range(0, len(text), PIECE):
        if len(tokens) < enough:
            tokens += server.post("/tokenize", content=text[start : start + PIECE])["tokens"]
    return tokens


def prompt_tokens(server: Server, work: Workload, start: int = 0, count: int | None = None) -> list[int]:
    """Tokens of a text that starts over at its end. A replaying model's text is its steps."""
    end, steps = start + (work.prompt if count is None else count), work.facts.replay_tokens
    text = range(FIRST, FIRST + steps) if steps else text_tokens(server, math.inf if start < 0 else end)
    return [text[i % len(text)] for i in range(start, end)]


def replayed_conversation(work: Workload) -> list[int]:
    """The prompt goes round the replay's first steps, and the rest follows from there, so none of it was seen."""
    steps, rest = work.facts.replay_tokens, work.length - work.prompt + 1
    cycle = min(CYCLE, work.prompt - 1, steps - rest if steps > rest else steps)
    return [FIRST + i % cycle for i in range(work.prompt - 1)] + [FIRST + (cycle + i) % steps for i in range(rest)]


def whole_text(server: Server, work: Workload, start: int = 0) -> list[int]:
    """As long as the workload, with what a replaying model will answer in its places."""
    if work.cold and work.facts.replay_tokens:
        return replayed_conversation(work)
    return prompt_tokens(server, work, start, work.length)


def totals(server: Server, streamed: bool) -> dict[str, int]:
    return server.counters() if streamed else {"bytes_read": server.proc("io", "read_bytes")}


def request(
    server: Server, streamed: bool, phase: str, tokens: list[int], count: int, cold: bool = False
) -> tuple[Figures, list[int]]:
    """One request's figures, and its answer."""
    before, start = totals(server, streamed), time.monotonic()
    reply = server.complete(tokens, count, cache_prompt=cold or phase != "prompt")
    waited = time.monotonic() - start
    after = totals(server, streamed)
    change = {name: value - before[name] for name, value in after.items()}
    timings = reply["timings"]
    # The server books decode's first batch as a prompt, and the counters cover that batch too.
    booked = (timings["prompt_ms"] + (timings["predicted_ms"] if phase == "decode" else 0)) / 1000
    step = {
        "phase": phase,
        "tokens": len(reply["tokens"]) if phase == "decode" else timings["prompt_n"],
        "seconds": waited if cold else booked,
        "server_s": booked,
        "bytes": change["bytes_read"],
        "needed_bytes": change.get("needed_bytes", change["bytes_read"]),
        "drafted": timings.get("draft_n", 0),
        "accepted": timings.get("draft_n_accepted", 0),
        "stats": change if streamed else {},
        **({HELD: after[HELD]} if HELD in after else {}),
    }
    return step, reply["tokens"]


def converse(server: Server, work: Workload, text: list[int], streamed: bool) -> tuple[list[Figures], list[int]]:
    """Every request's figures, and the whole conversation: `text`, with the answers in their places."""
    steps: list[Figures] = []
    tokens: list[int] = []
    for turn in range(work.turns):
        tokens += text[len(tokens) : len(tokens) + (work.turn if turn else work.prompt)]
        for phase, count in (("turn" if turn else "prompt", 1), ("decode", work.decode)):
            step, answer = request(server, streamed, phase, tokens, count, work.cold)
            steps.append(step)
            tokens += answer
    return steps, tokens


def shorten(work: Workload, micro_batch: int | None) -> Workload:
    """The same shapes of micro-batch, without most of the repeats. None is one that holds the whole prompt."""
    step = micro_batch or work.prompt
    spare = max(0, work.prompt - max(REHEARSED_PROMPT, 2 * step)) // step * step
    return replace(
        work, prompt=work.prompt - spare, decode=min(work.decode, REHEARSED_TOKENS), turns=min(work.turns, 2)
    )


def rehearse(server: Server, work: Workload, micro_batch: int | None = None) -> None:
    """Has a GPU compile its shaders: the same batch shapes, of one repeated token, which needs few experts."""
    short = shorten(work, micro_batch or work.batch)
    # From the text's end, so that neither it nor the answers to it are about to be timed.
    token = prompt_tokens(server, work, -2 * REHEARSED_TOKENS, 1)
    converse(server, short, token * short.length, streamed=False)


def add_up(steps: list[Figures]) -> dict[str, Figures]:
    """The requests' figures by phase."""
    phases: dict[str, Figures] = {}
    for step in steps:
        total = phases.setdefault(step["phase"], {"stats": Counter()})
        total["stats"].update(step["stats"])
        total |= {key: total.get(key, 0) + value for key, value in step.items() if key not in ("phase", "stats", HELD)}
    return phases
