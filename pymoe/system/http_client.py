"""Requests to servers, through httpx2. That is slow to import, so the first request does it."""

import json
import ssl
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from functools import cache
from typing import TYPE_CHECKING

from pymoe.system import proxies

if TYPE_CHECKING:
    import httpx2

MOST_REDIRECTS = 10
LONGEST_COMPLAINT = 1 << 16
# An idle connection would hold one of llama-server's threads.
HEADERS = {"Connection": "close", "Accept-Encoding": "identity"}


class StatusError(OSError):
    """The server answered with an error, and `said` is its own message, if it gave one."""

    def __init__(self, status: int, reason: str, said: str) -> None:
        super().__init__(f"HTTP Error {status}: {reason}")
        self.status, self.said = status, said


@cache
def _client(proxy: str | None, secure: bool) -> "httpx2.Client":
    import httpx2

    # Loading the certificates is slow, and plain HTTP needs none.
    trusted = ssl.create_default_context() if secure else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    limits = httpx2.Limits(max_connections=None, max_keepalive_connections=0)
    return httpx2.Client(headers=HEADERS, verify=trusted, proxy=proxy, limits=limits, trust_env=False)


def client_for(url: str) -> "httpx2.Client":
    return _client(proxies.proxy_for(url), url.lower().startswith("https:"))


def read(reply: "httpx2.Response", most: int) -> bytes:
    """Never decompressed, so that `most` bounds the memory too."""
    body = bytearray()
    for piece in reply.iter_raw():
        body += piece
        if len(body) >= most:
            break
    return bytes(body[:most])


def lines(reply: "httpx2.Response") -> Iterator[bytes]:
    """Whole ones, as they arrive. The library's would also end at a U+2028 inside a JSON string."""
    rest = b""
    for piece in reply.iter_bytes():
        *whole, rest = (rest + piece).split(b"\n")
        yield from whole


def _message_in(reply: "httpx2.Response") -> str:
    import httpx2

    with suppress(httpx2.HTTPError, ValueError, LookupError, TypeError):
        return str(json.loads(read(reply, LONGEST_COMPLAINT))["error"]["message"])
    return ""


def _follow(asked: "httpx2.Request", redirects: int = MOST_REDIRECTS) -> "httpx2.Response":
    """Each hop has its own choice of proxy. The library takes the key out of a request to another origin."""
    reply = client_for(str(asked.url)).send(asked, stream=True)
    if not (reply.next_request and redirects):
        return reply
    reply.close()
    return _follow(reply.next_request, redirects - 1)


@contextmanager
def request(
    url: str, body: object = None, headers: Mapping[str, str] | None = None, timeout: float | None = None
) -> Iterator["httpx2.Response"]:
    """The reply, still unread, to a GET, or to a POST of `body` as JSON. Raises StatusError or ConnectionError."""
    import httpx2

    method, content = ("GET", None) if body is None else ("POST", json.dumps(body))
    sent = {**({"Content-Type": "application/json"} if content else {}), **(headers or {})}
    try:
        try:
            reply = _follow(client_for(url).build_request(method, url, content=content, headers=sent, timeout=timeout))
        except (httpx2.InvalidURL, ValueError, ImportError) as error:  # the last is for a SOCKS proxy
            raise ConnectionError(str(error)) from error
        with closing(reply):
            if not reply.is_success:
                raise StatusError(reply.status_code, reply.reason_phrase, _message_in(reply))
            yield reply
    except httpx2.HTTPError as error:
        raise ConnectionError(str(error) or repr(error)) from error
