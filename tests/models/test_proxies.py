"""What goes to a proxy, and what does not."""

import os
import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from support import PROMPT, STREAMED, call, call_json, light_flags

from pymoe.agents.endpoints import Endpoint
from pymoe.agents.setups import AGENTS
from pymoe.lab.bench.server import Server

ELSEWHERE = "elsewhere.invalid"


@pytest.fixture(scope="module")
def server(tiny):
    with Server([*light_flags(tiny), "--host", "127.0.0.1,127.0.0.2"], STREAMED) as running:
        yield running


@pytest.fixture
def proxy(monkeypatch):
    """Refuses everything, and keeps what it was asked for. ELSEWHERE is a name that only it would know."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            listener.asked.append(self.path)
            self.send_error(502)

        do_POST = do_GET

        def log_message(self, *_):
            pass

    def resolve(host, *rest, usual=socket.getaddrinfo, **options):
        if host == ELSEWHERE:
            raise socket.gaierror
        return usual("127.0.0.2" if host == "my-own-name" else host, *rest, **options)

    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    with HTTPServer(("127.0.0.1", 0), Handler) as listener:
        listener.asked, listener.url = [], f"http://127.0.0.1:{listener.server_port}"
        threading.Thread(target=listener.serve_forever, args=(0.01,), daemon=True).start()
        yield listener
        listener.shutdown()


@pytest.mark.parametrize("variable", ["http_proxy", "HTTP_PROXY", "Http_Proxy"])
def test_this_machines_server_is_asked_directly(server, proxy, monkeypatch, variable):
    monkeypatch.setenv(variable, proxy.url)
    assert len(server.complete(PROMPT, 2)["tokens"]) == 2 and server.counters()["slots"]
    assert call_json("top", server.url, "--interval", 0.1)["slots"]
    for host in ("127.0.0.1", "LocalHost", "127.0.0.2", "my-own-name"):
        exempt = call_json("launch", "codex", "--url", f"{host}:{server.port}")["variables"]["NO_PROXY"]
        assert host.lower() in exempt.split(",")
    assert proxy.asked == []


def test_another_machines_is_asked_through_the_proxy(proxy):
    assert "502" in call("top", ELSEWHERE, env={"http_proxy": proxy.url}).stderr
    assert proxy.asked == [f"http://{ELSEWHERE}/props"]
    assert ELSEWHERE not in AGENTS["codex"].settings(Endpoint(f"http://{ELSEWHERE}", "m", 1)).variables["NO_PROXY"]


def test_an_exemption_of_everything_stays_one(server, proxy):
    variables = call_json("launch", "codex", "--url", server.url, env={"no_proxy": "*"})["variables"]
    assert variables == {"NO_PROXY": "*", "no_proxy": "*"}
