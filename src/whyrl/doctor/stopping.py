"""For whoever watches a live run: when to look, and when to halt it."""

from whyrl.doctor.diagnosis import Diagnosis, Finding


def reason_to_stop(diagnosis: Diagnosis) -> Finding | None:
    """The first critical finding, if the run should halt.

    The doctor calls a mechanism critical only beside harm: KL with a falling eval, say, or low entropy with no reward
    variance and no gain. Low entropy by itself never halts a run. The book's best run had it.
    """
    critical = [finding for finding in diagnosis.findings if finding.severity == "critical"]
    return critical[0] if any(finding.id != "entropy-collapse" for finding in critical) else None


def is_review_due(step: int) -> bool:
    """A review reads the whole log, so a long run gets one every few steps."""
    return step % min(10, 1 + step // 200) == 0
