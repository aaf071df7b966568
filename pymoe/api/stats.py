"""What streaming has done."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Stats:
    """The figures of ONEBIT_MOE_STATS and of `Model.stats`. They are all zero for a model that is loaded whole.

    The fields' docstrings are docs/reference/stats.md: after a change, run ci/checks/write_reference.py.
    """

    device: str = ""
    """ggml's names for the devices that hold the slots, joined by commas: `CPU`, `CUDA0`, `Vulkan0`."""
    slots: int = 0
    """How many slots there are."""
    slot_bytes: int = 0
    """The memory of all the slots."""
    direct_io: bool = False
    """Whether reads bypass the page cache."""
    engine: str = ""
    """The way of issuing reads that is in use."""
    policy: str = ""
    """The eviction policy in use."""
    used: int = 0
    """The sum of `hits`, `prefetch_hits` and `misses`."""
    hits: int = 0
    """Experts that were found in a slot."""
    prefetch_hits: int = 0
    """Experts that were used after being fetched on a prediction."""
    misses: int = 0
    """Experts that were fetched because a batch needed them. What a prompt reads ahead counts too."""
    prefetched: int = 0
    """Experts that were requested on a prediction. A right guess whose read had not begun counts as a miss."""
    prefetch_wasted: int = 0
    """The part of `prefetched` that the model then did not pick."""
    refilled: int = 0
    """Experts that were fetched into free slots unasked, such as those that the last run had in its slots."""
    substituted: int = 0
    """Missing experts that were replaced by a substitute."""
    evictions: int = 0
    """Experts that gave up their slot."""
    ram_hits: int = 0
    """The part of `misses` that the tier served."""
    bytes_read: int = 0
    """Bytes of experts that were read from the drives."""
    read_errors: int = 0
    """Failed reads, including those that a retry overcame."""
    decode_tokens: int = 0
    """Tokens in batches that count as decoding."""
    prompt_tokens: int = 0
    """Tokens in batches that count as prompts. During one pass, it grows with the layers done."""
    handovers: int = 0
    """Times that a layer handed its choice of experts to the host."""
    offloaded_prompts: int = 0
    """Layers with slots in RAM that llama.cpp ran on a GPU for a large batch, as it does without streaming."""
    remap_ms: float = 0
    """The time that batches spent in the streaming code."""
    wait_ms: float = 0
    """The part of `remap_ms` spent waiting for experts."""
    between_ms: float = 0
    """The batches' time outside `remap_ms`, which is compute."""
    drive_ms: float = 0
    """Time with at least one read in flight."""
    mirror_bytes: int = 0
    """The part of `bytes_read` that came from mirrors."""
    needed_bytes: int = 0
    """Bytes of the experts that batches used and that only a drive had."""
    ram_slots: int = 0
    """How many experts the tier has room for."""
    ram_resident: int = 0
    """How many experts the tier holds."""
    ram_filled: int = 0
    """Experts that the tier read while idle."""
    one_pass_tokens: int = 0
    """Prompt tokens that went through the layers in one pass."""
    uploaded_bytes: int = 0
    """Bytes copied from the tier to the slots."""
    downloaded_bytes: int = 0
    """Bytes copied from the slots back to the tier."""
    predict_ms: float = 0
    """Time spent predicting. Prediction has its own thread, so this is no part of `remap_ms`."""
    gpu_wait_ms: float = 0
    """The part of `between_ms` spent waiting for a GPU's choice of experts."""
    copy_wait_ms: float = 0
    """The part of `wait_ms` spent waiting for uploads."""
    table_bytes: int = 0
    """Bytes read for the rows of a per-layer embedding table."""
    lent_bytes: int = 0
    """Memory of the slots and the tier that is given back to the machine at present."""
    cpu_computed: int = 0
    """Experts that the CPU computed for a card, in whole or in part. They also count as `misses` or `prefetch_hits`."""
    cpu_bytes: int = 0
    """Bytes of weights that the CPU went through for a card."""
    cpu_ms: float = 0
    """Time in which the CPU was computing for a card."""
    held_experts: int = 0
    """Distinct experts in the slots and the tier."""
    idle_bytes: int = 0
    """Memory of the slots and the tier that a context, one pass or checkpoints may claim."""
    passed_through: int = 0
    """The part of `evictions` that only a prompt had used, and that needed no copy back to the tier."""
    carried_bytes: int = 0
    """Bytes that one pass moved over the bus between layers, instead of keeping them in slots. Both ways count."""
    shelved_bytes: int = 0
    """Bytes that one pass kept in a GPU's slots between layers. Both ways count."""
    cpu_wait_ms: float = 0
    """The part of `wait_ms` spent waiting for the experts that the CPU computes."""
    promoted: int = 0
    """The part of `cpu_computed` that then got a slot."""
    cpu_twin: list[dict[str, Any]] = field(default_factory=list, hash=False)
    """How the CPU's results compared with each card's at load. See docs/dev/formats.md#the-doctors-report."""
    router_checks: int = 0
    """Only under `ONEBIT_MOE_TRACE`: experts that the predictor named from their own layer's input."""
    router_errors: int = 0
    """The part of `router_checks` that the model did not pick."""

    @property
    def hit_rate(self) -> float:
        """The share of the experts used that no batch had to ask the drive for."""
        return 1 - (self.misses - self.ram_hits) / self.used if self.used else 0.0
