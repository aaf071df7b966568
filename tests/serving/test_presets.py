"""Presets, model folders and the text files that flags name, as people write and save them."""

import codecs
import json
import os
import subprocess
from pathlib import Path

import pytest
from support import ROOT, call, light_flags, pymoe_serve, request

from pymoe import programs
from pymoe.lab.bench.server import Server
from pymoe.system.http_client import StatusError

SAVED = {
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "BOM": lambda text: codecs.BOM_UTF8 + text.encode(),
    "UTF-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
}


def arguments_by_model(router):
    models = json.loads(router.get("/models"))["data"]
    return {each["id"]: dict(zip(words := each["status"]["args"], words[1:], strict=False)) for each in models}


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("ctx-size = 32k", "ctx-size in [a]"),
        ("ctx-size = 32,768", "ctx-size in [a]"),
        ("temp = 0,7", "temp in [a]"),
        ("jinja = maybe", "jinja in [a]"),
        ("temp 0.7", "line 3"),
        ("[a]", "appears twice"),
        ("model = absent.gguf", "does not exist"),
        ("api-key = secret", "protects nothing"),
    ],
)
def test_a_line_that_would_be_misread_is_named(tiny, tmp_path, line, cause):
    (tmp_path / "models.ini").write_text(f"[a]\nmodel = {tiny}\n{line}\n")
    done = call("serve", "--dry-run", "--models-preset", tmp_path / "models.ini")
    assert done.returncode == 2 and cause in done.stderr, done.stderr


@pytest.mark.parametrize("flag", [["-c", "32k"], ["--temp", "0,7"], ["-ts", "1;1"]])
def test_so_is_such_a_flag(tiny, flag):
    done = call("serve", "--dry-run", "-m", tiny, *flag)
    assert done.returncode == 2 and flag[1] in done.stderr


@pytest.mark.parametrize("saved", SAVED)
def test_a_preset_means_what_its_writer_meant(tiny, tmp_path, saved):
    (tmp_path / "C# work").mkdir()
    (model := tmp_path / "C# work/a.gguf").symlink_to(tiny)
    text = f"""[coder:30b]
model = {model}  # a comment
samplers = min_p;top_k
[coder:30b-fast]
model = "{model}"
  temp = 0.7
[coder:7b-fast]
model = ~/C# work/a.gguf
"""
    (tmp_path / "models.ini").write_bytes(SAVED[saved](text))
    with pymoe_serve(tmp_path, ["--models-preset", tmp_path / "models.ini", *light_flags(tiny)[2:]]) as router:
        found = arguments_by_model(router)
        assert router.complete([300], 1, model="coder:30b-fast")["model"] == "coder:30b-fast"
    assert [each["--model"] for each in found.values()] == [str(model)] * 3
    assert (found["coder:30b"]["--samplers"], found["coder:30b-fast"]["--temperature"]) == ("min_p;top_k", "0.7")


def test_a_folder_offers_each_model_once_and_no_companion(tiny, shards, tmp_path):
    def put(name, source):
        (path := tmp_path / "models" / name).parent.mkdir(parents=True, exist_ok=True)
        os.link(source, path)

    (small := tmp_path / "small").write_bytes(tiny.read_bytes()[:4096])
    for shard in shards:
        put(shard.name, shard)
        put(f"Repo-GGUF/Q4_K_M/{shard.name}", shard)
    put("Coder/Coder.gguf", tiny)
    for name in (
        "._Top.gguf",
        "Coder/._Coder.gguf",
        "Coder/A-DFlash-BF16.gguf",
        "Coder/Z-0.5B.gguf",
        "Coder/imatrix.gguf",
    ):
        put(name, small)
    with pymoe_serve(tmp_path, ["--models-dir", tmp_path / "models", *light_flags(tiny)[2:]]) as router:
        found = {name: Path(each["--model"]).name for name, each in arguments_by_model(router).items()}
        assert router.complete([300], 1, model=shards[0].stem)["tokens_predicted"] == 1  # its former name
    assert found == {"Coder": "Coder.gguf", "Repo-GGUF": shards[0].name, "split": shards[0].name}


@pytest.mark.parametrize("saved", SAVED)
def test_keys_a_template_and_a_grammar_as_windows_saves_them(tiny, tmp_path, saved):
    template = (ROOT / "vendor/llama.cpp/models/templates/Qwen3-Coder.jinja").read_text()
    flags = light_flags(tiny)
    for flag, text in (("api-key", "alpha \nbeta\n"), ("chat-template", template), ("grammar", 'root ::= "yes"\n')):
        (tmp_path / flag).write_bytes(SAVED[saved](text))
        flags += [f"--{flag}-file", tmp_path / flag]
    with Server(flags) as server:
        chat, key = {"messages": [{"role": "user", "content": "Hi"}]}, {"X-Api-Key": "alpha"}
        prompt = request(server.port, "/apply-template", chat, key).body["prompt"]
        assert request(server.port, "/completion", {"prompt": "Hi"}, key).body["content"] == "yes"
    assert prompt == "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"


@pytest.mark.parametrize("saved", SAVED)
def test_a_prompt_file_as_windows_saves_it(tiny, tmp_path, saved):
    def shown(content):
        (tmp_path / "prompt").write_bytes(content)
        words = [
            "-m",
            tiny,
            "-dev",
            "none",
            "-t",
            "1",
            "-c",
            "256",
            "-n",
            "1",
            "--temp",
            "0",
            "-st",
            "--simple-io",
            "-f",
            tmp_path / "prompt",
        ]
        done = subprocess.run(
            [programs.path("llama-cli"), *words], capture_output=True, stdin=subprocess.DEVNULL, check=True
        )
        return done.stdout.partition(b"\n> ")[2].partition(b"[ Prompt")[0]

    assert b"caf" in shown(SAVED[saved]("caf\xe9\nau lait\n")) == shown("caf\xe9\nau lait\n".encode())


def test_an_empty_key_file_does_not_open_the_server(tiny, tmp_path):
    (tmp_path / "keys").write_text("\n")
    done = call("serve", "--dry-run", "-m", tiny, "--api-key-file", tmp_path / "keys")
    assert done.returncode == 2 and "key" in done.stderr


def test_a_request_for_a_model_whose_file_is_absent_says_so(tiny, tmp_path):
    (tmp_path / "models.ini").write_text(f"[gone]\nmodel = {tmp_path}/gone.gguf\n")
    with (
        pymoe_serve(tmp_path, ["--models-preset", tmp_path / "models.ini", *light_flags(tiny)[2:]]) as router,
        pytest.raises(StatusError) as refusal,
    ):
        router.complete([300], 1, model="gone")
    assert "gone.gguf: No such file" in refusal.value.said
