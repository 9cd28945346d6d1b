"""Detect a word, a format or a tool sequence that a reward teaches apart from correctness."""

from collections.abc import Collection, Sequence

from whyrl.doctor.detectors.registry import Findings, Stage, detector
from whyrl.doctor.diagnosis import Finding, Tag
from whyrl.doctor.mining.results import LearnedPattern
from whyrl.doctor.signals import RunSignals

SYMPTOM = "rewarded-pattern"
MAX_NAMED = 3
DECIDES = 0.5  # Wording that explains this much of a reward's variance singles out the cause.


@detector(SYMPTOM, Stage.SAMPLES, needs=["rollouts"])
def detect_rewarded_pattern(signals: RunSignals, regressed_at: int | None) -> Findings:
    if not signals.run.samples:
        return
    from whyrl.doctor.mining.miner import mine_samples  # It imports SciPy, which a log of metrics does not need.

    yield from report_patterns(mine_samples(signals.run.samples), signals.run.signals)


def report_patterns(patterns: Sequence[LearnedPattern], logged: Collection[str] = ()) -> Findings:
    """Yield one finding for the likeliest patterns. It is never critical, since the user may want them."""
    if named := patterns[:MAX_NAMED]:
        evidence = " ".join(f"{each.describe()} {each.remark}".strip() for each in named)
        shown = [example for each in named for example in each.examples[: MAX_NAMED // len(named)]]
        examples = [f"[step {each.step}] {each.quote()}" for each in shown]
        searches = [each.search for each in named if each.search]
        charts = dict.fromkeys([*(f"reward/{each.component}" for each in named), "reward"])
        signals, first = [name for name in charts if name in logged], named[0]
        yield Finding(
            SYMPTOM, "warning", first.onset_step, evidence, [], signals, examples, searches=searches, tag=_tag(first)
        )


def _tag(pattern: LearnedPattern) -> Tag | None:
    if pattern.kind == "hedge" and pattern.direction == "rewarded":
        return Tag.HEDGE_REWARDED
    is_wording = pattern.kind in ("phrase", "format") and not pattern.remark  # A remark marks a gamed format.
    return Tag.WORDING_DECIDES_REWARD if is_wording and pattern.explained >= DECIDES else None
