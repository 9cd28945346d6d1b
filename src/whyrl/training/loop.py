"""The loop: sample, score, assign credit, update, sync, observe."""

from time import perf_counter

from whyrl.learner.learner import Learner
from whyrl.learner.schedule import learning_rate
from whyrl.learner.update import assign_credit, update
from whyrl.recipe.schema import Algorithm, Recipe, Train
from whyrl.rollout.episode import Episode
from whyrl.runs.folder import append_line
from whyrl.training.guard.review import Guard
from whyrl.training.job import Job
from whyrl.training.record.metrics import rollout_metrics
from whyrl.training.sampling.fidelity import require_fidelity
from whyrl.training.verifier_trial import measure_verifier
from whyrl.verifier.agreement import verifier_metrics


def run(job: Job) -> None:
    if job.step < 0:
        begin(job)
    else:
        job.catch_up()
    guard = Guard(job)
    while guard.review():  # which may take the job back to an earlier step, under another recipe
        recipe, step = job.setup.recipe, job.step + 1
        if step > recipe.train.steps:
            job.finish()
            return
        episodes, metrics = take_step(job, recipe, step, job.drawn)
        job.observe(step, episodes, metrics)


def take_step(job: Job, recipe: Recipe, step: int, drawn: int) -> tuple[list[Episode], dict[str, float]]:
    started = perf_counter()
    with job.interrupts.allowed():
        rollout = job.pipeline.take(job.sampler, recipe, step, drawn)
    episodes, collected = rollout.episodes, perf_counter()

    job.updating = True
    metrics = job.learner.together(learn, episodes, recipe, step)
    if recipe.algorithm.name == job.setup.recipe.algorithm.name:  # a warm start syncs once, at its end
        job.pipeline.trained(job.sampler, step)

    if recipe.algorithm.name != "sft":
        sampled = rollout_metrics(episodes, needs_reward=recipe.algorithm.name != "distill")
        metrics = sampled | verifier_metrics(episodes) | rollout.logged | metrics
    timings = {"time/step": perf_counter() - started, "time/sample": collected - started}
    return episodes, metrics | timings


def learn(learner: Learner, episodes: list[Episode], recipe: Recipe, step: int) -> dict[str, float]:
    batch = assign_credit(learner, episodes, recipe)
    return update(learner, batch, recipe, step, learning_rate(recipe.train, step))


def begin(job: Job) -> None:
    """Step 0: the warm start, if there is one, and the evaluation that RL will be judged against."""
    recipe = job.setup.recipe
    if recipe.warm_start.data:
        sft = as_sft(recipe)
        for step in range(1, sft.train.steps + 1):
            _, metrics = take_step(job, sft, step, (step - 1) * sft.rollout.prompts)
            append_line(job.folder.warm_start, {"step": step} | metrics)
            job.progress.warm_start(step, sft.train.steps, metrics["loss"])
        job.learner.reset_optimizer()  # SFT's momentum has no business in RL
        job.sampler.sync(0)
    if recipe.algorithm.kl_coef:
        job.learner.set_reference()
    require_fidelity(job)
    measure_verifier(job)
    job.observe(0, [], {})


def as_sft(recipe: Recipe) -> Recipe:
    warm = recipe.warm_start
    train = Train(steps=warm.steps, lr=warm.lr, micro_batch_tokens=recipe.train.micro_batch_tokens)
    rollout = recipe.rollout.model_copy(update={"prompts": warm.batch_size})
    algorithm = Algorithm(name="sft", reduction="token-mean")
    return recipe.model_copy(update={"algorithm": algorithm, "rollout": rollout, "train": train})
