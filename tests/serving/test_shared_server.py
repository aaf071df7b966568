"""One client's request beside another's, on narrow models whose every answer is held to a resident server's."""

import random
import re
import signal
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from contextlib import contextmanager

import pytest
from support import ALWAYS_DRAFTS, STREAMED, narrow_models, request, wait_until
from support.random_clients import RAW, TOLERANCE, WORDS, Exchange, gaps
from support.stores import ON

from pymoe.lab.bench.server import Server
from pymoe.lab.samples import synthetic

HALF = STREAMED | {"ONEBIT_MOE_SLOTS": "50%"}
SHARING = ["--kv-unified", "-c", 1024, "-np", 4]


def words(count, seed):
    return random.Random(seed).choices(WORDS, k=count)


class Clients:
    def __init__(self, server, pool):
        self.server, self.pool, self.sent = server, pool, []

    def send(self, prompt, count=1, **more):
        body = {
            "prompt": prompt,
            "max_tokens": count,
            "n_probs": 3,
            "logit_bias": [[i, False] for i in range(WORDS[0])],
        }
        self.sent.append(self.pool.submit(Exchange(RAW, body | {"seed": len(self.sent)} | more).run, self.server.port))
        return self.sent[-1]

    def ask(self, *arguments, **more):
        return self.send(*arguments, **more).result()

    def await_an_answer(self):
        wait_until(
            lambda: any(seat.get("moe_state") == "answering" for seat in request(self.server.port, "/slots").body), 30
        )


@pytest.fixture
def serve(narrow, oracles):
    @contextmanager
    def clients_of(kind, flags, variables=ON):
        """Every request must be answered, and rightly."""
        words = ["-m", narrow / f"first/{kind}.gguf", *narrow_models.FLAGS, "--metrics", *flags]
        with Server(words, HALF | ALWAYS_DRAFTS | variables) as server, ThreadPoolExecutor(12) as pool:
            yield (clients := Clients(server, pool))
            exchanges = [each.result() for each in clients.sent]
            assert server.counters()["evictions"]
        for exchange in exchanges:
            assert exchange.ending == "answered", exchange
            assert max(gaps(exchange, oracles(kind, "first", "--lora" in flags)).values()) < TOLERANCE, exchange

    return clients_of


def test_a_parked_conversation_keeps_all_of_a_full_window_cache(serve):
    with serve("windowed", [*SHARING, "--swa-full", "--cache-ram", 0]) as clients:
        clients.send(words(400, 0), 350, id_slot=0)
        clients.await_an_answer()
        clients.ask(words(400, 1), 200, id_slot=1)
        assert re.search(r"seat 1 is waiting for its turn, with [45]\d\d tokens", clients.server.log())
        assert clients.ask([*words(380, 1), WORDS[0]], 4, id_slot=1).reused >= 380


def test_so_does_a_slot_file(serve, tmp_path):
    with serve("windowed", ["-c", 1024, "-np", 1, "--swa-full", "--slot-save-path", tmp_path], {}) as clients:
        clients.ask(words(400, 0))
        for action in ("save", "erase", "restore"):
            clients.server.post(f"/slots/0?action={action}", filename="a")
        assert clients.ask([*words(200, 0), WORDS[0]], 4).reused >= 200


def test_a_borrowed_checkpoint_finds_room_beside_idle_seats(tmp_path):
    synthetic.write(path := tmp_path / "model.gguf", synthetic.GEOMETRIES["tiny"] | {"experts": 4}, window=1024)
    with (
        Server(["-m", path, "-c", 2048, "-t", 1, "-dev", "none"], STREAMED | ON) as server,
        ThreadPoolExecutor(2) as pool,
    ):
        clients = Clients(server, pool)
        clients.ask(words(700, 0))
        first = clients.send(words(820, 1), 300)
        clients.await_an_answer()
        assert clients.ask(words(818, 1) + words(9, 2), 2).ending == first.result().ending == "answered"


def test_a_checkpoint_is_used_only_for_tokens_whose_window_it_holds(serve):
    """Going back to one computes its last token again, which needs a cell more than going on from it."""
    with serve("windowed", ["-c", 1024, "-np", 1, "-ub", 64, "--cache-ram", 0], {}) as clients:
        opening = words(300, 0)
        clients.ask([*opening, *words(4, 1)], 300)
        for seed in range(2, 6):
            assert clients.ask([*opening, *words(60, seed)], 300).reused > 290
        for length in range(300, 295, -1):
            clients.ask([*opening, *words(4, length)], 300)
            clients.ask(opening[: length - 1], 4)


def test_a_prompt_takes_no_cell_that_a_rejected_draft_leaves_in_its_window(serve, narrow):
    draft = ["-md", narrow / "second/windowed.gguf", "--spec-type", "draft-simple", "--spec-draft-p-min", 0]
    flags = ["--kv-unified", "-c", 1024, "-np", 2, "-ub", 16, "-b", 256, *draft, "--spec-draft-n-max", 8, "-td", 1]
    with serve("windowed", flags, {}) as clients:
        reply = clients.send(words(50, 0), 60)
        for seed in range(1, 30):
            if not reply.done():
                clients.ask(words(400, seed))


@pytest.mark.parametrize("kind", narrow_models.ARCHITECTURES)
def test_choices_that_outgrow_the_context_fail_nobody(serve, kind):
    with serve(kind, SHARING) as clients:
        clients.send(words(100, 0), 400)
        clients.await_an_answer()
        clients.send(words(100, 1), 550, n=2, temperature=1)


@pytest.mark.parametrize("kind", narrow_models.ARCHITECTURES)
def test_a_request_that_cannot_be_parked_is_computed_again(serve, tmp_path, kind):
    (tmp_path / "cache").touch()
    with serve(kind, SHARING, {}) as clients:
        for sent in [clients.send(words(300, seed), 300, temperature=1) for seed in range(2)]:
            sent.result()
        assert "could not be parked" in clients.server.log()


def test_another_adapter_frees_the_cells_of_its_seat(serve, narrow):
    with serve("plain", ["--kv-unified", "-c", 1024, "-np", 2, "--lora", narrow / "plain.lora"]) as clients:
        clients.ask(words(700, 0), id_slot=0)
        clients.send(words(10, 1), 600, id_slot=1)
        clients.await_an_answer()
        clients.send(words(10, 2), 2, lora=[{"id": 0, "scale": 0}])


@pytest.mark.parametrize("odd", [{"lora": [{"id": 0, "scale": 0.5}]}, {"n": 3}], ids=["an adapter", "choices"])
def test_no_request_waits_for_as_long_as_others_keep_coming(serve, narrow, odd):
    with serve("plain", [*SHARING, "--lora", narrow / "plain.lora"]) as clients:
        others = {clients.send(words(10, i), 10 + 7 * i) for i in range(8)}
        waiting = clients.send(words(10, 9), 10, **odd)
        while not waiting.done():
            assert len(clients.sent) < 80
            done, others = wait(others, return_when=FIRST_COMPLETED)
            others |= {clients.send(words(10, len(clients.sent)), 10 + 7 * (len(clients.sent) % 6)) for _ in done}


@pytest.mark.parametrize(
    ("route", "body"),
    [
        (RAW, {"prompt": [270], "grammar": "root ::= nothing"}),
        (RAW, {"prompt": [99999]}),
        ("/slots/0?action=erase", {}),
    ],
)
def test_a_request_that_takes_no_seat_strands_none_behind_it(serve, tmp_path, route, body):
    def deferred():
        return int(clients.server.get("/metrics").split("\nllamacpp:requests_deferred ")[1].split()[0])

    with serve("plain", ["-c", 2048, "-np", 1, "--slot-save-path", tmp_path]) as clients:
        busy = clients.server.stream(words(5, 0), 2000)
        next(busy)
        ahead = clients.pool.submit(request, clients.server.port, route, body)
        wait_until(lambda: ahead.done() or deferred(), 30)
        clients.send(words(5, 1))
        wait_until(lambda: deferred() == 2 - ahead.done(), 30)
        busy.close()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_signal_saves_the_conversation_and_answers_every_request(narrow, number):
    flags = ["-m", narrow / "first/plain.gguf", *narrow_models.FLAGS, "-c", 4096, "-np", 1]
    with Server(flags, STREAMED | ON) as server, ThreadPoolExecutor(9) as pool:
        clients = Clients(server, pool)
        clients.ask(words(600, 0))
        server.process.send_signal(number)
        assert server.process.wait(30) == 0
    with Server([*flags, "--metrics"], STREAMED | ON) as server, ThreadPoolExecutor(9) as pool:
        clients = Clients(server, pool)
        assert clients.ask(words(600, 0)).reused == 599
        waiting = [clients.send(words(9, i), 4000, stream=i % 2 == 0) for i in range(9)]
        wait_until(lambda: "requests_deferred 8" in server.get("/metrics"), 30)
        server.process.send_signal(number)
        assert [each.result().ending for each in waiting] == ["error"] * 9 and server.process.wait(30) == 0


def test_a_signal_ends_a_server_that_is_waking(tiny, faults):
    flags = ["-m", tiny, "-c", 256, "-t", 1, "-dev", "none", "--sleep-idle-seconds", 1]
    with Server(flags, STREAMED | faults.variables) as server, ThreadPoolExecutor(1) as pool:
        wait_until(lambda: request(server.port, "/props").body["is_sleeping"], 30)
        faults.set("stall", "any", tiny)
        reply = Clients(server, pool).send([300])
        wait_until(lambda: faults.stalled, 30)
        server.process.terminate()
        faults.set("none")
        assert server.process.wait(30) == 0 and reply.result().ending in ("error", "answered")


def test_a_model_that_is_replaced_while_it_loads_is_loaded_again(narrow, oracles, faults, tmp_path):
    for name in ("first", "second"):
        (tmp_path / name).write_bytes((narrow / name / "plain.gguf").read_bytes())
    flags = ["-m", tmp_path / "first", *narrow_models.FLAGS, "-c", 1024, "-np", 1, "-fit", "off"]
    faults.set("stall", "any", tmp_path / "first")
    with ThreadPoolExecutor(1) as pool:
        starting = pool.submit(
            Server, flags, ON | faults.variables
        )  # resident, so that the file is open by its first read
        wait_until(lambda: faults.stalled, 30)
        (tmp_path / "second").rename(tmp_path / "first")
        faults.set("none")
        for server, reused in ((starting.result, 0), (lambda: Server(flags, ON), 599)):
            with server() as running:
                exchange = Clients(running, pool).ask(words(600, 0))
                running.stop()
            assert ("loading again" in running.log()) == (not reused)
            assert exchange.reused == reused and max(gaps(exchange, oracles("plain", "second")).values()) < TOLERANCE


@pytest.mark.parametrize("kind", ["windowed", "hybrid"])
def test_a_date_in_mid_prompt_costs_only_what_follows_it_from_the_third_day(serve, kind):
    reused = []
    for day in range(3):
        with serve(kind, ["-c", 2048, "-np", 1, "-ub", 64]) as clients:
            reused.append(clients.ask([*words(1200, 0), WORDS[day], *words(400, 1)], 4).reused)
            wait_until(lambda: not clients.server.counters()["prompt_store_pending"], 30)
    assert 1100 < reused[2] <= 1200
