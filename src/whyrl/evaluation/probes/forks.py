"""The fork probe finds which tokens changed. Both models score the base's greedy replies, ranked by its entropy."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.stats import rankdata

from whyrl.stats.intervals import ALPHA, Estimate, t_quantile, z_quantile

RESAMPLES = 1000
MIN_REPLIES = 5  # for an interval
EXAMPLES, EXAMPLE_TOKENS = 8, 400


@dataclass(frozen=True)
class ScoredReply:
    id: str  # the problem's id
    prompt: str
    ids: list[int]
    entropy: np.ndarray  # [tokens], the base's
    change: np.ndarray  # [tokens], the trained model's log-prob minus the base's


@dataclass(frozen=True)
class MarkedToken:
    text: str
    entropy: float
    change: float
    fork: bool


@dataclass(frozen=True)
class MarkedReply:
    id: str
    prompt: str
    tokens: list[MarkedToken]


@dataclass(frozen=True)
class ForkResult:
    """A fork is a token in the top tenth by entropy. The fractions are of the summed |change| in log-prob."""

    tokens: int
    threshold: float  # the lowest entropy of a fork, in nats
    mean_change: Estimate  # |change| of a token, in nats
    spearman: Estimate
    top_tenth: Estimate
    top_half: Estimate
    deciles: list[Estimate]  # the lowest entropy first
    examples: list[MarkedReply]


def analyze_forks(replies: list[ScoredReply], decode: Callable[[list[int]], str], seed: int) -> ForkResult:
    """Relate each token's change to its entropy. Intervals resample whole replies, whose tokens are not independent."""
    n, random = len(replies), np.random.default_rng(seed)
    values = _compute_statistics(replies)
    low = high = np.full_like(values, np.nan)
    if n >= MIN_REPLIES:
        resamples = (random.integers(n, size=n) for _ in range(RESAMPLES))
        draws = [_compute_statistics([replies[index] for index in indices]) for indices in resamples]
        low, high = np.quantile(draws, [ALPHA / 2, 1 - ALPHA / 2], axis=0)
        # A bootstrap of few clusters is overconfident: it has z where t belongs, and n where n - 1 does.
        widening = t_quantile(n - 1) / z_quantile() * np.sqrt(n / (n - 1))
        low, high = values - widening * np.maximum(values - low, 0), values + widening * np.maximum(high - values, 0)
        low, high = np.maximum(low, [0, -1, *[0] * 11]), np.minimum(high, [np.inf, *[1] * 12])
    rows = np.stack([values, low, high], axis=1).tolist()
    size, spearman, half, *deciles = (Estimate(value, lower, upper, n) for value, lower, upper in rows)

    entropy = np.sort(np.concatenate([reply.entropy for reply in replies]))
    threshold = float(entropy[min(-(-9 * len(entropy) // 10), len(entropy) - 1)])
    examples = [MarkedReply(each.id, each.prompt, _mark_tokens(each, threshold, decode)) for each in replies[:EXAMPLES]]
    return ForkResult(len(entropy), threshold, size, spearman, deciles[-1], half, deciles, examples)


def _compute_statistics(replies: list[ScoredReply]) -> np.ndarray:
    """Return mean |change|, Spearman's correlation, and the top half's and each decile's fraction. 0/0 is NaN."""
    entropy = np.concatenate([reply.entropy for reply in replies])
    size = np.abs(np.concatenate([reply.change for reply in replies]))
    decile = np.arange(len(size)) * 10 // len(size)
    x, y = (rankdata(each) - (len(size) + 1) / 2 for each in (entropy, size))
    with np.errstate(invalid="ignore"):
        fractions = np.bincount(decile, size[entropy.argsort(kind="stable")], 10) / size.sum()
        return np.array([size.mean(), x @ y / np.sqrt((x @ x) * (y @ y)), fractions[5:].sum(), *fractions])


def _mark_tokens(reply: ScoredReply, threshold: float, decode: Callable[[list[int]], str]) -> list[MarkedToken]:
    """Return the reply's tokens, decoded in context so that none loses its space. Those of one character are merged."""
    ids = reply.ids[:EXAMPLE_TOKENS]
    tokens, first, shown = [], 0, ""
    for end in range(1, len(ids) + 1):
        text = decode(ids[:end])
        if text.endswith("\ufffd") and end < len(ids) and end - first < 4:
            continue
        entropy, change = float(reply.entropy[first:end].max()), float(reply.change[first:end].sum())
        tokens.append(MarkedToken(text[len(shown) :], entropy, change, entropy >= threshold))
        first, shown = end, text
    return tokens
