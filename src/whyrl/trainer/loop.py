"""The loop: sample, score, assign credit, update, sync, observe."""

from time import perf_counter

from whyrl.recipe.schema import Recipe
from whyrl.trainer.export import finish
from whyrl.trainer.guard.review import Guard
from whyrl.trainer.job import Job
from whyrl.trainer.learner.learner import Learner
from whyrl.trainer.learner.optimizer import learning_rate
from whyrl.trainer.learner.update import build_batch, compute_advantages, update_policy
from whyrl.trainer.rollout.episode import Episode


def run(job: Job) -> None:
    """From the job's last whole step to the recipe's last, unless the guard halts it."""
    guard = Guard(job)
    while guard.review():  # which may take the job back to an earlier step, under another recipe
        recipe, step = job.setup.recipe, job.step + 1
        if step > recipe.train.steps:
            finish(job, halted=False)
            return
        started = perf_counter()

        with job.interrupts.allowed():
            rollout = job.pipeline.take(job.sampler, step, job.drawn)  # sample and score
        sampled = perf_counter()

        job.updating = True
        metrics = job.learner.run_on_all_ranks(learn, rollout.episodes, recipe, step)
        job.pipeline.sync(job.sampler, step)

        timings = {"time/step": perf_counter() - started, "time/sample": sampled - started}
        job.observe(step, rollout.episodes, rollout.metrics | metrics | timings)  # evaluate, log and save
    finish(job, halted=True)


def learn(learner: Learner, episodes: list[Episode], recipe: Recipe, step: int) -> dict[str, float]:
    """On every rank, if the learner is sharded."""
    batch = build_batch(learner, episodes, recipe)
    compute_advantages(batch, recipe)
    return update_policy(learner, batch, recipe, step, learning_rate(recipe.train, step))
