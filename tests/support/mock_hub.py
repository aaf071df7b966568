"""A stand-in for Hugging Face on the loopback address, with a storage host of its own."""

import hashlib
import json
import re
import ssl
import subprocess
import threading
from contextlib import ExitStack, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote, unquote

TOKEN = "hf_" + "t" * 34
PAGE = 4


class Site:
    """Has org/moe, which was once org/old."""

    def __init__(self, files):
        self.revisions = {}
        self.publish(files)
        self.requests = []  # (host, method, path, token)
        self.sent = 0  # bytes of files
        self.private = self.gated = self.damaged = False
        self.refs = None  # a status and a body, in place of the branches
        self.largest_whole = 1 << 20  # storage refuses to send more in answer to a GET without a Range
        self.has_ranges = True
        self.failing = []  # (a part of a path, a status): each is answered so once
        self.login = None  # a mirror's, as its Authorization header
        self.limited = []  # (method, part of a path): each gets one 429
        self.stall_at = None  # a value of `sent`, at which one reply stops until `released`
        self.released = threading.Event()

    def publish(self, files):
        self.commit = f"{len(self.revisions) + 1:040x}"
        self.files = self.revisions[self.commit] = files


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, status, body=b"", **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command == "GET":
            self.send_file(body) if "Accept_Ranges" in headers else self.wfile.write(body)

    def send_file(self, body):
        site = self.server.site
        if stalls := site.stall_at is not None and site.sent + len(body) > site.stall_at:
            body, site.stall_at = body[: site.stall_at - site.sent], None
        site.sent += len(body)
        with suppress(ConnectionError):
            self.wfile.write(body)
        if stalls:
            site.released.wait()

    def do_GET(self):
        site, token = self.server.site, self.headers.get("Authorization")
        site.requests.append((self.server.role, self.command, self.path, token))
        for method, part in site.limited:
            if method == self.command and part in self.path:
                site.limited.remove((method, part))
                return self.reply(429, RateLimit='"api";r=0;t=7')
        for part, status in site.failing:
            if part in self.path:
                site.failing.remove((part, status))
                return self.reply(status)
        if self.server.role == "storage":
            return self.storage(site, *unquote(self.path).split("/", 2)[1:])
        allowed = token == f"Bearer {TOKEN}"
        if (site.private and not allowed) or (site.login and token != site.login):
            return self.reply(401, {"error": "Invalid username or password."})
        if "/org/old/" in self.path:
            return self.reply(307, Location=self.path.replace("/org/old/", "/org/moe/"))
        return self.hub(site, locked=site.gated and not allowed)

    do_HEAD = do_GET

    def hub(self, site, locked):
        if self.path == "/api/models/org/moe/refs":
            return self.reply(*site.refs or (200, {"branches": [{"name": "main", "targetCommit": site.commit}]}))
        if self.path == "/api/models/org/moe/revision/main":
            return self.reply(200, {"sha": site.commit})
        if tree := re.fullmatch(r"(/api/models/org/moe/tree/(\w+)\?recursive=true)(?:&cursor=(\d+))?", self.path):
            files, first = sorted(site.revisions[tree[2]].items()), int(tree[3] or 0)
            page = len(files) if "llama" in self.headers["User-Agent"] else PAGE  # upstream reads one page only
            listing = [
                {"type": "file", "path": name, "size": len(data), "lfs": {"oid": "*" * 64 if locked else oid(data)}}
                for name, data in files[first : first + page]
            ]
            more = {"Link": f'<{site.hub}{tree[1]}&cursor={first + page}>; rel="next"'}
            return self.reply(200, listing, **(more if first + page < len(files) else {}))
        if not (file := re.fullmatch(r"/org/moe/resolve/(\w+)/(.+)", unquote(self.path))):
            return self.reply(404)
        if locked:
            return self.reply(401, X_Error_Code="GatedRepo")
        return self.reply(302, Location=f"{site.storage}/{file[1].replace('main', site.commit)}/{quote(file[2])}")

    def storage(self, site, commit, name):
        data = site.revisions[commit][name]
        data = data[:-1] + bytes([data[-1] ^ 1]) if site.damaged else data
        wanted = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "") if site.has_ranges else "")
        if not wanted and self.command == "GET" and len(data) > site.largest_whole:
            return self.reply(400)
        span = {"Content_Range": f"bytes {wanted[1]}-{wanted[2] or len(data) - 1}/{len(data)}"} if wanted else {}
        data = data[int(wanted[1]) : int(wanted[2] or len(data)) + 1] if wanted else data
        return self.reply(206 if wanted else 200, data, Accept_Ranges="bytes", **span)


def oid(data):
    return hashlib.sha256(data).hexdigest()


def make_certificate(path):
    """Its own authority, for the loopback address. The key goes beside it."""
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=hub"
    files = ["-addext", "subjectAltName=IP:127.0.0.1", "-out", path, "-keyout", path.with_suffix(".key")]
    subprocess.run([*command.split(), *files], check=True, capture_output=True)
    return path


@contextmanager
def serving(files, monkeypatch, certificate=None):
    """The cache is then under XDG_CACHE_HOME, whatever the user has set."""
    site = Site(files)
    with ExitStack() as cleanup:
        for role in ("hub", "storage"):
            server = cleanup.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Handler))
            server.site, server.role = site, role
            if certificate:
                tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
                tls.load_cert_chain(certificate, certificate.with_suffix(".key"))
                server.socket = tls.wrap_socket(server.socket, server_side=True)
            setattr(site, role, f"{'https' if certificate else 'http'}://127.0.0.1:{server.server_port}")
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
            cleanup.callback(server.shutdown)
        cleanup.callback(site.released.set)
        for name in ("LLAMA_CACHE", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_HOME", "MODEL_ENDPOINT"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        monkeypatch.setenv("HF_ENDPOINT", site.hub)
        monkeypatch.setenv("HF_TOKEN", "hf_" + "x" * 34)  # in place of the user's saved one
        yield site
