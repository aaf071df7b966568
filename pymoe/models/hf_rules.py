"""The rules by which `llama-server -hf` takes files from a listing. tests/models/test_hub.py compares the two."""

import re
from collections.abc import Sequence

SIDECAR = re.compile(r"(mmproj|imatrix|mtp-|dflash-|eagle3-|dspark-)[^/]*$")
DEFAULT_TAGS = ("Q4_K_M", "Q8_0")


def _split(name: str) -> tuple[str, int, int]:
    """The stem, the shard's number and the count of shards."""
    found = re.fullmatch(r"(.+)-([0-9]{5})-of-([0-9]{5})\.gguf", name, re.IGNORECASE)
    return (found[1], int(found[2]), int(found[3])) if found else (name.removesuffix(".gguf"), 1, 1)


def _bits(tag: str) -> int:
    found = re.search(r"[0-9]+", tag)
    return int(found[0]) if found else 0


def _bits_in_name(name: str) -> int:
    found = re.search(r"[-.](\w+)$", _split(name)[0], re.ASCII)
    return _bits(found[1]) if found else 0


def _starts_a_model(name: str) -> bool:
    _, number, count = _split(name)
    return name.endswith(".gguf") and not SIDECAR.search(name) and (count <= 1 or number == 1)


def best_model(names: Sequence[str], tag: str) -> str:
    """The first shard, or an empty string. A tag is a whole word, so that F16 does not find BF16."""
    models = list(filter(_starts_a_model, names))
    patterns = [rf"(^|[-./]){re.escape(each)}[.-]" for each in ([tag] if tag else DEFAULT_TAGS)]
    tagged = [name for pattern in patterns for name in models if re.search(pattern, name, re.IGNORECASE)]
    return next(iter(tagged or ([] if tag else models)), "")


def shards_of(names: Sequence[str], model: str) -> list[str]:
    stem, _, count = _split(model)
    return [name for name in names if _split(name)[::2] == (stem, count)] if count > 1 else [model]


def best_sidecar(names: Sequence[str], model: str, keyword: str, tag: str = "") -> str:
    """In the model's folder or the nearest above it; then with exactly that tag; then with the nearest bits."""
    folders, bits = model.split("/")[:-1], _bits(tag) if tag else _bits_in_name(model)

    def distance(name: str) -> tuple[int, bool, int]:
        exact = tag and f"-{tag}.".upper() in name.upper()
        return -name.count("/"), not exact, abs(_bits_in_name(name) - bits)

    above = (name for name in names if name.split("/")[:-1] == folders[: name.count("/")])
    return min((name for name in above if name.endswith(".gguf") and keyword in name), key=distance, default="")


def select(names: Sequence[str], tag: str, file: str) -> tuple[list[str], str, str]:
    """The shards, the projector and the MTP head for `-hf repo:tag -hff file`. Either argument may be empty."""
    model = file or best_model(names, tag)
    if model not in names:
        return [], "", ""
    return shards_of(names, model), best_sidecar(names, model, "mmproj"), best_sidecar(names, model, "mtp-", tag)
