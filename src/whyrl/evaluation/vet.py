"""`whyrl vet`: three gates for a change to the sampler. The fields of `Vetting` are its JSON."""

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
    """A whole step's mean seconds, without and with the change."""

    before: float
    after: float
    delta: float
    ci: tuple[float, float]  # at 95%, paired by step


@dataclass(frozen=True)
class Vetting:
    verdict: Literal["adopt", "reject", "unresolved"]
    gates: dict[str, SamplerGate]  # fidelity, speed, heldout
    fidelity: Fidelity
    speed: Speed | None = None
    heldout: EvalGain | None = None  # `before` is without the change


def vet(plain: Recipe, fast: Recipe, out: Path, steps: int, margin: float, tell: Callable[[str], None]) -> Vetting:
    """Stops at a failed first gate: it takes seconds, and the others take two runs."""
    check_request(plain, fast, out)
    tell("Comparing the sampler with the trainer")
    fidelity = first_gate(fast, out)
    first = SamplerGate("passed" if fidelity.passed else "failed", fidelity.describe())
    if not fidelity.passed:
        return Vetting(
            "reject", {"fidelity": first, "speed": SamplerGate("skipped"), "heldout": SamplerGate("skipped")}, fidelity
        )

    seconds, scores = [], []
    for name, recipe in (("plain", plain), ("fast", fast)):
        tell(f"Training for {steps} steps {'with' if recipe is fast else 'without'} the change, in {out / name}")
        outcome = launch.train(short_run(recipe, steps), out / name, quiet=True)
        if outcome.interrupted_by:
            raise KeyboardInterrupt
        # The first step warms caches up, and has nothing to overlap with.
        seconds.append([row["time/step"] for row in read_lines(RunFolder(out / name).metrics)[2:]])
        # Both by the same unquantised sampler: the question is what was learnt.
        benchmark(eval_recipe(str(out / name / "model"), None, plain, {}), out / f"{name}.jsonl")
        scores.append(Measurement.of_records(read_lines(out / f"{name}.jsonl")))
    speed, heldout = time_change(*seconds), compute_gain(scores[0], scores[1])
    gates = {"fidelity": first, "speed": speed_gate(speed), "heldout": heldout_gate(heldout, margin)}
    found = {gate.status for gate in gates.values()}
    if "failed" in found:
        return Vetting("reject", gates, fidelity, speed, heldout)
    return Vetting("adopt" if found == {"passed"} else "unresolved", gates, fidelity, speed, heldout)


def check_request(plain: Recipe, fast: Recipe, out: Path) -> None:
    before = plain.flat()
    changed = [key for key, value in fast.flat().items() if before[key] != value]
    if not changed:
        raise InputError(
            "--try changes nothing. Name a setting of the sampler, such as --try sampler.quantization=int8"
        )
    if other := [key for key in changed if not key.startswith(SAMPLER_KEYS)]:
        raise InputError(f"--try {other[0]}: that is no setting of the sampler's. Use --set to change it in both runs.")
    if plain.algorithm.is_supervised or not plain.eval_sets:
        raise InputError("vet needs a recipe that samples, and has a held-out set in `task.eval`.")
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} is not empty. Give --out a new folder.")


def first_gate(recipe: Recipe, out: Path) -> Fidelity:
    setup = replace(build_setup(recipe), teacher=None)  # The teacher has no part in sampling.
    out.mkdir(parents=True, exist_ok=True)
    with ExitStack() as resources:
        scratch = Path(resources.enter_context(tempfile.TemporaryDirectory(dir=out)))
        learner = open_learner(setup, RunFolder(scratch), resources)
        sampler = resources.enter_context(open_sampler(setup, learner, scratch))
        return measure_fidelity(setup, learner.policy, sampler)


def short_run(recipe: Recipe, steps: int) -> Recipe:
    quiet = {"guard.mode": "off", "eval.every": 0, "train.log_to": [], "train.keep_checkpoints": 1}
    length = {
        "train.steps": steps,
        "train.checkpoint_every": steps,
        "train.warmup_steps": min(steps, recipe.train.warmup_steps),
    }
    return with_changes(recipe, quiet | length | {"task.eval": {}})


def time_change(plain: list[float], fast: list[float]) -> Speed:
    changes = np.subtract(fast, plain)
    delta, half = fmean(changes), t_quantile(len(changes) - 1) * float(changes.var(ddof=1) / len(changes)) ** 0.5
    return Speed(fmean(plain), fmean(fast), delta, (delta - half, delta + half))


def speed_gate(speed: Speed) -> SamplerGate:
    low, high = speed.ci
    return SamplerGate(
        status(high < 0, low >= 0),
        f"{speed.before:.3g} s a step without it and {speed.after:.3g} with it: {low:+.2g} to {high:+.2g} s",
    )


def heldout_gate(change: EvalGain | None, margin: float) -> SamplerGate:
    """It holds if a loss of `margin` is ruled out. Showing no difference is not enough: a small set shows none."""
    if change is None:
        return SamplerGate("unresolved", "no item was scored in both runs")
    low, high = change.ci
    return SamplerGate(
        status(low > -margin, high < 0),
        f"{change.before:.3f} without it and {change.after:.3f} with it, on {change.n} items: a change of "
        f"{low:+.3f} to {high:+.3f}, where {-margin:+g} must be ruled out",
    )


def status(passed: bool, failed: bool) -> Status:
    return "passed" if passed else "failed" if failed else "unresolved"
