"""From a MODEL argument to local files: a path, or `repo:quant` on Hugging Face."""

import os
import re
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pymoe import native
from pymoe.errors import Error, InputError
from pymoe.facts import Facts
from pymoe.folders import cache_folder

REPO = re.compile(r"(?P<repo>\w[\w.-]*/[\w.-]+)(?::(?P<quant>[\w.-]+))?")
SHARD = re.compile(r"-\d{5}-of-\d{5}(?=\.gguf$)")
QUANT = re.compile(r"(?:^|[-._/])((?:UD-)?(?:[IT]?Q\d\w*|BF16|F16|F32|[MN][XV]FP4\w*))(?=[-./]|$)", re.IGNORECASE)
DEFAULT_QUANT = "Q4_K_M"
Files = dict[str, int]  # names in a repository, with their sizes


def inspect(path: str | os.PathLike[str]) -> Facts:
    """A local model's geometry. Raises InputError, with the cause, for anything but a whole GGUF."""
    facts = native.call("inspect", path)
    # The JSON's text is UTF-8, which a file's name need not be.
    shards = [native.text_of(native.lib.pymoe_shard_path(os.fsencode(path), i)) for i in range(len(facts["shards"]))]
    return Facts.of(facts | {"shards": shards})


def parse(model: str | os.PathLike[str]) -> tuple[str, str | None] | None:
    """The repository and quant that the argument names, or None for a path."""
    match = REPO.fullmatch(model) if isinstance(model, str) else None
    if not match or os.path.lexists(model) or str(model).lower().endswith(".gguf"):
        return None
    return match["repo"], match["quant"]


def resolve(model: str | os.PathLike[str]) -> Path:
    """The first shard's path, after downloading it if need be and checking the headers."""
    if remote := parse(model):
        model = download(*remote)
    return Path(inspect(os.path.expanduser(model)).shards[0])


def inspect_moe(model: str | os.PathLike[str]) -> Facts:
    """The geometry of a path or a `repo:quant`, which must have routed experts."""
    facts = inspect(resolve(model))
    if not facts.layers:
        raise InputError(f"{Path(facts.shards[0]).name} has no routed experts, so there is nothing to stream")
    return facts


@contextmanager
def reaching(repo: str) -> Iterator[None]:
    """Turns the hub client's many exceptions into ours."""
    try:
        yield
    except Error:
        raise
    except Exception as error:
        if getattr(getattr(error, "response", None), "status_code", None) in (401, 403, 404):
            raise InputError(
                f"{repo} is not a file here, nor a repository that you can read on Hugging Face"
            ) from error
        raise Error(f"cannot fetch {repo} from Hugging Face: {(str(error) or repr(error)).splitlines()[0]}") from error


def group_by_quant(files: Files) -> dict[str, Files]:
    models: dict[str, Files] = defaultdict(dict)
    for name, size in sorted(files.items()):
        if name.endswith(".gguf") and not re.search(r"mmproj|imatrix|(^|/)mtp-", name, re.IGNORECASE):
            models[SHARD.sub("", name).removesuffix(".gguf")][name] = size
    quants: dict[str, Files] = {}
    for stem, shards in models.items():
        tags = QUANT.findall(stem)
        quants[tags[-1] if tags and tags[-1] not in quants else stem.replace("/", "-")] = shards
    return quants


def list_quants(repo: str) -> dict[str, Files]:
    from huggingface_hub import HfApi

    with reaching(repo):
        entries = HfApi().list_repo_tree(repo, recursive=True)
        quants = group_by_quant({entry.path: entry.size for entry in entries if hasattr(entry, "size")})
    if not quants:
        raise InputError(f"{repo} has no GGUF files")
    return quants


def pick(repo: str, quants: dict[str, Files], wanted: str | None) -> str:
    if wanted is None and len(quants) == 1:
        return next(iter(quants))
    for spelling in (wanted or DEFAULT_QUANT, f"UD-{wanted or DEFAULT_QUANT}"):
        for quant in quants:
            if quant.lower() == spelling.lower():
                return quant
    raise InputError(f"{repo} has no {wanted or DEFAULT_QUANT}: name one of {', '.join(quants)} after a colon")


def repo_folder(repo: str) -> Path:
    return cache_folder() / "models" / repo.replace("/", "--")


def download(repo: str, wanted: str | None) -> Path:
    """Into the cache folder. A model that is already there needs no network."""
    from pymoe.fetch import fetch_file

    folder = repo_folder(repo)
    local = group_by_quant({str(path.relative_to(folder)): 0 for path in folder.rglob("*.gguf")})
    try:
        return Path(inspect(folder / next(iter(local[pick(repo, local, wanted)]))).shards[0])
    except InputError:
        pass  # absent, or only some shards so far
    quants = list_quants(repo)
    files = quants[pick(repo, quants, wanted)]
    folder.mkdir(parents=True, exist_ok=True)
    needed = sum(
        size - sum(p.stat().st_size for p in (folder / name).parent.glob(Path(name).name + "*"))
        for name, size in files.items()
    )
    if needed > shutil.disk_usage(folder).free:
        raise Error(f"{repo} needs {needed / 1e9:.0f} GB more, which {folder} lacks: set XDG_CACHE_HOME")
    for name, size in files.items():
        if not (folder / name).resolve().is_relative_to(folder.resolve()):
            raise Error(f"{repo} lists a file outside itself: {name}")
        with reaching(repo):
            fetch_file(repo, name, size, folder / name)
    return folder / next(iter(files))


def download_headers(repo: str, files: Files, folder: Path) -> Path:
    """Sparse files of the true sizes that hold only the headers: enough to plan with."""
    from pymoe.fetch import fetch_start

    for count in (1 << 20, 16 << 20, 128 << 20):
        for number, (name, size) in enumerate(files.items()):
            with reaching(repo), open(folder / Path(name).name, "wb") as file:
                file.write(
                    fetch_start(repo, name, min(size, count if number == 0 else 1 << 20))
                )  # the vocabulary is in the first
                file.truncate(size)
        try:
            return Path(inspect(folder / Path(next(iter(files))).name).shards[0])
        except InputError as error:
            failure = error
    raise failure


def headers(model: str, scratch: Path, every_quant: bool) -> Iterator[tuple[str, Path]]:
    """Names and first shards, without downloading any weights. A repository without a quant may give them all."""
    remote = parse(model)
    if not remote:
        yield model, resolve(model)
        return
    repo, wanted = remote
    quants = list_quants(repo)
    for quant in (
        sorted(quants, key=lambda q: sum(quants[q].values()))
        if every_quant and not wanted
        else [pick(repo, quants, wanted)]
    ):
        yield f"{repo}:{quant}", download_headers(repo, quants[quant], Path(tempfile.mkdtemp(dir=scratch)))
