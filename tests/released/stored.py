"""What ci/checks/capture_release.py and the tests of the files that it stored must agree on.

A release's files.tar.xz holds:

    models/KIND.gguf        the models that the rest was made from
    prompt.json             the tokens that were stored
    prompts/KIND/KEY/       the prompt store after that prompt
    note-KIND.txt           whose that store is, with a name in place of this folder. From fdd2eca on, as the next two
    schedule.txt            of crowd()
    rates.json              of the machine that captured it
    mirrors/whole, partial  of the plain model
    memo.txt                of the whole mirror, with names in place of the two inodes
    hub/                    a cache with all of DOWNLOADED and its projector, and half of INTERRUPTED
"""

import json
import os
import tarfile
from concurrent.futures import ThreadPoolExecutor
from functools import reduce
from pathlib import Path

from support import light_flags

from pymoe.lab.bench.server import Server

KINDS = ("plain", "hybrid", "windowed")
MODIFIED_NS = 1_700_000_000 * 10**9  # of the models and the mirrors
STORING = {"ONEBIT_MOE_PROMPT_STORE": "1G"}
DOWNLOADED, INTERRUPTED = "org/moe:Q8_0", "org/moe:Q4_K_M"
PROJECTOR = b"GGUF projector"


def prompt_flags(model: Path) -> list[object]:
    return [*light_flags(model), "-b", 512, "-ub", 64, "-fa", "on"]


def schedule_flags(files: Path) -> list[object]:
    return [*light_flags(files / "models/plain.gguf"), "-np", 3, "--kv-unified", "-ub", 32]


def crowd(server: Server, files: Path) -> list[list[int]]:
    prompt = json.loads((files / "prompt.json").read_text())
    with ThreadPoolExecutor(3) as pool:
        return list(pool.map(lambda first: server.complete(prompt[first:], 40)["tokens"], (280, 290, 0)))


def hub_files(models: Path) -> dict[str, bytes]:
    return {
        "moe-Q8_0.gguf": (models / "plain.gguf").read_bytes(),
        "moe-Q4_K_M.gguf": (models / "windowed.gguf").read_bytes(),
        "mmproj-F16.gguf": PROJECTOR,
    }


def name_for(text: str) -> str:
    """FNV-1a, which names a hot set and a mirror's memo."""
    state = reduce(lambda state, byte: (state ^ byte) * 0x100000001B3 % 2**64, os.fsencode(text), 0xCBF29CE484222325)
    return f"{state:016x}.txt"


def set_times(*paths: Path) -> None:
    for path in paths:
        os.utime(path, ns=(MODIFIED_NS, MODIFIED_NS))


def unpack(release: Path, folder: Path) -> None:
    with tarfile.open(release / "files.tar.xz") as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)  # older Pythons have none
        archive.extractall(folder)
    set_times(*folder.glob("models/*"), *folder.glob("mirrors/*/*"))
