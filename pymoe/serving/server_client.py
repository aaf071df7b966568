"""Asks a running server, at an address that the user has typed."""

import http.client
import json
import re
import urllib.error
import urllib.request
from contextlib import suppress
from urllib.parse import urlsplit

from pymoe.errors import Error, InputError
from pymoe.system import proxies
from pymoe.terminal import redact

ONLY_A_PORT = re.compile(r"^(https?://):?([0-9]+)(?=/|$)")


class Absent(Error):
    """No server answered."""


class Refused(Error):
    """The server answered with an error, and `said` is its own message, if it gave one."""

    def __init__(self, message: str, status: int, said: str) -> None:
        super().__init__(message)
        self.status, self.said = status, said


def address_of(url: str) -> str:
    """With a scheme, and without the /v1 that OpenAI's clients are given. A bare number is a port on loopback."""
    url = url.strip()
    address = ONLY_A_PORT.sub(r"\g<1>127.0.0.1:\2", url if "://" in url else f"http://{url}")
    address = address.rstrip("/").removesuffix("/v1")
    try:
        parts = urlsplit(address)
        sound = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        sound = sound and not str(parts.hostname).isdigit()  # a resolver would read the number as an IP address
    except ValueError:
        sound = False
    if not sound:
        raise InputError(f"{redact.urls(url.rpartition('@')[2])} is not an HTTP address, nor a port from 1 to 65535")
    if "@" in parts.netloc:
        raise InputError("the address cannot hold a user or a password: give the server's key with --api-key")
    return address


def message_in(error: urllib.error.HTTPError) -> str:
    with error, suppress(OSError, ValueError, LookupError, TypeError, http.client.HTTPException):
        return str(json.loads(error.read(1 << 16))["error"]["message"])
    return ""


def get(
    address: str, route: str, key: str | None, if_refused: str, if_absent: str = "", timeout: float | None = 10
) -> bytes:
    """`if_refused` and `if_absent` are advice, for an error status and for no answer."""
    if key and not (key.isascii() and key.isprintable()):
        raise InputError("the API key has a character that HTTP cannot carry")
    shown = redact.urls(address)
    try:
        request = urllib.request.Request(address + route, headers={"Authorization": f"Bearer {key}"} if key else {})
        with proxies.urlopen(request, timeout=timeout) as reply:
            return reply.read(1 << 22)
    except urllib.error.HTTPError as error:
        hints = {401: "it refuses that API key" if key else "give --api-key", 503: "it is still loading"}
        message = f"{shown} answered {error.code}: {hints.get(error.code, if_refused)}"
        raise Refused(message, error.code, message_in(error)) from error
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise Absent(f"no server answers at {shown}: {getattr(error, 'reason', error)}{if_absent}") from error
