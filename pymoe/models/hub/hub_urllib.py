"""hub_client in urllib's terms, for the released functions whose callers expect its replies and exceptions."""

import io
import urllib.request
from contextlib import ExitStack
from email.message import Message
from typing import Any
from urllib.error import HTTPError, URLError
from urllib.response import addinfourl

from huggingface_hub import utils

from pymoe.models.hub import client


class Authorize(urllib.request.BaseHandler):
    """Sees every hop, so the token follows a renamed repository but never reaches the storage host."""

    def http_request(self, request: urllib.request.Request) -> urllib.request.Request:
        for name, value in client.credentials(request.full_url).items():
            request.add_unredirected_header(name.capitalize(), value)
        return request

    https_request = http_request


class _Body(io.RawIOBase):
    def __init__(self, reply: Any, cleanup: ExitStack) -> None:
        self._pieces, self._cleanup, self._held = reply.iter_bytes(), cleanup, b""

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            held = self._held or next(self._pieces, b"")
        except utils.httpx.HTTPError as error:
            raise URLError(client.cause_of(error)) from error
        count = min(len(buffer), len(held))
        buffer[:count], self._held = held[:count], held[count:]
        return count

    def close(self) -> None:
        self._cleanup.close()
        super().close()


def _headers(reply: Any) -> Message:
    headers = Message()
    for name, value in reply.headers.multi_items():
        headers[name] = value
    return headers


def is_gated(refusal: HTTPError) -> bool:
    return client.says_gated(refusal.headers, refusal.read(1000))


def open_url(repo: str, url: str, span: tuple[int, int] | None = None) -> Any:
    """The reply, once any rate limit has passed. `span` is the first and last byte wanted."""
    cleanup = ExitStack()
    try:
        reply = cleanup.enter_context(client.get(repo, url, span))
    except utils.httpx.HTTPStatusError as error:
        refusal = error.response
        raise HTTPError(url, refusal.status_code, refusal.reason_phrase, _headers(refusal), io.BytesIO()) from error
    except utils.httpx.HTTPError as error:
        raise URLError(client.cause_of(error)) from error
    return addinfourl(io.BufferedReader(_Body(reply, cleanup)), _headers(reply), str(reply.url), reply.status_code)
