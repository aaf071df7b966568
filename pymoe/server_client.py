"""Asks a running server, at an address that the user has typed."""

import http.client
import urllib.error
import urllib.request
from urllib.parse import urlsplit

from pymoe import proxies, redact
from pymoe.errors import Error, InputError


def address_of(url: str) -> str:
    """With a scheme, and without the /v1 that OpenAI's clients are given."""
    address = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
    try:
        parts = urlsplit(address)
        sound = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        sound = False
    if not sound:
        raise InputError(f"{redact.urls(url.rpartition('@')[2])} is not an HTTP address")
    if "@" in parts.netloc:
        raise InputError("the address cannot hold a user or a password: give the server's key with --api-key")
    return address


def get(address: str, route: str, key: str | None, if_refused: str, if_absent: str = "") -> bytes:
    """The last two are advice, for an error status and for no answer."""
    if key and not (key.isascii() and key.isprintable()):
        raise InputError("the API key has a character that HTTP cannot carry")
    shown = redact.urls(address)
    try:
        request = urllib.request.Request(address + route, headers={"Authorization": f"Bearer {key}"} if key else {})
        with proxies.urlopen(request, timeout=10) as reply:
            return reply.read(1 << 22)
    except urllib.error.HTTPError as error:
        hints = {401: "it refuses that API key" if key else "give --api-key", 503: "it is still loading"}
        raise Error(f"{shown} answered {error.code}: {hints.get(error.code, if_refused)}") from error
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise Error(f"no server answers at {shown}: {getattr(error, 'reason', error)}{if_absent}") from error
