"""A warm start runs some steps of SFT on demonstrations before RL begins."""

from collections.abc import Iterator
from dataclasses import replace

from whyrl.recipe.schema import Recipe
from whyrl.recipe.sections import AlgorithmConfig, TrainConfig
from whyrl.trainer.inference.sampler import Sampler
from whyrl.trainer.learner.learner import Learner
from whyrl.trainer.learner.update import train_step
from whyrl.trainer.loop import generate_and_reward
from whyrl.trainer.prompt_stream import PromptStream
from whyrl.trainer.setup import RunSetup


def run_warm_start(setup: RunSetup, learner: Learner, sampler: Sampler) -> Iterator[tuple[int, dict[str, float]]]:
    """Train, and yield each step with its metrics."""
    sft = replace(setup, recipe=warm_start_recipe(setup.recipe))
    for step in range(1, sft.recipe.train.steps + 1):
        examples = generate_and_reward(sft, sampler, PromptStream((step - 1) * sft.recipe.rollout.prompts))
        yield step, train_step(learner, examples, sft.recipe, step)
    learner.reset_optimizer()  # The momentum of SFT must not carry over into RL.
    sampler.sync(0)


def warm_start_recipe(recipe: Recipe) -> Recipe:
    """Return `[warm_start]` as an SFT recipe of its own."""
    warm = recipe.warm_start
    train = TrainConfig(steps=warm.steps, lr=warm.lr, micro_batch_tokens=recipe.train.micro_batch_tokens)
    rollout = recipe.rollout.model_copy(update={"prompts": warm.batch_size})
    algorithm = AlgorithmConfig(name="sft", reduction="token-mean")
    return recipe.model_copy(update={"algorithm": algorithm, "rollout": rollout, "train": train})
