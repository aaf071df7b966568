"""Servers with a prompt store."""

from contextlib import contextmanager

from pymoe.lab.bench.server import Server
from pymoe.lab.samples.synthetic import HEAD
from support import TINY, ask, light_flags, tokens_for, wait_until

ON = {"ONEBIT_MOE_PROMPT_STORE": "1G"}
TOKEN_BYTES = TINY["layers"] * 2 * TINY["kv_heads"] * HEAD * 2  # the tiny model's keys and values, in F16


def words(count, seed=0):
    """Within every test model's vocabulary."""
    return tokens_for(count, 100, seed)


PROMPT = words(300)
LONGER = PROMPT + words(10, seed=1)


def flags_for(model, *more):
    return [*light_flags(model), "-b", 512, "-ub", 64, *more]


@contextmanager
def serving(flags, variables=ON):
    """Ends with SIGTERM, by which time all is saved."""
    with Server(flags, variables) as server:
        yield server
        server.process.terminate()
        assert server.process.wait(20) == 0


def ask_and_save(server, prompt, **options):
    before = server.counters()["prompt_store_written_bytes"]
    reply = ask(server, prompt, **options)

    def saved():
        counters = server.counters()
        return counters["prompt_store_written_bytes"] > before and not counters["prompt_store_pending"]

    wait_until(saved, 12)
    return reply


def complaints(server):
    return [line for line in server.log().splitlines() if "prompt-store:" in line]


def files_in(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


def bytes_in(folder):
    return sum(path.stat().st_size for path in files_in(folder))
