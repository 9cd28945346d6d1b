"""Decide, for a live run, when to diagnose it, when to stop it, and which weights to go back to."""

from whyrl.doctor.detectors.registry import symptoms_in
from whyrl.doctor.diagnosis import Category, Diagnosis, Finding, StartupFinding, Tag

FALLS = symptoms_in(Category.SCORE_DROP)
# These are measured on a step's update or after it. Every other signal describes the weights that sampled its rollouts.
AFTER_ROLLOUTS = ("eval/", "grad_norm", "loss", "clip_fraction", "ratio_max", "lr", "time/", "memory")


def reason_to_stop(diagnosis: Diagnosis) -> Finding | None:
    """Return the finding for which the run should stop, if any: a critical drop in a score, or another critical one.

    Most symptoms are critical only together with worse results, such as high KL with a falling eval. Low entropy alone
    never stops a run: the best run in What Broke & Why had it.
    """
    logged = [finding for finding in diagnosis.findings if not isinstance(finding, StartupFinding)]
    critical = [f for f in logged if f.severity == "critical" and f.id != "entropy-collapse"]
    return min(critical, key=lambda finding: finding.id not in FALLS, default=None) or _find_stuck_agent(diagnosis)


def _find_stuck_agent(diagnosis: Diagnosis) -> Finding | None:
    """Return the stall of an agent with zero reward variance. Nothing is broken, but nothing will change either."""
    warnings = {finding.id: finding for finding in diagnosis.findings if finding.severity == "warning"}
    stall = warnings.get("no-learning")
    return stall if stall and stall.tag is Tag.AGENT_NEVER_SUCCEEDS and "no-reward-variance" in warnings else None


def is_review_due(step: int) -> bool:
    """Return whether to diagnose now. That reads the whole log, so a long run does it only every few steps."""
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
