"""Where the change sits: both models score the base's greedy replies, and tokens are ranked by the base's entropy."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.stats import rankdata

from whyrl.stats.intervals import ALPHA, Estimate, t_quantile, z_quantile

RESAMPLES = 1000
FEWEST_REPLIES = 5  # for an interval
EXAMPLES, EXAMPLE_TOKENS = 8, 400


@dataclass(frozen=True)
class Reply:
    id: str  # the problem's
    prompt: str
    ids: list[int]
    entropy: np.ndarray  # [tokens], the base's
    change: np.ndarray  # [tokens], the trained model's log-prob minus the base's


@dataclass(frozen=True)
class Token:
    text: str
    entropy: float
    change: float
    fork: bool


@dataclass(frozen=True)
class Example:
    id: str
    prompt: str
    tokens: list[Token]


@dataclass(frozen=True)
class Forks:
    """Shares are of the summed |change|. A fork is a token in the top tenth by entropy."""

    tokens: int
    threshold: float  # the least entropy of a fork, in nats
    mean_change: Estimate  # |change| of a token, in nats
    spearman: Estimate
    top_tenth: Estimate
    top_half: Estimate
    deciles: list[Estimate]  # the surest tokens first
    examples: list[Example]


def forks(replies: list[Reply], decode: Callable[[list[int]], str], seed: int) -> Forks:
    """Intervals resample whole replies: the tokens of one are far from independent."""
    n, random = len(replies), np.random.default_rng(seed)
    values = statistics(replies)
    low = high = np.full_like(values, np.nan)
    if n >= FEWEST_REPLIES:
        draws = [statistics([replies[index] for index in random.integers(n, size=n)]) for _ in range(RESAMPLES)]
        low, high = np.quantile(draws, [ALPHA / 2, 1 - ALPHA / 2], axis=0)
        # A bootstrap of few clusters is too sure of itself: it has z where t belongs, and n where n - 1 does.
        stretch = t_quantile(n - 1) / z_quantile() * np.sqrt(n / (n - 1))
        low, high = values - stretch * np.maximum(values - low, 0), values + stretch * np.maximum(high - values, 0)
        low, high = np.maximum(low, [0, -1, *[0] * 11]), np.minimum(high, [np.inf, *[1] * 12])
    rows = np.stack([values, low, high], axis=1).tolist()
    size, spearman, half, *deciles = (Estimate(value, lower, upper, n) for value, lower, upper in rows)

    entropy = np.sort(np.concatenate([reply.entropy for reply in replies]))
    threshold = float(entropy[min(-(-9 * len(entropy) // 10), len(entropy) - 1)])
    examples = [Example(each.id, each.prompt, marked(each, threshold, decode)) for each in replies[:EXAMPLES]]
    return Forks(len(entropy), threshold, size, spearman, deciles[-1], half, deciles, examples)


def statistics(replies: list[Reply]) -> np.ndarray:
    """Mean |change|, Spearman's correlation, the top half's share, and each decile's. NaN where nothing changed."""
    entropy = np.concatenate([reply.entropy for reply in replies])
    size = np.abs(np.concatenate([reply.change for reply in replies]))
    decile = np.arange(len(size)) * 10 // len(size)
    x, y = (rankdata(each) - (len(size) + 1) / 2 for each in (entropy, size))
    with np.errstate(invalid="ignore"):
        shares = np.bincount(decile, size[entropy.argsort(kind="stable")], 10) / size.sum()
        return np.array([size.mean(), x @ y / np.sqrt((x @ x) * (y @ y)), shares[5:].sum(), *shares])


def marked(reply: Reply, threshold: float, decode: Callable[[list[int]], str]) -> list[Token]:
    """Decoded in context, since a lone token can lose its space. Tokens that share a character are shown as one."""
    ids = reply.ids[:EXAMPLE_TOKENS]
    tokens, first, shown = [], 0, ""
    for end in range(1, len(ids) + 1):
        text = decode(ids[:end])
        if text.endswith("\ufffd") and end < len(ids) and end - first < 4:
            continue
        entropy, change = float(reply.entropy[first:end].max()), float(reply.change[first:end].sum())
        tokens.append(Token(text[len(shown) :], entropy, change, entropy >= threshold))
        first, shown = end, text
    return tokens
