"""The models that LM Studio and Ollama keep, by their own names. Nothing in their folders is ever changed."""

import logging
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from pymoe.errors import InputError
from pymoe.models import quants
from pymoe.models.installed import lm_studio, ollama
from pymoe.models.installed.found import Installed
from pymoe.terminal.display import printable

logger = logging.getLogger("pymoe")


def spellings_of(model: Installed) -> list[str]:
    """Each once, the best first. A repository's name is not among them: it keeps its own rules."""
    every = (*model.listed, model.name, *model.aliases)
    return [each for each in dict.fromkeys(every) if each.lower() != model.repository.lower()]


class Library:
    """As the folders are now. Each model has a `name` and `aliases` that are its alone, if any spelling is."""

    def __init__(self) -> None:
        problems: list[str] = []
        found = [*lm_studio.models(problems), *ollama.models(problems)]
        self.problems = list(dict.fromkeys(map(printable, problems)))
        claims = defaultdict(list)
        for number, model in enumerate(found):
            listed = {each.lower() for each in model.listed}
            for spelling in {each.lower() for each in spellings_of(model)}:
                claims[spelling].append(((bool(model.trouble), spelling not in listed), number))
        self._meant = {
            spelling: [number for rank, number in claimed if rank == min(claimed)[0]]
            for spelling, claimed in claims.items()
        }
        self.models = []
        for number, model in enumerate(found):
            own = [each for each in spellings_of(model) if self._meant[each.lower()] == [number]] or [model.name]
            self.models.append(replace(model, name=own[0], aliases=tuple(own[1:])))

    def matches(self, name: str) -> list[Installed]:
        return [self.models[number] for number in self._meant.get(name.lower(), ())]

    def find(self, name: str) -> Installed | None:
        """Raises InputError if the name has several meanings, or its model cannot be used."""
        matches = self.matches(name)
        if len(matches) > 1 and not matches[0].trouble:
            choices = ", ".join(f"{model.name} ({model.program})" for model in matches)
            raise InputError(printable(f"{name} could be several models: name one of {choices}"))
        if matches and matches[0].trouble:
            raise InputError(complaint(matches[0]))
        return matches[0] if matches else None

    def copies(self, repo: str, wanted: str | None, file: str | None = None) -> Iterator[Installed]:
        """Those that `repo:wanted` on Hugging Face stands for."""
        same = [model for model in self.models if model.repository.lower() == repo.lower() and not model.trouble]
        files = {
            model.path.relative_to(model.folder).as_posix(): model for model in same if model.program != ollama.PROGRAM
        }
        try:
            yield files[quants.choose(repo, files, wanted, file).shards[0]]
        except InputError:
            tag = (wanted or "latest").lower()
            yield from (model for model in same if model.quant.lower() == tag and not file)

    def log_problems(self) -> None:
        for line in self.problems:
            logger.warning("pymoe: %s", line)


def complaint(model: Installed) -> str:
    return printable(f"{model.program}'s {model.name} cannot be used: {model.trouble}")


def models() -> list[Installed]:
    """Those that can be used. Each of the others gets a log line."""
    library = Library()
    library.log_problems()
    for model in library.models:
        if model.trouble:
            logger.warning("pymoe: %s", complaint(model))
    return [model for model in library.models if not model.trouble]
