import argparse
from dataclasses import asdict, replace
from pathlib import Path

from pymoe import display, hub, native, quality, stream
from pymoe.commands import Result, add_device, add_model, number
from pymoe.errors import InputError
from pymoe.model import Model

DECODED = 16


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument("--moe-slots", help="a count, a share or a size; default: 25%%, or what memory allows")
    parser.add_argument("--moe-subst", metavar="R", help="substitute, and report the divergence")
    parser.add_argument("--moe-subst-rule", metavar="RULE")
    parser.add_argument("--text", type=Path, metavar="FILE", help="default: a built-in sample")
    parser.add_argument("--tokens", type=number(4, 1 << 16), default=256, help="how much of the text to use")
    add_device(parser)


def choose_device(name: str | None, model_bytes: int) -> str | None:
    """A model too large to be resident is compared on the CPU, where upstream maps it from the drive."""
    gpus = native.gpus() if name is None else [native.find_device(name)]
    if gpus in ([], ["CPU"]) or model_bytes < sum(native.device_memory(gpu)[0] for gpu in gpus):
        return name
    if name:
        raise InputError(
            f"the resident model does not fit on {name}: use --device cpu, which compares with the memory map"
        )
    return "cpu"


def run(args: argparse.Namespace) -> Result:
    path = hub.resolve(args.model)
    facts = hub.inspect_moe(path)
    settings = stream.from_environment(
        slots=args.moe_slots, subst=args.moe_subst, subst_rule=args.moe_subst_rule, warm=False
    )
    if settings.slots == "auto":  # which could mean resident, and prove nothing
        room = (native.call("host_memory")["usable"] - facts.dense_bytes) // 2
        settings = replace(settings, slots="25%" if facts.expert_bytes / 4 < room else f"{max(room, 1)}B")
    substituting = float(settings.subst or 0) > 0
    device = choose_device(args.device or settings.device, facts.weight_bytes)

    # Substitution applies to decode alone. Otherwise check both a prompt and decoded tokens.
    runs = []
    with display.progress("verifying", 2) as advance:
        for each in (replace(settings, device=None), None):
            with Model(path, each, device, context=args.tokens, threads=args.threads) as model:
                tokens = quality.sample_tokens(model, args.text, args.tokens)
                # Skipping what is not scored, as llama-perplexity does, leads to the same substitutions.
                whole = model.logits(tokens, 1, skip=len(tokens) // 2) if substituting else model.logits(tokens)
                runs.append((whole, whole[:0] if substituting else model.logits(tokens[:DECODED], 1), model.stats))
            advance(1)
    (streamed, streamed_decode, stats), (resident, resident_decode, _) = runs
    scores = quality.compare(streamed, resident, tokens)
    exact = scores.exact and quality.identical(streamed_decode, resident_decode)

    mismatch = "not exact, as substitution implies" if substituting else "NOT EXACT"
    verdict = "exact: every logit equals the resident model's" if exact else mismatch
    data = {"exact": exact, "perplexity": scores.perplexity, "resident_perplexity": scores.reference_perplexity}
    return Result(
        data | {"kl": scores.kl, "top1": scores.top1, "tokens": len(tokens), "stats": asdict(stats)},
        f"{verdict} ({len(tokens)} tokens on {stats.device})\n"
        f"perplexity {scores.perplexity:.4f}, resident {scores.reference_perplexity:.4f}; "
        f"KL {scores.kl:.5f}, same top token {scores.top1:.1%}\n"
        f"{stats.slots} slots: {stats.misses} misses, {stats.evictions} evictions, "
        f"{stats.substituted} substituted, {display.size(stats.bytes_read)} read",
        0 if exact or substituting else 1,
    )
