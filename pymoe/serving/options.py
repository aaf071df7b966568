"""llama-server's options, as its own parser reads them from flags, variables and config.ini.

No flag of upstream's is described here: moe/bind/server/config/options.h answers for them all.
"""

import base64
import json
import os
import subprocess
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import islice
from typing import Any

from pymoe import programs
from pymoe.errors import InputError
from pymoe.native import backends, limits, server_library
from pymoe.terminal import redact

UPSTREAM_PARALLEL = 4


@cache
def known_flags() -> dict[str, Any]:
    return server_library.call("describe_flags")


def spelled(flag: str) -> str:
    """llama-server reads an underscore as a hyphen."""
    return flag.replace("_", "-") if flag.startswith("--") else flag


def name_of(flag: str) -> str | None:
    """The same for every spelling of an option. None if there is no such option."""
    return known_flags().get(spelled(flag), {}).get("name")


def takes(flag: str) -> int:
    """How many values follow it."""
    return known_flags().get(spelled(flag), {}).get("values", 0)


def with_values(flag: str, rest: Iterator[str], count: int) -> list[str]:
    if len(values := list(islice(rest, count))) < count:
        raise InputError(f"{flag} needs a value")
    return [flag, *values]


def grouped(words: Sequence[str]) -> list[list[str]]:
    rest = iter(words)
    return [with_values(flag, rest, takes(flag)) for flag in rest]


class Options:
    """What llama-server would be told by these flags, over the variables, over config.ini."""

    def __init__(self, words: Sequence[str]) -> None:
        groups = grouped(words)
        self.unknown = [group[0] for group in groups if not name_of(group[0])]  # which llama-server would refuse
        # Upstream's reader cannot hold a flag with two values, and nothing here asks for one.
        words = [word for group in groups if name_of(group[0]) and len(group) < 3 for word in group]
        # A process of its own, because only there are Windows' variables and paths UTF-8.
        done = subprocess.run(
            [programs.path("llama-server"), *words],
            env=os.environ | {"PYMOE_PLAN": "options"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
        )
        if not done.stdout.strip():
            said = [line for line in done.stderr.splitlines() if line.strip() and not line[0].isdigit()]  # not the log
            cause = " ".join(said) or f"llama-server exited with {done.returncode}"
            raise InputError(redact.text(cause, words))
        self._read: dict[str, dict[str, str]] = json.loads(done.stdout)

    def _entry(self, flag: str) -> dict[str, str] | None:
        return self._read.get(known_flags()[flag]["name"])

    def __getitem__(self, flag: str) -> str | None:
        """None if it is not given. A switch is "1" or "0"."""
        entry = self._entry(flag)
        return os.fsdecode(base64.b64decode(entry["value"])) if entry else None

    def source(self, flag: str) -> str | None:
        """One of "flag", "variable" and "file", if it is given."""
        entry = self._entry(flag)
        return entry["source"] if entry else None

    def number(self, flag: str) -> int | None:
        value = self[flag]
        try:
            return None if value is None else int(value)
        except ValueError:
            raise InputError(f"{flag} takes a whole number, not {value!r}") from None

    def devices(self) -> list[str]:
        """Those that are named for the model and for its draft."""
        lists = (self["--device"], self["--spec-draft-device"])
        return [name.strip() for listed in lists if listed for name in listed.split(",")]

    def require_backends(self, expert_device: str | None) -> None:
        """Before a download, and in place of llama-server's "invalid device"."""
        if self["--rpc"]:
            backends.WORKERS.require("--rpc")
        backends.require_devices([expert_device, *self.devices()])

    def require_sizes(self) -> None:
        """Refuses those that llama-server aborts on. It first decodes two tokens."""
        if context := self.number("--ctx-size"):
            limits.require("the context (-c)", context, 2, limits.MOST_CONTEXT)
        limits.require("the micro-batch (-ub)", self.number("--ubatch-size") or 0, 0, limits.MOST_BATCH)
        sequences = self.number("--parallel")
        sequences = UPSTREAM_PARALLEL if sequences is None or sequences < 0 else sequences
        limits.require("the number of sequences (-np)", sequences, 1, limits.MOST_SEQUENCES)
        if (batch := self.number("--batch-size")) is not None:
            limits.require("the batch (-b)", batch, 2, limits.MOST_BATCH)
            limits.require_token_each("the batch (-b)", batch, sequences)
