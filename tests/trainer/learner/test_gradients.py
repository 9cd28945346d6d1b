"""Each optimizer step against the naive trainer's, however the batch is cut into micro-batches."""

from dataclasses import replace
from statistics import fmean

import pytest
import tiny
from learner_trials import assert_same_gradient, edge_case_rollout, perturb_policy, train, weights_of
from naive_trainer import NaiveTrainer
from transformers import AutoModelForCausalLM

from whyrl.recipe.presets import PRESETS

WIDE_DRAW = {"cov_fraction": 1.0, "cov_low": 0.3}  # takes every eligible token, so nothing is left to chance
CASES = {name: {"name": name} for name in PRESETS if name != "distill"} | {
    "clip-cov": {"name": "clip-cov", **WIDE_DRAW},
    "clip-cov-one-update": {"name": "clip-cov", "updates": 1, **WIDE_DRAW},
    "kl-cov-many-tokens": {"name": "kl-cov", "cov_fraction": 0.4, "cov_coef": 0.5, "updates": 2, "epochs": 2},
    "updates-and-epochs": {"updates": 2, "epochs": 2},
    "zero-variance-minibatches": {"updates": 7},
    "no-clip": {"clip": "none", "epochs": 2},
    "cispo-two-sided": {"name": "cispo", "clip_low": 0.1, "clip_high": 0.1, "updates": 2},
    "gspo-wide": {"name": "gspo", "clip_low": 0.2, "clip_high": 0.2, "updates": 2},
    "mask-truncated": {"mask_truncated": True, "reduction": "token-mean"},
    "entropy": {"entropy_coef": 0.3, "updates": 2},
    **{f"{k}-in-loss": {"kl_coef": 0.5, "kl_estimator": k, "updates": 2} for k in ("k2", "k3", "k3-corrected")},
    **{f"{k}-in-reward": {"kl_coef": 0.2, "kl_estimator": k, "kl_in": "reward"} for k in ("k1", "k2", "k3")},
    **{f"{level}-truncate": {"correction": f"{level}-truncate"} for level in ("token", "sequence")},
    **{f"{level}-mask": {"correction": f"{level}-mask", "correction_floor": 0.2} for level in ("token", "sequence")},
    "sft-by-example": {"name": "sft", "reduction": "sequence-mean"},
    "all-at-once": {
        "name": "kl-cov",
        "updates": 3,
        "kl_coef": 0.5,
        "entropy_coef": 0.1,
        "correction": "token-truncate",
        "mask_truncated": True,
    },
}


def both_trainers(folder, algorithm, budget, episodes, **settings):
    settings |= {f"algorithm__{key}": value for key, value in algorithm.items()}
    learner, recipe = tiny.learner_for(
        folder, rollout__prompts=9, rollout__temperature=0.7, train__micro_batch_tokens=budget, **settings
    )
    learner.set_reference()
    reference = weights_of(learner)
    perturb_policy(learner)
    model = AutoModelForCausalLM.from_pretrained(folder)
    return learner, recipe, NaiveTrainer(model, recipe, episodes, weights_of(learner), reference)


def check(folder, algorithm, budget, episodes, **settings):
    learner, recipe, naive = both_trainers(folder, algorithm, budget, episodes, **settings)
    steps, metrics = train(learner, recipe, episodes)

    regularised = recipe.algorithm.entropy_coef or (recipe.algorithm.kl_coef and recipe.algorithm.kl_in == "loss")
    masks = [mask for mask in naive.updates() if naive.sft or regularised or (mask * naive.advantage).any()]
    expected = []
    for step, mask in zip(steps, masks, strict=True):
        gradient, logged = naive.gradient(step.weights, mask)
        assert_same_gradient(step.gradient, gradient)
        expected.append(logged)
    for name in expected[0]:
        assert metrics[name] == pytest.approx(fmean(logged[name] for logged in expected), rel=1e-4, abs=1e-5), name
    return metrics


@pytest.mark.parametrize(("combine", "budget"), [("sum", 40), ("gate", 1)])
def test_components_that_are_normalised_apart_give_the_naive_gradient(tiny_model, combine, budget):
    episodes = edge_case_rollout()
    for number, episode in enumerate(episodes):
        style = None if number % 5 == 4 else 100.0 * (number % 3)
        episode.rewards = {"correct": episode.reward, "style": style, "same": 0.0}
    reward = {"normalize": True, "combine": combine, "auxiliary": ["r.py:style"], "weights": {"style": 0.4}}
    check(tiny_model(), {"updates": 2}, budget, episodes, **{f"reward__{key}": value for key, value in reward.items()})


@pytest.mark.parametrize(
    ("case", "budget"),
    [(case, 40) for case in CASES] + [(case, budget) for case in ("gspo", "all-at-once") for budget in (1, 4096)],
)
def test_every_step_has_the_naive_gradient_and_logs_the_naive_numbers(tiny_model, case, budget):
    metrics = check(tiny_model(), CASES[case], budget, edge_case_rollout())
    if case in ("updates-and-epochs", "cispo-two-sided", "gspo"):
        assert 0 < metrics["clip_fraction"] < 1  # or the clip went untested
    assert metrics.get("cov_tokens", 1) > 0


@pytest.mark.parametrize("architecture", ["qwen3", "gemma3_text", "gpt2", "lfm2"])
def test_other_architectures_have_the_naive_gradient_when_micro_batches_split_groups(tiny_model, architecture):
    episodes = sorted(edge_case_rollout(), key=lambda episode: episode.group)
    check(tiny_model(architecture), CASES["all-at-once"], 24, episodes)


@pytest.mark.parametrize(("case", "budget"), [("dr-grpo", 1), ("k3-in-loss", 1), ("k1-in-reward", 1), ("grpo", 4096)])
def test_an_episode_with_no_tokens_counts_in_the_baseline_and_in_no_denominator(tiny_model, case, budget):
    check(tiny_model(), CASES[case], budget, [tiny.episode([0, 5], [], group=8, reward=0.0), *edge_case_rollout()])


@pytest.mark.parametrize(
    ("case", "top_p", "top_k"),
    [("all-at-once", 0.8, 0), ("gspo", 0.7, 20), ("k1-in-reward", 1.0, 5), ("sequence-truncate", 0.4, 0)]
    + [pytest.param(case, 0.6, 0, marks=pytest.mark.thorough) for case in CASES if "sft" not in case],
)
def test_under_top_p_and_top_k_every_step_has_the_naive_gradient(tiny_model, monkeypatch, case, top_p, top_k):
    monkeypatch.setattr("whyrl.trainer.models.logprobs.CHUNK_LOGITS", 8 * len(tiny.WORDS))
    episodes = tiny.truncated(edge_case_rollout(), top_p, top_k)
    check(tiny_model(), CASES[case], 40, episodes, rollout__top_p=top_p, rollout__top_k=top_k)


def test_kl_cov_penalises_no_rounding_error_when_the_first_minibatch_has_zero_variance(tiny_model):
    episodes = sorted(edge_case_rollout(), key=lambda episode: [8, 11, 20, 6, 3, 5, 1, 2, 9].index(episode.group))
    episodes = [replace(e, reward=1.0) if e.group in (3, 1) else e for e in episodes]
    check(tiny_model(), {"name": "kl-cov", "cov_fraction": 0.3, "updates": 2}, 4096, episodes)


@pytest.mark.parametrize(("correction", "budget"), [("token-truncate", 4096), ("sequence-mask", 1)])
def test_mismatch_and_kl_are_logged_raw_and_over_the_whole_batch(tiny_model, correction, budget):
    episodes = edge_case_rollout()
    algorithm = {"correction": correction, "kl_coef": 0.1, "updates": 3}
    learner, recipe, naive = both_trainers(tiny_model(), algorithm, budget, episodes)
    steps, metrics = train(learner, recipe, episodes)

    trained = sum(naive.updates()).bool()
    raw, weights = (values[trained] for values in naive.correction())
    gap = (naive.old - naive.sampler)[trained].abs()
    moves = [(naive.forward(s.weights)[0] - naive.old)[m.bool()] for s, m in zip(steps, naive.updates(), strict=True)]
    expected = {
        "mismatch": gap.mean(),
        "mismatch_max": gap.max(),
        "kl": naive.kl(naive.old, "k3")[trained].mean(),
        "ratio_max": max(move.max() for move in moves).exp(),
        "correction/raw_max": raw.max(),
        "correction/weight": weights.mean(),
        "correction/changed": (raw > 2).float().mean(),
    }
    assert {name: metrics[name] for name in expected} == pytest.approx({k: v.item() for k, v in expected.items()}, 1e-4)
    assert metrics["correction/raw_max"] > recipe.algorithm.correction_cap
