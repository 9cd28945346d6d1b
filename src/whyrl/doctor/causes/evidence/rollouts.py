"""This evidence comes from logged completions, their rewards and their references."""

from collections import Counter

import numpy as np

from whyrl.doctor.causes.evidence.context import Context
from whyrl.doctor.causes.evidence.registry import evidence
from whyrl.doctor.diagnosis import Tag
from whyrl.doctor.grading import numeric_answer, plain_number
from whyrl.doctor.signals import is_activity

GRADER_FAULTS = "inverted-reward reward-false-positive reward-false-negative extraction-failure"
TOOL_ERRORS = ("error", "exception", "timed out")


def _tagged(log: Context, tag: Tag) -> str | None:
    return next((log.found(finding.id) for finding in log.findings if finding.tag is tag), None)


@evidence("rollouts", identifies="unreliable-reward")
def equal_texts_differ_in_reward(log: Context) -> str | None:
    return log.found("unreliable-reward")


@evidence("rollouts", rules_out="unreliable-reward")
def equal_texts_equal_rewards(log: Context) -> str | None:
    repeats = log.graded.repeats
    is_stable = repeats.total >= 30 and repeats.fraction <= 0.1
    return f"{repeats.count} of {repeats.total} repeated completions got a different reward" if is_stable else None


@evidence("rollouts", identifies="rewarded-phrase", contradicts="none")
def pattern_carries_advantage(log: Context) -> str | None:
    """Where the model has stopped improving, the fault is in how the rewards are combined, and has its own evidence."""
    return None if log.finding("reward-hacking") or hedge_carries_advantage(log) else log.found("rewarded-pattern")


@evidence("rollouts", suggests="rewarded-phrase")
def wording_decides_reward(log: Context) -> str | None:
    return pattern_carries_advantage(log) and _tagged(log, Tag.WORDING_DECIDES_REWARD)


@evidence("rollouts", identifies="reward-false-positive", contradicts="none rewarded-phrase")
def hedge_carries_advantage(log: Context) -> str | None:
    return _tagged(log, Tag.HEDGE_REWARDED)


@evidence("rollouts", identifies="inverted-reward")
def wrong_outscores_right(log: Context) -> str | None:
    return log.found("inverted-reward")


@evidence("rollouts", identifies="reward-false-negative", suggests="extraction-failure", rules_out="task-too-hard")
def right_answers_rejected(log: Context) -> str | None:
    right, wrong = log.graded.right, log.graded.wrong
    if right.total >= 10 and right.fraction <= 0.5 and wrong.fraction <= 0.1 and right.total >= 0.08 * wrong.total:
        return f"{right.total - right.count} of {right.total} right answers scored no more than a wrong one"
    return _tagged(log, Tag.RIGHT_ANSWER_REJECTED) if not wrong.fraction > 0.1 else None


@evidence("rollouts", identifies="reward-false-positive")
def wrong_answers_rewarded(log: Context) -> str | None:
    right, wrong = log.graded.right, log.graded.wrong
    if (
        wrong.total >= 20
        and wrong.fraction >= 0.15
        and not right.fraction < 0.9
        and not log.graded.repeats.fraction > 0.1
    ):
        return f"{wrong.count} of {wrong.total} answers that differ from the reference were rewarded"
    return _tagged(log, Tag.EMPTY_REWARDED) or (
        None if right.fraction < 0.9 else _tagged(log, Tag.WRONG_ANSWER_REWARDED)
    )


@evidence("rollouts", suggests="unreliable-reward", contradicts=GRADER_FAULTS)
def reward_unrelated_to_answer(log: Context) -> str | None:
    right, wrong = log.graded.right, log.graded.wrong
    if min(right.total, wrong.total) >= 20 and wrong.fraction > 0.15 and wrong.fraction - 0.15 < right.fraction < 0.85:
        return f"{right.fraction:.0%} of right answers were rewarded, and {wrong.fraction:.0%} of wrong ones"
    return None


@evidence("rollouts", contradicts=f"{GRADER_FAULTS} unreliable-reward")
def reward_agrees_with_references(log: Context) -> str | None:
    right, wrong = log.graded.right, log.graded.wrong
    agrees = wrong.total >= 10 and wrong.fraction <= 0.1 and not (right.total >= 5 and right.fraction < 0.85)
    return "the reward agrees with the references" if agrees else None


@evidence("rollouts", suggests="bad-reference")
def groups_agree_against_reference(log: Context) -> str | None:
    """A model that cannot do a task seldom gives one answer again and again, and rarely one that fits another row."""
    groups = [group for group in log.graded.groups[:100] if len(group) >= 4 and group[0].answer]
    references = {plain_number(sample.answer) for sample in log.run.samples} - {None}
    contrary = 0
    for group in groups if references else ():
        commonest, count = Counter(map(numeric_answer, group)).most_common(1)[0]
        contrary += count >= 0.35 * len(group) and commonest in references - {plain_number(group[0].answer)}
    if len(groups) >= 10 and contrary >= 0.5 * len(groups) and not log.first_rate > 0.2:
        return f"in {contrary} of the first {len(groups)} groups, the commonest answer is another row's reference"
    return None


@evidence("rollouts", identifies="sampling-override")
def groups_are_copies(log: Context) -> str | None:
    if log.sharpened:
        return None
    groups = [group for group in log.graded.groups[-40:] if len(group) >= 4]
    copies = sum(len({sample.identity for sample in group}) == 1 for group in groups)
    if len(groups) >= 10 and copies >= 0.85 * len(groups) and not log.late("entropy") < 0.1 * log.early("entropy"):
        return (
            None
            if log.last_rate >= 0.97
            else f"in {copies} of the last {len(groups)} groups, all completions are the same"
        )
    return _tagged(log, Tag.IDENTICAL_COMPLETIONS)


@evidence("rollouts", contradicts="sampling-override")
def groups_are_varied(log: Context) -> str | None:
    groups = [group for group in log.graded.groups[-40:] if len(group) >= 4]
    varied = sum(len({sample.identity for sample in group}) > 1 for group in groups)
    return "completions differ within groups" if len(groups) >= 5 and varied >= 0.7 * len(groups) else None


@evidence("rollouts", identifies="missing-reward")
def completions_unscored(log: Context) -> str | None:
    scores = [log.graded.score(sample) for sample in log.run.samples]
    recent = scores[-len(scores) // 3 :]
    is_missing = any(score is not None for score in scores) and recent.count(None) >= max(10, 0.3 * len(recent))
    return f"{recent.count(None)} of the last {len(recent)} completions have no score" if is_missing else None


@evidence("rollouts", identifies="broken-tool")
def tool_calls_fail(log: Context) -> str | None:
    results = [call.rpartition(" -> ")[2].lower() for each in log.run.samples[-200:] for call in each.calls or ()]
    invalid = sum(each.invalid_calls for each in log.run.samples[-200:])
    failed = sum(any(word in result[:80] for word in TOOL_ERRORS) for result in results) - invalid
    is_broken = len(results) >= 20 and failed >= 0.6 * len(results)
    return f"{failed} of the last {len(results)} tool calls were valid, and returned an error" if is_broken else None


def _outweighing_component(log: Context) -> tuple[str, float, str] | None:
    """Return the component that most often lifts a wrong completion over a right one, with its mean and a clause."""
    correct = log.graded.correctness
    pairs = []
    for group in log.graded.groups:
        scored = [each for each in group if each.reward is not None and correct in each.components]
        best = max(scored, key=lambda each: each.reward or 0.0, default=None)
        right = max(scored, key=lambda each: each.components[correct], default=None)
        if best and right and len({each.components[correct] for each in scored}) > 1:
            pairs.append((best, right))
    upsets = [(best, right) for best, right in pairs if best.components[correct] < right.components[correct]]
    if len(upsets) < max(5, 0.12 * len(pairs)):
        return None
    names = upsets[0][0].components.keys() - {correct}
    leads = {
        name: sum(a.components.get(name, 0) > b.components.get(name, 0) for a, b in upsets) for name in sorted(names)
    }
    if not leads:
        return None
    name = max(leads, key=leads.__getitem__)
    mean = float(np.mean([right.components.get(name, 0) for _, right in upsets]))
    return (
        name,
        mean,
        f"in {len(upsets)} of {len(pairs)} mixed groups, {name} lifts a wrong completion over a right one",
    )


@evidence("rollouts reward/", identifies="penalty-outweighs-task")
def penalty_lifts_wrong_answers(log: Context) -> str | None:
    found = _outweighing_component(log)
    return found[2] if found and found[1] < 0 else None


@evidence("rollouts reward/", identifies="ungated-auxiliary")
def bonus_lifts_wrong_answers(log: Context) -> str | None:
    found = _outweighing_component(log)
    return found[2] if found and found[1] >= 0 and not is_activity(found[0]) else None


@evidence("rollouts reward/", identifies="activity-shaping")
def activity_lifts_wrong_answers(log: Context) -> str | None:
    found = _outweighing_component(log)
    return found[2] if found and found[1] >= 0 and is_activity(found[0]) else None
