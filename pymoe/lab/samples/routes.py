"""Routes for a synthetic model to replay, generated from a seed.

A token picks the experts with the highest scores. A score is the sum of the expert's popularity, of
its fit to the topic, to the word and to a context, which each token renews in part. Topics
change, some stretches are more unusual than others, and phrases recur. So misses come in bursts, and a
policy that remembers what followed similar tokens has something to find. The constants were fitted to
the hit rates and the bursts of a recording of gpt-oss-120b.
"""

import numpy as np

TOPIC_TOKENS = 400
TOPIC_OVERLAP = 30  # tokens over which one topic gives way to the next
WORDS = 100  # of a topic
PHRASE_CHANCE = 0.5  # that a word is followed by its usual successor
POPULARITY, TOPIC, WORD, CONTEXT = 0.65, 1.0, 0.3, 0.78
RENEWAL, SURPRISE = 0.4, 0.9  # the usual share of the context that a token renews, and the spread of its logarithm
NOVELTY, NOVELTY_RENEWAL = 0.75, 0.15
EARLY_LAYERS = 2  # how much more the first layers go by the word


def wander(rng: np.random.Generator, renewal: np.ndarray, width: int) -> np.ndarray:
    """Standard normal values, [tokens, width], of whose variance each token renews its share."""
    values = rng.standard_normal((len(renewal), width), np.float32)
    values[1:] *= renewal[1:, None] ** 0.5
    for token, kept in enumerate((1 - renewal[1:]) ** 0.5):
        values[token + 1] += kept * values[token]
    return values


def write_words(rng: np.random.Generator, topics: np.ndarray) -> np.ndarray:
    """For each token, a word of its topic, by Zipf's law."""
    frequency = 1 / np.arange(1, WORDS + 1)
    successors, words = (rng.choice(WORDS, count, p=frequency / frequency.sum()) for count in (WORDS, len(topics)))
    for token in np.flatnonzero(rng.random(len(topics) - 1) < PHRASE_CHANCE):
        words[token + 1] = successors[words[token]]
    return topics * WORDS + words


def generate(tokens: int, layers: int, experts: int, used: int, seed: int = 0) -> np.ndarray:
    """Expert ids, [tokens, layers, used], best first."""
    rng = np.random.default_rng(seed)
    topics = np.arange(tokens) // TOPIC_TOKENS
    settled = np.minimum(1, (np.arange(tokens) % TOPIC_TOKENS + 1) / TOPIC_OVERLAP)[:, None]
    words = write_words(rng, topics)
    novelty = np.exp(NOVELTY * wander(rng, np.full(tokens, NOVELTY_RENEWAL), 1))
    renewal = np.minimum(1, RENEWAL * novelty[:, 0] * np.exp(SURPRISE * rng.standard_normal(tokens)))
    contexts = wander(rng, renewal, layers * experts).reshape(tokens, layers, experts)

    def normal(rows: int) -> np.ndarray:
        return rng.standard_normal((rows, experts), np.float32)

    routes = np.empty((tokens, layers, used), np.int64)
    for layer in range(layers):
        by_topic = normal(topics[-1] + 1)
        topic = settled**0.5 * by_topic[topics] + (1 - settled) ** 0.5 * by_topic[topics - 1]
        word = (1 + EARLY_LAYERS * 0.7**layer) * normal(words.max() + 1)[words]
        scores = POPULARITY * normal(1) + TOPIC * topic + novelty * (WORD * word + CONTEXT * contexts[:, layer])
        routes[:, layer] = np.argsort(-scores)[:, :used]
    return routes
