"""How a model is streamed."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

from pymoe.errors import InputError
from pymoe.native import libllama

_SEPARATORS = {"mirrors": os.pathsep, "pace": ","}


@dataclass(frozen=True)
class Stream:
    """One field for each ONEBIT_MOE_* variable. None takes the default, not the environment.

    The fields' docstrings are docs/reference/variables.md: after a change, run ci/checks/write_reference.py.
    """

    slots: int | str = "auto"
    """How many experts are kept in memory.

    The number is over all layers, and includes the slots that prompts use. It is a count, a share (`25%`), a size
    (`24G`, `512M`, `24GiB`) or `auto`, which takes what the machine can spare.

    The least is one slot for each bank, which is a block of slots of one size on one device. That is usually 1 to 3
    slots. With fewer slots than a token uses in one layer, the model is very slow. A value that needs more memory than
    there is gets refused, and the message names one that fits.

    Default: unset, which turns streaming off. `pymoe serve` and `pymoe.Stream` use `auto`.
    """
    ram: int | str | None = None
    """The size of the tier in RAM under a GPU's slots.

    It is a size such as `16G`. In Python it may also be a number of bytes.

    Default: `0`.
    """
    per_layer: bool | None = None
    """`1` splits the slots evenly between the layers.

    Default: `0`.
    """
    file: str | os.PathLike[str] | None = None
    """The path of the model to stream.

    Models that are loaded after it, such as a draft model, load as usual. A mixture-of-experts model that is loaded
    before it is refused, because that is nearly always a mistake.

    Default: the model being loaded.
    """
    device: str | None = None
    """The device that holds the slots.

    It is a ggml device, such as `CUDA0` or `Vulkan0`, or `cpu`. With a given number of slots, `-ot` and `--n-cpu-moe`
    do not move streamed experts. One log line says so if they match any.

    Default: each layer's own device.
    """
    io: int | None = None
    """How many reads may be in flight on each drive, from 1 to 1,024.

    Default: `16`.
    """
    chunk_kb: int | None = None
    """The size of one read, in KiB.

    `0` reads each of an expert's matrices whole.

    Default: `256`.
    """
    max_batch: int | None = None
    """The most tokens in a batch that counts as decoding.

    A batch in which `llama-server` verifies a speculative draft counts as decoding at any length. Other batches are
    prompts. A prompt streams too, but its experts are never substituted. It reads the next layer ahead instead of
    predicting it.

    Default: `8`.
    """
    prefetch: int | str | None = None
    """How many layers ahead experts are predicted and read.

    A number up to 8 reads the top-k guesses for that many layers, and `0` turns prediction off. `auto` looks as far
    ahead as pays, and reads only the guesses that have tended to come true. It pauses while guesses do not pay. See
    docs/dev/architecture.md#prediction.

    Default: `auto`.
    """
    subst: float | None = None
    """Above 0, an expert in memory may stand in for one that is not, which changes the output.

    The value is a ratio r, up to 1. The candidates are the k experts that the model's router ranks next after its top
    k. The best candidate in memory replaces the missing expert if it scores at least r times as high.

    Scores are probabilities without the selection bias, inside the chosen groups of experts. A substitute is weighted
    by its own score.

    Default: `0`, which is exact.
    """
    subst_rule: str | None = None
    """Which missing experts `SUBST` may replace.

    - `next`: any of them.
    - `light`: only those that carry under 0.65 of the chosen experts' average weight. This usually diverges less for
      the same reads saved. Try it with a ratio of 0.6. See docs/dev/measurements.md#substitution.

    Default: `next`.
    """
    warm: bool | None = None
    """Whether a start refills the slots with the experts that the last run had in them.

    That list of experts, the hot set, is saved once a minute and at exit. The next start refills free slots from it in
    the background. It begins a second after the server is healthy, or at the first batch. For the file, see
    docs/dev/formats.md#the-hot-set.

    `0` neither saves nor refills the hot set. It also stops an idle GPU from filling its slots when every expert has
    one.

    Default: `1`.
    """
    staging: bool | str | None = None
    """`1` uploads through a staging buffer, even where a GPU's slots could be mapped.

    Default: `auto`.
    """
    policy: str | None = None
    """The eviction policy, which picks the expert that gives up its slot.

    It is any policy but `opt` from the list in docs/reference/commands.md#pymoe-policy. The policies with one cache for
    each layer imply `PER_LAYER=1`.

    Default: `default`.
    """
    trace: str | os.PathLike[str] | None = None
    """A file in which to record the experts that each token uses.

    See docs/dev/formats.md#traces.

    Default: unset.
    """
    stats: bool | str | os.PathLike[str] | None = None
    """Where to report what streaming has done.

    `1` prints a summary to stderr at exit, in lines that start with `moe-stream: `. Any value but `0` and `1` is a
    path. That file gets the figures as one JSON object when the model is freed. See docs/reference/stats.md.

    Default: `0`.
    """
    engine: str | None = None
    """How reads are issued: `auto`, `uring` or `threads`.

    `auto` uses io_uring, except on tmpfs, where it uses threads. Where io_uring is forbidden, it uses threads and logs
    one line. On Windows, `auto` uses overlapped I/O. So does `uring` there, with a log line.

    Default: `auto`.
    """
    overlap: bool | None = None
    """Whether a layer computes while its reads are under way.

    `0` is for comparisons. It waits for all of a layer's reads before computing, computes shared experts last, and
    gives the CPU no share of a card's experts.

    Default: `1`.
    """
    repack: bool | str | None = None
    """Whether experts in RAM are rewritten for llama.cpp's repacked CPU kernels.

    - `1` rewrites each matrix as it arrives, wherever llama.cpp would repack a model that is loaded whole.
    - `auto` does so only when every expert has a slot, because each read pays for the rewriting. See
      docs/dev/measurements.md#repacking.
    - `0` never does.

    Default: `auto`.
    """
    mirrors: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | None = None
    """Up to 8 copies of the model on other drives, which share the reads.

    Each is the first shard of a plain copy, or a folder. A folder holds plain copies, or the `.mirror` files of `pymoe
    mirror`, under the shards' names. Separate the paths with colons, or on Windows with semicolons. In Python they may
    also be a list.

    Default: none.
    """
    pace: float | str | Sequence[float] | None = None
    """For benchmarks: reads are answered as by an NVMe drive of this many GB/s.

    A rate is from 0.001 to 1,000. With commas, the rates are those of the model's drive and then of each mirror. The
    last rate holds for the remaining mirrors. A paced model may be its own mirror. See
    docs/dev/benchmark.md#paced-drives.

    Default: unset.
    """
    one_pass: bool | str | None = None
    """Whether a prompt takes one pass, in which a batch of several micro-batches reads each expert once.

    `0` runs the micro-batches one after another, for comparisons. `always` is for tests: the pass then cuts the graph
    before every layer, however many slots there are. See docs/dev/architecture.md#one-pass-for-a-prompt.

    Default: `1`.
    """
    prompt_store: int | str | None = None
    """The most drive space that `llama-server` uses for saved conversations.

    It is a size such as `32G`. In Python it may also be a number of bytes. It needs no `SLOTS`, and only `llama-server`
    follows it. See docs/dev/prompt-store.md.

    Default: `0`. `pymoe serve` chooses a size.
    """
    elastic: bool | None = None
    """Whether the slots shrink and grow with the memory that is free.

    `0` keeps the slots whatever else needs the memory. It also keeps experts out of the memory that is set aside for
    the context and is not yet in use.

    Default: `1` with `SLOTS=auto`, and otherwise `0`.
    """
    machine: str | os.PathLike[str] | None = None
    """Another machine for `SLOTS=auto` to plan for.

    It takes what `--machine` takes in docs/reference/commands.md#pymoe-plan. That machine's GPUs stand for this one's.

    Default: this machine.
    """
    runs: int | None = None
    """With several machines, how many runs of consecutive layers each one gets, up to 512.

    See docs/reference/server.md#the-split.

    Default: `6`, or `1` if the model fits and no `--tensor-split` is given.
    """
    recall: float | None = None
    """For benchmarks: spoils predictions, so that at most this share of them is right one layer ahead.

    See docs/dev/benchmark.md#replaying-models.

    Default: `1`.
    """
    schedule: str | None = None
    """Which requests go into each of `llama-server`'s batches.

    - `auto` decides from the speeds that it measures. See docs/dev/scheduling.md.
    - `batch` puts every request into each batch, as llama.cpp does.
    - `always` is for tests. Whenever it can, it runs replies one at a time, pauses a prompt for other requests, and
      switches the draft on or off.

    Default: `auto` with `SLOTS`, and otherwise `batch`.
    """
    schedule_record: str | os.PathLike[str] | None = None
    """A file in which `llama-server` records what went into each batch.

    Default: unset.
    """
    schedule_replay: str | os.PathLike[str] | None = None
    """A file from `SCHEDULE_RECORD`, whose batches `llama-server` makes again.

    It needs no `SLOTS`. See docs/dev/scheduling.md#replaying-a-schedule.

    Default: unset.
    """
    cpu_share: float | str | None = None
    """The share of the experts that a CUDA card lacks which the CPU computes.

    `auto` follows the speeds that it measures. A number from 0 to 1 fixes the share, for comparisons. `0` uploads every
    expert to the card. See docs/reference/variables.md#the-cpus-share.

    Default: `auto`.
    """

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


def without_settings() -> dict[str, str]:
    """The environment, less every ONEBIT_MOE_* variable."""
    return {name: value for name, value in os.environ.items() if not name.startswith("ONEBIT_MOE_")}


def from_environment(**given: Any) -> Stream:
    """For commands: their flags, where not None, over the user's variables."""
    values: dict = {f.name: value for f in fields(Stream) if (value := os.environ.get(f"ONEBIT_MOE_{f.name.upper()}"))}
    return Stream(**values | {name: value for name, value in given.items() if value is not None})
