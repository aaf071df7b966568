"""Where a replaying model's draft head guesses wrong, and what it drafts then.

Each step has a sibling: a further token that routes partly like the step and partly like another. From its first
wrong guess on, a draft is made of siblings. The constants were fitted to the Strata project's report of real traces:
windows of 2, 3 and 4 tokens miss 1.75, 2.4 and 3.05 times as many experts as one token does, and one of 4 advances
by 2.4 to 3.2 tokens.
"""

from dataclasses import dataclass

import numpy as np

ACCEPTANCE = 0.71  # a window of four then advances by 2.6 tokens
STRETCH = 32  # steps, each of which has its share of right guesses, so that short answers have it too
RECENT = 8, 64  # how many steps back a sibling's other step usually is
STRAY_CHANCE = 0.15  # that it is anywhere in the replay instead
OTHER_WEIGHT = 0.98  # in a sibling's embedding. The two steps' best experts then take turns
SEED = 0  # the same guesses for every model of a width, so that their figures compare


@dataclass(frozen=True)
class Guesses:
    right: np.ndarray  # by step, whether the head guesses the next one
    other: np.ndarray  # by step, the one that its sibling takes after too


def guess(steps: int, acceptance: float, rng: np.random.Generator) -> Guesses:
    ranks = rng.random((-(-steps // STRETCH), STRETCH)).argsort()
    right = ((ranks + rng.random(ranks.shape)) / STRETCH < acceptance).ravel()[:steps]
    back = np.where(rng.random(steps) < STRAY_CHANCE, rng.integers(0, steps, steps), rng.integers(*RECENT, steps))
    other = (np.arange(steps) - 1 - back % max(1, steps - 1)) % steps
    if right.any():  # the column of a wrong guess would lead the head away from the sibling's own step
        usable = np.flatnonzero(right)
        other = usable[np.searchsorted(usable, other, "right") - 1]
    return Guesses(right, other)
