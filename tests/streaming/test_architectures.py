"""Every MoE architecture that upstream can write a tiny model of. PYMOE_WRITE_DOCS=1 rewrites the table in the docs."""

import os
import re
import subprocess
from itertools import product

import gguf
import numpy as np
import pytest
from support import ALWAYS_DRAFTS, DEVICES, ROOT, assert_exact, assert_streamed, is_software, server_flags, tokens_for
from support.adapters import add_mtp_head

import pymoe
from pymoe import programs
from pymoe.lab.bench.server import Server
from pymoe.lab.quality import identical
from pymoe.models import lookup
from pymoe.native import libllama
from pymoe.native.traces import Trace

PAGE = ROOT / "docs/reference/models.md"
EXPERTS = libllama.lib.String(rb"ffn_(gate|up|gate_up|down)_exps\.weight")
ENCODERS = {"llada-moe-moe", "nomic-bert-moe-moe", "rnd1-moe"}
WITHOUT_ONE_PASS = {f"{name}-moe" for name in ("llada-moe", "rnd1")}
UNPREDICTED = {"zaya1-moe"}
UNPREDICTED_ON_A_GPU = {"metis16-moe", "muse-spark-moe", "zonos3-moe"}
ROUTED_BEFORE_ATTENTION = {"smallthinker-moe"}  # the predictor's input has been through it
# Plain attention, a sliding window with sinks and biases, recurrent layers, and state around the experts.
WHOLLY_ON_LAVAPIPE = {"qwen3moe-moe", "gpt-oss-moe", "qwen35moe-moe", "inkling2-moe"}
TRAITS = {
    "fused gate and up": r"ffn_gate_up_exps\.weight",
    "expert biases": r"_exps\.bias",
    "expert scales": r"_exps\.scale",
    "shared experts": r"_shexp",
    "selection bias": r"exp_probs_b",
    "per-layer embeddings": r"per_layer_token_embd",
    "hyper-connections": r"hc_ffn",
    "dense first layers": r"blk\.0\.ffn_down\.weight",
}


def moe_models(folder):
    # refact's loader accepts expert tensors, but its graph has no router.
    return [p for p in sorted(folder.glob("*-moe.gguf")) if lookup.inspect(p)["layers"] and p.stem != "refact-moe"]


def experts_alone_on_vulkan(device, usual=libllama.model_params):
    """lavapipe takes many minutes to compile some architectures' attention shaders."""
    params = usual(device)
    if device == "cpu":
        return params
    overrides = (libllama.lib.llama_model_tensor_buft_override * 2)()
    overrides[0].pattern = EXPERTS
    overrides[0].buft = libllama.lib.ggml_backend_dev_buffer_type(libllama.devices()[device])
    params.tensor_buft_overrides, params.n_gpu_layers = overrides, 0
    return params


def models_placed_on(device, folder, monkeypatch):
    whole = libllama.model_params
    for path in moe_models(folder):
        in_part = is_software(device) and path.stem not in WHOLLY_ON_LAVAPIPE
        monkeypatch.setattr(libllama, "model_params", experts_alone_on_vulkan if in_part else whole)
        yield path


def sizes_for(path):
    """An encoder has no memory, so it takes a batch whole."""
    return {"context": 256, "batch": 9 if path.stem in ENCODERS else 32, "micro_batch": 9}


def check(path, device):
    """With a slot for every expert and a cut at every layer, and with so few slots that every batch takes passes."""
    tokens, sizes = tokens_for(19, 100), sizes_for(path)

    def run(model, length):
        return np.concatenate([model.logits(tokens[:2], 1), model.logits(tokens[:length])])

    with pymoe.Model(path, device=device, **sizes) as resident:
        expected = run(resident, 19)
    assert np.isfinite(expected).all() and expected.std() > 0
    for slots, length in (("100%", 19), (len(lookup.inspect(path)["size_classes"]), 9)):
        stream = pymoe.Stream(slots=slots, warm=False, device=device, one_pass="always")
        with pymoe.Model(path, stream, device, **sizes) as streamed:
            assert identical(run(streamed, length), expected[: 2 + length])
        assert_streamed(streamed.stats, device, evictions=slots != "100%")
        if length == 19:
            assert (streamed.stats.one_pass_tokens > 0) == (path.stem not in WITHOUT_ONE_PASS)


@pytest.mark.parametrize("device", DEVICES)
def test_every_architecture(architectures, device, monkeypatch):
    failures = {}
    for path in models_placed_on(device, architectures, monkeypatch):
        try:
            check(path, device)
        except (AssertionError, pymoe.Error) as error:
            failures[path.stem] = repr(error)[:200]
    assert len(moe_models(architectures)) > 50
    assert not failures


@pytest.mark.parametrize("device", DEVICES)
def test_given_a_routers_own_input_the_predictor_names_its_experts(
    architectures, tmp_path, device, monkeypatch, caplog
):
    """Its weights have 8 bits, so a near tie may go the other way. Chance would name a quarter."""
    failures = {}
    for path in models_placed_on(device, architectures, monkeypatch):
        caplog.clear()
        stream = pymoe.Stream(slots="50%", warm=False, device=device, trace=tmp_path / path.stem)
        with pymoe.Model(path, stream, device, **sizes_for(path)) as model:
            model.logits(tokens_for(24, 100), 4)
        stats, said = model.stats, "prediction is off" in caplog.text
        wrong = 0.2 if path.stem in ROUTED_BEFORE_ATTENTION else 0.05
        predicts = stats.router_checks >= 24 and stats.router_errors <= wrong * stats.router_checks
        is_off = path.stem in UNPREDICTED or (device != "CPU" and path.stem in UNPREDICTED_ON_A_GPU)
        if (predicts, said) != (not is_off, is_off):
            failures[path.stem] = stats.router_errors, stats.router_checks, said
    assert not failures


@pytest.mark.parametrize("device", DEVICES)
def test_mxfp4_experts_with_biases(architectures, tmp_path, device):
    path = tmp_path / "mxfp4.gguf"
    subprocess.run(
        [programs.path("llama-quantize"), architectures / "gpt-oss-moe.gguf", path, "MXFP4_MOE"],
        check=True,
        capture_output=True,
    )
    assert {part["type"] for part in lookup.inspect(path)["size_classes"][0]["parts"]} == {"mxfp4"}
    check(path, device)


@pytest.mark.parametrize("device", DEVICES)
def test_a_different_quant_in_each_layer(tiny, tmp_path, device):
    path = tmp_path / "mixed.gguf"
    kinds = [
        flag
        for layer, kind in enumerate(("q8_0", "q2_K", "iq4_xs", "f16"))
        for flag in ("--tensor-type", rf"blk\.{layer}\.ffn_.*_exps={kind}")
    ]
    subprocess.run(
        [programs.path("llama-quantize"), "--allow-requantize", *kinds, tiny, path, "Q4_K_M"],
        check=True,
        capture_output=True,
    )
    assert len(lookup.inspect(path)["size_classes"]) == 4
    assert_exact(path, pymoe.Stream(slots="50%"), device)


@pytest.mark.parametrize("device", DEVICES)
def test_prediction_through_hyper_connections(architectures, tmp_path, device):
    trace = tmp_path / "trace.tsv"
    with pymoe.Model(architectures / "qwen4exp-moe.gguf", pymoe.Stream(slots="75%", trace=trace), device) as model:
        model.logits(tokens_for(24, 100), 1)
    scores = {row["predictor"]: row["recall"] for row in Trace(trace).summary["predictors"]}
    assert scores["one ahead, k"] > 0.7  # chance is 0.25


@pytest.mark.parametrize("overlap", [0, 1])
def test_shared_experts_run_while_down_is_being_read(architectures, overlap):
    variables = {"ONEBIT_MOE_SLOTS": "50%", "ONEBIT_MOE_OVERLAP": str(overlap), "GGML_SCHED_DEBUG": "2"}
    with Server([*server_flags(architectures / "qwen2moe-moe.gguf"), "-v"], variables) as server:
        server.complete(tokens_for(2, 100), 1)
    order = re.findall(r"node #.*?\): +(ffn_shexp|ffn_moe_down)-0 ", server.log())[-2:]
    assert order == (["ffn_shexp", "ffn_moe_down"] if overlap else ["ffn_moe_down", "ffn_shexp"])


@pytest.mark.parametrize("device", DEVICES)
def test_an_mtp_head_streams_through_the_same_slots(architectures, tmp_path, device):
    add_mtp_head(architectures / "qwen35moe-moe.gguf", tmp_path / "mtp.gguf")
    flags = [
        *server_flags(tmp_path / "mtp.gguf", device),
        "--spec-type",
        "draft-mtp",
        "--spec-draft-p-min",
        0,
        "-np",
        1,
    ]
    replies = []
    for variables in ({}, {"ONEBIT_MOE_SLOTS": "3", "ONEBIT_MOE_TRACE": str(tmp_path / "trace")}):
        with Server(flags, variables | ALWAYS_DRAFTS) as server:
            reply, counters = server.complete(tokens_for(9, 100), 8, n_probs=3), server.counters()
        replies.append(
            (reply["completion_probabilities"], reply["timings"]["draft_n"], reply["timings"]["draft_n_accepted"])
        )
    assert replies[0] == replies[1] and replies[0][1] > 0
    assert counters["evictions"] > 0 and Trace(tmp_path / "trace").summary["layers"] == 3


def test_the_budget_covers_an_mtp_context(architectures, tmp_path):
    # Upstream refuses a head that has scales unless it drafts.
    add_mtp_head(architectures / "qwen35moe-moe.gguf", tmp_path / "mtp.gguf", scales=False)
    for drafting in ([], ["--spec-type", "draft-mtp"]):
        with Server([*server_flags(tmp_path / "mtp.gguf"), *drafting], {"ONEBIT_MOE_SLOTS": "auto"}) as server:
            assert ("draft and projector" in server.log()) == bool(drafting)


def test_the_docs_list_what_was_tested(architectures):
    rows = []
    for path in moe_models(architectures):
        names = " ".join(tensor.name for tensor in gguf.GGUFReader(path).tensors)
        traits = [trait for trait, pattern in TRAITS.items() if re.search(pattern, names)]
        traits += [] if "ffn_gate_exps" in names or "ffn_gate_up_exps" in names else ["no gate"]
        one_pass = "falls back" if path.stem in WITHOUT_ONE_PASS else "yes"
        rows.append(f"| `{path.stem.removesuffix('-moe')}` | {', '.join(traits)} | {one_pass} |\n")
    unwritable = sorted(re.findall(r"(\S+) model \(MoE\) is unsupported", (architectures / "log").read_text()))
    table = "| Architecture | Its tiny model has | One pass |\n|---|---|---|\n" + "".join(rows)
    table += (
        f"\nUntested, because upstream cannot write them to a file: {', '.join(f'`{name}`' for name in unwritable)}.\n"
    )
    start, rest = PAGE.read_text().split("<!-- generated -->\n")
    if os.environ.get("PYMOE_WRITE_DOCS"):
        PAGE.write_text(f"{start}<!-- generated -->\n{table}")
    else:
        assert rest == table


def test_every_architecture_opens_with_three_sequences(architectures):
    """Three do not divide a micro-batch."""
    lib = libllama.lib
    for path in moe_models(architectures):
        model = lib.llama_model_load_from_file(os.fsencode(path), libllama.model_params("cpu"))
        params = lib.llama_context_default_params()
        params.n_ctx, params.n_batch, params.n_ubatch, params.n_seq_max = 768, 32, 32, 3
        context = lib.llama_init_from_model(model, params)
        assert context, path.stem
        lib.llama_free(context)
        lib.llama_model_free(model)


def test_a_copied_sequence_is_whole_when_a_draft_takes_its_checkpoint(architectures):
    """inkling2 has a window and a recurrent state. Without a shared context, a copy waits for the next batch."""
    path = architectures / "inkling2-moe.gguf"
    flags = ["-m", path, "-c", 768, "-t", 1, "-dev", "none", "-fa", "off", "-np", 3, "--no-kv-unified"]
    draft = ["-md", path, "--spec-type", "draft-simple", "--spec-draft-p-min", 0, "--spec-draft-n-max", 3, "-td", 1]
    with Server(flags) as oracle, Server([*flags, *draft]) as server:
        for seed in range(4):
            body = {"prompt": tokens_for(5 + 7 * seed, 100, seed), "max_tokens": 10, "n": 2, "seed": seed}
            choices = server.post("/completion", **body, n_probs=3, ignore_eos=True, return_tokens=True)
            for choice, place in product(choices, range(10)):
                right = oracle.complete(body["prompt"] + choice["tokens"][:place], 1, n_probs=3, cache_prompt=False)
                got, expected = (
                    [top["logprob"] for top in step["top_logprobs"]]
                    for step in (choice["completion_probabilities"][place], *right["completion_probabilities"])
                )
                assert got == pytest.approx(expected, abs=1e-3)
