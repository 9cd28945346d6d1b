"""The probes' arithmetic, on made-up scores whose truth is known."""

import math
from collections import Counter

import numpy as np
import pytest
import scripted
from scipy.stats import spearmanr

from whyrl.evaluation.probes import forks
from whyrl.evaluation.probes.forks import ScoredReply, analyze_forks
from whyrl.evaluation.probes.pass_at_k import compare_pass_at_k


def sampled(random, chances, n=16):
    return {str(id): (random.random(n) < chance).astype(float).tolist() for id, chance in enumerate(chances)}


def compare_sampled(base, trained, seed=0):
    random = np.random.default_rng(seed)
    return compare_pass_at_k(
        sampled(random, base), sampled(random, trained), dict.fromkeys(map(str, range(len(base))), "")
    )


@pytest.mark.parametrize(
    ("base", "trained", "verdict"),
    [
        ([0.3] * 60, [1.0] * 45 + [0.0] * 15, "sharpened"),  # the curves cross
        ([0.4] * 40 + [0.0] * 20, [0.95] * 40 + [0.0] * 20, "sharpened"),  # they meet
        ([0.5] * 30 + [0.0] * 30, [0.5] * 60, "expanded"),
        ([0.5] * 60, [0.5] * 30 + [0.0] * 30, "narrowed"),
        ([0.05] * 200, [0.1] * 200, "unresolved"),  # ahead at every k, but the base only needs twice the tries
        ([0.3] * 3, [1.0, 1.0, 0.0], "unresolved"),
        ([0.0] * 60, [0.0] * 60, "unresolved"),
    ],
)
def test_the_pass_at_k_verdict_follows_the_curves(base, trained, verdict):
    assert compare_sampled(base, trained).verdict == verdict


def test_equal_models_are_mostly_unresolved_although_each_solves_some_problems_by_luck():
    found = [
        compare_sampled(*[np.random.default_rng(seed).beta(0.4, 2, 40)] * 2, seed=seed + 1000) for seed in range(60)
    ]
    assert Counter(each.verdict for each in found)["unresolved"] >= 55
    gained, certain = (sum(len(getattr(each.gained, name)) for each in found) for name in ("ids", "beyond_luck"))
    assert gained > 150
    assert certain < gained / 20


def test_pass_at_k_is_unbiased_and_paired():
    found = compare_sampled([0.1] * 1500, [0.2] * 1500)
    for at in found.curve:
        assert at.base.mean == pytest.approx(1 - 0.9**at.k, abs=0.02)
        assert at.change.mean == pytest.approx(at.trained.mean - at.base.mean)
        assert at.change.low < 0.9**at.k - 0.8**at.k < at.change.high


def test_gained_and_lost_problems_are_listed_and_unscored_ones_are_dropped():
    base = {"gained": [0] * 8, "lucky": [0] * 8, "lost": [1] * 8, "holed": [1], "absent": [1] * 8}
    trained = {"gained": [1] * 8, "lucky": [1] + [0] * 7, "lost": [0.5] * 8, "holed": [0] * 8}
    both = {str(id): [1] * 8 for id in range(10)}
    found = compare_pass_at_k(base | both, trained | both, dict.fromkeys(base | both, ""))
    assert (found.gained.ids, found.gained.beyond_luck, found.lost.ids) == (["gained", "lucky"], ["gained"], ["lost"])
    assert [(at.k, at.change.n) for at in found.curve] == [(1, 13), (2, 13), (4, 13), (8, 13)]
    assert compare_pass_at_k({"a": [1]}, {"a": [1, 0]}, {"a": ""}) is None


def replies_of(random, n, coupling=1.0):
    """Each reply has a level of its own, so its tokens are not independent."""
    replies = []
    for _ in range(n):
        entropy = random.exponential(size=20) * random.lognormal(sigma=0.5)
        change = entropy**coupling * random.normal(size=20) * random.lognormal(sigma=0.5)
        replies.append(ScoredReply("", "", [0] * 20, entropy, change))
    return replies


def test_fork_figures_match_their_definitions():
    replies = replies_of(np.random.default_rng(0), 10)
    entropy = np.concatenate([reply.entropy for reply in replies])
    size = np.abs(np.concatenate([reply.change for reply in replies]))
    found = analyze_forks(replies, lambda ids: "x" * len(ids), 0)
    assert found.spearman.mean == pytest.approx(spearmanr(entropy, size).statistic)
    assert (entropy >= found.threshold).sum() == 20
    assert found.top_tenth.mean == pytest.approx(size[entropy >= found.threshold].sum() / size.sum())
    assert found.top_half.mean == pytest.approx(size[entropy > np.median(entropy)].sum() / size.sum())
    assert sum(each.mean for each in found.deciles) == pytest.approx(1)


def test_fork_intervals_count_replies_and_not_tokens(monkeypatch):
    monkeypatch.setattr(forks, "RESAMPLES", 200)
    replies = replies_of(np.random.default_rng(0), 20)
    longer = [ScoredReply("", "", [0], np.tile(each.entropy, 10), np.tile(each.change, 10)) for each in replies]
    short, long = (analyze_forks(each, lambda ids: "", 0).spearman for each in (replies, longer))
    assert long.high - long.low == pytest.approx(short.high - short.low)
    unrelated = analyze_forks(replies_of(np.random.default_rng(0), 20, coupling=0), lambda ids: "", 0)
    assert unrelated.spearman.low < 0 < unrelated.spearman.high
    assert math.isnan(analyze_forks(replies[:2], lambda ids: "", 0).spearman.low)


def test_marked_text_keeps_characters_that_span_tokens():
    tokenizer, text = scripted.byte_tokenizer(), "é 日本 🙂!"
    ids = tokenizer.encode(text)
    entropy = np.zeros(len(ids))
    entropy[-3:-1] = 1  # inside the emoji
    (example,) = analyze_forks([ScoredReply("", "", ids, entropy, np.ones(len(ids)))], tokenizer.decode, 0).examples
    assert [token.text for token in example.tokens] == list(text)
    assert [(token.text, token.change) for token in example.tokens if token.fork] == [("🙂", 4)]
