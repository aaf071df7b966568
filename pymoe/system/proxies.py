"""Nothing for one of this machine's addresses goes to a proxy, which would see the key and the conversation."""

import os
import socket
import urllib.request
from collections.abc import Iterable
from contextlib import suppress
from urllib.parse import urlsplit

LOOPBACK = ("localhost", "127.0.0.1", "::1")


def is_this_machine(host: str) -> bool:
    """Only an address of its own can be bound to, which covers all of loopback and every interface."""
    if f".{host.lower()}".rstrip(".").endswith(".localhost"):
        return True
    with suppress(OSError, UnicodeError):
        for family, kind, _, _, address in socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM):
            with suppress(OSError), socket.socket(family, kind) as probe:
                probe.bind(address)
                return True
    return False


def proxy_for(url: str) -> str | None:
    """The one that the variables or the system give for its scheme. ALL_PROXY does not count."""
    parts = urlsplit(url)
    proxy = urllib.request.getproxies().get(parts.scheme)
    if not proxy or urllib.request.proxy_bypass(parts.netloc) or is_this_machine(parts.hostname or ""):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


def exemptions(url: str, lists: Iterable[str] = ()) -> dict[str, str]:
    """The variables that tell another client the same, on top of the user's own entries and those of `lists`."""
    theirs = [*(value for name, value in os.environ.items() if name.lower() == "no_proxy"), *lists]
    entries = [entry.strip() for each in theirs for entry in each.split(",") if entry.strip()] + list(LOOPBACK)
    if is_this_machine(host := urlsplit(url).hostname or ""):
        entries += [host, f"[{host}]"] if ":" in host else [host]  # clients differ over IPv6
    # Some take * only by itself, and each has its own idea of which case counts.
    return dict.fromkeys(("NO_PROXY", "no_proxy"), "*" if "*" in entries else ",".join(dict.fromkeys(entries)))
