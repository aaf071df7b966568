"""Ranged downloads from Hugging Face. Its own client cannot be relied on to resume after a restart."""

import fcntl
import hashlib
import http.client
import os
import re
import time
import urllib.error
import urllib.request
from pathlib import Path
from typing import IO, Any

from huggingface_hub import get_hf_file_metadata, hf_hub_url
from huggingface_hub.utils import build_hf_headers

from pymoe.display import progress
from pymoe.errors import Error

ATTEMPTS = 5
PIECE = 1 << 20


def open_range(repo: str, name: str, first: int, last: int) -> Any:
    request = urllib.request.Request(hf_hub_url(repo, name), headers={"Range": f"bytes={first}-{last}"})
    for header, value in build_hf_headers().items():
        request.add_unredirected_header(header, value)  # the token is not for the storage host
    reply = urllib.request.urlopen(request, timeout=60)
    if first and reply.status != 206:
        raise Error(f"the server does not resume downloads of {name}")
    return reply


def fetch_start(repo: str, name: str, count: int) -> bytes:
    with open_range(repo, name, 0, count - 1) as reply:
        return reply.read(count)


def append_rest(repo: str, name: str, size: int, file: IO[bytes]) -> None:
    failures = 0
    with progress(Path(name).name, size, file.tell(), in_bytes=True) as advance:
        while (before := file.tell()) < size:
            try:
                with open_range(repo, name, before, size - 1) as reply:
                    while piece := reply.read1(PIECE):
                        advance(file.write(piece))
            except (urllib.error.URLError, http.client.HTTPException, ConnectionError, TimeoutError):
                pass
            failures = 0 if file.tell() > before else failures + 1
            if failures == ATTEMPTS:
                raise Error(f"the download of {name} keeps failing; run this again to resume it")
            time.sleep(failures / 2)


def fetch_file(repo: str, name: str, size: int, target: Path) -> None:
    if target.exists() and target.stat().st_size == size:
        return
    # The tag is in the name, so that parts of two versions are never joined.
    tag = re.sub(r"\W", "", get_hf_file_metadata(hf_hub_url(repo, name)).etag or "")
    partial = target.with_name(f"{target.name}.{tag}.part")
    target.parent.mkdir(parents=True, exist_ok=True)
    with open(partial, "a+b") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        if target.exists() and target.stat().st_size == size:  # another process has just finished it
            return
        file.seek(0, os.SEEK_END)
        append_rest(repo, name, size, file)
        file.seek(0)
        digest = hashlib.sha256()
        with progress("checking", size, in_bytes=True) as advance:
            while piece := file.read(PIECE):
                digest.update(piece)
                advance(len(piece))
        if len(tag) == 64 and digest.hexdigest() != tag:  # a large file's tag is its SHA-256
            partial.unlink()
            raise Error(f"{name} arrived damaged; run this again")
        partial.replace(target)
