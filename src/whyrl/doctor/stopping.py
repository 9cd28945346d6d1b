"""For whoever watches a live run: when to look, and when to halt it."""

from whyrl.doctor.diagnosis import Diagnosis, Finding, StartupFinding

FALLS = ("reward-collapse", "eval-regression", "reward-hacking")


def reason_to_stop(diagnosis: Diagnosis) -> Finding | None:
    """The finding for which the run should halt, if any: a critical fall in its results, or another critical one.

    The doctor calls a mechanism critical only beside harm: KL with a falling eval, say, or low entropy with no reward
    variance and no gain. Low entropy by itself never halts a run. The book's best run had it.
    """
    logged = [finding for finding in diagnosis.findings if not isinstance(finding, StartupFinding)]
    critical = [f for f in logged if f.severity == "critical" and f.id != "entropy-collapse"]
    return min(critical, key=lambda finding: finding.id not in FALLS, default=None) or _dead_end(diagnosis)


def _dead_end(diagnosis: Diagnosis) -> Finding | None:
    """A stalled agent whose groups tie. Nothing has broken, but with no gradient nothing will change either."""
    warnings = {finding.id: finding for finding in diagnosis.findings if finding.severity == "warning"}
    stall = warnings.get("no-learning")
    return stall if stall and "turns" in stall.signals and "no-reward-variance" in warnings else None


def is_review_due(step: int) -> bool:
    """A review reads the whole log, so a long run gets one every few steps."""
    return step % min(10, 1 + step // 200) == 0
