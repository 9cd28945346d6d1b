"""These tests run multi-turn episodes through the real sampler and the real trainer."""

import pytest
import tiny
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

import whyrl
from whyrl.evaluation.standalone import benchmark
from whyrl.recipe.evaluation import eval_recipe
from whyrl.recipe.load import load_recipe
from whyrl.runs.folder import read_lines
from whyrl.trainer.inference.local import LocalSampler
from whyrl.trainer.inference.sampler import Request
from whyrl.trainer.learner.update import build_batch, compute_advantages
from whyrl.trainer.models.loading import find_model
from whyrl.trainer.models.policy import load_policy
from whyrl.trainer.objectives.advantages import group_advantages, turn_advantages
from whyrl.trainer.preflight import full_check
from whyrl.trainer.rollout.episode import Episode, Segment

STOPS = frozenset(range(1, 9))  # With this many stop tokens, a random model ends its turns.
SHORT = "rollout.max_tokens=12"
ENVIRONMENT = """
from whyrl.envs import Environment

class Digits(Environment):
    def respond(self, messages):
        return f"more {len(messages[-1]['content'])}"
    def turn_reward(self, messages):
        return 0.1 * any(letter.isdigit() for letter in messages[-2]["content"])
    def reward(self, messages):
        return sum(letter.isdigit() for m in messages if m["role"] == "assistant" for letter in m["content"]) / 60
"""


@pytest.mark.parametrize("architecture", ["llama", "gemma3_text", "gpt2", "lfm2"])
def test_a_later_turn_is_the_same_with_and_without_the_kv_cache(tiny_model, architecture):
    sampler = LocalSampler(load_policy(find_model(str(tiny_model(architecture))), "cpu", "fp32"), STOPS)
    first = [Request([0, 20, 21 + seed % 2], seed, keep_cache=True) for seed in range(12)]
    later = []
    for request, turn in zip(first, sampler.sample(first, 12, 1.0), strict=True):
        history = request.prompt + turn.ids
        history = history[:2] if request.seed == 3 else history  # A chat template may rewrite the history.
        later.append(Request(history + [30] * (1 + request.seed % 3), request.seed, 3 + request.seed, turn.cache))
    assert any(request.cache for request in later) == sampler.policy.packs

    cached = sampler.sample(later, 20, 1.0)
    uncached = sampler.sample([Request(each.prompt, each.seed, each.max_tokens) for each in later], 20, 1.0)
    assert [turn.ids for turn in cached] == [turn.ids for turn in uncached]
    assert_close([turn.logprobs for turn in cached], [turn.logprobs for turn in uncached], atol=1e-4, rtol=0)
    assert all(turn.stopped or len(turn.ids) == each.max_tokens for each, turn in zip(later, cached, strict=True))


def test_a_later_turn_computes_only_its_new_tokens(tiny_model):
    sampler = LocalSampler(load_policy(find_model(str(tiny_model())), "cpu", "fp32"), STOPS)
    prompt, seen = [0, *range(10, 40)], []
    (turn,) = sampler.sample([Request(prompt, 0, keep_cache=True)], 100, 1.0)
    sampler.policy.model.get_input_embeddings().register_forward_hook(lambda _, ids, __: seen.append(ids[0].tolist()))
    sampler.sample([Request([*prompt, *turn.ids, 30, 31], 0, cache=turn.cache)], 1, 1.0)
    assert seen == [[[turn.ids[-1], 30, 31]]]


def test_without_turn_rewards_every_turn_has_the_episodes_advantage():
    rewards, groups = torch.tensor([1.0, 0.0, 0.5, torch.nan]), torch.zeros(4)
    by_turn = turn_advantages(rewards, torch.zeros(4, 3), groups, "group-std")
    assert_close(by_turn, group_advantages(rewards, groups, "group-std")[:, None].expand(4, 3))


def test_a_turns_reward_is_credited_to_it_and_to_the_turns_before(tiny_model):
    learner, recipe = tiny.learner_for(tiny_model(), algorithm__baseline="group-mean")
    segment = Segment([0, 5, 9, 6, 7, 9, 8], [False, True, False, True, True, False, True], [-1.0] * 4)
    episodes = [
        Episode(
            tiny.Problem("", "", None),
            0,
            [segment],
            reward=episode_reward,
            turns=[1, 2, 1],
            turn_rewards=[0, episode_reward, 0],
        )
        for episode_reward in (1.0, 0.0)
    ]
    batch = build_batch(learner, episodes, recipe)
    compute_advantages(batch, recipe)
    assert batch.tokens.advantage.tolist() == [0.5, 0.5, 0.5, 0, -0.5, -0.5, -0.5, 0]


@pytest.fixture
def recipe(tmp_path, tiny_model):
    (tmp_path / "env.py").write_text(ENVIRONMENT)
    changes = {"task__env": "env.py:Digits", "reward__correctness": "env", "rollout__max_tokens": 60}
    return tiny.write_recipe(tmp_path, tiny_model(), train__lr=2e-2, train__steps=4, rollout__concurrency=12, **changes)


def test_an_environment_trains_resumes_exactly_and_matches_a_standalone_evaluation(tmp_path, recipe):
    whyrl.train(recipe, tmp_path / "whole")
    rows = read_lines(tmp_path / "whole/metrics.jsonl")
    assert rows[1]["turns"] > 1.5 and rows[-1]["reward/correct"] > 1.5 * rows[1]["reward/correct"]
    # Every token was trained in the context that it was sampled in.
    assert max(row["mismatch"] for row in rows[1:]) < 1e-4

    whyrl.train(recipe, tmp_path / "parts", overrides=["train.steps=2"])
    whyrl.train(recipe, tmp_path / "parts", resume=True)
    assert_close(*(load_file(tmp_path / run / "model/model.safetensors") for run in ("whole", "parts")), atol=0, rtol=0)

    benchmark(eval_recipe(str(tmp_path / "whole"), None, load_recipe(tmp_path / "whole"), {}), tmp_path / "again.jsonl")
    again, stored = (read_lines(tmp_path / name) for name in ("again.jsonl", "whole/evals/after/heldout.jsonl"))
    assert [(row["messages"], row["method"]) for row in again] == [(row["messages"], row["method"]) for row in stored]


def test_check_rejects_an_environment_that_rewards_doing_nothing(tmp_path, recipe):
    (tmp_path / "env.py").write_text(ENVIRONMENT.replace("return sum(", "return 1 - sum("))
    result = full_check.check(load_recipe(recipe), prompts=2)
    assert result.verdict == "fix-first" and "reward-false-positive" in [finding.id for finding in result.findings]


@pytest.mark.parametrize(("sampling", "verdict"), [("plain", "go"), ("dynamic", "fix-first")])
def test_check_counts_turn_rewards_as_a_signal_unless_their_groups_are_dropped(tmp_path, recipe, sampling, verdict):
    source = ENVIRONMENT.replace("return sum(", "return 0 * sum(").replace("0.1 * any(", "0.1 * sum(")
    (tmp_path / "env.py").write_text(source.replace("messages[-2]", "messages[1]"))
    result = full_check.check(load_recipe(recipe, [f"algorithm.sampling={sampling}", "rollout.max_turns=1", SHORT]))
    assert result.verdict == verdict and "no-reward-variance" in [finding.id for finding in result.findings]


@pytest.mark.parametrize(
    ("reward", "algorithm", "finding"),
    [
        ("1 / (not messages[1]['content']) *", "distill", "missing-reward"),
        ("0 *", "dapo", "no-reward-variance"),
    ],
)
def test_check_reports_episodes_that_would_be_dropped_despite_a_teacher(
    tmp_path, recipe, tiny_model, reward, algorithm, finding
):
    (tmp_path / "env.py").write_text(ENVIRONMENT.replace("return sum(", f"return {reward} sum("))
    changes = [f"teacher.name={tiny_model()}", f"algorithm.name={algorithm}", "rollout.max_turns=1", SHORT]
    result = full_check.check(load_recipe(recipe, changes))
    assert (finding, "critical") in [(each.id, each.severity) for each in result.findings]
