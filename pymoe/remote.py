"""Small requests to Hugging Face: a repository's files, and parts of them. Upstream's own do not say why they fail."""

import json
import logging
import os
import re
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from email.message import Message
from pathlib import PurePosixPath
from typing import Any
from urllib.error import HTTPError
from urllib.parse import quote, urljoin, urlsplit

from pymoe.display import printable
from pymoe.errors import Error, InputError

PATIENCE_S = 60  # with a silent connection
LONGEST_WAIT_S = 900  # for a rate limit, whose window is five minutes
REFUSED = (401, 403, 404)


@dataclass(frozen=True)
class File:
    repo: str
    commit: str
    name: str
    size: int
    oid: str  # a large file's is its SHA-256

    @property
    def url(self) -> str:
        return file_url(self.repo, self.commit, self.name)


def endpoint() -> str:
    return (os.environ.get("MODEL_ENDPOINT") or os.environ.get("HF_ENDPOINT") or "https://huggingface.co").rstrip("/")


def file_url(repo: str, revision: str, name: str) -> str:
    return f"{endpoint()}/{repo}/resolve/{revision}/{quote(name)}"


def token() -> str:
    """HF_TOKEN, or what `hf auth login` saved."""
    from huggingface_hub.utils import build_hf_headers

    return build_hf_headers().get("authorization", "").removeprefix("Bearer ")


class Authorize(urllib.request.BaseHandler):
    """Sees every hop, so the token follows a renamed repository but never reaches the storage host."""

    def http_request(self, request: urllib.request.Request) -> urllib.request.Request:
        if urlsplit(request.full_url)[:2] == urlsplit(endpoint())[:2] and (secret := token()):
            request.add_unredirected_header("Authorization", f"Bearer {secret}")
        return request

    https_request = http_request


@contextmanager
def reaching(repo: str) -> Iterator[None]:
    """Turns the network's and the hub client's many exceptions into ours."""
    try:
        yield
    except Error:
        raise
    except Exception as error:
        if getattr(getattr(error, "response", None), "status_code", getattr(error, "code", None)) in REFUSED:
            raise InputError(
                f"{repo} is not a file here, nor a repository that you can read on Hugging Face; "
                "a private one needs HF_TOKEN"
            ) from error
        raise Error(f"cannot fetch {repo} from Hugging Face: {(str(error) or repr(error)).splitlines()[0]}") from error


def asked_wait(headers: Message) -> int:
    found = re.fullmatch(r"(\d+)", headers.get("Retry-After", "")) or re.search(
        r"\bt=(\d+)", headers.get("RateLimit", "")
    )
    return int(found[1]) if found else 0


def is_gated(refusal: HTTPError) -> bool:
    said = f"{refusal.headers.get('X-Error-Code')} {refusal.headers.get('X-Error-Message')} {refusal.read(1000)!r}"
    return bool(re.search("gated|restricted", said, re.IGNORECASE))


def open_url(repo: str, url: str, span: tuple[int, int] | None = None) -> Any:
    """The reply, once any rate limit has passed. `span` is the first and last byte wanted."""
    if os.environ.get("HF_HUB_OFFLINE", "").upper() in ("1", "ON", "YES", "TRUE"):
        raise Error(f"cannot fetch {repo} from Hugging Face: HF_HUB_OFFLINE is set")
    headers = {"User-Agent": "pymoe"} | ({"Range": f"bytes={span[0]}-{span[1]}"} if span else {})
    waited = 0
    while True:
        try:
            request = urllib.request.Request(url, headers=headers)
            return urllib.request.build_opener(Authorize).open(request, timeout=PATIENCE_S)
        except HTTPError as error:
            with error:
                if error.code in (401, 403) and is_gated(error):
                    raise InputError(
                        f"{repo} is gated: accept its terms at {endpoint()}/{repo} and set HF_TOKEN"
                    ) from error
                if error.code != 429:
                    raise
            wait = asked_wait(error.headers) or min(max(waited, 1), 60)
        if (waited := waited + wait) > LONGEST_WAIT_S:
            raise Error(f"Hugging Face is limiting requests for {repo}: try again later, or set HF_TOKEN")
        logging.getLogger("pymoe").warning("pymoe: Hugging Face is limiting requests; waiting %d s", wait)
        time.sleep(wait)


def head_commit(repo: str) -> str:
    api = f"{endpoint()}/api/models/{repo}"
    try:
        with open_url(repo, f"{api}/refs") as reply:
            branches = {branch["name"]: branch["targetCommit"] for branch in json.load(reply)["branches"]}
        return branches.get("main") or next(iter(branches.values()), "")
    except HTTPError as error:
        if error.code not in REFUSED:
            raise
    with open_url(repo, f"{api}/revision/main") as reply:  # some mirrors list no branches
        return json.load(reply)["sha"]


def list_files(repo: str) -> dict[str, File]:
    """The GGUF files of the newest revision, in the hub's order."""
    files = {}
    with reaching(repo):
        commit = head_commit(repo)
        if not re.fullmatch(r"[0-9a-f]{40}", commit):
            raise Error(f"{repo} has no revision to download")
        url = f"{endpoint()}/api/models/{repo}/tree/{commit}?recursive=true"
        while url:
            with open_url(repo, url) as reply:
                for entry in json.load(reply):
                    if entry["type"] == "file" and (name := entry["path"]).endswith(".gguf"):
                        files[name] = File(repo, commit, name, entry["size"], (entry.get("lfs") or entry)["oid"])
                following = re.search(r'<([^>]*)>;\s*rel="next"', reply.headers.get("Link", ""))
            url = urljoin(url, following[1]) if following else ""
    for name in files:
        if name.startswith("/") or ".." in PurePosixPath(name).parts or "\n" in name:
            raise Error(f"{repo} lists a file outside itself: {printable(name)}")
    return files
