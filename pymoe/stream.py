"""How a model is streamed, and what streaming has done."""

import os
from dataclasses import dataclass, fields
from typing import Any

from pymoe import native


@dataclass(frozen=True)
class Stream:
    """One field for each ONEBIT_MOE_* variable (docs/settings.md). None takes the default, not the environment."""

    slots: int | str = "auto"
    ram: int | str | None = None
    """A size such as "16G", or a number of bytes."""
    per_layer: bool | None = None
    file: str | os.PathLike[str] | None = None
    device: str | None = None
    io: int | None = None
    chunk_kb: int | None = None
    max_batch: int | None = None
    prefetch: int | str | None = None
    subst: float | None = None
    subst_rule: str | None = None
    warm: bool | None = None
    staging: bool | str | None = None
    policy: str | None = None
    trace: str | os.PathLike[str] | None = None
    stats: bool | str | os.PathLike[str] | None = None
    engine: str | None = None
    overlap: bool | None = None
    repack: bool | str | None = None

    def __post_init__(self) -> None:
        native.call("check_variables", native.variable_list(self.variables()))

    def variables(self) -> dict[str, str]:
        """The same settings as environment variables."""
        spelled = {}
        for field in fields(self):
            value = getattr(self, field.name)
            if isinstance(value, bool):
                value = int(value)
            elif isinstance(value, float):
                value = f"{value:.12f}".rstrip("0").rstrip(".")
            elif isinstance(value, int) and field.name == "ram":
                value = f"{value}B"
            if value is not None:
                spelled[f"ONEBIT_MOE_{field.name.upper()}"] = str(value)
        return spelled


@dataclass(frozen=True)
class Stats:
    """The figures of ONEBIT_MOE_STATS (docs/settings.md). A resident model's are all zero."""

    device: str = ""
    slots: int = 0
    slot_bytes: int = 0
    direct_io: bool = False
    engine: str = ""
    policy: str = ""
    used: int = 0
    hits: int = 0
    prefetch_hits: int = 0
    misses: int = 0
    prefetched: int = 0
    prefetch_wasted: int = 0
    refilled: int = 0
    substituted: int = 0
    evictions: int = 0
    ram_hits: int = 0
    bytes_read: int = 0
    read_errors: int = 0
    decode_tokens: int = 0
    prompt_tokens: int = 0
    handovers: int = 0
    offloaded_prompts: int = 0
    remap_ms: float = 0
    wait_ms: float = 0
    between_ms: float = 0
    drive_ms: float = 0

    @property
    def hit_rate(self) -> float:
        """The share of the experts used that no batch had to ask the drive for."""
        return 1 - self.misses / self.used if self.used else 0.0


def without_settings() -> dict[str, str]:
    """The environment, less every ONEBIT_MOE_* variable."""
    return {name: value for name, value in os.environ.items() if not name.startswith("ONEBIT_MOE_")}


def from_environment(**given: Any) -> Stream:
    """For commands: their flags, where not None, over the user's variables."""
    values: dict = {f.name: value for f in fields(Stream) if (value := os.environ.get(f"ONEBIT_MOE_{f.name.upper()}"))}
    return Stream(**values | {name: value for name, value in given.items() if value is not None})
