import http.client
import io
import json
import os
import string
import subprocess
import sys
import time
from contextlib import closing, contextmanager, redirect_stderr, redirect_stdout
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import numpy as np

import pymoe
from pymoe import cli, system
from pymoe.lab.bench.server import Server
from pymoe.lab.quality import identical
from pymoe.lab.samples import giants, synthetic
from pymoe.models import lookup
from pymoe.native import libllama
from pymoe.planning import budget
from pymoe.serving import metrics
from pymoe.top.samples import read_figures

ROOT = Path(__file__).parents[2]
TINY = synthetic.GEOMETRIES["tiny"]
HAS_CUDA = "CUDA0" in libllama.cuda_devices()
GPUS = ["Vulkan0", *["CUDA0"] * HAS_CUDA]
DEVICES = ["CPU", *GPUS]
PROMPT = list(range(300, 340))
STREAMED = {"ONEBIT_MOE_SLOTS": "25%", "ONEBIT_MOE_WARM": "0"}
ALWAYS_DRAFTS = {"ONEBIT_MOE_SCHEDULE": "batch"}  # as a resident server does


def is_software(device):
    return "llvmpipe" in libllama.describe_device(device)


def tokens_for(count, vocabulary=TINY["vocab"], seed=0):
    return np.random.default_rng(seed).integers(3, vocabulary, count).tolist()


def hole_for(shape, kind):
    size = synthetic.bytes_of([("", shape, kind, None)])
    return SimpleNamespace(nbytes=size, tofile=lambda file: file.truncate(file.seek(size, os.SEEK_CUR)))


def write_hollow_giant(path, name):
    """Only its experts are holes."""
    take, experts = giants.blocks.Pools.take, giants.GIANTS[name].sizes["experts"]

    def blocks(pools, shape, kind):
        return hole_for(shape, kind) if len(shape) == 3 and shape[0] == experts else take(pools, shape, kind)

    with mock.patch.object(giants.blocks.Pools, "take", blocks):
        giants.write(path, name)


def write_hollow(path, geometry, types=None):
    """A synthetic model whose experts are holes in a sparse file. `types` gives some of them another type, by name."""
    make, usual = synthetic.random_blocks, synthetic.tensors

    def blocks(random, shape, kind):
        return hole_for(shape, kind) if len(shape) == 3 else make(random, shape, kind)

    def tensors(*arguments):
        for name, shape, kind, data in usual(*arguments):
            other = (types or {}).get(name)
            yield (name, shape, other, partial(blocks, None, shape, other)) if other else (name, shape, kind, data)

    with mock.patch.multiple(synthetic, random_blocks=blocks, tensors=tensors):
        synthetic.write(path, geometry)


def server_flags(model, device="CPU"):
    return ["-m", model, "-c", 1024, "-t", 2, "--no-repack", "--metrics", "-dev", "none" if device == "CPU" else device]


def with_slots_for(share, flags, device, folder, ask=budget.ask):
    """The variables of a machine whose slots hold that share of the experts while all else is in use."""
    variables = {"ONEBIT_MOE_SLOTS": "auto", "ONEBIT_MOE_WARM": "0", "ONEBIT_MOE_DEVICE": device}
    gpus = [] if device == "CPU" else [{"free_bytes": 8 << 30, "sparse_memory": True, "cpu_twin": True}]
    machine = {"usable_bytes": 8 << 30, "gpus": gpus}
    variables["ONEBIT_MOE_MACHINE"] = str(path := folder / "machine.json")
    for _ in range(6):  # the server's caches follow the RAM, and only a streamed model has a pass
        path.write_text(json.dumps(machine))
        pool = ask(list(map(str, flags)), variables)["pools"][-1]
        surplus = int(pool["room_bytes"] - pool["used_bytes"] + pool["slot_bytes"] - share * pool["expert_bytes"])
        if abs(surplus) < 0.05 * pool["expert_bytes"]:
            return variables
        (gpus[0] if gpus else machine)["free_bytes" if gpus else "usable_bytes"] -= surplus
    raise AssertionError(f"no machine leaves the slots {share} of the experts")


def light_flags(model):
    """One thread and one slot, and no prompt cache in RAM."""
    flags = ["-m", model, "-c", 2048, "-t", 1, "-np", 1, "--cache-ram", 0, "-fit", "off"]
    return [*flags, "--no-repack", "--metrics", "-dev", "none"]


# A synthetic model's messages are found in its prompt only if their delimiters gain no leading space.
CHAT_FLAGS = ["--chat-template", "chatml", "--override-kv", "tokenizer.ggml.add_space_prefix=bool:false"]


class Reply(NamedTuple):
    reused: int
    tokens: list
    probabilities: list


def ask(server, prompt, count=4, **options):
    # The server reports no probabilities for a byte that starts a UTF-8 sequence.
    whole_characters = [[token, False] for token in range(synthetic.FIRST - 128, synthetic.FIRST)]
    reply = server.complete(prompt, count, n_probs=5, logit_bias=whole_characters, **options)
    steps = [[(top["id"], top["logprob"]) for top in s["top_logprobs"]] for s in reply["completion_probabilities"]]
    assert len(steps) == count and len({logprob for _, logprob in steps[0]}) > 1  # not NaN, and not flat
    return Reply(reply["timings"]["cache_n"], reply["tokens"], steps)


def letters(count, seed=0):
    """A token each, to a synthetic model."""
    return "".join(np.random.default_rng(seed).choice(list(string.ascii_lowercase), count))


def ask_chat(server, system, *turns, count=4):
    """`turns` are the user's and the assistant's in turn. The server needs CHAT_FLAGS."""
    messages = [{"role": "system", "content": system}]
    messages += [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(turns)]
    options = {"temperature": 0, "grammar": "root ::= [a-z]{99}", "logprobs": True, "top_logprobs": 5}
    reply = server.post("/v1/chat/completions", messages=messages, max_tokens=count, **options)
    steps = reply["choices"][0]["logprobs"]["content"]
    tops = [[(top["id"], top["logprob"]) for top in step["top_logprobs"]] for step in steps]
    return Reply(reply["timings"]["cache_n"], [step["id"] for step in steps], tops)


@contextmanager
def progress_of(server, prompt):
    """Yields the `prompt_progress` of a streamed request's events. Leaving the block hangs up."""
    body = {"prompt": prompt, "n_predict": 1, "stream": True, "return_progress": True}
    with closing(http.client.HTTPConnection("127.0.0.1", server.port, timeout=60)) as connection:
        connection.request("POST", "/completion", json.dumps(body))
        with connection.getresponse() as response:
            events = (json.loads(line[5:]) for line in response if line.startswith(b"data:"))
            yield (event["prompt_progress"] for event in events if "prompt_progress" in event)


def assert_used(stats, path):
    """Against the geometry. A layer that skips its hand-over counts nothing, so the least follows the hand-overs."""
    facts = lookup.inspect(path)
    visits = (stats.decode_tokens + stats.prompt_tokens) * facts.layers
    assert 0 < stats.handovers <= visits
    assert stats.handovers * facts.top_k <= stats.used <= min(visits * facts.top_k, stats.handovers * facts.experts)


def assert_streamed(stats, device, evictions=True, path=None):
    assert stats.device == device
    assert stats.misses > 0 and stats.bytes_read > 0
    assert (stats.evictions > 0) == evictions
    assert stats.offloaded_prompts == 0
    assert 0 < stats.handovers <= stats.used
    if path:
        assert_used(stats, path)


def run_batches(model, tokens, batches):
    return np.stack([model.logits(tokens, batch) for batch in batches])


def assert_exact(path, stream, device="CPU", tokens=PROMPT[:12], batches=(1, 12), reference=None):
    with (
        pymoe.Model(reference or path, device=device, context=256) as resident,
        pymoe.Model(path, stream, device, context=256) as streamed,
    ):
        expected = run_batches(resident, tokens, batches)
        assert np.isfinite(expected).all() and expected.std() > 0
        assert identical(run_batches(streamed, tokens, batches), expected)
    assert_streamed(streamed.stats, device, evictions=stream.slots != "100%", path=path)
    return streamed.stats


def pymoe_command(*arguments, env=None, **options):
    command = [sys.executable, "-m", "pymoe", *map(str, arguments)]
    done = subprocess.run(
        command, capture_output=True, encoding="utf-8", env=os.environ | (env or {}), timeout=600, **options
    )
    assert "Traceback" not in done.stderr, done.stderr
    return done


def pymoe_json(command, *arguments, **options):
    done = pymoe_command("--json", command, *arguments, **options)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def call(*arguments, env=None):
    """As pymoe_command, but in this process, which spares starting Python and the backends."""
    with (
        mock.patch.dict(os.environ, env or {}),
        redirect_stdout(io.StringIO()) as out,
        redirect_stderr(io.StringIO()) as err,
    ):
        try:
            status = cli.main(list(map(str, arguments)))
        except SystemExit as stop:
            status = stop.code
    return subprocess.CompletedProcess(arguments, status, out.getvalue(), err.getvalue())


def call_json(*arguments, env=None):
    done = call("--json", *arguments, env=env)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@contextmanager
def full_disk(room):
    """No file grows past `room` bytes. The cause is then "File too large"."""
    import resource  # which Windows lacks

    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def build_fault_shim(folder):
    library = folder / "fault_shim.so"
    subprocess.run(
        [
            "cc",
            "-shared",
            "-fPIC",
            "-Wall",
            "-Wextra",
            "-Werror",
            "-o",
            library,
            ROOT / "tests/support/programs/fault_shim.c",
        ],
        check=True,
    )
    return library


class Faults:
    """Switches the fault that a server started with `variables` meets in its reads."""

    def __init__(self, shim, folder):
        self.file, self.log = folder / "fault", folder / "fault.log"
        self.variables = {"LD_PRELOAD": str(shim), "FAULT_FILE": str(self.file), "FAULT_LOG": str(self.log)}
        self.log.touch()

    def set(self, name, reads="direct", path=""):
        """`reads` is direct (the experts), buffered (headers and routers) or any. `path` spares every other file."""
        self.file.write_text(f"{name} {reads} {path}")

    @property
    def stalled(self):
        """How many reads are stalled, or were when their process ended."""
        marks = self.log.read_text()
        return marks.count("+") - marks.count("-")


def wait_until(condition, seconds):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def scrape(server):
    """Its figures, as `top` reads them."""
    return read_figures(metrics.parse(server.get("/metrics")))


def evict(path):
    with open(path, "rb") as file:
        os.fsync(file.fileno())  # dirty pages cannot be evicted
    system.evict(path)


def start_request(server, prompt=PROMPT, count=8, **options):
    """Without waiting for its answer."""
    connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=120)
    body = {"prompt": prompt, "n_predict": count, "ignore_eos": True, **options}
    connection.request("POST", "/completion", json.dumps(body))
    return connection


class Answer(NamedTuple):
    status: int
    body: object  # parsed, if it is JSON
    headers: object

    @property
    def message(self):
        return self.body["error"]["message"]


def request(port, route, body=None, headers=None, method=None, timeout=60):
    """`body` is sent as it is if it is text."""
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=timeout)) as connection:
        text = body if body is None or isinstance(body, str) else json.dumps(body)
        connection.request(method or ("GET" if body is None else "POST"), route, text, headers or {})
        response = connection.getresponse()
        content = response.read().decode()
    is_json = content and "json" in response.getheader("Content-Type", "")
    return Answer(response.status, json.loads(content) if is_json else content, response.headers)


def start_pymoe_serve(folder, flags, variables=None):
    """With none of the user's own models."""
    home = {name: str(folder) for name in ("HOME", "XDG_CONFIG_HOME", "XDG_CACHE_HOME", "HF_HUB_CACHE")}
    return Server(flags, home | (variables or {}), [sys.executable, "-m", "pymoe", "serve"])


@contextmanager
def pymoe_serve(folder, flags, variables=None):
    """Stopping a router ends its children."""
    with start_pymoe_serve(folder, flags, variables) as server:
        try:
            yield server
        finally:
            server.stop()
