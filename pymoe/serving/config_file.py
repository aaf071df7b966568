"""What upstream's config.ini says. llama-server reads it, so there is one parser and one list of places."""

import json
import os
import subprocess

from pymoe import programs
from pymoe.errors import InputError
from pymoe.terminal import redact


def words() -> list[str]:
    """As llama-server's flags in their longest spelling, less those that a variable overrides."""
    env = {name: value for name, value in os.environ.items() if not name.startswith("LLAMA_ARG_")}
    done = subprocess.run(
        [programs.path("llama-server"), "--version"],
        env=env | {"PYMOE_PLAN": "config"},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
    )
    if done.returncode:
        said = [line for line in done.stderr.splitlines() if line.strip() and not line[0].isdigit()]  # not the log's
        raise InputError(redact.text(" ".join(said) or f"llama-server exited with {done.returncode}"))
    options = [json.loads(line) for line in done.stdout.split("\n") if line.startswith("{")]
    return [word for option in options if not os.environ.get(option["variable"]) for word in option["words"]]
