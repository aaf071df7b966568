"""Upstream's `-hf` code, through moe/programs/download.cpp, with the checks and the patience that it lacks."""

import hashlib
import json
import os
import subprocess
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from http.client import HTTPException
from pathlib import Path
from typing import Any

from pymoe import programs, remote
from pymoe.display import printable, progress
from pymoe.errors import Error

ATTEMPTS = 5
PIECE = 1 << 20
PARTIAL = ".downloadInProgress"  # upstream's suffix, so either resumes what the other began


def call(*words: str | Path, lines: Iterable[str] = ()) -> dict[str, Any]:
    given = b"".join(os.fsencode(line) + b"\n" for line in lines)
    done = subprocess.run([programs.path("pymoe-download"), *words], input=given, capture_output=True)
    result = json.loads(done.stdout or "{}")
    if done.returncode:
        raise Error(result.get("error") or f"pymoe-download failed: {done.stderr.decode(errors='replace').strip()}")
    return result


def arrived(blob: Path) -> int:
    for path in (Path(f"{blob}{PARTIAL}"), blob):
        with suppress(FileNotFoundError):
            return path.stat().st_size
    return 0


def attempt(file: remote.File, blob: Path, lock: Path, advance: Callable[[float], None]) -> tuple[int, str]:
    """The HTTP status or -1, and the first complaint. Watching the file shows another process's download too."""
    command: list[str | Path] = [programs.path("pymoe-download"), "fetch", file.url, blob, lock]
    env = os.environ | {"HF_TOKEN": remote.token()}
    shown, moved = arrived(blob), time.monotonic()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, env=env) as process:
        try:
            while time.monotonic() - moved < remote.PATIENCE_S:
                with suppress(subprocess.TimeoutExpired):
                    printed, log = process.communicate(timeout=0.25)
                    result = json.loads(printed or "{}")
                    status = result.get("status", -1)
                    complaint = log.decode(errors="replace").partition("\n")[0].partition(": ")[2]
                    return status, result.get("error") or complaint or f"status {status}"
                if (now := arrived(blob)) != shown:
                    advance(now - shown)
                    shown, moved = now, time.monotonic()
            return -1, "nothing arrives"
        finally:
            process.kill()


def await_access(file: remote.File) -> None:
    """Asks for one byte, which waits out a rate limit, and raises if the repository is gated."""
    with suppress(OSError, HTTPException):
        remote.open_url(file.repo, file.url, (0, 0)).close()


def transfer(file: remote.File, blob: Path, lock: Path) -> None:
    """Downloads or resumes, for as long as bytes keep coming."""
    failures, most = 0, arrived(blob)
    while not blob.exists():
        with progress(Path(file.name).name, file.size, arrived(blob), in_bytes=True) as advance:
            status, cause = attempt(file, blob, lock, advance)
        if blob.exists():
            return
        await_access(file)
        failures, most = (0, arrived(blob)) if arrived(blob) > most else (failures + 1, most)
        if failures >= (ATTEMPTS if status > 0 else 2):  # without a status, upstream has itself tried three times
            raise Error(printable(f"the download of {file.name} keeps failing ({cause}); run this again to resume it"))
        time.sleep(failures / 2)


def is_sound(file: remote.File, path: Path) -> bool:
    if path.stat().st_size != file.size:
        return False
    if len(file.oid) != 64:  # a small file, for which the hub has no SHA-256
        return True
    digest = hashlib.sha256()
    with open(path, "rb") as source, progress(f"checking {Path(file.name).name}", file.size, in_bytes=True) as advance:
        while piece := source.read(PIECE):
            digest.update(piece)
            advance(len(piece))
    return digest.hexdigest() == file.oid


def check(file: remote.File, blob: Path) -> None:
    if not is_sound(file, blob):
        blob.unlink(missing_ok=True)
        raise Error(f"{printable(file.name)} arrived damaged, and does not match its SHA-256; run this again")
