"""The result of an ablation. Its fields are the keys of `whyrl ablate --json`, and of `result.json` in its folder."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import tomli_w

from whyrl.doctor.experiment.arms import Arm, Arms, ArmStatus
from whyrl.doctor.experiment.candidates import Candidate, Changes
from whyrl.doctor.experiment.plan import Plan
from whyrl.doctor.experiment.reward_checks import Check
from whyrl.doctor.experiment.scores import ItemScores
from whyrl.doctor.experiment.search import Outcome, Verdict
from whyrl.formatting import interval
from whyrl.stats.intervals import ALPHA


@dataclass(frozen=True)
class SetSummary:
    """This is how a finished arm of a sweep did on a regression set."""

    before: float
    after: float
    gain_ci: tuple[float, float]
    delta: float  # its lead over the control
    ci: tuple[float, float]


@dataclass(frozen=True)
class PassAtK:
    k: int
    start: float  # at the fork
    score: float  # at the arm's last step
    delta: float  # its lead over the control
    ci: tuple[float, float]


@dataclass(frozen=True)
class ArmSummary:
    name: str
    changes: Changes
    folder: Path  # of its first seed
    status: ArmStatus
    cause: str | None
    why: str  # why it was tried
    step: int  # the last that it reached
    scores: dict[int, float]  # on the held-out set, by step from the fork on
    delta: float | None = None  # its lead over the control
    ci: tuple[float, float] | None = None
    gain: float | None = None  # since the fork
    gain_ci: tuple[float, float] | None = None
    error: str = ""
    sets: dict[str, SetSummary] = field(default_factory=dict)  # by regression set
    pass_at_k: PassAtK | None = None  # It needs several samples of each item, scored as pass or fail.


@dataclass(frozen=True)
class AblationResult:
    verdict: Verdict
    cause: str | None
    changes: Changes
    steps_spent: int
    arms: list[ArmSummary]  # the control, and then the others from the best down
    summary: str
    fork_step: int
    budget: int
    seeds: int
    confidence: float  # of each interval
    checks: list[Check] = field(default_factory=list)
    untried: list[Changes] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    recipe: Path | None = None  # the whole recipe with the fix
    command: str | None = None  # It goes on from the winning arm.

    @property
    def winners(self) -> list[ArmSummary]:
        return [arm for arm in self.arms if arm.status == "works"] if self.verdict == "proved" else []


def format_changes(changes: Changes) -> str:
    """Return the changes as `--set` and `--try` take them."""
    return " ".join(f"{key}={_inline(value)}" for key, value in changes.items())


def _inline(value: object) -> str:
    """Return a value as TOML on one line. `tomli_w` would write a table, or a list of long ones, as sections."""
    if isinstance(value, dict):
        pairs = (f"{tomli_w.dumps({key: 0}).rpartition(' = ')[0]}={_inline(item)}" for key, item in value.items())
        return f"{{{','.join(pairs)}}}"
    if isinstance(value, list | tuple):
        return f"[{','.join(map(_inline, value))}]"
    return tomli_w.dumps({"": value}).partition(" = ")[2].strip()


def summarize(
    plan: Plan, arms: Arms, outcome: Outcome, folder_of: Callable[[Arm], Path], checks: Sequence[Check] = ()
) -> AblationResult:
    control, others = arms.started[:1], arms.started[1:]
    ranked = sorted(
        others, key=lambda arm: (not arm.error, arm.step, arm.score.mean if arm.scores else 0), reverse=True
    )
    ordered = [*control, *outcome.winners, *(arm for arm in ranked if arm not in outcome.winners)]
    results = [_summarize_arm(arm, control[0], plan, folder_of(arm)) for arm in ordered]
    winner = outcome.winners[0].candidate if outcome.winners else None
    # A check can show a fault in the reward or the data that no setting mends.
    fault = next((check.cause for check in checks if check.cause), None) if outcome.verdict == "unresolved" else None
    tried = [arm.candidate.changes for arm in arms.started]
    return AblationResult(
        verdict=outcome.verdict,
        cause=winner.cause if winner else fault,
        changes=winner.changes if winner else {},
        steps_spent=arms.steps_spent,
        arms=results,
        summary=_describe_win(results, winner) if winner else outcome.reason,
        fork_step=plan.failure.fork_step,
        budget=plan.budget,
        seeds=plan.seeds,
        confidence=1 - ALPHA / plan.comparisons,
        checks=list(checks),
        untried=[each.changes for each in plan.candidates if each.changes not in tried],
    )


def _summarize_arm(arm: Arm, control: Arm, plan: Plan, folder: Path) -> ArmSummary:
    scores, candidate = {step: score.mean for step, score in arm.scores.items()}, arm.candidate
    result = ArmSummary(
        arm.name, candidate.changes, folder, arm.status, candidate.cause, candidate.why, arm.step, scores
    )
    result = replace(result, delta=0.0, ci=(0.0, 0.0)) if arm is control else replace(result, error=arm.error)
    if len(scores) > 1:
        gain = arm.gain(plan.comparisons)
        result = replace(result, gain=gain.delta, gain_ci=(gain.low, gain.high))
        result = replace(result, pass_at_k=_pass_at_k(arm, control, plan.comparisons))
        if arm is not control:
            lead = arm.lead(control, plan.comparisons)
            result = replace(result, delta=lead.delta, ci=(lead.low, lead.high))
    return result


def _pass_at_k(arm: Arm, control: Arm, comparisons: int) -> PassAtK | None:
    scores = [arm.scores[arm.fork_step], arm.score, arm.score_to_beat(control)]
    by_item = [each for each in scores if isinstance(each, ItemScores)]
    if len(by_item) < len(scores) or (k := min(each.tries for each in by_item)) < 2:
        return None
    start, end, other = (each.pass_at(k) for each in by_item)
    lead = end.minus(other, comparisons)
    return PassAtK(k, start.mean, end.mean, lead.delta, (0.0, 0.0) if arm is control else (lead.low, lead.high))


def _describe_win(arms: list[ArmSummary], winner: Candidate) -> str:
    first, *others = (arm for arm in arms if arm.status == "works")
    restarted = next((arm for arm in arms if arm.status == "learns" and arm.changes == first.changes), None)
    learner = restarted or first
    assert first.ci and learner.gain_ci
    gained = f"{learner.gain:+.3f} ({interval(*learner.gain_ci, '+.3f')})"
    learning = f"it holds past the collapse, and from step 0 it gains {gained}" if restarted else f"it gains {gained}"
    causes = " and ".join(f"`{part.cause or format_changes(part.changes)}`" for part in winner.parts)
    sentences = [
        f"With `{format_changes(first.changes)}`, the held-out score beats the control's by {first.delta:+.3f} "
        f"({interval(*first.ci, '+.3f')}), and {learning}.",
        *([f"Neither change was shown to work alone, so the causes are {causes}."] if causes else []),
        *(f"`{format_changes(arm.changes)}` works too." for arm in others),
    ]
    return " ".join(sentences)
