"""The search repeats the failure in a control arm, and then races candidates until one is proved or the budget ends.

It decides by stored scores alone. So after a kill it runs again from the top, and retraces its steps at no cost.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations
from typing import Literal

from whyrl.doctor.experiment.arms import CONTROL, Arm, Arms, ArmStatus
from whyrl.doctor.experiment.candidates import FAR_OUT, SUSPECTED, UNUSUAL, Candidate
from whyrl.doctor.experiment.plan import MAX_PAIRS, Plan, first_wave
from whyrl.doctor.experiment.scores import has_fallen

Verdict = Literal["proved", "unresolved", "did-not-reproduce"]

LEAST_PAIR = 0.01  # A pair's prior is the product of its parts', and one below this is not tried.
HINT = 1.0  # A difference of this many standard errors keeps an arm in the race.
PROMISE = 1.5  # A gain of this many keeps it there past the horizon, or ahead of a pair.
PRIOR_WEIGHT = 3  # When the budget forces a choice, a prior of 1 counts as this many standard errors.


@dataclass(frozen=True)
class Outcome:
    verdict: Verdict
    reason: str  # why nothing was proved, as a sentence
    winners: list[Arm] = field(default_factory=list)  # the one that names the cause comes first


@dataclass
class Search:
    plan: Plan
    arms: Arms
    can_restart: bool = True  # An arm can also be trained from step 0.
    control: Arm = field(init=False)
    failed_at: int | None = field(default=None, init=False)  # the look at which the control repeated the failure

    def run(self) -> Outcome:
        plan = self.plan
        if plan.least_cost > plan.budget and (plan.candidates or plan.failure.kind != "none"):
            return Outcome("unresolved", f"The control and one other arm need a budget of {plan.least_cost} steps.")
        self.control = self.arms.new(CONTROL, plan.failure.fork_step)
        self.control.status = "control"
        if plan.failure.kind != "none" and not self.repeat_failure():
            return self.explain_no_failure()
        while (wave := self.next_wave()) and not self.is_settled():
            if not self.race(wave):
                break
        return self.conclude()

    def repeat_failure(self) -> bool:
        """Train the control until it fails as the run did. Return whether it has."""
        for step in self.plan.looks:
            if not self.arms.can_afford(([self.control], step)):
                break
            self.train([], step)
            if self.control_has_failed(step):
                self.failed_at = step
                break
            if self.control_recovered():
                break
        return self.failed_at is not None

    def control_has_failed(self, step: int) -> bool:
        """Only a fall in the held-out score shows the failure before the horizon."""
        control, failure = self.control, self.plan.failure
        if step < self.plan.horizon:
            return has_fallen(control.scores) and (failure.kind == "collapse" or failure.is_lasting)
        if failure.kind == "collapse":
            return has_fallen(control.scores) or (control.looks[-1].is_broken and control.gain().low <= 0)
        return not self.control_recovered()

    def control_recovered(self) -> bool:
        """Return whether the control of a run that did not collapse has learned more than the run ever did."""
        failure = self.plan.failure
        if failure.kind != "stall" or self.control.step < self.plan.horizon:
            return False
        return self.control.gain(self.plan.comparisons).low > failure.gain

    def train(self, arms: Sequence[Arm], until: int) -> None:
        self.arms.train([*self.controls, *arms], until)

    @property
    def controls(self) -> list[Arm]:
        """Return the control, unless it has repeated a failure from which the run never recovered."""
        has_failed_for_good = self.failed_at is not None and self.plan.failure.is_lasting
        return [] if has_failed_for_good and self.control.gain().z < HINT else [self.control]

    @property
    def horizon(self) -> int:
        return max(self.plan.horizon, self.failed_at or 0)

    def next_wave(self) -> list[Candidate]:
        """Return the likeliest changes that have not been tried. Once two have failed alone, their pair is one."""
        tried = [arm.candidate.changes for arm in self.arms.started]
        waiting = [each for each in (*self.plan.candidates, *self.pairs()) if each.changes not in tried]
        if self.winners():  # They only change the pace, so any other likely explanation must be ruled out.
            waiting = [each for each in waiting if not each.pace and each.prior >= SUSPECTED]
        return first_wave(waiting)

    def pairs(self) -> list[Candidate]:
        """Return the best pairs of the changes that have been tried alone, unless one of those has worked."""
        arms = [arm for arm in self.arms.started if arm.candidate in self.plan.candidates and not arm.error]
        # A change of pace could carry a pair by itself, so it joins one only if it is a suspect.
        arms = [arm for arm in arms if len(arm.scores) > 1 and self.is_credible(arm.candidate, UNUSUAL)]
        helped = [arm for arm in arms if arm.candidate.is_requested or arm.lead(self.control).z >= 2 * HINT]
        promise = {arm.name: max(arm.candidate.prior, UNUSUAL * (arm in helped)) for arm in arms}
        found = []
        for first, second in combinations(sorted(arms, key=lambda arm: -promise[arm.name]), 2):
            one, other, prior = first.candidate, second.candidate, promise[first.name] * promise[second.name]
            changes, why = one.changes | other.changes, f"neither {first.name} nor {second.name} worked alone"
            is_distinct = one.changes.keys().isdisjoint(other.changes) and not (one.pace and other.pace)
            if prior >= LEAST_PAIR and is_distinct and self.arms.runner.accepts(changes):
                found.append(Candidate(changes, one.cause or other.cause, prior, why, parts=(one, other)))
        return [] if self.winners() else sorted(found, key=lambda each: -each.prior)[:MAX_PAIRS]

    def race(self, wave: list[Candidate]) -> bool:
        """Train a wave look by look, dropping the arms that lose. Return whether the budget let any of them start."""
        fork, first_look = self.plan.failure.fork_step, self.plan.looks[0]
        affordable = self.affordable([Arm(str(n), each, fork) for n, each in enumerate(wave)], first_look)
        alive = [self.arms.new(arm.candidate, fork) for arm in affordable]
        for step in self.plan.looks:
            if step > first_look:
                alive = self.keep_within_budget(alive, step)
            if not alive:
                break
            self.train(alive, step)
            for arm in list(alive):
                if status := self.judge(arm):
                    alive.remove(arm)
                    self.end(arm, status)
            if self.is_settled():
                break
        for arm in alive:
            self.end(arm, "dropped")
        if not self.winners():
            self.restart_best_held_arm()
        return bool(affordable)

    def keep_within_budget(self, alive: list[Arm], step: int) -> list[Arm]:
        """Drop the worst arms that the budget cannot take to `step`. One that shows nothing yields to a likely pair."""
        ranked = sorted(alive, key=lambda arm: -(arm.gain().z + PRIOR_WEIGHT * arm.candidate.prior))
        tried = [arm.candidate.changes for arm in self.arms.started]
        likely = [each for each in self.pairs() if each.prior >= UNUSUAL**2 and each.changes not in tried]
        pair = [Arm("", each, self.plan.failure.fork_step) for each in likely[:1]]
        if pair and not self.arms.can_afford(([*self.controls, *ranked], step), (pair, self.horizon)):
            ranked = [arm for arm in ranked if self.margin(arm) >= PROMISE or self.is_holding(arm)]
        kept = self.affordable(ranked, step)
        for arm in alive:
            if arm not in kept:
                self.end(arm, "dropped")
        return kept

    def margin(self, arm: Arm) -> float:
        """Return, in standard errors, the smaller of the arm's gain and its lead over the control."""
        return min(arm.gain().z, arm.lead(self.control).z)

    def is_holding(self, arm: Arm) -> bool:
        return self.plan.failure.kind == "collapse" and arm.gain().z > -HINT

    def affordable(self, ranked: list[Arm], step: int) -> list[Arm]:
        """Return as many of the first arms as can reach `step` and leave enough for the best to reach the horizon."""
        for count in range(len(ranked), 0, -1):
            now, later = [*self.controls, *ranked[:count]], [*self.controls, ranked[0]]
            if self.arms.can_afford((now, step), (later, self.horizon)):
                return ranked[:count]
        return []

    def judge(self, arm: Arm) -> ArmStatus | None:
        """Return how the arm ends, or None if it stays in the race."""
        if arm.error:
            return "failed"
        if has_fallen(arm.scores):
            return "collapsed"
        gain, lead = arm.gain(), arm.lead(self.control)
        if arm.step >= self.horizon:
            # A longer limit raises the score without any learning, so the gains must differ as well as the scores.
            if self.learns(arm) and self.beats_control(arm) and gain.delta > self.control.gain().delta:
                return "works"
            return None if gain.z >= PROMISE and lead.z >= HINT else "no-gain"
        if self.plan.failure.kind == "collapse" and arm.step < (self.failed_at or 0):
            return None  # The control has not failed yet either.
        if self.plan.failure.kind in ("slow", "none"):
            return None  # The fault may begin late, and the budget covers every arm.
        needed = HINT
        if arm.candidate.prior >= UNUSUAL or arm.candidate.is_requested:  # A likely fix may start slowly.
            needed = -HINT if len(arm.looks) == 1 else HINT / 2
        shown = lead.z if self.plan.failure.kind == "collapse" else self.margin(arm)
        return "no-gain" if shown < needed else None

    def learns(self, arm: Arm) -> bool:
        return arm.gain(self.plan.comparisons).low > 0

    def beats_control(self, arm: Arm) -> bool:
        return arm.lead(self.control, self.plan.comparisons).low > 0

    def end(self, arm: Arm, status: ArmStatus) -> None:
        is_unproved = status in ("no-gain", "dropped") and arm.step >= self.horizon
        if is_unproved and self.is_holding(arm) and self.beats_control(arm):
            status = "held"
        arm.status = status
        if status not in ("works", "held"):
            self.arms.runner.discard(arm)

    def restart_best_held_arm(self) -> None:
        """See whether a change that escaped the collapse learns from step 0. The fork may have had no room left."""
        fork = self.plan.failure.fork_step
        restarted = [arm.candidate.changes for arm in self.arms.started if not arm.fork_step]
        held = [arm for arm in self.arms.started if arm.status == "held" and arm.candidate.changes not in restarted]
        if not (fork and self.can_restart and held):
            return
        best = max(held, key=lambda arm: (self.is_credible(arm.candidate), arm.candidate.prior))
        # The run itself learned at first, so slower training must pass the collapse unless the setting is far out.
        is_doubtful = best.candidate.pace and best.candidate.prior < FAR_OUT
        looks = [step if is_doubtful else step - fork for step in self.plan.looks if step >= self.horizon]
        if not self.arms.can_afford(([Arm("", best.candidate, 0)], looks[0])):
            return
        arm = self.arms.new(replace(best.candidate, why=f"{best.name} held, so it is trained from step 0"), 0)
        for step in looks:
            if not self.arms.can_afford(([arm], step)):
                break
            self.arms.train([arm], step)
            if arm.error or has_fallen(arm.scores):
                break
            if self.learns(arm):
                best.status = "works"
                break
        self.arms.end(arm, "failed" if arm.error else "learns" if best.status == "works" else "no-gain")

    def winners(self) -> list[Arm]:
        return [arm for arm in self.arms.started if arm.status == "works"]

    def is_settled(self) -> bool:
        return self.control_recovered() or any(not arm.candidate.pace for arm in self.winners())

    def explain_no_failure(self) -> Outcome:
        step, fork = self.control.step, self.plan.failure.fork_step
        return Outcome("did-not-reproduce", f"The control went from step {fork} to step {step} without the failure.")

    def conclude(self) -> Outcome:
        winners, kind = self.winners(), self.plan.failure.kind
        credible = [arm for arm in winners if self.is_credible(arm.candidate)]
        if (objection := self.plan.failure.objection) and not (credible and kind == "slow"):
            tried = "no change that was tried did better" if self.arms.started[1:] else "no setting is a suspect"
            return Outcome("unresolved", f"{objection} But the held-out score rose over the run, and {tried}.")
        if kind == "none":
            evidence = self.plan.failure.evidence
            return Outcome("did-not-reproduce", f"The run learned, so there is no failure to explain. {evidence}")
        if kind == "slow" and not credible and self.control.gain().low > 0:
            rest = "only a change of pace did better" if winners else "no change that was tried did better"
            return Outcome("did-not-reproduce", f"The control learned, and {rest}.")
        if self.control_recovered():
            return self.explain_no_failure()
        if credible:
            best = max(credible, key=lambda arm: arm.score.mean)
            equals = [arm for arm in credible if arm.score.minus(best.score).high >= 0]
            first = max(equals, key=lambda arm: (bool(arm.candidate.cause), arm.candidate.prior, arm.score.mean))
            return Outcome("proved", "", [first, *(arm for arm in winners if arm is not first)])
        if winners:
            effect = (
                "postpones almost any collapse" if winners[0].candidate.pace == "slower" else "helps almost any run"
            )
            reason = (
                f"Only {winners[0].name} learned more than the control. {str(winners[0].candidate.pace).capitalize()} "
                f"training {effect}, and nothing else points to that setting, so this shows no cause."
            )
        elif held := [arm.name for arm in self.arms.started if arm.status == "held"]:
            reason = (
                f"The collapse did not come in {' or '.join(held)}, but no arm was shown to learn, "
                "so it may only be postponed."
            )
        else:
            reason = "The failure repeated, and no change that was tried both learned and beat the control."
        failed = [arm.name for arm in self.arms.started if arm.error]
        untested = f" Nothing is known of {' or '.join(failed)}, which failed." if failed else ""
        return Outcome("unresolved", reason + untested)

    def is_credible(self, candidate: Candidate, least_prior: float = SUSPECTED) -> bool:
        """Return whether a win would show the cause. A change of pace needs other evidence as well.

        For a run that did not learn at all, the user's own suspicion is enough.
        """
        is_users = candidate.is_requested and self.plan.failure.kind == "stall"
        return not candidate.pace or candidate.prior >= least_prior or is_users
