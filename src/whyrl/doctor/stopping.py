"""For whoever watches a live run: when to look, when to halt it, and which weights to go back to."""

from whyrl.doctor.detectors.registry import symptoms_in
from whyrl.doctor.diagnosis import Category, Diagnosis, Finding, StartupFinding, Tag

FALLS = symptoms_in(Category.SCORE_DROP)
# These are measured on a step's update or after it. Every other signal describes the weights that sampled its rollouts.
AFTER_ROLLOUTS = ("eval/", "grad_norm", "loss", "clip_fraction", "ratio_max", "lr", "time/", "memory")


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
    return stall if stall and stall.tag is Tag.AGENT_NEVER_SUCCEEDS and "no-reward-variance" in warnings else None


def is_review_due(step: int) -> bool:
    """A review reads the whole log, so a long run gets one every few steps."""
    return step % min(10, 1 + step // 200) == 0


def last_good_weights(diagnosis: Diagnosis) -> int | None:
    """Return the last step after whose update the weights of a broken run were still good.

    A step's rollouts are sampled before its update, so a drop in reward at step n was caused by update n - 1.
    """
    if diagnosis.last_good_step is None:
        return None
    onsets = [
        finding.onset_step
        for finding in diagnosis.findings
        if finding.severity == "critical" and finding.onset_step is not None
        if finding.signals and not finding.signals[0].startswith(AFTER_ROLLOUTS)
    ]
    return max(0, min([diagnosis.last_good_step, *(onset - 2 for onset in onsets)]))
