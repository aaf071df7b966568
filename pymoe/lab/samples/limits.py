"""Refuses the sizes that llama.cpp could not load."""

from pymoe.errors import InputError
from pymoe.lab.samples.synthetic import FIRST

MOST_EXPERTS = 1024  # llama.cpp's
Rule = tuple[str, bool, str]  # a size, whether it is allowed, and what it must be


def check(g: dict[str, int], *rules: Rule) -> None:
    """By an architecture's own rules, and then by those of every architecture."""
    for flag, holds, rule in (
        *rules,
        ("kv_heads", g["heads"] % g["kv_heads"] == 0, f"a divisor of --heads ({g['heads']})"),
        ("experts", g["experts"] <= MOST_EXPERTS, f"at most {MOST_EXPERTS}"),
        ("used", g["used"] <= g["experts"], f"at most --experts ({g['experts']})"),
        ("vocab", g["vocab"] > FIRST, f"above {FIRST}"),
    ):
        if not holds:
            raise InputError(f"--{flag.replace('_', '-')} must be {rule}, not {g[flag]}")
