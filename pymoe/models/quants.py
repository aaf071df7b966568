"""Which of a repository's files a name stands for."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from pymoe.errors import InputError
from pymoe.models import hf_rules
from pymoe.models.hf_rules import SIDECAR as SIDECAR
from pymoe.terminal.display import printable

SHARD = re.compile(r"-\d{5}-of-(\d{5})(?=\.gguf$)")
QUANT = re.compile(r"(?:^|[-._/])((?:UD-)?(?:[IT]?Q\d\w*|BF16|F16|F32|[MN][XV]FP4\w*))(?=[-./]|$)", re.IGNORECASE)
HEAD = re.compile(r"(^|/)mtp[-/]", re.IGNORECASE)  # upstream takes the likes of MTP/x-Q8_0.gguf for a model
DEFAULT_QUANT = "Q4_K_M"
Files = dict[str, int]  # names in a repository, with their sizes


@dataclass(frozen=True)
class Choice:
    shards: list[str]
    projector: str  # empty if there is none
    mtp: str

    @property
    def sidecars(self) -> list[str]:
        return [name for name in (self.projector, self.mtp) if name]


def group_by_quant(files: Files) -> dict[str, Files]:
    """The models' shards, each under a name that is its alone."""
    models: dict[str, Files] = defaultdict(dict)
    for name, size in sorted(files.items()):
        if name.endswith(".gguf") and not SIDECAR.search(name) and not HEAD.search(name):
            models[SHARD.sub("", name).removesuffix(".gguf")][name] = size
    quants: dict[str, Files] = {}
    for stem, shards in models.items():
        tags = QUANT.findall(stem)
        quants[tags[-1] if tags and tags[-1] not in quants else stem.replace("/", "-")] = shards
    return quants


def is_whole(shards: list[str]) -> bool:
    split = SHARD.search(shards[0])
    return len(shards) == (int(split[1]) if split else 1)


def choose(repo: str, names: Iterable[str], wanted: str | None, file: str | None = None) -> Choice:
    """As `-hf repo:wanted -hff file`, except that a quant's exact name wins over a longer one that contains it."""
    names = [name for name in names if name == file or SIDECAR.search(name) or not HEAD.search(name)]
    quants = group_by_quant(dict.fromkeys(names, 0))
    exact = (min(shards) for quant, shards in quants.items() if quant.lower() == (wanted or DEFAULT_QUANT).lower())
    shards, projector, mtp = hf_rules.select(names, wanted or "", file or next(exact, ""))
    if shards:
        return Choice(sorted(shards), projector, mtp)
    if file:
        raise InputError(f"{repo} has no file {file}")
    if not quants:
        raise InputError(f"{repo} has no GGUF files of a model")
    raise InputError(
        printable(f"{repo} has no {wanted or 'whole model'}: name one of {', '.join(quants)} after a colon")
    )


def pick(repo: str, quants: dict[str, Files], wanted: str | None) -> str:
    first = choose(repo, (name for shards in quants.values() for name in shards), wanted).shards[0]
    return next(quant for quant, shards in quants.items() if first in shards)
