"""`pymoe launch`, with a script in each agent's place. ci/check_agents.py runs the real ones."""

import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from support import call, call_json, pymoe_command

from pymoe import cli
from pymoe.agents import AGENTS
from pymoe.bench.server import Server
from pymoe.bench.service import free_port

KEY = "s3cret key"
MODEL = 'team/it\'s "a" model:Q4'
CONTEXT = 1024


@pytest.fixture(scope="module")
def url(tiny):
    """Two slots that each get half of -c."""
    flags = ["-m", tiny, "-c", 2 * CONTEXT, "-np", 2, "-t", 1, "-dev", "none", "--alias", MODEL, "--api-key", KEY]
    with Server(flags) as server:
        yield server.url


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    for name in AGENTS:
        script = tmp_path / name
        report = "print(json.dumps([sys.argv[1:], dict(os.environ)]))"
        script.write_text(f"#!{sys.executable} -S\nimport json, os, sys\n{report}\nsys.exit(7)\n")
        script.chmod(0o755)
    (tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setenv("LLAMA_API_KEY", KEY)
    for name in ("OPENCODE_CONFIG_CONTENT", "CLAUDE_CONFIG_DIR"):
        monkeypatch.delenv(name, raising=False)
    return tmp_path / "home"


@pytest.fixture
def answering():
    """Starts a server that is not ours, with one answer to everything."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(server.status)
            self.end_headers()
            self.wfile.write(json.dumps(server.body).encode())

        def log_message(self, *_):
            pass

    def start(status, body):
        server.status, server.body = status, body
        threading.Thread(target=server.handle_request, daemon=True).start()
        return f"127.0.0.1:{server.server_port}"

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        yield start


def launch(agent, url, home, **variables):
    """What the agent was started with, less the user's own arguments."""
    passed = ["run", "--json", "--url", "--", "two words"]
    flags = ["--url", f"{url}/v1/", "--api-key", KEY]
    done = pymoe_command("launch", agent, *flags, "--", *passed, env={"LLAMA_API_KEY": "stale"} | variables)
    assert done.returncode == 7, done.stderr
    arguments, environment = json.loads(done.stdout)
    assert arguments[-len(passed) :] == passed
    assert KEY not in " ".join(arguments) + done.stderr
    assert not list(home.iterdir())
    return arguments[: -len(passed)], environment


def test_codex(url, home):
    tomllib = pytest.importorskip("tomllib")
    arguments, environment = launch("codex", url, home)
    assert set(arguments[::2]) == {"-c"}
    config = tomllib.loads("\n".join(arguments[1::2]))
    provider = config["model_providers"][config["model_provider"]]
    assert (config["model"], config["model_context_window"]) == (MODEL, CONTEXT)
    assert provider["base_url"] == f"{url}/v1" and environment[provider["env_key"]] == KEY
    assert provider["stream_idle_timeout_ms"] > 3600_000


def test_opencode_keeps_the_settings_that_the_user_gave_it(url, home):
    own = {"username": "me", "model": "other/one", "provider": {"other": {}}}
    _, environment = launch("opencode", url, home, OPENCODE_CONFIG_CONTENT=json.dumps(own))
    config = json.loads(environment["OPENCODE_CONFIG_CONTENT"])
    name, model = config["model"].split("/", 1)
    options, limit = config["provider"][name]["options"], config["provider"][name]["models"][MODEL]["limit"]
    assert model == MODEL and config["small_model"] == config["model"]
    assert limit["context"] == CONTEXT and 0 < limit["output"] < CONTEXT / 2
    assert options["baseURL"] == f"{url}/v1" and environment[options["apiKey"][len("{env:") : -1]] == KEY
    assert min(options["headerTimeout"], options["chunkTimeout"]) > 3600_000
    assert config["username"] == "me" and "other" in config["provider"]


def test_claude_is_kept_from_the_users_own_account(url, home):
    arguments, environment = launch("claude", url, home, ANTHROPIC_API_KEY="mine", CLAUDE_CODE_USE_BEDROCK="1")
    assert environment["ANTHROPIC_BASE_URL"] == json.loads(arguments[1])["env"]["ANTHROPIC_BASE_URL"] == url
    assert environment["ANTHROPIC_MODEL"] == environment["ANTHROPIC_DEFAULT_HAIKU_MODEL"] == MODEL
    assert environment["CLAUDE_CODE_MAX_CONTEXT_TOKENS"] == str(CONTEXT)
    assert environment["ANTHROPIC_AUTH_TOKEN"] == KEY and not environment["ANTHROPIC_API_KEY"]
    assert environment["CLAUDE_CODE_USE_BEDROCK"] == "0" and int(environment["API_TIMEOUT_MS"]) > 3600_000


@pytest.mark.parametrize("agent", AGENTS)
def test_what_is_printed_runs_in_a_shell_and_hides_the_key(url, agent):
    printed = call("launch", agent, "--url", url, "--print", "--", "it's $HOME")
    data = call_json("launch", agent, "--url", url, "--", "it's $HOME")
    assert printed.returncode == 0 and KEY not in printed.stdout + json.dumps(data)
    assert (data["url"], data["model"], data["context"]) == (url, MODEL, CONTEXT)
    assert f"serve with -c {65536 if agent == 'claude' else 32768}" in printed.stderr
    arguments, environment = json.loads(subprocess.run(["sh", "-c", printed.stdout], capture_output=True).stdout)
    assert [agent, *arguments] == data["command"] and arguments[-1] == "it's $HOME"
    assert environment.items() >= (data["variables"] | {data["key_variable"]: KEY}).items()


@pytest.mark.parametrize("agent", AGENTS)
def test_a_roomy_server_without_a_key(answering, agent):
    props = {"model_alias": "m", "default_generation_settings": {"n_ctx": 65536}, "modalities": {"vision": True}}
    done = call("launch", agent, "--url", answering(200, props), "--print", env={"LLAMA_API_KEY": ""})
    assert (done.returncode, done.stderr) == (0, "") and "LLAMA_API_KEY" not in done.stdout
    assert {"codex": "=65536", "opencode": '"image"', "claude": "ANTHROPIC_AUTH_TOKEN=none"}[agent] in done.stdout


def test_the_default_address():
    assert cli.parse(["launch", "codex"]).url == "http://127.0.0.1:9931"


@pytest.mark.parametrize(
    ("flags", "variables", "status", "message"),
    [
        (["--print"], {"LLAMA_API_KEY": ""}, 1, "give --api-key"),
        (["--print", "--api-key", "wrong"], {}, 1, "refuses that API key"),
        (["--print", "--api-key", "two\nlines"], {}, 2, "HTTP cannot carry"),
        (["--print", "--url", f"127.0.0.1:{free_port()}"], {}, 1, "Start pymoe serve"),
        (["--print", "--url", "file:///models"], {}, 2, "not an HTTP address"),
        (["--print"], {"OPENCODE_CONFIG_CONTENT": "[1]"}, 2, "must be a JSON object"),
        ([], {"PATH": "/nowhere"}, 2, "npm install -g opencode-ai"),
    ],
)
def test_mistakes(url, flags, variables, status, message):
    done = call("launch", "opencode", "--url", url, *flags, env=variables)
    assert (done.returncode, done.stdout) == (status, "") and message in done.stderr


@pytest.mark.parametrize(
    ("status", "body", "message"),
    [
        (503, {}, "still loading"),
        (404, {}, "is it pymoe serve?"),
        (200, ["something else"], "is it pymoe serve?"),
        (200, {"model_alias": "llama-server", "default_generation_settings": {"n_ctx": 0}}, "several models"),
    ],
)
def test_other_servers(answering, status, body, message):
    done = call("launch", "codex", "--url", answering(status, body), "--print")
    assert done.returncode == 1 and message in done.stderr


@pytest.mark.parametrize("agent", AGENTS)
def test_an_agent_is_told_to_pass_the_proxy_by(url, home, agent):
    own = {"http_proxy": f"http://127.0.0.1:{free_port()}", "NO_PROXY": "a.example, .b.example", "no_proxy": "c"}
    _, environment = launch(agent, url, home, **own)
    assert environment["NO_PROXY"] == environment["no_proxy"] and environment["http_proxy"] == own["http_proxy"]
    assert set(environment["NO_PROXY"].split(",")) == {"a.example", ".b.example", "c", "localhost", "127.0.0.1", "::1"}


def test_claudes_own_settings_cannot_put_the_proxy_back(url, home):
    (home / ".claude").mkdir()
    (home / ".claude/settings.json").write_text('{"env": {"NO_PROXY": "corp.example"}}')
    settings = json.loads(call_json("launch", "claude", "--url", url)["command"][2])["env"]
    assert {"corp.example", "127.0.0.1"} <= set(settings["NO_PROXY"].split(",")) & set(settings["no_proxy"].split(","))
