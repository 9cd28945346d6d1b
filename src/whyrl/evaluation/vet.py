"""`whyrl vet` tests a change to the sampler with three gates. The fields of `VetResult` are its JSON."""

import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Literal

import numpy as np

from whyrl.errors import InputError
from whyrl.evaluation.standalone import benchmark
from whyrl.formatting import counted, interval
from whyrl.recipe.evaluation import eval_recipe
from whyrl.recipe.load import with_changes
from whyrl.recipe.schema import Recipe
from whyrl.runs.folder import RunFolder, read_lines
from whyrl.runs.measurement import Measurement
from whyrl.stats.intervals import t_quantile
from whyrl.trainer import launch
from whyrl.trainer.build import open_learner, open_sampler
from whyrl.trainer.preflight.logprob_parity import Fidelity, measure_fidelity
from whyrl.trainer.result import EvalGain, compute_gain
from whyrl.trainer.setup import build_setup

Status = Literal["passed", "failed", "unresolved", "skipped"]
SAMPLER_KEYS = ("sampler.", "vllm.", "rollout.concurrency", "algorithm.correction")


@dataclass(frozen=True)
class SamplerGate:
    status: Status
    evidence: str = ""


@dataclass(frozen=True)
class Speed:
    """The mean seconds of a whole step, without and with the change."""

    before: float
    after: float
    delta: float
    ci: tuple[float, float]  # at 95%, paired by step


@dataclass(frozen=True)
class VetResult:
    verdict: Literal["adopt", "reject", "unresolved"]
    gates: dict[str, SamplerGate]  # fidelity, speed, heldout
    fidelity: Fidelity
    speed: Speed | None = None
    heldout: EvalGain | None = None  # `before` is without the change


def vet_change(
    baseline: Recipe, candidate: Recipe, out: Path, steps: int, margin: float, progress: Callable[[str], None]
) -> VetResult:
    """Apply the gates. A failed fidelity gate ends the test, since it takes seconds and the others take two runs."""
    check_request(baseline, candidate, out)
    progress("Comparing the sampler with the trainer")
    fidelity = measure_sampler_fidelity(candidate, out)
    fidelity_gate = SamplerGate("passed" if fidelity.passed else "failed", fidelity.describe())
    if not fidelity.passed:
        skipped = SamplerGate("skipped")
        return VetResult("reject", {"fidelity": fidelity_gate, "speed": skipped, "heldout": skipped}, fidelity)

    seconds, scores = [], []
    for name, recipe in (("plain", baseline), ("fast", candidate)):
        progress(
            f"Training for {steps} steps {'with' if recipe is candidate else 'without'} the change, in {out / name}"
        )
        outcome = launch.train(shorten_recipe(recipe, steps), out / name, quiet=True)
        if outcome.interrupted_by:
            raise KeyboardInterrupt
        # The first step warms caches up, and has nothing to overlap with.
        seconds.append([row["time/step"] for row in read_lines(RunFolder(out / name).metrics)[2:]])
        # Score both models with the same unquantised sampler, since the question is what they learnt.
        benchmark(eval_recipe(str(out / name / "model"), None, baseline, {}), out / f"{name}.jsonl")
        scores.append(Measurement.of_records(read_lines(out / f"{name}.jsonl")))
    speed, heldout = compare_step_times(*seconds), compute_gain(scores[0], scores[1])
    gates = {"fidelity": fidelity_gate, "speed": judge_speed(speed), "heldout": judge_heldout(heldout, margin)}
    statuses = {gate.status for gate in gates.values()}
    if "failed" in statuses:
        return VetResult("reject", gates, fidelity, speed, heldout)
    return VetResult("adopt" if statuses == {"passed"} else "unresolved", gates, fidelity, speed, heldout)


def check_request(baseline: Recipe, candidate: Recipe, out: Path) -> None:
    before = baseline.flat()
    changed = [key for key, value in candidate.flat().items() if before[key] != value]
    if not changed:
        raise InputError("--try changes nothing. Name a sampler setting, such as --try sampler.quantization=int8")
    if other := [key for key in changed if not key.startswith(SAMPLER_KEYS)]:
        raise InputError(f"--try {other[0]}: that is not a sampler setting. Use --set to change it in both runs.")
    if baseline.algorithm.is_supervised or not baseline.eval_sets:
        raise InputError("vet needs a recipe that samples, and has a held-out set in `task.eval`.")
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} is not empty. Give --out a new folder.")


def measure_sampler_fidelity(recipe: Recipe, out: Path) -> Fidelity:
    """Measure how far the sampler's log-probs are from the trainer's."""
    setup = replace(build_setup(recipe), teacher=None)  # The teacher has no part in sampling.
    out.mkdir(parents=True, exist_ok=True)
    with ExitStack() as resources:
        scratch = Path(resources.enter_context(tempfile.TemporaryDirectory(dir=out)))
        learner = open_learner(setup, RunFolder(scratch), resources)
        sampler = resources.enter_context(open_sampler(setup, learner, scratch))
        return measure_fidelity(setup, learner.policy, sampler)


def shorten_recipe(recipe: Recipe, steps: int) -> Recipe:
    """Return the recipe for a run of `steps` steps, with no guard, evaluation or external logging."""
    quiet = {"guard.mode": "off", "eval.every": 0, "train.log_to": [], "train.keep_checkpoints": 1}
    warmup = min(steps, recipe.train.warmup_steps)
    length = {"train.steps": steps, "train.epochs": 0.0, "train.checkpoint_every": steps, "train.warmup_steps": warmup}
    return with_changes(recipe, quiet | length | {"task.eval": {}})


def compare_step_times(baseline: list[float], candidate: list[float]) -> Speed:
    changes = np.subtract(candidate, baseline)
    delta, half = fmean(changes), t_quantile(len(changes) - 1) * float(changes.var(ddof=1) / len(changes)) ** 0.5
    return Speed(fmean(baseline), fmean(candidate), delta, (delta - half, delta + half))


def judge_speed(speed: Speed) -> SamplerGate:
    low, high = speed.ci
    evidence = f"{speed.before:.3g} s per step without it, {speed.after:.3g} with it: {interval(low, high, '+.2g')} s"
    return SamplerGate(_status(high < 0, low >= 0), evidence)


def judge_heldout(change: EvalGain | None, margin: float) -> SamplerGate:
    """Pass if a loss of `margin` is ruled out. Finding no difference is not enough, since a small set finds none."""
    if change is None:
        return SamplerGate("unresolved", "no item was scored in both runs")
    low, high = change.ci
    return SamplerGate(
        _status(low > -margin, high < 0),
        f"{change.before:.3f} without it and {change.after:.3f} with it, on {counted(change.n, 'item')}: a change of "
        f"{interval(low, high, '+.3f')}, where {-margin:+g} must be ruled out",
    )


def _status(passed: bool, failed: bool) -> Status:
    return "passed" if passed else "failed" if failed else "unresolved"
