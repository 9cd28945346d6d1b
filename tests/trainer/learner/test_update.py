"""What is trained on and what is not, through `build_batch`, `compute_advantages` and `update_policy`."""

import math
from dataclasses import replace

import pytest
import tiny
import torch
from learner_trials import assert_same_gradient, edge_case_rollout, flat, perturb_policy, train, weights_of
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

from whyrl.recipe.presets import PRESETS
from whyrl.trainer.learner.batch import Batch
from whyrl.trainer.learner.update import build_batch, compute_advantages, update_policy
from whyrl.trainer.models.logprobs import entropy
from whyrl.trainer.rollout.episode import Segment

PAIR = [tiny.episode([0, 5, 6], [7], reward=1.0), tiny.episode([0, 5, 6], [8, 9, 10], reward=0.0)]
ZERO_VARIANCE = [tiny.episode([0, 4 + group], [11 + n] * (n + 1), group, 0.5) for group in (1, 2, 3) for n in range(2)]


def gradient_on(folder, episodes, **settings):
    (step,), _ = train(*tiny.learner_for(folder, **settings), episodes)
    return step.gradient


@pytest.mark.parametrize(
    ("algorithm", "loss"),
    [
        ({"name": "grpo"}, 0.0),
        ({"reduction": "token-mean"}, (3 - 1) * math.sqrt(0.5) / 4),
        ({"name": "dr-grpo"}, (3 - 1) * 0.5 / (2 * 8)),
        ({"name": "rloo"}, (3 - 1) * 1.0 / (2 * 8)),
    ],
)
def test_the_loss_of_a_short_right_and_a_long_wrong_answer_is_the_one_worked_out_on_paper(tiny_model, algorithm, loss):
    _, metrics = train(*tiny.learner_for(tiny_model(), algorithm=algorithm), PAIR)
    assert metrics["loss"] == pytest.approx(loss, abs=1e-5)


def test_a_step_makes_the_better_answer_likelier_and_the_worse_one_rarer(tiny_model):
    learner, recipe = tiny.learner_for(tiny_model())
    before = [tiny.plain_logprobs(plain(tiny_model(), learner), e.segments[0])[0].sum() for e in PAIR]
    train(learner, recipe, PAIR)
    after = [tiny.plain_logprobs(plain(tiny_model(), learner), e.segments[0])[0].sum() for e in PAIR]
    assert after[0] > before[0] and after[1] < before[1]


def plain(folder, learner):
    model = AutoModelForCausalLM.from_pretrained(folder)
    model.load_state_dict(learner.masters)
    return model


def test_zero_variance_groups_stay_in_the_denominator_but_never_reach_the_model(tiny_model):
    learner, recipe = tiny.learner_for(tiny_model())
    seen = set()
    learner.policy.model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: seen.update(*ids[0].tolist()))
    (step,), _ = train(learner, recipe, PAIR + ZERO_VARIANCE)
    assert seen == {0, 5, 6, 8, 9}
    assert_same_gradient(step.gradient, gradient_on(tiny_model(), PAIR) * 2 / 8)


@pytest.mark.parametrize("name", sorted(PRESETS.keys() - {"sft", "distill"}))
def test_a_zero_variance_rollout_takes_no_step_though_adam_has_momentum(tiny_model, name):
    learner, recipe = tiny.learner_for(tiny_model(), algorithm__name=name, train__weight_decay=0.1)
    train(learner, recipe, PAIR)
    before = weights_of(learner)
    _, metrics = train(learner, recipe, ZERO_VARIANCE)
    assert torch.equal(flat(learner.masters), flat(before))
    assert (metrics["loss"], metrics["grad_norm"]) == (0, 0) and metrics["mismatch"] > 0


@pytest.mark.parametrize("change", [{"reward": None}, {"kept": False}, {"stop": "length"}], ids=str)
def test_a_rollout_with_nothing_left_to_train_on_logs_zeros_and_is_still_compared_with_the_sampler(tiny_model, change):
    learner, recipe = tiny.learner_for(tiny_model(), algorithm__mask_truncated=True, algorithm__kl_coef=0.1)
    learner.set_reference()
    steps, metrics = train(learner, recipe, [replace(episode, **change) for episode in PAIR])
    assert not steps
    assert (metrics["loss"], metrics["grad_norm"]) == (0, 0) and metrics["mismatch"] > 0


@pytest.mark.parametrize("reduction", ["token-mean", "sequence-mean", "constant"])
def test_episodes_that_are_left_out_change_nothing_even_if_they_hold_nan(tiny_model, reduction):
    settings = {"reduction": reduction, "mask_truncated": True, "entropy_coef": 0.1, "correction": "token-truncate"}
    poisoned = tiny.episode([0, 5, 6], [12, 13], logprobs=[math.nan, -math.inf])
    left_out = [
        replace(poisoned, reward=None),
        replace(poisoned, group=1, stop="length"),
        replace(poisoned, group=2, kept=False),
    ]
    assert_same_gradient(*(gradient_on(tiny_model(), e, algorithm=settings) for e in (left_out + PAIR, PAIR)))


def test_a_masked_truncated_episode_still_counts_in_its_groups_baseline(tiny_model):
    episodes = [PAIR[0], replace(PAIR[1], stop="length")]
    _, metrics = train(*tiny.learner_for(tiny_model(), algorithm__mask_truncated=True), episodes)
    assert metrics["loss"] == pytest.approx(-math.sqrt(0.5), abs=1e-5)


def test_the_order_of_episodes_does_not_matter(tiny_model):
    assert_same_gradient(*(gradient_on(tiny_model(), edge_case_rollout()[::order]) for order in (1, -1)))


def test_log_probs_come_back_in_the_order_asked_for_and_as_each_segment_has_them_alone(tiny_model):
    learner, _ = tiny.learner_for(tiny_model())
    episodes, model = edge_case_rollout(), plain(tiny_model(), learner)
    subset = [17, 0, 9, 22, 3, 10]
    alone = [tiny.plain_logprobs(model, segment, 0.7) for index in subset for segment in episodes[index].segments]
    together = Batch.of(episodes, 0.7, 4096).forward(learner.policy, subset, [entropy]).values()
    assert_close(list(together), [torch.cat(column) for column in zip(*alone, strict=True)])


def test_a_tools_output_is_not_scored_but_is_attended_to(tiny_model):
    learner, _ = tiny.learner_for(tiny_model())
    segments = [Segment([0, 5, output, 7], [False, True, False, True], [-3.0, -3.0]) for output in (20, 21)]
    batch = Batch.of([replace(PAIR[0], segments=[segment]) for segment in segments], 1.0, 4096)
    one, other = batch.logprobs(learner.policy, [0, 1]).view(2, 2)
    assert one[0] == other[0] and abs(one[1] - other[1]) > 0.01


@pytest.mark.parametrize(
    "algorithm",
    [{"kl_estimator": "k2"}, {"kl_estimator": "k3"}, {"kl_estimator": "k3-corrected"}, {"kl_in": "reward"}],
    ids=str,
)
def test_with_equal_rewards_the_kl_term_pulls_the_policy_back_to_the_reference(tiny_model, algorithm):
    learner, recipe = tiny.learner_for(tiny_model(), algorithm={"kl_coef": 1.0, **algorithm}, train__lr=1e-4)
    learner.set_reference()
    perturb_policy(learner)
    every_reply = [tiny.episode([0, 5], [token]) for token in range(len(tiny.WORDS))]
    before, after = (train(learner, recipe, every_reply)[1]["kl"] for _ in range(2))
    assert after < before


def test_with_equal_rewards_the_entropy_bonus_raises_entropy(tiny_model):
    learner, recipe = tiny.learner_for(tiny_model(), algorithm__entropy_coef=1.0)
    before, after = (-train(learner, recipe, ZERO_VARIANCE)[1]["loss"] for _ in range(2))
    assert 0 < before < after < math.log(len(tiny.WORDS))


@pytest.mark.parametrize("name", ["clip-cov", "kl-cov"])
def test_the_covariance_methods_choose_the_same_tokens_for_every_split(tiny_model, name):
    def chosen(budget, step):
        algorithm = {"name": name, "updates": 1, "epochs": 2, "cov_fraction": 0.05}
        learner, recipe = tiny.learner_for(tiny_model(), algorithm=algorithm, train__micro_batch_tokens=budget)
        batch = build_batch(learner, edge_case_rollout(), recipe)
        compute_advantages(batch, recipe)
        update_policy(learner, batch, recipe, step, 1e-4)
        assert batch.tokens.cov_selected.sum() == int(0.05 * (batch.tokens.loss_weight > 0).sum()) > 1
        return batch.tokens.cov_selected.tolist()

    assert chosen(1, step=1) == chosen(4096, step=1)
    assert (chosen(4096, step=1) != chosen(4096, step=2)) == (name == "clip-cov")


@pytest.mark.parametrize(
    ("budget", "expected"),
    [(1, [[0], [1], [2], [3]]), (7, [[0, 1], [2, 3]]), (6, [[0], [1], [2, 3]]), (11, [[0, 1, 2, 3]])],
)
def test_micro_batches_hold_whole_episodes_and_count_a_shared_prompt_once(budget, expected):
    episodes = [*PAIR, tiny.episode([4, 5], [6]), tiny.episode([4, 5], [7])]
    assert list(Batch.of(episodes, 1.0, budget).micro_batches(range(4))) == expected
