"""A synthetic model's draft head, and its dense weights."""

from itertools import count

import gguf
import numpy as np
import pytest
from support import ALWAYS_DRAFTS, STREAMED, call, call_json, light_flags

from pymoe.lab.bench.reads import read_replay
from pymoe.lab.bench.server import Server
from pymoe.lab.bench.workload import CYCLE
from pymoe.lab.samples import drafts, routes, synthetic
from pymoe.lab.samples.synthetic import FIRST
from pymoe.models import lookup
from pymoe.native.traces import Trace

FLASH = synthetic.GEOMETRIES["flash-next"]
HYBRID = ["--table", "1M"]
DRAFTING = ["--spec-type", "draft-mtp", "--spec-draft-n-max", 3]


def sample(path, *flags):
    call_json("sample", "synthetic", path, "--routes", "generated", *flags)
    return path


def guesses(steps, acceptance=drafts.ACCEPTANCE):
    return drafts.guess(steps, acceptance, np.random.default_rng(drafts.SEED))


def windows(right, start, end, size):
    """The tokens of each batch that verifies a draft, less FIRST. The siblings' come after the steps'."""
    found = []
    while start < end:
        accepted = int(np.cumprod(right[start : start + size - 1]).sum())
        found.append([start + i + len(right) * (i > accepted) for i in range(size)])
        start += 1 + accepted
    return found


def routes_by_token(layers):
    """Of flash-next's steps and then their siblings, as its embeddings and routers give them."""
    g = FLASH | {"layers": layers}
    steps = routes.generate(g["embd"], layers, g["experts"], g["used"])
    made = {name: make for name, _, _, make in synthetic.tensors(g, steps, None, drafts.ACCEPTANCE)}
    embeddings = made["token_embd.weight"]()[FIRST:].astype(np.float32)
    scores = (embeddings @ made[f"blk.{layer}.ffn_gate_inp.weight"]().T for layer in range(layers))
    return np.stack([np.argsort(-each)[:, : g["used"]] for each in scores], 1)


def misses_per_batch(path, by_token, batches, shares):
    """After a conversation's prompt. A prompt token in a further layer ends each batch."""
    layers, number = by_token.shape[1], count()
    lines = [f"# pymoe-trace experts={FLASH['experts']}"]
    for phase, batch in [("P", range(CYCLE)), *(("D", each) for each in batches)]:
        for used in by_token[batch].tolist():
            token = next(number)
            lines += (f"{token}\t{layer}\t{phase}\t{','.join(map(str, ids))}" for layer, ids in enumerate(used))
        lines.append(f"{next(number)}\t{layers}\tP\t0")
    path.write_text("\n".join(lines))
    trace, size = Trace(path), len(batches[0])
    slots = (str(int(share * layers * FLASH["experts"])) for share in shares)
    return size * np.array([trace.simulate("forecast", each, 0, 9, 9)["misses_per_token"] for each in slots])


def test_a_window_misses_and_advances_as_reported(tmp_path):
    by_token, right = routes_by_token(layers=8), guesses(FLASH["embd"]).right
    batches = {size: windows(right, CYCLE, CYCLE + 1100, size) for size in (1, 2, 3, 4)}
    one, *more = (misses_per_batch(tmp_path / "trace", by_token, each, (1 / 4, 2 / 3)) for each in batches.values())
    on_a_card, with_ram = np.transpose(more / one)
    assert on_a_card == pytest.approx([1.75, 2.4, 3.05], rel=0.08)
    assert with_ram == pytest.approx([1.75, 2.4, 3.05], rel=0.12)
    assert 1100 / len(batches[4]) == pytest.approx(2.6, abs=0.03)
    steps, siblings = np.split(by_token, 2)
    assert 0.5 < (steps[..., None] == siblings[:, :, None]).any(-1).mean() < 0.7


@pytest.mark.parametrize("flags", [[], HYBRID, [*HYBRID, "--dense", "12M"]], ids=["plain", "hybrid", "dense"])
@pytest.mark.parametrize("variables", [{}, STREAMED | ALWAYS_DRAFTS], ids=["resident", "streamed"])
def test_a_server_accepts_the_fitted_drafts(tmp_path, flags, variables):
    path, start = sample(tmp_path / "mtp.gguf", "--mtp", *flags), 20
    batches = windows(guesses(253).right, start, 230, 4)
    *whole, (end, *_) = batches
    with Server([*light_flags(path), *DRAFTING], variables) as server:
        # The last token leaves no room for a draft.
        reply = server.complete(list(range(FIRST, FIRST + start)), end - start + 2)
        assert bool(server.counters().get("evictions")) == bool(variables)
    assert reply["tokens"] == list(range(FIRST + start, FIRST + end + 2))
    timings = reply["timings"]
    assert (timings["draft_n"], timings["draft_n_accepted"]) == (3 * len(whole), end - start - len(whole))
    assert 1 + 3 * timings["draft_n_accepted"] / timings["draft_n"] == pytest.approx(2.6, abs=0.15)


@pytest.mark.parametrize("flags", [[], HYBRID], ids=["plain", "hybrid"])
def test_a_draft_goes_on_in_siblings(tmp_path, flags):
    path = sample(tmp_path / "mtp.gguf", "--mtp", 0.5, *flags)
    with Server([*light_flags(path), *DRAFTING, "-v"]) as server:
        server.complete(list(range(FIRST, FIRST + 20)), 60)
        server.stop()
        best = [line for line in server.log().splitlines() if "draft candidate   0" in line]
    drafted = [int(line.split(": ")[-1].split()[0]) - FIRST for line in best]
    assert drafted[:60] == [token for batch in windows(guesses(253, 0.5).right, 20, 80, 4) for token in batch[1:]][:60]


@pytest.mark.parametrize("acceptance", [0, 0.3, 1])
def test_the_share_of_right_guesses_is_the_given_one(acceptance):
    assert guesses(2304, acceptance).right.mean() == pytest.approx(acceptance, abs=0.005)


def test_dense_weights_grow_and_nothing_else_does(tmp_path):
    paths = sample(tmp_path / "usual.gguf", *HYBRID), sample(tmp_path / "dense.gguf", *HYBRID, "--dense", "40M")
    usual, dense = ({t.name: t for t in gguf.GGUFReader(path).tensors} for path in paths)
    changed = {name.split(".")[2] for name in usual if usual[name].n_bytes != dense[name].n_bytes}
    assert changed == {f"ffn_{part}_shexp" for part in ("gate", "up", "down")}
    assert all(np.array_equal(usual[name].data, dense[name].data) for name in usual if "_exps" in name)
    before, after = (read_replay(lookup.inspect(path)) for path in paths)
    assert np.array_equal(before.routes, after.routes) and before.kv_bytes_per_token == after.kv_bytes_per_token
    assert lookup.inspect(paths[1]).dense_bytes_per_token == pytest.approx(40 << 20, rel=0.02)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--dense", "40M"], "--dense needs --table"),
        ([*HYBRID, "--dense", "1K"], "dense weights can take"),
        ([*HYBRID, "--dense", "1T"], "dense weights can take"),
        ([*HYBRID, "--dense", "much"], "much"),
        ([*HYBRID, "--mtp"], "needs routes"),
        ([*HYBRID, "--window", 8], "--window"),
        (["--mtp", 2], "from 0 to 1"),
    ],
)
def test_what_cannot_be_written_is_refused(tmp_path, flags, message):
    done = call("sample", "synthetic", tmp_path / "model.gguf", *flags)
    assert done.returncode == 2 and message in done.stderr and not list(tmp_path.glob("*.gguf*"))
