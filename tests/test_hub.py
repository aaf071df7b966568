"""`repo:quant`, against a stand-in for Hugging Face on the loopback address."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import pytest
from support import PROMPT, pymoe_command, pymoe_json, server_flags

from pymoe.bench.server import Server

COMMIT = "c" * 40


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, status, body, **headers):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), "X-Repo-Commit": COMMIT, **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command == "GET":
            body = body[: self.server.allowance - self.server.sent]
            self.server.sent += len(body)
            self.wfile.write(body)

    def do_GET(self):
        files, path = self.server.files, unquote(self.path.split("?")[0])
        digests = {name: hashlib.sha256(data).hexdigest() for name, data in files.items()}
        if path == "/api/models/org/moe/refs":
            return self.reply(200, json.dumps({"branches": [{"name": "main", "targetCommit": COMMIT}]}).encode())
        if path.startswith("/api/models/org/moe/tree/"):
            listing = [
                {
                    "type": "file",
                    "path": name,
                    "size": len(data),
                    "oid": digests[name][:40],
                    "lfs": {"oid": digests[name], "size": len(data), "pointerSize": 1},
                }
                for name, data in files.items()
            ]
            return self.reply(200, json.dumps(listing).encode())
        name = re.sub(r"^/org/moe/resolve/\w+/", "", path)
        if name not in files:
            return self.reply(404, b"{}")
        wanted = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        data = files[name][int(wanted[1]) : int(wanted[2] or len(files[name])) + 1] if wanted else files[name]
        return self.reply(206 if wanted else 200, data, ETag=f'"{digests[name]}"', Accept_Ranges="bytes")

    do_HEAD = do_GET


@pytest.fixture
def site(tiny, shards, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files = {"moe-Q8_0.gguf": tiny.read_bytes(), "mmproj-F16.gguf": b"x", "README.md": b"x"}
        server.files |= {
            shard.name.replace("split", "UD-Q4_K_XL/moe-UD-Q4_K_XL"): shard.read_bytes() for shard in shards
        }
        server.sent, server.allowance = 0, 1 << 40
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")
        yield server
        server.shutdown()


def test_a_download_resumes_and_is_then_used_offline(site, shards):
    total = sum(shard.stat().st_size for shard in shards)
    site.allowance = total // 2
    failed = pymoe_command("verify", "-m", "org/moe:q4_k_xl", "--device", "cpu")
    assert failed.returncode == 1 and "resume" in failed.stderr
    site.allowance = 1 << 40
    assert pymoe_json("verify", "-m", "org/moe:UD-Q4_K_XL", "--device", "cpu")["exact"]
    assert site.sent < total + 20000
    site.files = {}
    assert pymoe_json("verify", "-m", "org/moe:UD-Q4_K_XL", "--device", "cpu")["exact"]


def test_plan_covers_every_quant_from_headers_alone(site, tiny):
    plans = pymoe_json("plan", "org/moe", "--device", "cpu")["plans"]
    assert {plan["model"] for plan in plans} == {"org/moe:Q8_0", "org/moe:UD-Q4_K_XL"}
    assert site.sent < tiny.stat().st_size * 0.6
    assert {plan["memory_bytes"] - plan["memory"]["prompt_cache"] for plan in plans} == {
        plans[0]["memory_bytes"] - plans[0]["memory"]["prompt_cache"]
    }


def test_an_unknown_quant_or_repository_is_explained(site):
    done = pymoe_command("run", "-m", "org/moe:Q2_K")
    assert done.returncode == 2 and "Q8_0" in done.stderr
    assert pymoe_command("inspect", "org/absent").returncode == 2


def test_upstreams_own_hf_flag_streams(site, tiny, tmp_path):
    with Server(
        [*server_flags(tiny)[2:], "-hf", "org/moe:Q8_0", "--no-mmproj"],
        {"ONEBIT_MOE_SLOTS": "25%", "LLAMA_CACHE": str(tmp_path)},
    ) as server:
        server.complete(PROMPT, 4)
        assert server.counters()["evictions"] > 0
