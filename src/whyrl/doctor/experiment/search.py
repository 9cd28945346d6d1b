"""The search repeats the failure in a control arm, and then races candidates until one is proved or the budget ends.

It decides by stored scores alone. So after a kill it runs again from the top, and retraces its steps at no cost.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations
from typing import Literal

from whyrl.doctor.experiment.arms import CONTROL, Arm, Arms, ArmStatus
from whyrl.doctor.experiment.candidates import SUSPECTED, UNUSUAL, Candidate
from whyrl.doctor.experiment.plan import MAX_PAIRS, Plan, first_wave
from whyrl.doctor.experiment.scores import has_fallen
from whyrl.errors import InputError

Verdict = Literal["proved", "unresolved", "did-not-reproduce"]

LEAST_PAIR = 0.01  # A pair's prior is the product of its parts', and one below this is not tried.
HINT = 1.0  # A difference of this many standard errors keeps an arm in the race.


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
        if plan.least_cost > plan.budget:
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
        plan, control = self.plan, self.control
        for step in plan.looks:
            if not self.arms.can_afford(([control], step)):
                break
            self.train([], step)
            has_failed = has_fallen(control.scores) or (control.looks[-1].is_broken and control.gain().low <= 0)
            if plan.failure.kind != "collapse" and step >= plan.horizon:
                has_failed = not self.control_recovered()
                self.failed_at = step if has_failed else None
                break
            if has_failed and (plan.failure.kind == "collapse" or plan.failure.is_lasting):
                self.failed_at = step
                break
        return self.failed_at is not None

    def control_recovered(self) -> bool:
        """Return whether the control of a run that did not collapse has learned more than the run ever did."""
        failure = self.plan.failure
        return failure.kind == "stall" and self.control.gain(self.plan.comparisons).low > failure.gain

    def train(self, arms: Sequence[Arm], until: int) -> None:
        self.arms.train([*self.controls, *arms], until)
        if self.control.error:
            raise InputError(f"The control arm failed. {self.control.error}")

    @property
    def controls(self) -> list[Arm]:
        """Return the control, unless it has repeated a failure from which the run never recovered."""
        return [] if self.failed_at is not None and self.plan.failure.is_lasting else [self.control]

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
        arms = [arm for arm in self.arms.started if arm.candidate in self.plan.candidates and len(arm.scores) > 1]
        helped = [arm for arm in arms if arm.candidate.is_requested or arm.lead(self.control).z >= 2 * HINT]
        promise = {arm.name: max(arm.candidate.prior, UNUSUAL * (arm in helped)) for arm in arms}
        found = []
        for first, second in combinations(sorted(arms, key=lambda arm: -promise[arm.name]), 2):
            one, other, prior = first.candidate, second.candidate, promise[first.name] * promise[second.name]
            changes, why = one.changes | other.changes, f"neither {first.name} nor {second.name} worked alone"
            if (
                prior >= LEAST_PAIR
                and one.changes.keys().isdisjoint(other.changes)
                and self.arms.runner.accepts(changes)
            ):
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
        ranked = sorted(alive, key=lambda arm: -(arm.gain().z + 3 * arm.candidate.prior))
        tried = [arm.candidate.changes for arm in self.arms.started]
        likely = [each for each in self.pairs() if each.prior >= UNUSUAL**2 and each.changes not in tried]
        pair = [Arm("", each, self.plan.failure.fork_step) for each in likely[:1]]
        if pair and not self.arms.can_afford(([*self.controls, *ranked], step), (pair, self.horizon)):
            ranked = [
                arm
                for arm in ranked
                if min(arm.gain().z, arm.lead(self.control).z) >= 1.5 * HINT or self.is_holding(arm)
            ]
        kept = self.affordable(ranked, step)
        for arm in alive:
            if arm not in kept:
                self.end(arm, "dropped")
        return kept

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
            return None if gain.z >= 1.5 * HINT and lead.z >= HINT else "no-gain"
        if self.plan.failure.kind == "collapse" and arm.step < (self.failed_at or 0):
            return None  # The control has not failed yet either.
        is_likely = arm.candidate.prior >= UNUSUAL or arm.candidate.is_requested
        needed = HINT if not is_likely else HINT / 2 if len(arm.looks) > 1 else -HINT
        is_behind = lead.z < needed if self.plan.failure.kind == "collapse" else min(gain.z, lead.z) < needed
        return "no-gain" if is_behind else None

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
        fork, restarted = (
            self.plan.failure.fork_step,
            [a.candidate.changes for a in self.arms.started if not a.fork_step],
        )
        held = [arm for arm in self.arms.started if arm.status == "held" and arm.candidate.changes not in restarted]
        if not (fork and self.can_restart and held):
            return
        best = max(held, key=lambda arm: (self.is_credible(arm.candidate), arm.candidate.prior))
        looks = [step - fork for step in self.plan.looks]
        looks = looks[-sum(step >= self.plan.horizon for step in self.plan.looks) :]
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
        if kind == "none":
            evidence = self.plan.failure.evidence
            return Outcome("did-not-reproduce", f"The run learned, so there is no failure to explain. {evidence}")
        if kind == "slow" and not winners and self.control.gain().low > 0:
            return Outcome("did-not-reproduce", "The control learned, and no change that was tried did better.")
        if self.control_recovered():
            return self.explain_no_failure()
        credible = [arm for arm in winners if self.is_credible(arm.candidate)]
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
        return Outcome("unresolved", reason)

    def is_credible(self, candidate: Candidate) -> bool:
        """Return whether a win would show the cause. A change of pace needs other evidence as well."""
        is_postponing = candidate.pace == "slower" and self.plan.failure.kind == "collapse"
        return not candidate.pace or candidate.prior >= SUSPECTED or (candidate.is_requested and not is_postponing)
