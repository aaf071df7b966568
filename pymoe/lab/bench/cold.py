"""A cache folder with no stored prompt and no hot set, but with the shaders and the machine's measurements."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pymoe.planning import rates
from pymoe.system.files import drafting, writing
from pymoe.system.folders import cache_folder


def copy_measurements(source: Path, target: Path) -> None:
    if (source / rates.FILE_NAME).is_file():
        with drafting(target / rates.FILE_NAME) as draft:
            shutil.copyfile(source / rates.FILE_NAME, draft)


@contextmanager
def cold_cache() -> Iterator[dict[str, str]]:
    """Yields a server's variables. The folder is inside the user's, so that prompts are stored on the usual drive."""
    ours = cache_folder().absolute()
    with writing(ours):
        ours.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="bench-", dir=ours, ignore_cleanup_errors=True) as name:
        scratch = Path(name)
        (scratch / ours.name).mkdir()
        copy_measurements(ours, scratch / ours.name)
        # Each GPU driver has a name of its own for its shader cache, so all the rest is shared.
        for entry in ours.parent.iterdir():
            if entry != ours:
                (scratch / entry.name).symlink_to(entry)
        try:
            yield {"XDG_CACHE_HOME": name}
        finally:
            copy_measurements(scratch / ours.name, ours)
            for entry in scratch.iterdir():
                if not (ours.parent / entry.name).exists() and not entry.is_symlink():
                    with suppress(OSError):  # another server's came first
                        shutil.move(entry, ours.parent / entry.name)
