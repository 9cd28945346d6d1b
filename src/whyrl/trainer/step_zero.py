"""Step 0: the warm start, the gates for a sampler and a verifier, and the evaluation that RL is judged against."""

from time import perf_counter, time

from whyrl.recipe.schema import AlgorithmConfig, Recipe, TrainConfig
from whyrl.runs.folder import append_line
from whyrl.trainer.generate import collect
from whyrl.trainer.job import Job
from whyrl.trainer.loop import learn
from whyrl.trainer.preflight.gates import measure_verifier, require_fidelity


def begin(job: Job) -> None:
    recipe = job.setup.recipe
    if recipe.warm_start.data:
        warm_start(job, as_sft(recipe))
    if recipe.algorithm.kl_coef:
        job.learner.set_reference()
    require_fidelity(job)
    measure_verifier(job)
    job.observe(0, [], {})


def warm_start(job: Job, sft: Recipe) -> None:
    for step in range(1, sft.train.steps + 1):
        started = perf_counter()
        with job.interrupts.allowed():
            examples = collect(job.setup, sft, job.sampler, (step - 1) * sft.rollout.prompts)
        metrics = job.learner.run_on_all_ranks(learn, examples, sft, step)
        timings = {"time/step": perf_counter() - started, "time/clock": round(time(), 3)}
        append_line(job.folder.warm_start, {"step": step} | metrics | timings)
        job.progress.warm_start(step, sft.train.steps, metrics["loss"])
    job.learner.reset_optimizer()  # SFT's momentum has no business in RL
    job.sampler.sync(0)


def as_sft(recipe: Recipe) -> Recipe:
    """`[warm_start]` as a recipe of its own."""
    warm = recipe.warm_start
    train = TrainConfig(steps=warm.steps, lr=warm.lr, micro_batch_tokens=recipe.train.micro_batch_tokens)
    rollout = recipe.rollout.model_copy(update={"prompts": warm.batch_size})
    algorithm = AlgorithmConfig(name="sft", reduction="token-mean")
    return recipe.model_copy(update={"algorithm": algorithm, "rollout": rollout, "train": train})
