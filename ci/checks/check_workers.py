"""By hand: python ci/checks/check_workers.py MODEL --rows ROW... [--drive GB/S]

Two CPU workers on loopback against one, in interleaved rounds. MODEL is a synthetic one that replays routes.
`decode` and `prompt` need a --drive slow enough to be the limit. `overhead` compares with no worker, all from slots.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

from pymoe.api.stream import Stream
from pymoe.commands import number
from pymoe.lab.bench.server import Server
from pymoe.lab.bench.worker import Worker
from pymoe.lab.samples.synthetic import FIRST
from pymoe.models import lookup
from pymoe.native import libllama
from pymoe.native.traces import Trace
from pymoe.terminal.display import size, spread

WARMING_TOKENS = 64


@contextmanager
def serving(args: argparse.Namespace, count: int, stream: Stream, context: int = 2048) -> Iterator[Server]:
    """With `count` workers that have all the layers, or with none."""
    variables = stream.variables() | {"OMP_WAIT_POLICY": args.wait_policy}
    flags = ["-m", args.model, "-c", context, "-b", context, "-ub", 512, "-t", args.threads, "-np", 1, "--metrics"]
    flags += ["--no-repack", "--cache-ram", 0, "-dev", ",".join(f"RPC{i}" for i in range(count)) or "none"]
    with ExitStack() as stack:
        worker = ["-m", args.model, "--device", "cpu", "-t", args.threads]
        addresses = [stack.enter_context(Worker(worker, variables)).address for _ in range(count)]
        yield stack.enter_context(Server((["--rpc", ",".join(addresses)] if count else []) + flags, variables))


def steps(args: argparse.Namespace, count: int) -> list[int]:
    return [FIRST + i % args.facts.replay_tokens for i in range(count)]


def interleave(rounds: int, contenders: Mapping[int, Callable[[], float]]) -> dict[int, list[float]]:
    seconds: dict[int, list[float]] = {key: [] for key in contenders}
    for turn in range(rounds):
        for key in list(contenders)[:: -1 if turn % 2 else 1]:
            seconds[key].append(contenders[key]())
    return seconds


def ratios(slow: list[float], fast: list[float]) -> list[float]:
    return [a / b for a, b in zip(slow, fast, strict=True)]


def token_time(server: Server, prompt: list[int], count: int) -> float:
    return server.complete(prompt, count)["timings"]["predicted_per_token_ms"] / 1000


def check_decode(args: argparse.Namespace) -> bool:
    slots = args.facts.total_experts // 4

    def decode(count: int, stream: Stream) -> float:
        with serving(args, count, stream) as server:
            server.complete(steps(args, 1), WARMING_TOKENS)
            return token_time(server, steps(args, WARMING_TOKENS + 1), args.decode)

    with tempfile.TemporaryDirectory() as folder:
        decode(0, Stream("100%", warm=False, trace=Path(folder, "trace")))
        trace = Trace(Path(folder, "trace"))
    missed = [1 - trace.simulate("default", str(n * slots), WARMING_TOKENS)["hit_rate"] for n in (1, 2)]
    paced = Stream(slots, warm=False, prefetch=0, pace=args.drive)
    seconds = interleave(args.rounds, {1: lambda: decode(1, paced), 2: lambda: decode(2, paced)})
    gains = ratios(seconds[1], seconds[2])
    shares = [gain * missed[1] / missed[0] for gain in gains]
    print(f"decode: {spread(seconds[1], '.3f')} s a token on one, {spread(seconds[2], '.3f')} on two: {spread(gains)}")
    print(f"simulated misses of {missed[0]:.1%} and {missed[1]:.1%}; share of that gain {spread(shares)}, target 0.85")
    return statistics.median(shares) >= 0.85


def check_prompt(args: argparse.Namespace) -> bool:
    def prompt(count: int) -> float:
        with serving(args, count, Stream("25%", warm=False, pace=args.drive), args.prompt) as server:
            start = time.monotonic()
            server.complete(steps(args, args.prompt - 2), 1)
            seconds, counters = time.monotonic() - start, server.counters()
        print(
            f"on {count}: {seconds:.1f} s, {counters['bytes_read'] / args.facts.expert_bytes:.2f} of the experts read, "
            f"at {counters['bytes_read'] / seconds / count / args.drive / 1e9:.2f} of the drives' rate"
        )
        return seconds

    seconds = interleave(args.rounds, {1: lambda: prompt(1), 2: lambda: prompt(2)})
    gains = ratios(seconds[1], seconds[2])
    print(f"prompt: two against one {spread(gains)}, target 1.7")
    return statistics.median(gains) >= 1.7


def loopback_bytes() -> int:
    return int(Path("/sys/class/net/lo/statistics/rx_bytes").read_text())


def check_load(args: argparse.Namespace) -> bool:
    before = loopback_bytes()
    with serving(args, 2, Stream("25%", warm=False)):
        sent = loopback_bytes() - before
    print(f"load: {size(sent)} over loopback, {sent / args.facts.weight_bytes:.3%} of the model, target under 1%")
    return sent < args.facts.weight_bytes / 100


def check_overhead(args: argparse.Namespace) -> bool:
    stream, count = Stream("25%", warm=False, prefetch=0), 24
    with serving(args, 0, stream) as local, serving(args, 2, stream) as split:
        contenders = {
            0: lambda: token_time(local, steps(args, 1), count),
            2: lambda: token_time(split, steps(args, 1), count),
        }
        interleave(1, contenders)
        before = split.counters()["misses"]
        seconds = interleave(args.rounds, contenders)
        if split.counters()["misses"] > before:
            raise SystemExit(f"a quarter of the experts does not hold {count} tokens' own")
    added = [ratio - 1 for ratio in ratios(seconds[2], seconds[0])]
    print(f"overhead: {spread(seconds[0], '.4f')} s a token alone; two workers add {spread(added, '.1%')}, target 5%")
    return statistics.median(added) < 0.05


def main() -> int:
    checks = {"decode": check_decode, "prompt": check_prompt, "load": check_load, "overhead": check_overhead}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--rows", nargs="+", choices=checks, required=True)
    parser.add_argument("--drive", type=number(0.001, 1000, float), default=3.7, help="GB/s of each worker's")
    parser.add_argument("--prompt", type=number(1024), default=32768)
    parser.add_argument("--decode", type=number(2), default=128)
    parser.add_argument("--rounds", type=number(1), default=3)
    parser.add_argument("--threads", type=number(1), default=libllama.default_threads())
    parser.add_argument("--wait-policy", default="passive", help="OpenMP's; the processes share this machine's cores")
    args = parser.parse_args()
    args.facts = lookup.inspect_moe(args.model)
    if not args.facts.replay_tokens:
        parser.error("write the model with pymoe sample synthetic --routes")
    met = [checks[row](args) for row in args.rows]
    return 0 if all(met) else 1


if __name__ == "__main__":
    raise SystemExit(main())
