"""Sizes that llama.cpp aborts on, or allocates for without asking, and that are therefore refused first."""

from numbers import Integral

from pymoe.errors import InputError

# Even a dry run takes 52 bytes for each token of context. The longest that a model offers is 10 Mi.
MOST_CONTEXT = 1 << 24
MOST_BATCH = 2**31 - 1  # llama.cpp cuts a batch down to the context
MOST_SEQUENCES = 256
MOST_THREADS = 512


def require(name: str, value: object, low: int, high: int) -> None:
    if not (isinstance(value, Integral) and low <= int(value) <= high):
        raise InputError(f"{name} must be a whole number from {low:,} to {high:,}, not {value!r}")


def require_token_each(name: str, tokens: int, sequences: int) -> None:
    if tokens < sequences:
        raise InputError(f"{name} must hold a token for each of {sequences} sequences, and is only {tokens}")
