"""How far one model's logits are from another's, by llama-perplexity's definitions."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from pymoe.api.model import Model
from pymoe.errors import InputError
from pymoe.lab import samples
from pymoe.system.files import read_text


@dataclass(frozen=True)
class Comparison:
    exact: bool
    perplexity: float
    reference_perplexity: float
    kl: float
    top1: float


def sample_tokens(model: Model, text: Path | None, count: int) -> list[int]:
    """Without a file, the built-in text; or arbitrary tokens if the model has no tokenizer."""
    if text:
        tokens = model.tokenize(read_text(text))[:count]
    else:
        try:
            tokens = model.tokenize(samples.text() * (1 + count // 512))[:count]
        except InputError:
            tokens = np.random.default_rng(0).integers(model.vocabulary_size, size=count).tolist()
    if len(tokens) < 4:
        raise InputError(f"{text or 'the text'} is too short: at least 4 tokens are needed")
    return tokens


def identical(a: np.ndarray, b: np.ndarray) -> bool:
    """Bit for bit: 0.0 is not -0.0."""
    return np.array_equal(a.view(np.uint32), b.view(np.uint32))


def log_softmax(row: np.ndarray) -> np.ndarray:
    shifted = row.astype(np.float64) - row.max()
    return shifted - np.log(np.exp(shifted).sum())


def compare(logits: np.ndarray, reference: np.ndarray, tokens: list[int]) -> Comparison:
    """`exact` covers every logit. The rest score the second half, where each token has context behind it."""
    rows = []
    for position in range(len(tokens) // 2, len(tokens) - 1):
        ours, theirs, following = log_softmax(logits[position]), log_softmax(reference[position]), tokens[position + 1]
        rows.append(
            (-ours[following], -theirs[following], np.exp(theirs) @ (theirs - ours), ours.argmax() == theirs.argmax())
        )
    loss, reference_loss, kl, top1 = (float(mean) for mean in np.mean(rows, axis=0))
    return Comparison(
        identical(logits, reference), math.exp(min(loss, 700)), math.exp(min(reference_loss, 700)), kl, top1
    )
