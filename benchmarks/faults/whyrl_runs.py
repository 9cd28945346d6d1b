"""Train a scenario with whyrl. Faults that no recipe can express are injected into the trainer."""

import math
import random
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from faults.rewards import RunState
from faults.scenarios import Scenario
from whyrl.lab.faults import sample_from_copy, unmasked_results
from whyrl.recipe.load import build_recipe, nest
from whyrl.recipe.schema import Recipe
from whyrl.runs.folder import write_lines
from whyrl.trainer import launch
from whyrl.trainer.inference.sampler import Completion, Request
from whyrl.trainer.learner import update
from whyrl.trainer.learner.batch import Batch
from whyrl.trainer.learner.replica import Replica
from whyrl.trainer.learner.update import compute_advantages
from whyrl.trainer.trainer import Trainer

METRICS, SETTINGS = ["metrics.jsonl"], ["metrics.jsonl", "recipe.toml", "manifest.json"]


def train(state: RunState, model: Path, rows: dict[str, list[dict[str, str]]], out: Path) -> None:
    recipe = write_recipe(state.scenario, model, rows, out.with_name("data"), guard="off")
    # The benchmark's runs must not depend on the doctor that it scores.
    with patch.object(launch, "write_report"), injected(state):
        launch.train(recipe, out, quiet=True)
    for weights in ("checkpoints", "model", "evals"):
        shutil.rmtree(out / weights, ignore_errors=True)


def write_recipe(
    scenario: Scenario, model: Path, rows: dict[str, list[dict[str, str]]], data: Path, guard: str
) -> Recipe:
    """Write the rows into the folder `data`, and return the scenario's recipe."""
    data.mkdir(parents=True)
    for split, each in rows.items():
        write_lines(data / f"{split}.jsonl", each)
    settings: dict[str, Any] = {
        "seed": scenario.number,
        "model.name": str(model),
        "model.device": "cpu",
        "model.precision": "fp32",
        "task.train": str(data / "train.jsonl"),
        "reward.correctness": "faults.rewards:accuracy",
        "reward.function_timeout": 0,
        "train.checkpoint_every": 1000,
        "guard.mode": guard,
        **scenario.settings,
    }
    if scenario.evaluation == "none":
        del settings["eval.every"]
    else:
        settings |= {"task.eval": str(data / "eval.jsonl"), "eval.temperature": 1.0}
        settings |= {"eval.grader": "faults.rewards:eval_accuracy"} if scenario.evaluation == "independent" else {}
    if scenario.task.calls:
        settings = {"task.env": "faults.rewards:Lookup", "rollout.max_turns": scenario.task.calls + 3} | settings
    if scenario.auxiliary:
        names = [f"faults.rewards:{name}" for name in scenario.auxiliary]
        settings |= {"reward.auxiliary": names, "reward.weights": scenario.auxiliary, "reward.combine": "sum"}
    return build_recipe(nest(settings), scenario.id)


@contextmanager
def injected(state: RunState) -> Iterator[None]:
    """Put the scenario's bugs into every trainer that is built meanwhile."""
    build_trainer = launch.build_trainer

    def build_faulty_trainer(*args: Any) -> Trainer:
        inject(state, trainer := build_trainer(*args))
        return trainer

    with (
        patch.object(launch, "build_trainer", build_faulty_trainer),
        patch.object(update, "compute_advantages", partial(faulty_advantages, state)),
    ):
        yield


def faulty_advantages(state: RunState, batch: Batch, recipe: Any) -> None:
    rewards = [episode.reward for episode in batch.episodes]
    given = random.Random(state.step).sample(rewards, len(rewards)) if state.bug("shuffled-advantages") else rewards
    episodes = batch.episodes
    batch.episodes = [replace(episode, reward=reward) for episode, reward in zip(episodes, given, strict=True)]
    compute_advantages(batch, recipe)
    batch.episodes = episodes
    if state.bug("negated-advantages"):
        batch.tokens.advantage.neg_()


def gradient_scale(state: RunState) -> float:
    if state.bug("no-gradient"):
        return 0.0
    return state.bug("gradient-spike") if state.just_began("gradient-spike", 1) else 1.0


def lr_scale(state: RunState) -> float:
    """Return the factor on the learning rate, which is 0 for ten steps of a run with a plateau."""
    return 0.0 if state.just_began("plateau", 10) else 1.0


@torch.no_grad()
def perturb(weights: list[Tensor], size: float) -> None:
    generator = torch.Generator().manual_seed(0)
    for weight in weights:
        if weight.ndim > 1:
            weight += size * 0.5 * weight.std() * torch.randn(weight.shape, generator=generator)


def inject(state: RunState, trainer: Trainer) -> None:
    bugs, learner = state.scenario.bugs, trainer.learner

    class FaultyReplica(Replica):
        @torch.no_grad()
        def sync(self, version: int) -> None:
            if version and state.bug("stale"):
                self.version = version
                return
            super().sync(version)
            for name, weight in self.policy.model.named_parameters():
                if (levels := bugs.get("sampler-levels")) and weight.ndim > 1:
                    step = weight.abs().max() / levels
                    weight.copy_((weight / step).round() * step)
                if state.bug("corrupt") and name.endswith("proj.weight"):
                    weight.copy_(weight.flip(0))

    if bugs.keys() & {"stale", "corrupt", "sampler-levels"}:
        sample_from_copy(trainer, FaultyReplica)
    if "tool-tokens" in bugs:
        unmasked_results(trainer)
    sampler: Any = trainer.rollouts.sampler
    if "ignored-stop" in bugs:
        sampler.stop_ids = frozenset()
    sample, next_batch, step, set_reference = (
        sampler.sample,
        trainer.rollouts.next_batch,
        learner.step,
        learner.set_reference,
    )

    def faulty_sample(requests: Sequence[Request], max_tokens: int, temperature: float) -> list[Completion]:
        if state.bug("shared-seed"):
            by_prompt = {tuple(request.prompt): request for request in requests}
            requests = [by_prompt[tuple(request.prompt)] for request in requests]
        completions: list[Completion] = sample(requests, max_tokens, temperature)
        for completion in completions:
            if completion.stopped and state.bug("nan-logprobs"):
                completion.logprobs[-1] = math.nan
        return completions

    def counted_batch(generate: Any, setup: Any, number: int, stream: Any) -> Any:
        state.step = number
        return next_batch(generate, setup, number, stream)

    def faulty_step(lr: float) -> float:
        for gradient in learner.gradients.values():
            gradient *= gradient_scale(state)
        return step(lr * lr_scale(state))

    def faulty_reference() -> None:
        set_reference()
        perturb(list(learner.reference.values()), bugs.get("reference", 0))

    sampler.sample = faulty_sample
    vars(trainer.rollouts).update(next_batch=counted_batch)
    vars(learner).update(step=faulty_step, set_reference=faulty_reference)
