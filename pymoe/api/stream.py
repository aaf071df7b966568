"""How a model is streamed, and what streaming has done."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from pymoe.errors import InputError
from pymoe.native import libllama

_SEPARATORS = {"mirrors": os.pathsep, "pace": ","}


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
    mirrors: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | None = None
    """Copies of the model on other drives. One string may hold several, separated as in PATH."""
    pace: float | str | Sequence[float] | None = None
    """GB/s at which the model's drive answers, then each mirror's. For benchmarks."""
    one_pass: bool | str | None = None
    prompt_store: int | str | None = None
    """A size or a number of bytes. Only llama-server stores prompts."""
    elastic: bool | None = None
    machine: str | os.PathLike[str] | None = None
    runs: int | None = None
    recall: float | None = None
    """The share of a replaying model's routes that the predictor gets right. For benchmarks."""
    schedule: str | None = None
    """Only llama-server has one, and records or replays it."""
    schedule_record: str | os.PathLike[str] | None = None
    schedule_replay: str | os.PathLike[str] | None = None
    cpu_share: float | str | None = None
    """The share of a CUDA card's absent experts that the CPU computes, or "auto"."""

    def __post_init__(self) -> None:
        if not isinstance(self.device, str | None):
            raise InputError(f'device must be a name, such as "cpu" or "Vulkan0", not {self.device!r}')
        libllama.call("check_variables", libllama.variable_list(self.variables()))

    def variables(self) -> dict[str, str]:
        """The same settings as environment variables."""
        values = {each.name: getattr(self, each.name) for each in fields(self)}
        return {
            f"ONEBIT_MOE_{name.upper()}": _spell(name, value) for name, value in values.items() if value is not None
        }


def _spell(name: str, value: object) -> str:
    if isinstance(value, bool):
        return str(int(value))
    if isinstance(value, float):
        return f"{value:.12f}".rstrip("0").rstrip(".")
    if isinstance(value, int) and name in ("ram", "prompt_store"):
        return f"{value}B"
    if isinstance(value, os.PathLike | bytes):
        return os.fsdecode(value)
    if isinstance(value, Sequence) and not isinstance(value, str) and name in _SEPARATORS:
        items, separator = [_spell(name, item) for item in value], _SEPARATORS[name]
        if any(separator in item for item in items):
            raise InputError(f"an entry of {name} cannot hold {separator!r}, which separates them: {items}")
        return separator.join(items)
    return str(value)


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
    mirror_bytes: int = 0
    needed_bytes: int = 0
    ram_slots: int = 0
    ram_resident: int = 0
    ram_filled: int = 0
    one_pass_tokens: int = 0
    uploaded_bytes: int = 0
    downloaded_bytes: int = 0
    predict_ms: float = 0
    gpu_wait_ms: float = 0
    copy_wait_ms: float = 0
    table_bytes: int = 0
    lent_bytes: int = 0
    cpu_computed: int = 0
    cpu_bytes: int = 0
    cpu_ms: float = 0
    held_experts: int = 0
    idle_bytes: int = 0
    passed_through: int = 0
    carried_bytes: int = 0
    shelved_bytes: int = 0
    cpu_wait_ms: float = 0
    promoted: int = 0
    cpu_twin: list[dict[str, Any]] = field(default_factory=list, hash=False)
    """How the CPU's kernels compared with a card's at load, for each type and shape."""
    router_checks: int = 0
    router_errors: int = 0

    @property
    def hit_rate(self) -> float:
        """The share of the experts used that no batch had to ask the drive for."""
        return 1 - (self.misses - self.ram_hits) / self.used if self.used else 0.0


def without_settings() -> dict[str, str]:
    """The environment, less every ONEBIT_MOE_* variable."""
    return {name: value for name, value in os.environ.items() if not name.startswith("ONEBIT_MOE_")}


def from_environment(**given: Any) -> Stream:
    """For commands: their flags, where not None, over the user's variables."""
    values: dict = {f.name: value for f in fields(Stream) if (value := os.environ.get(f"ONEBIT_MOE_{f.name.upper()}"))}
    return Stream(**values | {name: value for name, value in given.items() if value is not None})
