"""Checks of the machine, each with the fix for what it finds."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Check:
    name: str
    status: Literal["ok", "warn"]
    detail: str
    fix: str = ""
    public: str = ""  # stands for `detail` in a report, if that names the user's files


def check(name: str, good: bool, detail: str, fix: str, public: str = "") -> Check:
    return Check(name, "ok" if good else "warn", detail, "" if good else fix, public)
