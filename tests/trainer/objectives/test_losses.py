"""Examples small enough to work out on paper, and expectations small enough to enumerate."""

import pytest
import torch
from torch.testing import assert_close

from whyrl.recipe.sections import AlgorithmConfig
from whyrl.trainer.objectives.losses import (
    LossInputs,
    compute_loss,
    kl_estimate,
    mismatch_weights,
    reduction_weights,
    select_covariance_tokens,
)


def one_episode(advantages):
    """Every token has weight 1, and log-prob 0 under the old policy."""
    zeros = torch.zeros(len(advantages))
    return LossInputs(zeros.long(), torch.tensor(advantages), zeros + 1, zeros, zeros, zeros, zeros.bool(), zeros)


def loss_and_gradient(ratios, advantages, **settings):
    logprobs = torch.tensor(ratios).log().requires_grad_()
    loss = compute_loss(logprobs, None, one_episode(advantages), AlgorithmConfig(**settings))
    loss.backward()
    return loss.item(), logprobs.grad.tolist()


@pytest.mark.parametrize(
    ("ratio", "advantage", "loss", "gradient"),
    [
        (1.0, 2.0, -2.0, -2.0),
        (1.5, 2.0, -2.4, 0.0),
        (0.5, 2.0, -1.0, -1.0),
        (0.5, -2.0, 1.6, 0.0),
        (10.0, -2.0, 20.0, 20.0),  # a dual clip would give 6 and 0
    ],
)
def test_ppo_stops_only_a_token_that_has_moved_far_in_its_advantages_direction(ratio, advantage, loss, gradient):
    assert loss_and_gradient([ratio], [advantage]) == (pytest.approx(loss), pytest.approx([gradient]))


def test_cispo_caps_the_weight_and_keeps_every_gradient():
    _, gradient = loss_and_gradient([0.1, 2.0, 9.0], [1.0] * 3, clip="cispo", clip_low=1.0, clip_high=4.0)
    assert gradient == pytest.approx([-0.1, -2.0, -5.0])


def test_a_sequence_ratio_is_the_geometric_mean_and_clips_the_whole_episode():
    inside = loss_and_gradient([0.25, 4.84], [1.0, 1.0], ratio="sequence")
    assert inside == (pytest.approx(-2.2), pytest.approx([-1.1, -1.1]))
    assert loss_and_gradient([1.0, 4.0], [1.0, 1.0], ratio="sequence") == (pytest.approx(-2.4), [0, 0])


@pytest.mark.parametrize(
    ("reduction", "weights"),
    [("token-mean", [1 / 4] * 4), ("sequence-mean", [1 / 2, 1 / 6, 1 / 6, 1 / 6]), ("constant", [1 / 20] * 4)],
)
def test_reductions_of_a_short_and_a_long_episode(reduction, weights):
    assert reduction_weights(torch.tensor([2, 7, 7, 7]), reduction, max_tokens=10).tolist() == pytest.approx(weights)


def test_a_small_mismatch_per_token_shrinks_sequence_weights_but_not_token_weights():
    tokens = one_episode([1.0] * 2000)
    tokens.rollout_logprobs = tokens.old_logprobs + 0.002
    for correction, weight in (("sequence-truncate", 0.0183), ("token-truncate", 0.998)):
        weights = mismatch_weights(tokens, AlgorithmConfig(correction=correction))
        assert weights.tolist() == pytest.approx([weight] * 2000, abs=1e-4)


@pytest.mark.parametrize("clip", ["ppo", "cispo", "none"])
def test_an_absurd_ratio_leaves_the_loss_finite(clip):
    tokens, logprobs = one_episode([-1.0, 0.0]), torch.zeros(2, requires_grad=True)
    tokens.old_logprobs, tokens.rollout_logprobs = torch.full((2,), -200.0), torch.full((2,), -400.0)
    loss = compute_loss(logprobs, None, tokens, AlgorithmConfig(clip=clip, correction="sequence-mask", kl_coef=0.1))
    loss.backward()
    assert loss.isfinite() and logprobs.grad.isfinite().all()


@pytest.mark.parametrize(
    ("estimator", "unbiased", "follows"),
    [("k1", True, "nothing"), ("k2", False, "reverse"), ("k3", True, "forward"), ("k3-corrected", True, "reverse")],
)
def test_what_each_kl_estimator_gives_in_expectation(estimator, unbiased, follows):
    logits = torch.tensor([0.3, -1.2, 2.0, 0.0], dtype=torch.float64, requires_grad=True)
    policy, reference = logits.log_softmax(0), torch.tensor([0.4, 0.3, 0.2, 0.1], dtype=torch.float64).log()
    exact = {
        "reverse": (policy.exp() * (policy - reference)).sum(),
        "forward": (reference.exp() * (reference - policy)).sum(),
        "nothing": 0 * policy.sum(),
    }
    mean = (policy.detach().exp() * kl_estimate(policy, policy.detach(), reference, estimator)).sum()

    assert torch.isclose(mean, exact["reverse"]) == unbiased
    assert_close(torch.autograd.grad(mean, logits, retain_graph=True), torch.autograd.grad(exact[follows], logits))


def test_corrected_k3_stays_exact_when_an_older_policy_sampled():
    logits = torch.tensor([0.3, -1.2, 2.0], dtype=torch.float64, requires_grad=True)
    policy = logits.log_softmax(0)
    old, reference = torch.tensor([[0.2, 0.2, 0.6], [0.5, 0.3, 0.2]], dtype=torch.float64).log()
    mean = (old.exp() * kl_estimate(policy, old, reference, "k3-corrected")).sum()
    exact = (policy.exp() * (policy - reference)).sum()
    assert_close(mean, exact)
    assert_close(torch.autograd.grad(mean, logits, retain_graph=True), torch.autograd.grad(exact, logits))


def test_clip_cov_draws_at_random_from_the_unclipped_tokens_in_its_band():
    logprobs = torch.tensor([0.5, 2.0, 3.0, 4.0, 4.5, 6.0]).repeat(2) * torch.tensor([1] * 6 + [-1] * 6) - 7
    tokens = one_episode([1.0] * 6 + [-1.0] * 6)  # so the covariances are those six numbers, twice
    tokens.old_logprobs = logprobs.clone()
    tokens.old_logprobs[4] -= 1  # PPO has clipped this one already
    algorithm = AlgorithmConfig(clip="clip-cov", cov_fraction=0.2)
    generators = (torch.Generator().manual_seed(seed) for seed in range(50))
    draws = torch.stack([select_covariance_tokens(logprobs, tokens, algorithm, each) for each in generators])
    assert (draws.sum(1) == 2).all()
    assert draws.any(0).nonzero().flatten().tolist() == [1, 2, 3, 7, 8, 9, 10]
