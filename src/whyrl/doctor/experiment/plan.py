"""A plan says what failure must repeat, where the arms fork, when they are evaluated, and what they may cost."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from whyrl.doctor.diagnose import diagnose_run
from whyrl.doctor.diagnosis import Diagnosis
from whyrl.doctor.experiment.candidates import FAR_OUT, UNUSUAL, Candidate
from whyrl.doctor.experiment.scores import HeldOutScore, has_fallen
from whyrl.doctor.verdict import reason_to_stop
from whyrl.formatting import number
from whyrl.runs import Run

# A run that is `slow` learns, but the doctor or a check finds fault with it.
FailureKind = Literal["collapse", "stall", "slow", "none"]

MIN_STEPS, MAX_STALL_STEPS = 20, 100  # The arms of a stalled run take half of its steps, within these limits.
MAX_PAIRS = 3
LEAST_GAIN = 0.03  # A run that gains less than this on the held-out set has stalled, however sure that gain is.
WAVE, WAVE_SPREAD = 3, 8  # This many arms start together, unless one is this many times less likely than the first.
MAX_LATE_LOOKS = 2  # An arm that is promising at the horizon is evaluated this many times more.


@dataclass(frozen=True)
class Failure:
    kind: FailureKind
    evidence: str
    fork_step: int = 0
    shown_at: int = 0  # the step by which a collapse was plain
    gain: float = 0.0  # the most that a stalled run gained on the held-out set
    is_lasting: bool = False  # The run ended broken and no better than at the fork.
    objection: str = ""  # This says what is wrong with a run although its held-out score has risen.


@dataclass(frozen=True)
class Plan:
    failure: Failure
    candidates: list[Candidate]
    looks: list[int]  # the steps at which arms are evaluated
    horizon: int  # No arm can win at an earlier look.
    budget: int  # training steps, over all arms and seeds
    seeds: int
    comparisons: int  # the arms times the looks at which one could win

    @property
    def least_cost(self) -> int:
        """Return the steps that the control and one other arm take to the horizon."""
        return 2 * self.seeds * (self.horizon - self.failure.fork_step)


def find_failure(
    run: Run,
    diagnosis: Diagnosis,
    curve: Mapping[int, HeldOutScore],
    forkable: Collection[int],
    is_suspect: bool,
    measure: str = "held-out score",
) -> Failure:
    """Say how the run failed, from the doctor's verdict and the held-out `curve`, which has two steps or more.

    `is_suspect` means that a check has found a fault in the reward or the data.
    """
    first, last = min(curve), max(curve)
    peak = max(curve, key=lambda step: curve[step].mean)
    gain = curve[last].minus(curve[first])
    path = " and ".join(f"{number(curve[step].mean)} at step {step}" for step in sorted({first, last}))
    stop = reason_to_stop(diagnosis)
    is_broken = stop is not None and stop.id != "crash"

    if has_fallen(curve) or (is_broken and diagnosis.last_good_step is not None):
        good = diagnosis.last_good_step if is_broken and diagnosis.last_good_step is not None else peak
        fork = max((step for step in forkable if step <= good and not _is_below_earlier(curve, step)), default=0)
        since_fork = curve[last].minus(curve[max((step for step in curve if step <= fork), default=first)])
        # The training reward can collapse, as when a penalty begins, while the model goes on learning.
        if has_fallen(curve) or since_fork.low <= 0:
            lower = (step for step in sorted(curve) if step > peak and curve[step].minus(curve[peak]).high < 0)
            shown_at = (_first_stop(run, fork) if is_broken else None) or next(lower, last)
            best = f", after {number(curve[peak].mean)} at step {peak}" if first < peak < last else ""
            evidence = f"The {measure} was {path}{best}."
            return Failure("collapse", evidence, fork, shown_at, is_lasting=since_fork.low <= 0)

    evidence = f"The {measure} was {path}."
    # The doctor has seen every step of a healthy run, so a weak hint of a held-out gain confirms its verdict.
    learned = gain.delta >= LEAST_GAIN and (gain.low > 0 or (diagnosis.verdict == "healthy" and gain.z >= 1))
    rise = curve[peak].minus(curve[first], len(curve))
    if not learned and peak in forkable and rise.low > 0 and rise.delta >= LEAST_GAIN:
        # It learned at first, so arms from step 0 would all do the same until then.
        return Failure("stall", f"The {measure} was {path}, after {number(curve[peak].mean)} at step {peak}.", peak)
    if not learned:
        return Failure("stall", evidence, gain=rise.delta, is_lasting=is_broken)
    objection = "A check found a fault in the reward or the data." if is_suspect else ""
    objection = diagnosis.summary if is_broken or diagnosis.verdict == "stalled" else objection
    return Failure("slow" if is_suspect or diagnosis.verdict != "healthy" else "none", evidence, objection=objection)


def _is_below_earlier(curve: Mapping[int, HeldOutScore], step: int) -> bool:
    return step in curve and any(curve[step].minus(curve[each]).high < 0 for each in curve if each < step)


def _first_stop(run: Run, after: int) -> int | None:
    """Return about the first step at which the doctor would have said to stop."""
    last = run.last_step or 0
    steps = [*range(after + 1, last, max(1, (last - after) // 20)), last]
    return next((step for step in steps if reason_to_stop(diagnose_run(run.until(step)))), None)


def default_budget(run: Run, planned_steps: int) -> int:
    """Return twice the steps of the run. One that was stopped very early counts as a little longer."""
    return 2 * max(run.last_step or 0, min(planned_steps, 2 * MIN_STEPS))


def make_plan(
    failure: Failure, candidates: Sequence[Candidate], trained: int, planned: int, budget: int, seeds: int = 1
) -> Plan:
    """Plan the looks for a run that took `trained` of its `planned` steps. No arm goes past the planned ones."""
    fork = failure.fork_step
    if failure.kind in ("slow", "none"):  # A run that learns is not to be convicted by a search for better settings.
        suspects = [each for each in candidates if each.prior >= (FAR_OUT if each.pace else UNUSUAL)]
        candidates = [each for each in candidates if each.is_requested or (failure.kind == "slow" and each in suspects)]
        failure = failure if candidates else replace(failure, kind="none")
        length = max(1, min(trained, budget // (seeds * (1 + len(candidates)))))
    elif failure.kind == "collapse":
        past_failure = failure.shown_at + max(3, (failure.shown_at - fork) // 4) - fork
        length = max(past_failure, min(MIN_STEPS, budget // (4 * seeds)))
    else:
        length = min(max(trained // 2, MIN_STEPS), MAX_STALL_STEPS, max(1, budget // (3 * seeds)))
    length = min(length, planned - fork)
    early = [math.ceil(length * third / 3) for third in (1, 2) if length >= 9]
    late = [length + math.ceil(length * half / 2) for half in range(1, MAX_LATE_LOOKS + 1)]
    looks = sorted({min(planned, fork + steps) for steps in (*early, length, *late)})
    plan = Plan(failure, list(candidates), looks, fork + length, budget, seeds, 1)
    return with_comparisons(plan)


def first_wave(candidates: Sequence[Candidate]) -> list[Candidate]:
    """Return the candidates that start together: all that the user asked for, and the likeliest others."""
    asked = [each for each in candidates if each.is_requested]
    others = sorted((each for each in candidates if not each.is_requested), key=lambda each: -each.prior)
    highest = max((each.prior for each in candidates), default=0.0)
    return [*asked, *(each for each in others[: max(1, WAVE - len(asked))] if WAVE_SPREAD * each.prior >= highest)]


def with_comparisons(plan: Plan) -> Plan:
    """Count every arm that the budget could start, since the ones that go on are chosen by their scores."""
    singles, first_cost = len(plan.candidates), plan.seeds * (plan.looks[0] - plan.failure.fork_step)
    arms = min(singles + min(MAX_PAIRS, math.comb(singles, 2)), plan.budget // first_cost - 1)
    return replace(plan, comparisons=max(1, arms) * sum(step >= plan.horizon for step in plan.looks))
