"""By hand: python ci/checks/check_prompt_store.py MODEL

What the prompt store costs. `decode` has a server that saves and one that does not take turns at conversations that
replace each other. `restore` has a new server restore a long one, in turn with a plain read of the store's files.
"""

import argparse
import json
import mmap
import os
import statistics
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from pymoe import Stream, system
from pymoe.commands import number
from pymoe.lab.bench.server import Server
from pymoe.models import lookup
from pymoe.native import libllama
from pymoe.system import http_client
from pymoe.system.folders import cache_folder
from pymoe.terminal.display import size, spread

MOST_RESTORE, MOST_SLOWDOWN = 1.5, 0.02
TURNS = 3  # back to back in each sample, so that one's save meets the next one's decode
PIECE = 8 << 20


def words(count: int, seed: int) -> list[int]:
    return np.random.default_rng(seed).integers(3, 512, count).tolist()


def start(args: argparse.Namespace, cache: Path | None) -> Server:
    """With a store in `cache`, or with none."""
    facts = lookup.inspect(args.model)
    context = max(args.tokens, args.turn + args.decode) + 64
    flags = ["-m", args.model, "-c", context, "-b", 8192, "-t", args.threads, "-dev", args.device]
    flags += ["-np", 1, "--cache-ram", 0, "-fit", "off", "--no-repack", "--metrics"]
    if context > facts.context_length:
        flags += ["--override-kv", f"{facts.architecture}.context_length=int:{context}"]
    variables = Stream(args.slots, warm=False).variables()
    if cache:
        variables |= {"ONEBIT_MOE_PROMPT_STORE": "1024G", "XDG_CACHE_HOME": str(cache)}
    return Server(flags, variables)


def settle(server: Server) -> None:
    """Until all is saved, so that no save runs in the other server's time."""
    time.sleep(0.2)
    while server.counters().get("prompt_store_pending"):
        time.sleep(0.1)


@dataclass(frozen=True)
class Sample:
    decode_s: float
    whole_s: float  # the client's time, which includes whatever a save does between requests
    written: int  # within that time


def converse(args: argparse.Namespace, server: Server, tokens: list[int]) -> Sample:
    """Holds TURNS conversations, and adds their answers to `tokens`."""
    before, began, decode_ms = server.counters().get("prompt_store_written_bytes", 0), time.perf_counter(), 0.0
    for _ in range(TURNS):
        reply = server.complete(words(args.turn, 1 + len(tokens)), args.decode)
        tokens += reply["tokens"]
        decode_ms += reply["timings"]["predicted_ms"]
    whole_s = time.perf_counter() - began
    written = server.counters().get("prompt_store_written_bytes", 0) - before
    settle(server)
    return Sample(decode_ms / 1000, whole_s, written)


def check_decode(args: argparse.Namespace, saving: Server) -> bool:
    with start(args, None) as plain:
        sides: list[tuple[Server, list[int], list[Sample]]] = [(s, [], []) for s in (saving, plain)]
        for turn in range(args.rounds):
            for server, tokens, samples in sides[:: -1 if turn % 2 else 1]:
                samples.append(converse(args, server, tokens))
    (_, our_tokens, ours), (_, their_tokens, theirs) = sides
    slowdowns = [a.decode_s / b.decode_s - 1 for a, b in zip(ours, theirs, strict=True)]
    whole = [a.whole_s / b.whole_s - 1 for a, b in zip(ours, theirs, strict=True)]
    print(f"decode takes longer by {spread(slowdowns, '+.1%')}, target under {MOST_SLOWDOWN:.0%}")
    print(f"whole turns take longer by {spread(whole, '+.1%')}")
    written = statistics.median(sample.written for sample in ours)
    print(f"{size(written)} written during {TURNS} turns; {'same' if our_tokens == their_tokens else 'OTHER'} tokens")
    return written > 0 and our_tokens == their_tokens and statistics.median(slowdowns) < MOST_SLOWDOWN


def read_rate(files: Sequence[Path]) -> float:
    """Bytes per second of the files, cold and in large pieces: the better of direct and buffered reads."""
    rates = []
    with mmap.mmap(-1, PIECE) as buffer:
        buffer.write(bytes(PIECE))
        for mode in (os.O_DIRECT, 0):
            for path in files:
                system.evict(path)
            count, began = 0, time.perf_counter()
            for path in files:
                with open(os.open(path, os.O_RDONLY | mode), "rb", buffering=0) as file:
                    while (got := file.readinto(buffer)) == PIECE:
                        count += got
                count += got or 0
            rates.append(count / (time.perf_counter() - began))
    return max(rates)


def time_to_start(server: Server, prompt: list[int]) -> tuple[float, int]:
    """Seconds until the server reports its first progress, which precedes any compute, and the tokens reused."""
    body = {"prompt": prompt, "n_predict": 1, "stream": True, "return_progress": True}
    began = time.perf_counter()
    with http_client.request(f"{server.url}/completion", body) as response:
        lines = http_client.lines(response)
        first = next(line for line in lines if b"prompt_progress" in line)
        seconds = time.perf_counter() - began
        list(lines)
    return seconds, json.loads(first.removeprefix(b"data:"))["prompt_progress"]["cache"]


def check_restore(args: argparse.Namespace, cache: Path, files: Sequence[Path]) -> bool:
    prompt, rates, restore_s, client_s = words(args.tokens, 0), [], [], []
    for turn in range(args.rounds):
        for reading in (True, False)[:: -1 if turn % 2 else 1]:
            if reading:
                rates.append(read_rate(files))
                continue
            for path in files:
                system.evict(path)
            with start(args, cache) as server:
                seconds, reused = time_to_start(server, prompt)
                counters = server.counters()
            client_s.append(seconds)
            restore_s.append(counters["prompt_store_restore_ms"] / 1000)
    count = counters["prompt_store_read_bytes"]
    if reused < args.tokens - 4:  # a checkpoint lies that far back
        print(f"only {reused:,} of {args.tokens:,} tokens were restored")
        return False
    ratios = [seconds * rate / count for seconds, rate in zip(restore_s, rates, strict=True)]
    print(f"{reused:,} tokens, {size(count)}: read in {spread([count / rate for rate in rates], '.3f')} s")
    print(f"restored in {spread(restore_s, '.3f')} s; the client waits {spread(client_s, '.3f')} s")
    print(f"restoring against reading: {spread(ratios)}, target at most {MOST_RESTORE}")
    return statistics.median(ratios) <= MOST_RESTORE


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--rows", nargs="+", choices=("decode", "restore"), default=["decode", "restore"])
    parser.add_argument("--tokens", type=number(256), default=30_000)
    parser.add_argument("--turn", type=number(1), default=256, help="tokens of each short conversation's prompt")
    parser.add_argument("--decode", type=number(2), default=128, help="tokens in each answer")
    parser.add_argument("--rounds", type=number(1), default=9)
    parser.add_argument("--slots", default="25%")
    parser.add_argument("--device", default="none", help="as llama-server's -dev")
    parser.add_argument("--threads", type=number(1), default=libllama.default_threads())
    parser.add_argument("--folder", type=Path, default=cache_folder(), help="where to put a temporary store")
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    met = []
    with tempfile.TemporaryDirectory(dir=args.folder) as scratch:
        cache = Path(scratch)
        with start(args, cache) as saving:
            saving.complete(words(args.tokens, 0), 1)
            settle(saving)
            files = [path for path in (cache / "pymoe/prompts").rglob("*") if path.is_file()]
            if not files:
                raise SystemExit(f"nothing was saved:\n{saving.log()[-1500:]}")
            if "decode" in args.rows:
                met.append(check_decode(args, saving))
        if "restore" in args.rows:
            os.sync()  # dirty pages cannot be evicted
            met.append(check_restore(args, cache, [path for path in files if path.exists()]))
    return 0 if all(met) else 1


if __name__ == "__main__":
    raise SystemExit(main())
