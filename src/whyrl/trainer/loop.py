"""The training loop. `run` is the outline of a step, and the two functions after it are its parts."""

from dataclasses import replace
from time import perf_counter

from whyrl.trainer.evaluate import is_eval_step
from whyrl.trainer.export import export_model
from whyrl.trainer.generate import (
    add_overlong_penalty,
    compute_rewards,
    generate_episodes,
    has_reward_variance,
)
from whyrl.trainer.inference.sampler import Sampler
from whyrl.trainer.learner.update import train_step
from whyrl.trainer.metrics import cost_metrics
from whyrl.trainer.prompt_stream import PromptStream
from whyrl.trainer.rollback import roll_back
from whyrl.trainer.rollout.episode import Episode, by_group
from whyrl.trainer.rollout_queue import RolloutBatch
from whyrl.trainer.setup import RunSetup
from whyrl.trainer.trainer import Trainer
from whyrl.trainer.verifier.judge import verify


def run(trainer: Trainer, pause_at: int | None = None) -> None:
    """Train to the recipe's last step, unless the guard stops the run first. An ablation's arm pauses on the way."""
    state, guard, rollouts, checkpoints = trainer.state, trainer.guard, trainer.rollouts, trainer.checkpoints
    stopped = False
    while True:
        # The guard diagnoses the log so far. Checkpoints are pruned only after it has said which ones it needs.
        if guard.is_due(trainer.recipe, state.step):
            intervention = guard.review(trainer.setup, state.step)
            if intervention and intervention.action == "stop":
                checkpoints.save(trainer.recipe, state)
                guard.record(intervention)
                stopped = True
                break
            if intervention and intervention.action == "rollback":
                roll_back(trainer, intervention)  # This rewinds `state` and changes a setting of `trainer.recipe`.
            checkpoints.prune(trainer.recipe, keep=guard.needed_checkpoints)
        if state.step == pause_at:
            return
        if state.step >= trainer.recipe.train.steps:
            break
        step, started = state.step + 1, perf_counter()

        # Generate completions and compute their rewards. With `sampler.max_staleness`, this runs ahead of training.
        with trainer.interrupts.allowed():
            rollout = rollouts.next_batch(generate_and_reward, trainer.setup, step, state.stream)
        sampled = perf_counter()

        # Compute advantages, update the policy, and sync weights. The default sampler shares them, so it copies none.
        state.is_updating = True
        metrics = train_step(trainer.learner, rollout.episodes, trainer.recipe, step)
        updated = perf_counter()
        rollouts.sync_weights(step)

        cost = cost_metrics(rollout.episodes, trainer.learner.device, started, sampled, updated, perf_counter())
        evaluate_log_and_save(trainer, step, rollout, rollout.metrics | metrics | cost)

    export_model(trainer, stopped)
    state.is_finished = True
    checkpoints.prune(trainer.recipe, keep=guard.needed_checkpoints, finished=True)


def generate_and_reward(setup: RunSetup, sampler: Sampler, stream: PromptStream) -> list[Episode]:
    """Return one step's scored episodes, and move `stream` on. A group's id is the position of its prompt in it."""
    recipe = setup.recipe
    algorithm, rollout = recipe.algorithm, recipe.rollout
    if algorithm.is_supervised:
        examples = stream.take_examples(setup, rollout.prompts)
        return [replace(example, group=group) for group, example in examples.items()]

    sampled: list[Episode] = []
    groups_needed = rollout.prompts
    # Dynamic sampling drops zero-variance groups, and samples further prompts until the batch is full.
    for _ in range(algorithm.sampling_rounds if algorithm.sampling == "dynamic" else 1):
        problems = stream.take(setup, rollout.prompts)
        episodes = generate_episodes(setup, sampler, problems, rollout.group_size, rollout.temperature, "train")
        compute_rewards(setup, episodes, auxiliary=True)
        if setup.verifier:
            verify(setup.verifier, episodes)
        if algorithm.overlong_buffer:
            add_overlong_penalty(episodes, recipe)
        stream.record(episodes)
        sampled += episodes
        for group in by_group(episodes):
            keep = groups_needed > 0 and (algorithm.sampling == "plain" or has_reward_variance(group))
            groups_needed -= keep
            for episode in group:
                episode.kept = keep
        if not groups_needed:
            break
    return sampled


def evaluate_log_and_save(trainer: Trainer, step: int, rollout: RolloutBatch, metrics: dict[str, float]) -> None:
    """Complete a step. The checkpoint comes last, so that it is never ahead of the logs."""
    setup, recipe = trainer.setup, trainer.recipe
    metrics = metrics | trainer.evaluator.measure_drift(setup, step)
    try:
        if is_eval_step(recipe, step):
            with trainer.interrupts.allowed():
                metrics |= trainer.evaluator.run(setup, step)
    finally:  # The step counts even if its evaluation is interrupted. A resume then runs the evaluation.
        trainer.logger.write(recipe, step, rollout.episodes, metrics)
        trainer.state.advance(step, rollout.stream)
        trainer.logger.report(step, rollout.episodes, metrics)
    trainer.checkpoints.maybe_save(recipe, trainer.state)
