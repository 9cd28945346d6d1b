"""Step 0 of a run comes before any RL: the warm start, the checks that need weights, and the baseline evaluation."""

from time import perf_counter, time

from whyrl.runs.folder import append_line
from whyrl.trainer import loop
from whyrl.trainer.preflight.gates import require_logprob_parity, require_verifier_agreement
from whyrl.trainer.prompt_stream import PromptStream
from whyrl.trainer.rollout_queue import RolloutBatch
from whyrl.trainer.trainer import Trainer
from whyrl.trainer.warm_start import run_warm_start


def before_training(trainer: Trainer) -> None:
    if trainer.recipe.warm_start.data:
        started = perf_counter()
        for step, metrics in run_warm_start(trainer.setup, trainer.learner, trainer.rollouts.sampler):
            timings = {"time/step": perf_counter() - started, "time/clock": round(time(), 3)}
            append_line(trainer.folder.warm_start, {"step": step} | metrics | timings)
            trainer.console.warm_start(step, trainer.recipe.warm_start.steps, metrics["loss"])
            if step < trainer.recipe.warm_start.steps:  # A finished warm start goes on to be saved as step 0.
                trainer.interrupts.raise_if_received()
            started = perf_counter()
    if trainer.recipe.algorithm.kl_coef:
        trainer.learner.set_reference()
    require_logprob_parity(trainer)
    require_verifier_agreement(trainer)
    loop.evaluate_log_and_save(trainer, 0, RolloutBatch([], {}, PromptStream()), {})
