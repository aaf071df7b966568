"""Several clients on one server: what they cost each other, against the same requests one after another."""

import json
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import pairwise
from threading import Event

from pymoe.errors import Error, InputError
from pymoe.lab.bench import model
from pymoe.lab.bench.lineup import Contender
from pymoe.lab.bench.workload import CLIENTS, Figures, Workload, prompt_tokens, totals

SHORT = 20  # tokens of the short request, and of its answer
MOST_LEAD = 32
TEXT_APART = 2048  # tokens between the conversations' places in a real model's text


@dataclass
class Reply:
    """A streamed request, by the client's clock."""

    sent: float = field(default_factory=time.monotonic)
    arrivals: list[float] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)

    @property
    def first_s(self) -> float:
        return self.arrivals[0] - self.sent

    def longest_silence(self, start: float = 0, end: float = float("inf")) -> float:
        """The whole of the longest wait that overlaps that time. The wait for the first token is one."""
        return max(b - a for a, b in pairwise([self.sent, *self.arrivals]) if b > start and a < end)


def lead(work: Workload) -> int:
    """Untimed tokens before a timed part, which leave a conversation's experts in the slots."""
    return min(MOST_LEAD, work.decode)


def check_replay(work: Workload) -> None:
    """A conversation that ran into the next one's part of the replay would find its experts cached."""
    steps, needed = work.facts.replay_tokens, CLIENTS * (lead(work) + CLIENTS + work.decode)
    if 0 < steps < needed:
        raise InputError(
            f"this model replays {steps} tokens, and {CLIENTS} conversations need {needed}: lower --decode"
        )


class Crowd:
    """The clients of one server."""

    def __init__(self, entrant: model.Entrant) -> None:
        self.server, self.streamed, self.plan = entrant.server, entrant.streams, entrant.plan
        self.work = work = entrant.work
        self.apart = work.facts.replay_tokens // CLIENTS or TEXT_APART
        self.opening = 1 if work.facts.replay_tokens else SHORT
        self.text = prompt_tokens(self.server, work, 0, CLIENTS * self.apart + work.prompt + SHORT)

    def ask(self, start: int, length: int, count: int, enough: Callable[[Reply], object] = lambda _: False) -> Reply:
        """With a prompt from that place in the text. `enough` sees every event, and may hang up."""
        reply = Reply()
        for event in self.server.stream(self.text[start : start + length], count, cache_prompt=False):
            if event.get("stop") and (computed := event["timings"]["prompt_n"]) != length:
                raise Error(f"the server computed {computed} tokens of a prompt of {length}")
            if event.get("tokens") and "prompt_progress" not in event:
                reply.arrivals += [time.monotonic()] * len(event["tokens"])
                reply.tokens += event["tokens"]
            if enough(reply):
                break
        return reply

    def vacate(self) -> None:
        """Leaves one token in each seat: the seats share a KV cache, where stale cells would slow attention."""
        for seat in range(json.loads(self.server.get("/props"))["total_slots"]):
            self.server.complete(self.text[:1], 1, id_slot=seat, cache_prompt=False)

    def warm_up(self) -> None:
        """The answers end one by one, so a GPU compiles its shaders for every width of batch."""
        self.ask(0, SHORT, 1)
        self.vacate()
        with ThreadPoolExecutor(CLIENTS) as pool:
            list(pool.map(lambda i: self.ask(i * self.apart, self.opening, lead(self.work) + i), range(CLIENTS)))

    def converse(self, at_once: int) -> tuple[Figures, list[list[int]]]:
        """Every client's conversation, and their answers."""
        starts = [i * self.apart + lead(self.work) + CLIENTS for i in range(CLIENTS)]
        before = totals(self.server, self.streamed)
        with ThreadPoolExecutor(at_once) as pool:
            replies = list(pool.map(lambda start: self.ask(start, self.opening, self.work.decode), starts))
        change = {name: value - before[name] for name, value in totals(self.server, self.streamed).items()}
        answers = [each.tokens for each in replies]
        tokens = sum(map(len, answers))
        seconds = max(each.arrivals[-1] for each in replies) - min(each.sent for each in replies)
        replayed = [self.text[start + 1 : start + 1 + self.work.decode] for start in starts]
        return {
            "tokens": tokens,
            "seconds": seconds,
            "tok_s": tokens / seconds,
            "bytes_per_token": change["bytes_read"] / tokens,
            "longest_silence_s": max(each.longest_silence() for each in replies),
            "reply_s": [each.arrivals[-1] - each.sent for each in replies],
            "followed": answers == replayed if self.work.facts.replay_tokens else None,
            "stats": change if self.streamed else {},
        }, answers

    def long_prompt(self, shift: int = 0, began: Callable[[], None] = lambda: None) -> tuple[Figures, Reply]:
        """A shift leaves it no prefix in common with an earlier one."""
        before = totals(self.server, self.streamed)["bytes_read"]
        reply = self.ask(2 * self.apart + shift, self.work.prompt, 1, lambda _: began())
        return {"seconds": reply.first_s, "bytes": totals(self.server, self.streamed)["bytes_read"] - before}, reply

    def prompt_alone(self) -> Figures:
        self.vacate()
        self.ask(self.apart, self.opening, lead(self.work))
        return self.long_prompt()[0]

    def prompt_beside_reply(self) -> Figures:
        self.vacate()
        under_way, prompt_done = Event(), Event()

        def enough(reply: Reply) -> bool:
            if len(reply.tokens) >= lead(self.work):
                under_way.set()
            return prompt_done.is_set()

        with in_background(
            lambda: self.ask(self.apart, self.opening, self.work.longest_reply, enough), under_way
        ) as talk:
            try:
                figures, prompt = self.long_prompt()
            finally:
                prompt_done.set()
        reply, start, end = talk.result(), prompt.sent, prompt.arrivals[0]
        if len(reply.tokens) >= self.work.longest_reply:
            raise Error(f"a reply of {len(reply.tokens)} tokens did not last for the long prompt")
        return figures | {
            "longest_wait_s": reply.longest_silence(start, end),
            "reply_tokens": sum(start < arrival < end for arrival in reply.arrivals),
        }

    def short_after_prompt(self) -> Figures:
        """The short request is sent when the server says that it has begun the long one."""
        self.vacate()
        begun = Event()
        with in_background(lambda: self.long_prompt(1, begun.set)[1], begun) as long:
            short = self.ask(3 * self.apart, SHORT, SHORT)
        prompt = long.result()
        return {
            "first_token_s": short.first_s,
            "seconds": short.arrivals[-1] - short.sent,
            "prompt_s": prompt.first_s,
            "began_first": short.arrivals[0] < prompt.arrivals[0],
            "ended_first": short.arrivals[-1] < prompt.arrivals[0],
        }


@contextmanager
def in_background(ask: Callable[[], Reply], ready: Event) -> Iterator[Future[Reply]]:
    """Yields once the request has set `ready`, or has ended, and then waits for its end."""
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(ask)
        future.add_done_callback(lambda _: ready.set())
        ready.wait()
        yield future


@contextmanager
def gathered(work: Workload, contender: Contender) -> Iterator[Crowd]:
    """On a new server, which always has the same history."""
    model.evict(work)
    with model.entered(work, contender) as entrant:
        entrant.prepare(None)
        with entrant.watched():
            crowd = Crowd(entrant)
            crowd.warm_up()
            yield crowd
        entrant.server.stop()  # a driver may write its shaders only at the end


def run_once(work: Workload, contender: Contender) -> Figures:
    """The two sides have the same tokens, so each has its own server: a second would find its routes remembered."""
    with gathered(work, contender) as crowd:
        apart, own_answers = crowd.converse(1)
        alone = crowd.prompt_alone()
    with gathered(work, contender) as crowd:
        together, answers = crowd.converse(CLIENTS)
        beside, short = crowd.prompt_beside_reply(), crowd.short_after_prompt()
    return {
        "apart": apart,
        "together": together | {"over_apart": together["tok_s"] / apart["tok_s"]},
        "prompt_alone": alone,
        "prompt_beside": beside | {"over_alone": beside["seconds"] / alone["seconds"]},
        "short": short,
        "followed": apart["followed"] and together["followed"],
        "tokens": [own_answers, answers],
        **({"plan": crowd.plan} if crowd.plan else {}),
    }
