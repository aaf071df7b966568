import argparse
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np

from pymoe.api import stream
from pymoe.api.model import Model
from pymoe.api.stats import Stats
from pymoe.commands import Result, add_device, add_model, number
from pymoe.errors import InputError
from pymoe.lab import quality
from pymoe.models import lookup
from pymoe.native import backends, libllama, twin
from pymoe.terminal import display

DECODED = 16

DETAILS = """
`verify` runs the model twice: streamed, and resident, which means loaded whole. It compares every logit of the text as
a prompt, and of 16 tokens decoded one at a time. With `--moe-subst` it decodes all the tokens. A model too large to be
resident is compared on the CPU, against llama.cpp's memory map.

Perplexity, KL divergence and agreement on the top token are scored on the second half of the text, as `llama-perplexity
--kl-divergence` does.

On CUDA, the CPU computes experts for the card only from a tier in RAM, and `verify` has no tier unless you give it one.
This makes the CPU take all the experts that it can:

    pymoe verify -m MODEL --moe-ram 8G --moe-cpu-share 1

Those flags stand for `ONEBIT_MOE_RAM` and `ONEBIT_MOE_CPU_SHARE`. The 16 tokens are then also decoded in batches of
each size that the CPU takes, up to 8. One line says which of the model's quantization types were compared between the
CPU and the card, and whether their bits were the same. Another line says how many experts the CPU computed. Experts of
a type that differs are uploaded to the card instead, so the result is still exact.

The exit status is 1 if any logit differs, unless experts are being substituted.

The JSON includes:

- `exact`: whether every logit was the same.
- `perplexity`, `resident_perplexity`: the streamed model's, and the resident model's.
- `kl`, `top1`: the KL divergence, and the share of tokens for which both rank the same token first.
- `cpu_computed`, `cpu_twin`: how many experts the CPU computed, and its comparisons with the card.
- `stats`: see docs/reference/stats.md.
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = DETAILS
    add_model(parser)
    parser.add_argument(
        "--moe-slots",
        metavar="N",
        help="how many experts to keep in memory: a count, a share or a size; default: 25%%, or what memory allows",
    )
    parser.add_argument(
        "--moe-ram",
        metavar="SIZE",
        help="the size of a tier in RAM, from which the CPU can compute for a CUDA card; default: none",
    )
    parser.add_argument(
        "--moe-cpu-share", metavar="R", help="the CPU's share of the experts that the card lacks, 0 to 1; default: auto"
    )
    parser.add_argument(
        "--moe-subst", metavar="R", help="substitute experts as serve --moe-subst does, and report the divergence"
    )
    parser.add_argument(
        "--moe-subst-rule", metavar="RULE", help="next or light, as for ONEBIT_MOE_SUBST_RULE; default: next"
    )
    parser.add_argument("--text", type=Path, metavar="FILE", help="the text to run; default: a built-in sample")
    parser.add_argument(
        "--tokens", type=number(4, 1 << 16), default=256, metavar="N", help="how many tokens of the text to use"
    )
    add_device(parser)


def choose_device(name: str | None, model_bytes: int) -> str | None:
    """A model too large to be resident is compared on the CPU, where upstream maps it from the drive."""
    gpus = libllama.gpus() if name is None else [libllama.find_device(name)]
    if gpus in ([], ["CPU"]) or model_bytes < sum(libllama.device_memory(gpu)[0] for gpu in gpus):
        return name
    if name:
        raise InputError(
            f"the resident model does not fit on {name}: use --device cpu, which compares with the memory map"
        )
    return "cpu"


def decode(model: Model, tokens: list[int], most_tokens: int) -> np.ndarray:
    """In batches of each size, since a card adds up several tokens' products in another order than one's."""
    return np.concatenate([model.logits(tokens[:DECODED], batch) for batch in range(1, most_tokens + 1)])


def describe_cpu(stats: Stats) -> list[str]:
    if not (stats.cpu_twin or backends.is_cuda(stats.device)):
        return []
    text = f"the CPU computed {stats.cpu_computed} experts for the card"
    if not stats.ram_slots:
        text += ": to verify that too, add --moe-ram SIZE --moe-cpu-share 1"
    elif not stats.cpu_computed and (not stats.cpu_twin or any(each["tokens"] for each in stats.cpu_twin)):
        text += ": to verify that too, use --moe-cpu-share 1, and fewer slots than experts"
    return [*twin.describe(stats.cpu_twin), text]


def run(args: argparse.Namespace) -> Result:
    path = lookup.resolve(args.model)
    facts = lookup.inspect_moe(path)
    settings = stream.from_environment(
        slots=args.moe_slots,
        ram=args.moe_ram,
        cpu_share=args.moe_cpu_share,
        subst=args.moe_subst,
        subst_rule=args.moe_subst_rule,
        warm=False,
    )
    if settings.slots == "auto":  # which could mean resident, and prove nothing
        room = (libllama.call("host_memory")["usable"] - facts.dense_bytes) // 2
        settings = replace(settings, slots="25%" if facts.expert_bytes / 4 < room else f"{max(room, 1)}B")
    substituting = float(settings.subst or 0) > 0
    device = choose_device(args.device or settings.device, facts.weight_bytes)

    # Substitution applies to decode alone. Otherwise check both a prompt and decoded tokens.
    runs, most_tokens = [], 1
    with display.progress("verifying", 2) as advance:
        for each in (replace(settings, device=None), None):
            with Model(path, each, device, context=args.tokens, threads=args.threads) as model:
                tokens = quality.sample_tokens(model, args.text, args.tokens)
                most_tokens = max([most_tokens, *(entry["tokens"] for entry in model.stats.cpu_twin)])
                # Skipping what is not scored, as llama-perplexity does, leads to the same substitutions.
                whole = model.logits(tokens, 1, skip=len(tokens) // 2) if substituting else model.logits(tokens)
                runs.append((whole, whole[:0] if substituting else decode(model, tokens, most_tokens), model.stats))
            advance(1)
    (streamed, streamed_decode, stats), (resident, resident_decode, _) = runs
    scores = quality.compare(streamed, resident, tokens)
    exact = scores.exact and quality.identical(streamed_decode, resident_decode)

    mismatch = "not exact, as substitution implies" if substituting else "NOT EXACT"
    verdict = "exact: every logit equals the resident model's" if exact else mismatch
    data: dict[str, object] = {
        "exact": exact,
        "perplexity": scores.perplexity,
        "resident_perplexity": scores.reference_perplexity,
    }
    data |= {"cpu_computed": stats.cpu_computed, "cpu_twin": stats.cpu_twin}
    return Result(
        data | {"kl": scores.kl, "top1": scores.top1, "tokens": len(tokens), "stats": asdict(stats)},
        f"{verdict} ({len(tokens)} tokens on {stats.device})\n"
        f"perplexity {scores.perplexity:.4f}, resident {scores.reference_perplexity:.4f}; "
        f"KL {scores.kl:.5f}, same top token {scores.top1:.1%}\n"
        f"{stats.slots} slots: {stats.misses} misses, {stats.evictions} evictions, "
        f"{stats.substituted} substituted, {display.size(stats.bytes_read)} read"
        + "".join(f"\n{line}" for line in describe_cpu(stats)),
        0 if exact or substituting else 1,
    )
