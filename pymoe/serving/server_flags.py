"""The few things that must be read from llama-server's flags before it sees them itself."""

import os
from itertools import pairwise

from pymoe.errors import InputError
from pymoe.models import lookup
from pymoe.native import backends, limits
from pymoe.planning import budget


def given(passed: list[str], variable: str, *flags: str) -> str | None:
    """What the user has told llama-server, by flag or by its own variable."""
    values = [value for word, value in pairwise(passed) if word.replace("_", "-") in flags]  # as upstream reads them
    return values[-1] if values else os.environ.get(f"LLAMA_ARG_{variable}")


def given_number(passed: list[str], variable: str, *flags: str) -> int | None:
    value = given(passed, variable, *flags)
    try:
        return None if value is None else int(value)
    except ValueError:
        raise InputError(f"{flags[-1]} takes a whole number, not {value!r}") from None


def take_token(passed: list[str]) -> tuple[list[str], str | None]:
    """The other flags, and --hf-token's value. That goes in HF_TOKEN, since a router logs and serves its flags."""
    rest, token, words = [], None, iter(passed)
    for word in words:
        if word.replace("_", "-") not in ("-hft", "--hf-token"):
            rest.append(word)
        elif (token := next(words, None)) is None:
            raise InputError(f"{word} needs a token")
    return rest, token


def devices(passed: list[str]) -> list[str]:
    """Those that are named for the model and for its draft."""
    draft = given(passed, "SPEC_DRAFT_DEVICE", "-devd", "--device-draft", "--spec-draft-device")
    lists = (given(passed, "DEVICE", "-dev", "--device"), draft)
    return [name.strip() for listed in lists if listed for name in listed.split(",")]


def require_backends(passed: list[str], expert_device: str | None) -> None:
    """Before a download, and in place of llama-server's "invalid device"."""
    if given(passed, "RPC", "--rpc"):
        backends.WORKERS.require("--rpc")
    backends.require_devices([expert_device, *devices(passed)])


def sizes(passed: list[str]) -> dict[str, int | None]:
    """The context and the batches, by flag. Refuses those that llama-server aborts on: it first decodes two tokens."""
    context = given_number(passed, "CTX_SIZE", "-c", "--ctx-size")
    micro_batch = given_number(passed, "UBATCH", "-ub", "--ubatch-size")
    batch = given_number(passed, "BATCH", "-b", "--batch-size")
    budget.Server(context, micro_batch)
    if context:
        limits.require("the context (-c)", context, 2, limits.MOST_CONTEXT)
    sequences = given_number(passed, "N_PARALLEL", "-np", "--parallel")
    sequences = budget.UPSTREAM_PARALLEL if sequences is None or sequences < 0 else sequences
    limits.require("the number of sequences (-np)", sequences, 1, limits.MOST_SEQUENCES)
    if batch is not None:
        limits.require("the batch (-b)", batch, 2, limits.MOST_BATCH)
        limits.require_token_each("the batch (-b)", batch, sequences)
    return {"-c": context, "-ub": micro_batch, "-b": batch}


def sidecars(fetched: lookup.Fetched, passed: list[str]) -> list[str]:
    """The flags for what came with a model, where upstream's -hf would use it."""
    flags = []
    refused = {"--no-mmproj", "--no-mmproj-auto"} & {word.replace("_", "-") for word in passed}
    named = given(passed, "MMPROJ", "-mm", "--mmproj") or given(passed, "MMPROJ_URL", "-mmu", "--mmproj-url")
    if fetched.projector and not refused and not named:
        flags += ["--mmproj", str(fetched.projector)]
    drafts_by_mtp = "draft-mtp" in (given(passed, "SPEC_TYPE", "--spec-type") or "")
    draft = given(passed, "SPEC_DRAFT_MODEL", "-md", "--model-draft", "--spec-draft-model")
    if fetched.mtp and drafts_by_mtp and not draft:
        flags += ["-md", str(fetched.mtp)]
    if fetched.adapters and not {"--lora", "--lora-scaled"} & {word.replace("_", "-") for word in passed}:
        flags += ["--lora", ",".join(map(str, fetched.adapters))]
    return flags
