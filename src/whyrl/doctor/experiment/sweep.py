"""A sweep trains every arm from the start. Only a budget that cannot cover them all makes it drop the worst early."""

import math
from collections.abc import Sequence

from whyrl.doctor.experiment.arms import CONTROL, Arms
from whyrl.doctor.experiment.candidates import Candidate
from whyrl.doctor.experiment.plan import Failure, Plan
from whyrl.doctor.experiment.scores import has_fallen
from whyrl.doctor.experiment.search import Outcome
from whyrl.errors import InputError


def plan_sweep(candidates: Sequence[Candidate], steps: int, budget: int | None, seeds: int) -> Plan:
    arms, quarter = len(candidates) + 1, math.ceil(steps / 4)
    full, least = arms * seeds * steps, seeds * (2 * steps + (arms - 2) * quarter)
    if budget is not None and budget < least:
        raise InputError(f"--budget {budget}: this sweep needs {least} steps at least, and {full} to finish every arm.")
    looks = [steps] if budget is None or budget >= full else sorted({quarter, math.ceil(steps / 2), steps})
    failure = Failure("none", "The control is the recipe as it stands.")
    return Plan(failure, list(candidates), looks, steps, min(budget or full, full), seeds, len(candidates))


def run_sweep(plan: Plan, arms: Arms) -> Outcome:
    control, *alive = (arms.new(candidate, 0) for candidate in (CONTROL, *plan.candidates))
    control.status = "control"
    for step in plan.looks:
        if step > plan.looks[0]:
            alive.sort(key=lambda arm: -arm.score.mean)
            while not arms.can_afford(([control, *alive], step), ([control, *alive[:1]], plan.horizon)):
                arms.end(alive.pop(), "dropped")
        arms.train([control, *alive], step)
        for arm in [arm for arm in alive if arm.error]:
            alive.remove(arm)
            arms.end(arm, "failed")
    for arm in alive:
        is_better = min(arm.lead(control, plan.comparisons).low, arm.gain(plan.comparisons).low) > 0
        arm.status = "works" if is_better else "collapsed" if has_fallen(arm.scores) else "no-gain"
    if winners := sorted((arm for arm in alive if arm.status == "works"), key=lambda arm: -arm.score.mean):
        return Outcome("proved", "", winners)
    leader = " It scored highest." * all(arm.score.mean <= control.score.mean for arm in alive)
    return Outcome("unresolved", f"No change both learned and beat the recipe as it stands, beyond noise.{leader}")
