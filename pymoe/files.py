"""Reading the user's text files, and writing files whole or not at all."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pymoe.errors import Error, InputError


def read_text(path: Path) -> str:
    data = path.read_bytes()
    try:
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text: {error.reason} at byte {error.start}") from error
    return text.replace("\r\n", "\n")


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns the system's refusals into ours."""
    try:
        yield
    except OSError as error:
        mistake = isinstance(error, FileNotFoundError | IsADirectoryError | NotADirectoryError | PermissionError)
        raise (InputError if mistake else Error)(f"cannot write {path}: {error.strerror or error}") from error


@contextmanager
def drafting(path: Path) -> Iterator[Path]:
    """A path to write to, which becomes `path` if the block succeeds. Nothing else in its folder is kept."""
    with writing(path):
        if path.exists() and not path.is_file():
            raise InputError(f"cannot write {path}: it is not a regular file")
        with tempfile.TemporaryDirectory(prefix=".pymoe-", dir=path.parent) as scratch:
            draft = Path(scratch, path.name)
            try:
                yield draft
            except OSError as error:
                if error.errno is None:  # numpy only says how many bytes it wrote
                    require_room(Path(scratch))
                raise
            with open(draft, "rb") as file:
                os.fsync(file.fileno())  # some filesystems report a full disk only now
            draft.replace(path)


def require_room(scratch: Path) -> None:
    """After a writer failed without a cause: raises the system's, if the files that it left cannot grow."""
    for path in scratch.iterdir():
        with open(path, "ab") as file:
            file.write(os.urandom(1 << 20))
