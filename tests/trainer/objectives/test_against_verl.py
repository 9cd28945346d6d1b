"""Values and gradients against numbers that verl and TRL computed. The fixture names each function and argument."""

import json
from pathlib import Path

import pytest
import torch

from whyrl.recipe.sections import AlgorithmConfig
from whyrl.trainer.objectives.advantages import group_advantages, overlong_penalty
from whyrl.trainer.objectives.losses import (
    LossInputs,
    compute_loss,
    is_clipped,
    kl_estimate,
    reduction_weights,
    select_covariance_tokens,
)

VERL = json.loads((Path(__file__).parents[2] / "fixtures" / "verl.json").read_text())


def cases(kind):
    return pytest.mark.parametrize("case", VERL[kind], ids=lambda case: case["name"])


def given(name):
    return torch.tensor(VERL["inputs"][name])


def close_to(expected):
    return pytest.approx(expected, rel=1e-5, abs=1e-6)


@cases("advantages")
def test_advantages_match_verl(case):
    assert group_advantages(given("rewards"), given("groups"), case["name"]).tolist() == close_to(case["advantages"])


@cases("losses")
def test_losses_and_their_gradients_match_verl(case):
    algorithm, logprobs = AlgorithmConfig(**case["algorithm"]), given("logprobs").requires_grad_()
    episode = torch.repeat_interleave(given("lengths"))
    tokens = LossInputs(
        episode=episode,
        advantage=given("advantages")[episode],
        loss_weight=reduction_weights(episode, algorithm.reduction, VERL["inputs"]["max_tokens"]),
        rollout_logprobs=given("sampler"),
        old_logprobs=given("old"),
        ref_logprobs=given("reference"),
        cov_selected=torch.zeros_like(episode, dtype=torch.bool),
        old_log_mass=torch.zeros(len(episode)),
    )
    if algorithm.clip.endswith("cov"):
        tokens.cov_selected = select_covariance_tokens(logprobs.detach(), tokens, algorithm, torch.Generator())
        assert tokens.cov_selected.any()

    loss = compute_loss(logprobs, None, tokens, algorithm)
    loss.backward()

    assert loss.item() == close_to(case["loss"])
    assert logprobs.grad.tolist() == close_to(case["gradient"])
    if "clip_fraction" in case:
        assert is_clipped(logprobs, tokens, algorithm).float().mean().item() == close_to(case["clip_fraction"])


@cases("kl")
def test_kl_estimates_and_their_gradients_match_verl(case):
    logprobs = given("logprobs").requires_grad_()
    estimates = kl_estimate(logprobs, given("old"), given("reference"), case["name"])
    estimates.sum().backward()
    assert estimates.tolist() == close_to(case["values"])
    assert logprobs.grad.tolist() == close_to(case["gradient"])


def test_the_overlong_penalty_matches_trl():
    case = VERL["overlong"]
    limit, buffer = case["arguments"]["max_completion_len"], case["arguments"]["soft_punish_cache"]
    assert [overlong_penalty(length, limit, buffer, 1.0) for length in case["lengths"]] == close_to(case["penalties"])
