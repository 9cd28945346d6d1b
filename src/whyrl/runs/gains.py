"""`train`, `compare` and `promote` get their verdict on two models here. A confound makes it "unresolved"."""

from collections.abc import Iterator, Sequence

from whyrl.errors import InputError
from whyrl.runs.find_scores import Arm
from whyrl.runs.measurement import Measurement
from whyrl.stats.paired import Comparison, Scores, compare, compare_sets

# A built-in grader is taken to understand a task only if it finds at least this many of one model's samples right.
MIN_MATCHES, MIN_MATCH_RATE = 3, 0.05


def compare_models(a: Measurement, b: Measurement, comparisons: int = 1) -> Comparison:
    return compare_arms({"": [a]}, {"": [b]}, comparisons)[0]


def compare_arms(a: Arm, b: Arm, comparisons: int = 1) -> tuple[Comparison, dict[str, Comparison]]:
    """Compare all the sets' items as one, and each set by its name. The arms must hold the same ids."""
    scores = ({name: [seed.scores for seed in seeds] for name, seeds in arm.items()} for arm in (a, b))
    pooled, sets = compare_sets(*scores, comparisons=comparisons)
    reasons = {name: list(_find_confounds(a[name], b[name], change)) for name, change in sets.items()}
    every_reason = [reason for found in reasons.values() for reason in found]
    by_set = {name: change.with_confounds(reasons[name]) for name, change in sets.items()}
    return pooled.with_confounds(every_reason), by_set


def _find_confounds(a: Sequence[Measurement], b: Sequence[Measurement], change: Comparison) -> Iterator[str]:
    """Yield each reason why the higher score of one arm may not show a better model."""
    behind, ahead = (b, a) if change.delta < 0 else (a, b)
    for seed in ahead:
        yield from seed.confounds
    if change.verdict == "unresolved":
        return
    if _regraded_gain(behind[0], ahead[0]) > abs(change.delta) / 4:
        yield (
            "Identical completions have different scores, so something that the grader relies on has changed. "
            "Evaluate both models again."
        )
    trained_on = {item for seed in ahead for item, samples in seed.by_item.items() if samples[0].trained_on}
    if trained_on and not any(seed.confounds for seed in ahead) and not _is_better_without(trained_on, behind, ahead):
        items = f"{len(trained_on):,} items that were" if len(trained_on) > 1 else "1 item that was"
        yield f"The difference does not hold without the {items} also trained on."
    if any(map(_has_usable_references, (*a, *b))):
        confirmed = compare(*([_confirmed_scores(seed, change.scale[0]) for seed in arm] for arm in (behind, ahead)))
        if confirmed.delta < abs(change.delta) / 2:
            yield (
                "Most of the difference is reward for answers that the references show to be wrong. By the references, "
                f"{_match_rate(a):.1%} against {_match_rate(b):.1%} are right. Correct the reward or, if the "
                "references cannot judge this task, name a grader in `eval.grader`."
            )


def _regraded_gain(a: Measurement, b: Measurement) -> float:
    """Return the part of b's mean lead that comes from completions which are the same in both."""
    if a.method != b.method:  # The user has allowed another grader.
        return 0.0
    pairs = [pair for id, samples in a.samples.items() for pair in zip(samples, b.samples.get(id, ()), strict=False)]
    same = [(x.score, y.score) for x, y in pairs if x.text_hash is not None and x.text_hash == y.text_hash]
    return sum(y - x for x, y in same if x is not None and y is not None) / max(1, len(pairs))


def _is_better_without(items: set[str], a: Sequence[Measurement], b: Sequence[Measurement]) -> bool:
    rest = ([{k: v for k, v in seed.scores.items() if k not in items} for seed in arm] for arm in (a, b))
    try:
        return compare(*rest).verdict == "better"
    except InputError:  # no scored item is left
        return False


def _confirmed_scores(measurement: Measurement, lowest: float) -> Scores:
    """Return the scores, with `lowest` for each sample that its reference shows to be wrong."""
    return {
        item: [lowest if sample.matches_reference is False else sample.score for sample in samples]
        for item, samples in measurement.by_item.items()
    }


def _reference_matches(seeds: Sequence[Measurement]) -> list[bool]:
    return [bool(sample.matches_reference) for seed in seeds for samples in seed.samples.values() for sample in samples]


def _match_rate(seeds: Sequence[Measurement]) -> float:
    found = _reference_matches(seeds)
    return sum(found) / len(found)


def _has_usable_references(measurement: Measurement) -> bool:
    return sum(_reference_matches([measurement])) >= MIN_MATCHES and _match_rate([measurement]) >= MIN_MATCH_RATE
