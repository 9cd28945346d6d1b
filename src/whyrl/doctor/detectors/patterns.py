"""Detect a word, a format or a tool sequence that a reward teaches apart from correctness."""

from collections.abc import Sequence

from whyrl.doctor.detectors.registry import Findings, Stage, detector
from whyrl.doctor.diagnosis import Finding
from whyrl.doctor.mining.results import LearnedPattern
from whyrl.doctor.signals import RunSignals

SYMPTOM = "rewarded-pattern"
MAX_NAMED = 3


@detector(SYMPTOM, Stage.SAMPLES, needs=["rollouts"])
def detect_rewarded_pattern(signals: RunSignals, regressed_at: int | None) -> Findings:
    if not signals.run.samples:
        return
    from whyrl.doctor.mining.miner import mine_samples  # It imports SciPy, which a log of metrics does not need.

    yield from report_patterns(mine_samples(signals.run.samples))


def report_patterns(patterns: Sequence[LearnedPattern]) -> Findings:
    """Yield one finding for the likeliest patterns. It is never critical, since the user may want them."""
    if named := patterns[:MAX_NAMED]:
        evidence = " ".join(f"{each.describe()} {each.remark}".strip() for each in named)
        shown = [example for each in named for example in each.examples[: MAX_NAMED // len(named)]]
        examples = [f"[step {each.step}] {each.quote()}" for each in shown]
        searches = [each.search for each in named if each.search]
        yield Finding(SYMPTOM, "warning", named[0].onset_step, evidence, examples=examples, searches=searches)
