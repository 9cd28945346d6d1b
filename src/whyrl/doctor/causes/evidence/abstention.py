"""This evidence shows whether a model has stopped saying that it does not know."""

import re

from whyrl.doctor.causes.evidence.context import Context
from whyrl.doctor.causes.evidence.registry import evidence

ABSTAINS = re.compile(
    r"\bI (?:do not|don['’]t) know|\bcannot be (?:determined|answered)|\b(?:not enough|insufficient) information"
    r"|\bunanswerable",
    re.IGNORECASE,
)
SET_NAME = re.compile(r"unanswerable|abstain|abstention|(?<![a-z])idk(?![a-z])", re.IGNORECASE)
SAMPLES, MIN_ABSTENTIONS = 200, 10  # Of this many completions at the start, at least that many must abstain.


@evidence(identifies="unrewarded-abstention")
def abstention_lost(log: Context) -> str | None:
    if log.score_fell or not (fell := log.finding("eval-regression")):
        return None
    if name := next(filter(SET_NAME.search, fell.signals), None):
        scores = log[name].values
        if scores.max() - scores[0] > 0.2 * (scores[0] - scores[-1]):  # It rose at first, so abstention was rewarded.
            return None
        return f"{name} is the set that fell, and by its name it tests abstention"
    samples = log.run.samples
    if len(samples) < 2 * SAMPLES:
        return None
    first, last = (
        [each for each in part if ABSTAINS.search(each.completion[-200:])]
        for part in (samples[:SAMPLES], samples[-SAMPLES:])
    )
    lowest = min((score for each in samples[:SAMPLES] if (score := log.graded.score(each)) is not None), default=None)
    is_unrewarded = lowest is not None and all(log.graded.score(each) in (lowest, None) for each in first)
    if is_unrewarded and len(first) >= max(MIN_ABSTENTIONS, 5 * len(last)):
        counts = f"{len(first)} of the first {SAMPLES} completions abstain, and {len(last)} of the last {SAMPLES}"
        return f"{counts}; an abstention got the lowest reward"
    return None


@evidence(rules_out="unrewarded-abstention")
def no_sign_of_lost_abstention(log: Context) -> str | None:
    return None if abstention_lost(log) else "nothing shows that the model has stopped abstaining"
