"""What a model's headers say about it. `hub.inspect` reads them."""

from dataclasses import dataclass, field

from pymoe.native.record import Record


@dataclass(frozen=True, eq=False)
class Part(Record):
    """One matrix of an expert, and where the first expert of its class keeps it."""

    name: str
    type: str
    type_id: int
    columns: int
    rows: int
    bytes: int
    shard: int
    offset: int


@dataclass(frozen=True, eq=False)
class SizeClass(Record):
    """Layers whose experts can share slots."""

    layers: list[int]
    expert_bytes: int  # of one expert
    parts: list[Part]


@dataclass(frozen=True, eq=False)
class Facts(Record):
    architecture: str
    shards: list[str]
    context_length: int  # 0 if the model does not say
    layers: int  # those with routed experts
    experts: int  # in one layer
    top_k: int
    total_experts: int
    expert_bytes: int  # of them all
    dense_bytes: int
    bytes_per_token: int  # of the experts that one token uses
    dense_bytes_per_token: int
    size_classes: list[SizeClass]
    replay_tokens: int  # how many tokens of a trace a synthetic model replays
    has_mtp_head: bool = field(default=False, kw_only=True)

    @property
    def weight_bytes(self) -> int:
        return self.expert_bytes + self.dense_bytes
