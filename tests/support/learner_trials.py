"""A rollout full of edge cases, and a way to record the learner's steps on it."""

import random
from dataclasses import dataclass, replace

import tiny
import torch

from whyrl.trainer.learner.optimizer import local_shard
from whyrl.trainer.learner.update import build_batch, compute_advantages, update_policy
from whyrl.trainer.rollout.episode import Segment

REWARDS = {
    11: [1.0, 0.0, 0.25],
    3: [0.0, None, 1.0, 0.5],
    8: [0.95, 0.95, 0.95],
    5: [-1.0, 2.0],
    20: [1.0, 1.0],
    6: [None, 1.0],
    1: [0.0, 1.0, 0.0],
    2: [None, None],
    9: [1.0, 0.0],
}


def edge_case_rollout():
    """Return uneven, interleaved groups: zero-variance, unscored, dropped, truncated, with tools, in two segments."""
    draw, episodes = random.Random(0), []

    def words(most):
        return [draw.randrange(4, len(tiny.WORDS)) for _ in range(draw.randint(1, most))]

    def segment(*turns):  # context and the policy's tokens, alternating
        mask = [number % 2 == 1 for number, turn in enumerate(turns) for _ in turn]
        logprobs = [draw.gauss(-4.0, 0.5) for _ in range(sum(mask))]
        return Segment([id for turn in turns for id in turn], mask, logprobs)

    for group, rewards in REWARDS.items():
        prompt = [tiny.START, *words(4), tiny.EOS, *words(2)]  # the pad token is also the stop token
        shapes = [
            [segment(prompt, [*words(6), tiny.EOS])],
            [segment(prompt, words(3), words(4), words(3))],
            [segment(prompt, words(8))],
            [segment(prompt, words(3)), segment(prompt + words(3), words(3))],
        ]
        for number, (reward, segments) in enumerate(zip(rewards, shapes, strict=False)):
            blank = tiny.episode([], [], group, reward, stop="length" if number == 2 else "stop")
            episodes.append((number, replace(blank, segments=segments, kept=group != 9)))
    return [episode for _, episode in sorted(episodes, key=lambda pair: pair[0])]


def weights_of(learner):
    return {name: master.clone() for name, master in learner.masters.items()}


def flat(weights):
    return torch.cat([weight.detach().flatten() for weight in weights.values()])


@torch.no_grad()
def perturb_policy(learner):
    """Move the policy as earlier steps would have, by the same amounts however it is sharded."""
    generator = torch.Generator().manual_seed(1)
    for name, master in learner.masters.items():
        move = 0.02 * torch.randn(learner.weights[name].shape, generator=generator)
        master += local_shard([move], *learner.policy.rank_and_world_size()).to(master)
    learner.copy_master_to_model()


@dataclass
class Step:
    weights: dict  # before it
    gradient: torch.Tensor  # before clipping, flat


def train(learner, recipe, episodes, step=1):
    """Train on one rollout, and return its optimizer steps and its metrics."""
    steps, apply = [], learner.step

    def watched(lr):
        gradients = {name: learner.gradients[name] for name in learner.masters if name in learner.gradients}
        if gradients:
            steps.append(Step(weights_of(learner), flat(gradients)))
        return apply(lr)

    learner.step = watched
    batch = build_batch(learner, episodes, recipe)
    compute_advantages(batch, recipe)
    metrics = update_policy(learner, batch, recipe, step, recipe.train.lr)
    del learner.step
    return steps, metrics


def assert_same_gradient(actual, expected):
    assert expected.norm() > 0
    assert (actual - expected).norm() <= 1e-4 * expected.norm()
