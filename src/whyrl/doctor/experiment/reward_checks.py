"""These checks of a reward cost no training, since they use the completions that a run has stored."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from statistics import fmean

import numpy as np

from whyrl.doctor.diagnosis import Diagnosis
from whyrl.doctor.grading import RewardChecks
from whyrl.doctor.signals import RunSignals, is_activity
from whyrl.formatting import number, quote
from whyrl.rewards.reference_match import match_reference, reference_labels
from whyrl.runs import Run, Sample

MAX_SAMPLES, MIN_SAMPLES, EXAMPLES = 2000, 20, 3
FAULTY = 0.25  # A reward is at fault if it errs on this fraction of completions. Training survives a few errors.
OUTWEIGHED = 0.12  # A component is at fault if it puts a wrong completion first in this fraction of the mixed groups.


@dataclass(frozen=True)
class Check:
    name: str
    evidence: str
    cause: str | None = None  # It is set only if the check found a fault.
    component: str | None = None  # the reward component that is at fault, unless that is the main reward
    examples: list[str] = field(default_factory=list)


def graded_samples(run: Run) -> RewardChecks:
    """Return the run's completions, thinned by whole steps, with a built-in grader's opinion of each."""
    steps = sorted({sample.step or 0 for sample in run.samples})
    kept = set(steps[:: -(len(run.samples) // MAX_SAMPLES + 1)])
    samples = [sample for sample in run.samples if (sample.step or 0) in kept][-2 * MAX_SAMPLES :]
    match = cache(partial(match_reference, labels=reference_labels(sample.answer for sample in samples)))
    correctness = (RunSignals(run).correctness or "").removeprefix("reward/")
    if not any(correctness in sample.components for sample in samples):
        correctness = ""
    return RewardChecks(
        samples, correctness, lambda each: None if each.truncated else match(each.completion, each.answer)
    )


def check_rescoring(texts: Sequence[str], first: Sequence[float | None], second: Sequence[float | None]) -> Check:
    """Compare two scorings of the same completions by the main reward."""
    scored = [(text, a, b) for text, a, b in zip(texts, first, second, strict=True) if a is not None and b is not None]
    if len(scored) < len(texts) / 2:
        lost = [text for text, a, b in zip(texts, first, second, strict=True) if None in (a, b)]
        evidence = f"Scored twice, {len(lost)} of {len(texts)} completions were left without a score."
        return Check("same text twice", evidence, "missing-reward", examples=list(map(quote, lost[:EXAMPLES])))
    scores = [score for _, *both in scored for score in both]
    differing = [(text, a, b) for text, a, b in scored if abs(a - b) > 0.25 * (max(scores) - min(scores))]
    evidence = f"Scored twice, in opposite orders, {len(differing)} of {len(scored)} completions got another reward."
    if len(scored) < MIN_SAMPLES or len(differing) < FAULTY * len(scored):
        return Check("same text twice", evidence)
    examples = [f"{number(a)}, then {number(b)}: {quote(text)}" for text, a, b in differing[:EXAMPLES]]
    return Check("same text twice", evidence, "unreliable-reward", examples=examples)


def check_repeats(graded: RewardChecks) -> Iterator[Check]:
    """Compare equal completions within a group, where the reward cannot be called again."""
    if (repeats := graded.repeats).total >= MIN_SAMPLES:
        evidence = (
            f"{repeats.count} of {repeats.total} completions that repeat another of their group got another reward."
        )
        is_faulty = repeats.fraction >= FAULTY
        examples = _quote_samples(graded, repeats.hits) if is_faulty else []
        yield Check("same text twice", evidence, "unreliable-reward" if is_faulty else None, examples=examples)


def check_references(graded: RewardChecks, diagnosis: Diagnosis) -> Iterator[Check]:
    """Compare the main reward with a built-in grader's, if that grader finds any answer right."""
    right, wrong = graded.right, graded.wrong
    if right.total + wrong.total < MIN_SAMPLES:
        return
    evidence = (
        f"The reward accepts {right.count} of {right.total} answers that match their reference, "
        f"and {wrong.count} of {wrong.total} that do not."
    )
    rejects_right = right.total >= MIN_SAMPLES / 2 and right.fraction < 0.5
    accepts_wrong = wrong.total >= MIN_SAMPLES and wrong.fraction >= FAULTY
    causes = []
    if accepts_wrong and (not right.total or right.fraction < wrong.fraction - FAULTY):
        causes = ["inverted-reward"] if right.total >= 3 else ["inverted-reward", "reward-false-positive"]
    elif accepts_wrong:
        causes = ["reward-false-positive"] if right.fraction >= 0.85 else ["unreliable-reward"]
    elif rejects_right:
        causes = ["reward-false-negative", "extraction-failure"]
    cause = next((each.id for each in diagnosis.causes if each.id in causes), next(iter(causes), None))
    rewarded = set(map(id, right.hits))
    errors = wrong.hits if accepts_wrong else [sample for sample in right.seen if id(sample) not in rewarded]
    yield Check("references", evidence, cause, examples=_quote_samples(graded, errors) if cause else [])


def check_components(graded: RewardChecks) -> Iterator[Check]:
    """Leave out each other component in turn, and count the groups in which a wrong completion still comes first."""
    correct = graded.correctness
    groups = [
        [each for each in group if each.reward is not None and correct in each.components] for group in graded.groups
    ]
    mixed = [group for group in groups if len({each.components[correct] for each in group}) > 1]
    weights = _fit_weights([each for group in groups for each in group], correct) if mixed else {}

    def upsets(groups: list[list[Sample]], dropped: Collection[str] = ()) -> list[Sample]:
        def reward(sample: Sample) -> tuple[float, float]:
            rest = (sample.reward or 0.0) - sum(weights[name] * sample.components.get(name, 0.0) for name in dropped)
            return round(rest, 6), sample.components[correct]

        firsts = [(max(group, key=reward), max(each.components[correct] for each in group)) for group in groups]
        return [first for first, best in firsts if first.components[correct] < best]

    # A fault may begin in mid-run, and one that was there from the start may since have removed the right answers.
    mixed = (
        max(mixed[: len(mixed) // 2], mixed[len(mixed) // 2 :], key=lambda half: len(upsets(half)))
        if len(mixed) >= 4 * MIN_SAMPLES
        else mixed
    )
    with_all = upsets(mixed)
    for name in weights:
        left, alone = len(upsets(mixed, [name])), len(upsets(mixed, weights.keys() - {name}))
        evidence = (
            f"A wrong completion has the highest reward in {len(with_all)} of {len(mixed)} groups "
            f"that hold a right one too, and in {left} without `{name}`."
        )
        least = max(3, OUTWEIGHED * len(mixed), len(with_all) / 2)
        if len(with_all) - left < least <= min(alone, len(with_all)):  # Another component does the same harm.
            evidence += f" With no other component, it does so in {alone}."
        elif len(with_all) - left < least:
            yield Check(f"without {name}", evidence, component=name)
            continue
        cause = component_cause(name, weights[name] * fmean(e.components.get(name, 0.0) for g in mixed for e in g))
        yield Check(f"without {name}", evidence, cause, name, _quote_samples(graded, with_all, total=True))


def component_cause(name: str, mean: float) -> str:
    """Name the cause if a component with this weighted mean is to blame."""
    return "penalty-outweighs-task" if mean < 0 else "activity-shaping" if is_activity(name) else "ungated-auxiliary"


def _fit_weights(samples: Sequence[Sample], correct: str) -> dict[str, float]:
    """Return each other component's weight in the total, by least squares, since logs seldom hold the weights."""
    names = [correct, *sorted({name for each in samples for name in each.components} - {correct})]
    rows = np.array([[*(each.components.get(name, 0.0) for name in names), 1.0, each.reward] for each in samples])
    rows = rows[np.isfinite(rows).all(axis=1)]
    # Correctness usually has the weight 1. Assuming so tells it apart from a component that moves exactly with it.
    others, rest = rows[:, 1:-1], rows[:, -1] - rows[:, 0]
    fitted = np.linalg.lstsq(others, rest)[0]
    if not np.allclose(others @ fitted, rest, atol=1e-4):
        fitted = np.linalg.lstsq(rows[:, :-1], rows[:, -1])[0][1:]
    return dict(zip(names[1:], fitted[:-1].tolist(), strict=True))


def _quote_samples(graded: RewardChecks, samples: Sequence[Sample], *, total: bool = False) -> list[str]:
    def describe(sample: Sample) -> str:
        reference = "" if sample.answer is None else f", reference {quote(sample.answer)}"
        reward = number(sample.reward if total else graded.score(sample))
        return f"step {sample.step}, reward {reward}{reference}: {quote(sample.completion)}"

    distinct = list({sample.completion: sample for sample in samples}.values())
    return list(map(describe, distinct[-EXAMPLES:]))
