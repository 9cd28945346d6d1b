"""For whoever watches a live run: when to look, and when to halt it."""

from whyrl.doctor.diagnosis import Diagnosis, Finding

FALLS = ("reward-collapse", "eval-regression", "reward-hacking")


def reason_to_stop(diagnosis: Diagnosis) -> Finding | None:
    """The critical finding for which the run should halt, if any: a fall in its results, or else the first.

    The doctor calls a mechanism critical only beside harm: KL with a falling eval, say, or low entropy with no reward
    variance and no gain. Low entropy by itself never halts a run. The book's best run had it.
    """
    critical = [f for f in diagnosis.findings if f.severity == "critical" and f.id != "entropy-collapse"]
    return min(critical, key=lambda finding: finding.id not in FALLS, default=None)


def is_review_due(step: int) -> bool:
    """A review reads the whole log, so a long run gets one every few steps."""
    return step % min(10, 1 + step // 200) == 0
