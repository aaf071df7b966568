"""By hand: python ci/checks/check_budget.py MODEL MEMORY [TRACE]

Serves a model, which may be larger than the machine's memory, with the slots that `pymoe plan` gives it in
MEMORY. Fails if the peak passes dense weights + KV + compute + slots + 5%, or if the page cache takes the experts.
"""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[2] / "tests"))

from support import pymoe_json

from pymoe import system
from pymoe.doctor.storage import cached_bytes
from pymoe.lab import samples
from pymoe.lab.bench.server import Server
from pymoe.lab.samples.synthetic import FIRST
from pymoe.models import lookup
from pymoe.terminal.display import size


def main(path: Path, memory: str, trace: str | None = None) -> None:
    flags = ["-c", 1024, "-ub", 512, "--cache-ram", 0]
    facts = lookup.inspect(path)
    hints = ["--trace", trace] if trace else []
    (plan,) = pymoe_json("plan", path, "--memory", memory, "--device", "cpu", *flags, *hints)["plans"]
    variables = {
        "ONEBIT_MOE_SLOTS": str(plan["slots"]),
        "ONEBIT_MOE_WARM": "0",
        "ONEBIT_MOE_PREFETCH": "0" if facts.replay_tokens else "auto",
    }
    system.evict(path)
    with Server(["-m", path, "-dev", "none", *flags], variables) as server:
        loaded = server.proc("io", "read_bytes")
        prompt = (
            list(range(FIRST, FIRST + 512))
            if facts.replay_tokens
            else server.post("/tokenize", content=samples.text())["tokens"][:512]
        )
        timings = server.complete(prompt, 128)["timings"]
        peak, cached = server.proc("status", "VmHWM"), cached_bytes(path)

    allowed = sum(plan["memory"][use] for use in ("dense", "kv", "compute", "slots"))
    print(
        f"{size(path.stat().st_size)} model: healthy in {server.load_s:.1f} s, "
        f"after reading {loaded / facts.dense_bytes:.3f} of its dense weights"
    )
    print(
        f"peak {size(peak)}: {peak / allowed:.3f} of dense + KV + compute + slots, "
        f"{peak / plan['memory_bytes']:.3f} of the plan; page cache {size(cached)}"
    )
    for phase, key in (("decode", "predicted_per_second"), ("prompt", "prompt_per_second")):
        low, high = plan[f"{phase}_tok_s"]
        print(f"{phase} {timings[key]:.1f} tok/s, planned {low:.1f} to {high:.1f}")
    assert peak <= 1.05 * allowed and cached < facts.dense_bytes


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
