"""Shards whose names are hashes. llama.cpp finds a shard by its name, so each gets a link in our own cache."""

import hashlib
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from pymoe import system
from pymoe.errors import Error, InputError
from pymoe.system.files import writing
from pymoe.system.folders import cache_folder


def shard_number(path: Path) -> int:
    """From 0, or -1 if its header does not say."""
    from pymoe.native.libllama import lib  # only for a split model, and only once

    header = lib.gguf_init_from_file(os.fsencode(path), lib.struct_gguf_init_params(True, None))
    if not header:
        raise InputError(f"{path} cannot be read as a GGUF file")
    key = lib.gguf_find_key(header, b"split.no")
    numbered = key >= 0 and lib.gguf_get_kv_type(header, key) == lib.GGUF_TYPE_UINT16
    number = lib.gguf_get_val_u16(header, key) if numbered else -1
    lib.gguf_free(header)
    return number


def link_shards(blobs: Sequence[Path]) -> tuple[Path, ...]:
    """The links, in the shards' order. The blobs may come in any."""
    digest = hashlib.sha256(b"\0".join(sorted(map(os.fsencode, blobs)))).hexdigest()[:16]
    folder = Path(os.path.abspath(cache_folder()), "shard-links", digest)
    links = tuple(folder / f"model-{number:05}-of-{len(blobs):05}.gguf" for number in range(1, len(blobs) + 1))
    if all(map(os.path.islink, links)):
        return links
    numbered = {shard_number(blob): blob for blob in blobs}
    if sorted(numbered) != list(range(len(blobs))):
        raise InputError(f"its {len(blobs)} files are not the shards of one model")
    try:
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
            for number, link in enumerate(links):
                with suppress(FileExistsError):
                    link.symlink_to(numbered[number])
    except Error as error:
        allowing = ", which Windows allows in Developer Mode" if system.WINDOWS else ""
        raise InputError(f"its shards need links{allowing}: {error}") from error
    return links
