"""Requests to Hugging Face or a mirror, through huggingface_hub's client, with errors that name their cause."""

import base64
import logging
import os
import re
import time
import urllib.request
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any
from urllib.parse import unquote, urlsplit

from huggingface_hub import utils  # which loads each name on first use, so local models do not wait for it

from pymoe.errors import Error, InputError
from pymoe.system import proxies
from pymoe.terminal import redact

HUB = "https://huggingface.co"
PATIENCE_S = 60  # with a silent connection
LONGEST_WAIT_S = 900  # for a rate limit, whose window is five minutes
REFUSED = (401, 403, 404)
logger = logging.getLogger("pymoe")


def _configured() -> str:
    return (os.environ.get("MODEL_ENDPOINT") or os.environ.get("HF_ENDPOINT") or HUB).rstrip("/")


def endpoint() -> str:
    """Without a mirror's user and password, which would show wherever a URL is quoted."""
    return re.sub(r"(?<=://)[^/]*@", "", _configured(), count=1)


def host_name() -> str:
    return "Hugging Face" if endpoint() == HUB else f"the mirror {redact.urls(endpoint())}"


def token() -> str:
    """HF_TOKEN, or what `hf auth login` saved."""
    secret = utils.get_token_to_send(None) or ""  # build_hf_headers would make a request of its own
    if not (secret.isascii() and secret.isprintable()):
        raise InputError("HF_TOKEN has a character that HTTP cannot carry")
    return secret


def credentials(url: str) -> dict[str, str]:
    """For the hub alone, and never for its storage hosts."""
    if urlsplit(url)[:2] != urlsplit(endpoint())[:2]:
        return {}
    if (mirror := urlsplit(_configured())).username:
        login = f"{unquote(mirror.username)}:{unquote(mirror.password or '')}"
        return {"authorization": f"Basic {base64.b64encode(login.encode()).decode()}"}
    return {"authorization": f"Bearer {secret}"} if (secret := token()) else {}


def status_of(error: BaseException) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def cause_of(error: BaseException) -> str:
    """A status stands alone, since the library's text for it quotes the storage host's signed URL."""
    status = status_of(error)
    return f"status {status}" if status else redact.text((str(error).strip() or repr(error)).splitlines()[0])


@contextmanager
def reaching(repo: str) -> Iterator[None]:
    """Turns the network's and the hub client's many exceptions into ours."""
    try:
        yield
    except Error:
        raise
    except Exception as error:
        if status_of(error) in REFUSED:
            raise InputError(
                f"{repo} is not a file here, nor a repository that you can read on {host_name()}; "
                "a private one needs HF_TOKEN"
            ) from error
        raise Error(f"cannot fetch {repo} from {host_name()}: {cause_of(error)}") from error


def asked_wait(headers: Mapping[str, str]) -> int:
    found = re.fullmatch(r"(\d+)", headers.get("Retry-After", "")) or re.search(
        r"\bt=(\d+)", headers.get("RateLimit", "")
    )
    return int(found[1]) if found else 0


def says_gated(headers: Mapping[str, str], body: bytes) -> bool:
    """A mirror may pass on the hub's words without its error code."""
    said = f"{headers.get('X-Error-Code')} {headers.get('X-Error-Message')} {body[:1000]!r}"
    return bool(re.search("gated|restricted", said, re.IGNORECASE))


def spare_the_proxy() -> None:
    """For a mirror on this machine. The library's shared client knows of proxies by the variables alone."""
    host = urlsplit(endpoint()).hostname or ""
    if endpoint() == HUB or not urllib.request.getproxies().keys() - {"no"} or not proxies.is_this_machine(host):
        return
    if not (exemptions := proxies.exemptions(endpoint())).items() <= os.environ.items():
        os.environ.update(exemptions)
        utils.close_session()


@cache
def _client_through(proxy: str | None) -> Any:
    logger.warning("pymoe: ALL_PROXY is ignored, because huggingface_hub cannot use it")
    return utils.httpx.Client(transport=utils.httpx.HTTPTransport(proxy=proxy), follow_redirects=True)


def _client() -> Any:
    """Desktops set a SOCKS proxy beside the HTTP one, and the library then refuses to make any request."""
    spare_the_proxy()
    try:
        return utils.get_session()
    except (ImportError, ValueError):
        if not urllib.request.getproxies().get("all", "").startswith("socks"):
            raise
    return _client_through(proxies.proxy_for(endpoint()))


@contextmanager
def get(repo: str, url: str, span: tuple[int, int] | None = None) -> Iterator[Any]:
    """The library's reply, still unread, once any rate limit has passed. `span` is the first and last byte wanted."""
    if os.environ.get("HF_HUB_OFFLINE", "").upper() in ("1", "ON", "YES", "TRUE"):
        raise Error(f"cannot fetch {repo} from {host_name()}: HF_HUB_OFFLINE is set")
    headers = {"user-agent": "pymoe"} | credentials(url)
    headers |= {"range": f"bytes={span[0]}-{span[1]}", "accept-encoding": "identity"} if span else {}
    waited = 0
    # The library's own back-off has no bound on what it is asked to wait, and gives up in 23 s when it is not asked.
    while True:
        with _client().stream("GET", url, headers=headers, timeout=PATIENCE_S) as reply:
            if reply.status_code in (401, 403) and says_gated(reply.headers, reply.read()):
                raise InputError(f"{repo} is gated: accept its terms at {endpoint()}/{repo} and set HF_TOKEN")
            if reply.status_code != 429:
                yield reply.raise_for_status()
                return
        wait = asked_wait(reply.headers) or min(max(waited, 1), 60)
        if (waited := waited + wait) > LONGEST_WAIT_S:
            raise Error(f"{host_name()} is limiting requests for {repo}: try again later, or set HF_TOKEN")
        logger.warning("pymoe: %s is limiting requests; waiting %d s", host_name(), wait)
        time.sleep(wait)
