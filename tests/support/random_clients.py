"""Clients that grow, edit and share conversations at random, and the oracle that their answers are held to."""

import http.client
import json
import random
import string
import time
from contextlib import closing
from dataclasses import dataclass, field

from pymoe.lab.samples.synthetic import FIRST
from support.narrow_models import GEOMETRY

WORDS = range(FIRST, GEOMETRY["vocab"])
PATIENCE_S = 120
TOLERANCE = 1e-4  # of a log-probability. One cell that is lost moves it further
CHAT, RAW = "/v1/chat/completions", "/completion"


@dataclass(repr=False)
class Exchange:
    route: str
    body: dict
    too_long: bool = False
    hang_up_after: float | None = None  # seconds

    choices: dict = field(default_factory=dict)  # each is a list of steps, with their `id` and `top_logprobs`
    reused: int = 0
    sent: float = 0
    ended: float = 0
    ending: str = "cut"  # or "answered", "error", "hung up", "refused" or "timed out"
    error: dict | None = None
    had_headers: bool = False

    def __repr__(self):
        asked = {
            key: len(value) if isinstance(value, list) and key != "lora" else value for key, value in self.body.items()
        }
        return f"{asked} reused {self.reused} and ended {self.ending} {self.error or ''}"

    def take(self, event):
        if "error" in event:
            self.ending, self.error = "error", event["error"]
            return
        self.reused = max(self.reused, event.get("timings", {}).get("cache_n", 0))
        for choice in event["choices"] if self.route == CHAT else [event]:
            steps = (choice.get("logprobs") or {}).get("content") or choice.get("completion_probabilities") or []
            self.choices.setdefault(choice["index"], []).extend(steps)

    def read(self, response):
        self.had_headers = True
        if response.status != 200 or not self.body.get("stream"):
            whole = json.load(response)
            assert (response.status != 200) == ("error" in whole), whole
            for event in whole if isinstance(whole, list) else [whole]:
                self.take(event)
        else:
            for line in response:
                if line.startswith(b"data: {"):
                    self.take(json.loads(line[6:]))
                if self.hang_up_after is not None and time.monotonic() > self.sent + self.hang_up_after:
                    raise TimeoutError
        wanted = {index: self.body["max_tokens"] for index in range(self.body.get("n", 1))}
        if not self.error and {index: len(steps) for index, steps in self.choices.items()} == wanted:
            self.ending = "answered"

    def run(self, port):
        self.sent = time.monotonic()
        with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=PATIENCE_S)) as connection:
            try:
                connection.request("POST", self.route, json.dumps(self.body))
                connection.sock.settimeout(self.hang_up_after or PATIENCE_S)
                self.read(connection.getresponse())
            except TimeoutError:
                self.ending = "hung up" if self.hang_up_after else "timed out"
            except ConnectionRefusedError:
                self.ending = "refused"
            except (OSError, http.client.HTTPException):
                pass
        self.ended = time.monotonic()
        return self


def gaps(exchange, oracle):
    """By choice and step. The oracle computes all from the start, and is made to say the same tokens."""
    found = {}
    for index, steps in exchange.choices.items():
        if not steps:
            continue
        forced = "root ::= " + " ".join(f"<[{step['id']}]>" for step in steps)
        body = {key: exchange.body[key] for key in ("prompt", "messages", "lora", "logprobs") if key in exchange.body}
        body |= {"grammar": forced, "max_tokens": len(steps), "n_probs": 8, "top_logprobs": 8, "cache_prompt": False}
        again = Exchange(exchange.route, body).run(oracle.port)
        assert again.ending == "answered" and again.reused == 0, again
        for place, (step, right) in enumerate(zip(steps, again.choices[0], strict=True)):
            expected = {top["id"]: top["logprob"] for top in right["top_logprobs"]}
            assert step["id"] == right["id"] and step["top_logprobs"]
            found[index, place] = max(abs(t["logprob"] - expected.get(t["id"], 1)) for t in step["top_logprobs"])
    return found


class Client:
    """A conversation is a list of turns, each a list of tokens. A chat spells them as letters."""

    def __init__(self, seed, setup, openings):
        self.random, self.setup, self.openings = random.Random(seed), setup, openings
        self.route = self.random.choice([RAW, RAW, CHAT])
        self.model = self.random.choice(setup.models)
        self.scale = self.random.choice([None, None, 0, 0.5]) if setup.adapter else None
        self.turns = []

    def chance(self, share):
        return self.random.random() < share

    def words(self, most):
        return self.random.choices(WORDS, k=self.random.randint(1, most))

    def move_on(self):
        move = self.random.choice(["go on"] * 5 + ["edit", "edit", "cut", "again", "anew"])
        if move == "anew" or not self.turns:
            self.turns = [list(self.random.choice(self.openings)), self.words(60)]
        elif move == "edit":
            turn = self.random.choice(self.turns)
            turn[self.random.choice([self.random.randrange(len(turn)), -1])] = self.random.choice(WORDS)
        elif move == "cut":
            self.turns = self.turns[: 2 * self.random.randint(1, len(self.turns) // 2)]
            self.turns[-1] = self.turns[-1][: self.random.randint(1, len(self.turns[-1]))]
        if len(self.turns) % 2 and move == "again":
            self.turns.pop()
        elif len(self.turns) % 2:
            self.turns.append(self.words(self.random.choice([5, 40, 200])))

    def length(self):
        return sum(map(len, self.turns)) + 40 * (len(self.turns) + 1) * (self.route == CHAT)

    def prompt(self, turns):
        if self.route == RAW:
            return {"prompt": [token for turn in turns for token in turn], "n_probs": 3}
        roles = ["system", *["user", "assistant"] * len(turns)]
        texts = ["".join(string.ascii_letters[token - FIRST] for token in turn) for turn in turns]
        messages = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]
        return {"messages": messages, "logprobs": True, "top_logprobs": 3}

    def next_exchange(self):
        self.move_on()
        count = self.random.randint(1, self.random.choice([4, 20, 200]))
        while self.length() + count + 8 > self.setup.longest:
            self.turns, count = [], count // 2 + 1
            self.move_on()
        too_long = self.chance(0.03)
        body = self.prompt([self.turns[0], [FIRST] * (self.setup.longest + 300)] if too_long else self.turns)
        body |= {"model": self.model, "max_tokens": count, "stream": self.chance(0.5)}
        body |= {"temperature": self.random.choice([0, 1]), "seed": self.random.randrange(1 << 30)}
        body |= {"logit_bias": [[token, False] for token in range(FIRST)], "cache_prompt": self.chance(0.93)}
        if self.chance(0.25):
            body["n"] = self.random.randint(1, self.setup.seats)
        elif self.chance(0.1):
            body["id_slot"] = self.random.randrange(self.setup.seats)
        if self.scale is not None and self.chance(0.8):
            body["lora"] = [{"id": 0, "scale": self.scale}]
        hang_up_after = self.random.uniform(0.001, 0.1) if self.chance(0.12) else None
        return Exchange(self.route, body, too_long, hang_up_after)

    def talk(self, port, count):
        exchanges = []
        for _ in range(count):
            exchanges.append(exchange := self.next_exchange().run(port))
            if exchange.ending == "answered":
                self.turns.append([step["id"] for step in self.random.choice(list(exchange.choices.values()))])
            time.sleep(self.random.choice([0, 0, 0.002, 0.02]))
        return exchanges
