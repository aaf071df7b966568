"""The prompt store by model. Each key has a folder, and moe/conversations/store/model_notes.cpp notes whose it is."""

import os
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from pymoe.models import installed
from pymoe.models.downloaded import Download, bytes_of, files_under
from pymoe.system.folders import prompt_notes_folder, prompts_folder

NOTE_FORMAT = "pymoe prompt model 1"


@dataclass
class StoredPrompts:
    path: str | None  # the model's; None where an earlier version did not note it
    names: list[str] = field(default_factory=list)  # that it was served under
    keys: list[str] = field(default_factory=list)
    bytes: int = 0
    label: str = ""  # a name that is its alone

    def is_of(self, path: str | os.PathLike[str]) -> bool:
        return self.path is not None and os.path.realpath(self.path) == os.path.realpath(path)

    def best_name(self, known: list[tuple[str, Path]]) -> str:
        listed = [name for name, path in known if self.is_of(path)]
        return min(listed or self.names, key=lambda name: name not in self.names, default="")


def read_note(key: str) -> tuple[str, str | None]:
    """The model's name and path. A note that is damaged, or in a later format, says neither."""
    with suppress(OSError, ValueError):
        form, name, path = os.fsdecode((prompt_notes_folder() / key).read_bytes()).split("\n", 2)
        if form == NOTE_FORMAT and path and "\0" not in path:
            return name, path
    return "", None


def known_models(downloads: list[Download], library: installed.Library) -> list[tuple[str, Path]]:
    borrowed = [(model.name, model.path) for model in library.models if model.shards]
    return [(model.name, model.shards[0]) for model in downloads] + borrowed


def label(groups: list[StoredPrompts], known: list[tuple[str, Path]]) -> None:
    """As `list` names the model, else as its server did, else by its path or its key."""
    wanted = [group.best_name(known) for group in groups]
    for name, group in zip(wanted, groups, strict=True):
        group.label = name if name and wanted.count(name) == 1 else group.path or group.keys[0]


def by_model(known: list[tuple[str, Path]]) -> list[StoredPrompts]:
    """The largest first. One model has a key for each device, cache type and so on."""
    groups: list[StoredPrompts] = []
    for folder in sorted(prompts_folder().glob("*")):
        if folder.is_symlink() or not (files := files_under(folder)):
            continue
        name, path = read_note(folder.name)
        if not (group := next((each for each in groups if path and each.is_of(path)), None)):
            groups.append(group := StoredPrompts(path))
        group.names += [name] if name and name not in group.names else []
        group.keys.append(folder.name)
        group.bytes += bytes_of(files, follow=False)
    label(groups, known)
    return sorted(groups, key=lambda group: -group.bytes)


def remove_files(notes: list[Path], folders: list[Path]) -> int:
    """The bytes freed. For a server that is writing, the folders stay, and its note goes first: it puts that back."""
    for note in notes:
        note.unlink(missing_ok=True)
    files = [path for folder in folders for path in files_under(folder)]
    freed = bytes_of(files, follow=False)
    for path in files:
        path.unlink(missing_ok=True)
    return freed


def remove(keys: list[str]) -> int:
    return remove_files([prompt_notes_folder() / key for key in keys], [prompts_folder() / key for key in keys])


def remove_all() -> int:
    return remove_files(files_under(prompt_notes_folder()), [prompts_folder()])
