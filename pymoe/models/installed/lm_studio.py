"""LM Studio's models: GGUF files under PUBLISHER/REPOSITORY/, named by its index, its catalogue or their folder."""

import os
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from pymoe.errors import InputError
from pymoe.models import quants
from pymoe.models.installed.found import (
    Installed,
    Problems,
    as_folder,
    cause_of,
    distinct,
    files_within,
    objects_in,
    read_object,
    read_small,
)

PROGRAM = "LM Studio"
USUAL_HOMES = (".lmstudio", ".cache/lm-studio", ".var/app/ai.lmstudio.lm-studio/.lmstudio")


def homes(problems: Problems) -> list[Path]:
    pointer, moved = Path.home() / ".lmstudio-home-pointer", []
    try:
        text = read_small(pointer).strip().strip('"') if os.path.exists(pointer) else ""
        moved = as_folder(text, pointer, problems) if text else []
    except (OSError, InputError) as error:
        problems.append(cause_of(error))
    return distinct([*moved, *(Path.home() / name for name in USUAL_HOMES)])


def read_if_there(path: Path, problems: Problems) -> dict[str, Any]:
    try:
        return read_object(path) if os.path.exists(path) else {}
    except (OSError, InputError) as error:
        problems.append(cause_of(error))
        return {}


def stores_of(home: Path, problems: Problems) -> list[Path]:
    moved = read_if_there(settings := home / "settings.json", problems).get("downloadsFolder")
    is_moved = moved and isinstance(moved, str) and Path(moved) != home / "models"
    return [*(as_folder(str(moved), settings, problems) if is_moved else []), home / "models"]


def indexed_names(home: Path, problems: Problems) -> Iterator[tuple[str, str]]:
    """Files, with what `lms ls` calls them. The index may be stale, so it only names what the folders hold."""
    for entry in objects_in(read_if_there(home / ".internal/model-index-cache.json", problems), "models"):
        name, start = entry.get("defaultIdentifier"), entry.get("entryPoint")
        path = start.get("absPath") if isinstance(start, dict) else None
        if name and isinstance(name, str) and isinstance(path, str) and "\0" not in path:
            yield os.path.realpath(path), name


def catalogue_names(home: Path, problems: Problems) -> Iterator[tuple[str, str]]:
    """Repositories or their files, in lower case, with the catalogue's name for them, such as openai/gpt-oss-20b."""
    for path in files_within(home / "hub/models", 3, problems):
        if path.name == "manifest.json":
            for base in objects_in(read_if_there(path, problems), "dependencies"):
                keys = base.get("modelKeys") if base.get("purpose") == "baseModel" else None
                for key in keys if isinstance(keys, list) else ():
                    yield str(key).lower(), "/".join(path.parent.parts[-2:]).lower()


def models_in(store: Path, catalogue: list[tuple[str, str]], problems: Problems) -> Iterator[Installed]:
    repositories = defaultdict(list)
    for path in files_within(store, 4, problems):
        if len(parts := path.relative_to(store).parts) > 2 and path.suffix == ".gguf":
            repositories["/".join(parts[:2])].append("/".join(parts[2:]))
    for repository, names in repositories.items():
        folder, long = store / repository, repository.lower().removesuffix("-gguf")
        for quant, files in quants.group_by_quant(dict.fromkeys(names, 0)).items():
            shards = list(files)
            choice, exact = quants.choose(repository, names, None, shards[0]), f"{repository}/{shards[0]}"
            stems = [name for key, name in catalogue if key in (repository.lower(), exact.lower())]
            stems += [long.partition("/")[2], long]
            tags = ("", f"@{quant.lower().removeprefix('ud-')}", f"@{quant.lower()}")
            name, *aliases = [stem + tag for stem in stems for tag in tags] + [exact, str(folder / shards[0])]
            whole = quants.is_whole(shards) and all(os.path.isfile(folder / shard) for shard in shards)
            yield Installed(
                PROGRAM,
                name,
                tuple(aliases),
                folder,
                tuple(folder / shard for shard in shards),
                folder / choice.projector if choice.projector else None,
                folder / choice.mtp if choice.mtp else None,
                repository=repository,
                quant=quant,
                trouble="" if whole else f"some of its files are missing from {folder}: finish the download",
            )


def models(problems: Problems) -> list[Installed]:
    every_home = homes(problems)
    catalogue = [pair for home in every_home for pair in catalogue_names(home, problems)]
    index = [pair for home in every_home for pair in indexed_names(home, problems)]
    found = []
    for store in distinct([store for home in every_home for store in stores_of(home, problems)]):
        for model in models_in(store, catalogue, problems):
            real = os.path.realpath(model.path)
            listed = sorted((name for path, name in index if path == real), key=lambda name: name != model.name)
            found.append(replace(model, listed=tuple(listed)))
    return found
