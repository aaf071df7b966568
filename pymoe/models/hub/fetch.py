"""One file of a repository, or a part of it, outside the cache."""

from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from huggingface_hub import utils

from pymoe.errors import Error, InputError
from pymoe.models.hub import downloader, remote
from pymoe.models.hub.downloader import ATTEMPTS as ATTEMPTS
from pymoe.models.hub.downloader import PIECE as PIECE
from pymoe.models.hub.snapshots import blob_of, has_size
from pymoe.system.files import replace


def open_range(repo: str, name: str, first: int, last: int, revision: str = "main") -> Any:
    reply = remote.open_url(repo, remote.file_url(repo, revision, name), (first, last))
    if first and reply.status != 206:
        raise Error(f"the server does not resume downloads of {name}")
    return reply


def fetch_start(repo: str, name: str, count: int, revision: str = "main") -> bytes:
    with open_range(repo, name, 0, count - 1, revision) as reply:
        return reply.read(count)


def append_rest(repo: str, name: str, size: int, file: IO[bytes]) -> None:
    while (before := file.tell()) < size:
        with remote.reaching(repo), suppress(utils.httpx.RemoteProtocolError):  # a reply that was cut short
            downloader.append(repo, remote.file_url(repo, "main", name), size, file)
        if file.tell() <= before:
            raise Error(f"the download of {name} keeps failing; run this again to resume it")


def fetch_file(repo: str, name: str, size: int, target: Path) -> None:
    if has_size(target, size):
        return
    if not (file := remote.list_files(repo).get(name)):
        raise InputError(f"{repo} has no file {name}")
    blob = Path(f"{target}.{blob_of(file).name}")  # so that parts of two versions are never joined
    target.parent.mkdir(parents=True, exist_ok=True)
    downloader.transfer(file, blob, lock := Path(f"{blob}.lock"))
    lock.unlink(missing_ok=True)
    downloader.check(file, blob)
    replace(blob, target)
