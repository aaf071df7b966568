"""A server's /metrics: the streamer's figures and upstream's own, by their names without the prefix and _total."""

from dataclasses import dataclass, field

OURS, UPSTREAMS = "pymoe_", "llamacpp:"
LONGEST_LINE = 4096  # the parser's time grows with its square


@dataclass(frozen=True)
class Metrics:
    streamer: dict[str, int] = field(default_factory=dict)
    upstream: dict[str, int] = field(default_factory=dict)
    layers: dict[str, int] = field(default_factory=dict)  # each one's experts that are in slots
    workers: dict[str, dict[str, int]] = field(default_factory=dict)


def parse(text: str) -> Metrics:
    """Raises ValueError or LookupError if a line of ours or of upstream's is malformed."""
    from prometheus_client.parser import text_string_to_metric_families  # slow to import

    lines = [line for line in text.split("\n") if line.startswith((OURS, UPSTREAMS))]
    if any(len(line) > LONGEST_LINE for line in lines):
        raise ValueError("a metric's line is too long")
    found = Metrics()
    for family in text_string_to_metric_families("\n".join(lines)):
        for sample in family.samples:
            if not 0 <= sample.value < 2**64:  # an idle server's rates may be NaN
                continue
            name, labels, value = sample.name.removesuffix("_total"), sample.labels, int(sample.value)
            if "worker" in labels:
                found.workers.setdefault(labels["worker"], {})[name.removeprefix(f"{OURS}worker_")] = value
            elif "layer" in labels:
                found.layers[labels["layer"]] = value
            elif not labels and name.startswith(OURS):
                found.streamer[name.removeprefix(OURS)] = value
            elif not labels:
                found.upstream[name.removeprefix(UPSTREAMS)] = value
    return found
