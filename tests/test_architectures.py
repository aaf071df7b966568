"""Every MoE architecture that upstream can write a tiny model of. PYMOE_WRITE_DOCS=1 rewrites the table in the docs."""

import os
import re
import subprocess

import gguf
import numpy as np
import pytest
from support import DEVICES, ROOT, assert_exact, assert_streamed, server_flags, tokens_for

import pymoe
from pymoe import hub, native, programs
from pymoe.bench.server import Server
from pymoe.quality import identical
from pymoe.traces import Trace

PAGE = ROOT / "docs/models.md"
EXPERTS = native.lib.String(rb"ffn_(gate|up|gate_up|down)_exps\.weight")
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
    return [p for p in sorted(folder.glob("*-moe.gguf")) if hub.inspect(p)["layers"] and p.stem != "refact-moe"]


def experts_alone_on_vulkan(device, usual=native.model_params):
    """lavapipe takes many minutes to compile some architectures' attention shaders."""
    params = usual(device)
    overrides = (native.lib.llama_model_tensor_buft_override * 2)()
    overrides[0].pattern = EXPERTS
    overrides[0].buft = native.lib.ggml_backend_dev_buffer_type(native.devices()[device])
    params.tensor_buft_overrides, params.n_gpu_layers = overrides, 0
    return params


def check(path, device):
    """With a slot for every expert, and with so few that every batch takes passes."""
    tokens = tokens_for(9, 100)

    def run(model):
        return np.concatenate([model.logits(tokens[:2], 1), model.logits(tokens)])

    with pymoe.Model(path, device=device, context=256) as resident:
        expected = run(resident)
    assert np.isfinite(expected).all() and expected.std() > 0
    for slots in ("100%", len(hub.inspect(path)["size_classes"])):
        with pymoe.Model(path, pymoe.Stream(slots=slots, warm=False, device=device), device, context=256) as streamed:
            assert identical(run(streamed), expected)
        assert_streamed(streamed.stats, device, evictions=slots != "100%")


@pytest.mark.parametrize("device", DEVICES)
def test_every_architecture(architectures, device, monkeypatch):
    if device != "CPU" and "llvmpipe" in native.text_of(
        native.lib.ggml_backend_dev_description(native.devices()[device])
    ):
        monkeypatch.setattr(native, "model_params", experts_alone_on_vulkan)
    failures = {}
    for path in moe_models(architectures):
        try:
            check(path, device)
        except (AssertionError, pymoe.Error) as error:
            failures[path.stem] = repr(error)[:200]
    assert len(moe_models(architectures)) > 50
    assert not failures


@pytest.mark.parametrize("device", DEVICES)
def test_mxfp4_experts_with_biases(architectures, tmp_path, device):
    path = tmp_path / "mxfp4.gguf"
    subprocess.run(
        [programs.path("llama-quantize"), architectures / "gpt-oss-moe.gguf", path, "MXFP4_MOE"],
        check=True,
        capture_output=True,
    )
    assert {part["type"] for part in hub.inspect(path)["size_classes"][0]["parts"]} == {"mxfp4"}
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
    assert len(hub.inspect(path)["size_classes"]) == 4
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


def add_mtp_head(source, path, scales=True):
    """Appends a copy of the last block as a draft head; upstream's writer makes none."""
    reader, writer = gguf.GGUFReader(source), gguf.GGUFWriter(path, "qwen35moe")
    changed = {"qwen35moe.block_count": 3, "qwen35moe.nextn_predict_layers": 1}
    for name, field in reader.fields.items():
        value = changed.get(name, field.contents())
        if not name.startswith("GGUF.") and name != "general.architecture" and value not in ([], ""):
            per_layer = isinstance(value, list) and len(value) == 2
            writer.add_key_value(name, [*value, value[-1]] if per_layer else value, field.types[0], field.types[-1])
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, tensor.data)
        if tensor.name.startswith("blk.1.") and (scales or not tensor.name.endswith("scale")):
            writer.add_tensor(tensor.name.replace("blk.1.", "blk.2."), tensor.data)
    writer.add_tensor("blk.2.nextn.eh_proj.weight", np.eye(256, 512, dtype=np.float32))
    for norm in ("enorm", "hnorm"):
        writer.add_tensor(f"blk.2.nextn.{norm}.weight", np.ones(256, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()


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
        with Server(flags, variables) as server:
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
        rows.append(f"| `{path.stem.removesuffix('-moe')}` | {', '.join(traits)} |\n")
    unwritable = sorted(re.findall(r"(\S+) model \(MoE\) is unsupported", (architectures / "log").read_text()))
    table = "| Architecture | Its tiny model has |\n|---|---|\n" + "".join(rows)
    table += (
        f"\nUntested, because upstream cannot write them to a file: {', '.join(f'`{name}`' for name in unwritable)}.\n"
    )
    start, rest = PAGE.read_text().split("<!-- generated -->\n")
    if os.environ.get("PYMOE_WRITE_DOCS"):
        PAGE.write_text(f"{start}<!-- generated -->\n{table}")
    else:
        assert rest == table
