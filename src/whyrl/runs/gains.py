"""The verdict that `train`, `compare` and `promote` give on two models' scores, with all that speaks against it."""

from collections.abc import Iterator, Sequence

from whyrl.errors import InputError
from whyrl.runs.find_scores import Arm
from whyrl.runs.measurement import Measurement
from whyrl.stats.paired import Comparison, Scores, compare, compare_sets

# A built-in grader is taken to understand a task only if it finds this many of one model's samples right.
FEWEST_MATCHES, LOWEST_MATCH_RATE = 3, 0.05


def compare_models(a: Measurement, b: Measurement, comparisons: int = 1) -> Comparison:
    return compare_arms({"": [a]}, {"": [b]}, comparisons)[0]


def compare_arms(a: Arm, b: Arm, comparisons: int = 1) -> tuple[Comparison, dict[str, Comparison]]:
    """Compare all the sets' items as one, and each set by its name. The arms must hold the same ids."""
    scores = ({name: [seed.scores for seed in seeds] for name, seeds in arm.items()} for arm in (a, b))
    pooled, sets = compare_sets(*scores, comparisons=comparisons)
    reasons = {name: list(confounds(a[name], b[name], change)) for name, change in sets.items()}
    every_reason = [reason for found in reasons.values() for reason in found]
    return pooled.confounded(every_reason), {name: change.confounded(reasons[name]) for name, change in sets.items()}


def confounds(a: Sequence[Measurement], b: Sequence[Measurement], change: Comparison) -> Iterator[str]:
    """Yield what is known against the arm that scores higher."""
    behind, ahead = (b, a) if change.delta < 0 else (a, b)
    for seed in ahead:
        yield from seed.confounds
    if change.verdict == "unresolved":
        return
    if regraded_gain(behind[0], ahead[0]) > abs(change.delta) / 4:
        yield (
            "Identical completions have different scores, so something that the grader relies on has changed. "
            "Evaluate both models again."
        )
    seen = {item for seed in ahead for item, samples in seed.by_item.items() if samples[0].trained_on}
    if seen and not any(seed.confounds for seed in ahead) and not is_better_without(seen, behind, ahead):
        yield f"The difference does not hold without the {len(seen):,} items that were also trained on."
    if any(map(has_usable_references, (*a, *b))):
        confirmed = compare(*([confirmed_scores(seed, change.scale[0]) for seed in arm] for arm in (behind, ahead)))
        if confirmed.delta < abs(change.delta) / 2:
            yield (
                "Most of the difference is reward for answers that the references show to be wrong. By the references, "
                f"{match_rate(a):.1%} against {match_rate(b):.1%} are right. Correct the reward or, if the references "
                "cannot judge this task, name a grader in `eval.grader`."
            )


def regraded_gain(a: Measurement, b: Measurement) -> float:
    """Return the part of b's mean lead that comes from completions which are the same in both."""
    if a.method != b.method:  # The user has allowed another grader.
        return 0.0
    pairs = [pair for id, samples in a.samples.items() for pair in zip(samples, b.samples.get(id, ()), strict=False)]
    same = [(old.score, new.score) for old, new in pairs if old.reply is not None and old.reply == new.reply]
    return sum(new - old for old, new in same if old is not None and new is not None) / max(1, len(pairs))


def is_better_without(items: set[str], a: Sequence[Measurement], b: Sequence[Measurement]) -> bool:
    rest = ([{k: v for k, v in seed.scores.items() if k not in items} for seed in arm] for arm in (a, b))
    try:
        return compare(*rest).verdict == "better"
    except InputError:  # no scored item is left
        return False


def confirmed_scores(measurement: Measurement, lowest: float) -> Scores:
    return {
        item: [lowest if sample.matches_reference is False else sample.score for sample in samples]
        for item, samples in measurement.by_item.items()
    }


def matches(seeds: Sequence[Measurement]) -> list[bool]:
    return [bool(sample.matches_reference) for seed in seeds for samples in seed.samples.values() for sample in samples]


def match_rate(seeds: Sequence[Measurement]) -> float:
    found = matches(seeds)
    return sum(found) / len(found)


def has_usable_references(measurement: Measurement) -> bool:
    return sum(matches([measurement])) >= FEWEST_MATCHES and match_rate([measurement]) >= LOWEST_MATCH_RATE
