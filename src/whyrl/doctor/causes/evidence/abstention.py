"""This evidence shows whether a model has stopped saying that it does not know.

Rollouts cannot show that, since a model also stops giving up as it learns a task.
"""

import re

from whyrl.doctor.causes.evidence.context import Context
from whyrl.doctor.causes.evidence.registry import evidence

SET_NAME = re.compile(r"unanswerable|abstain|abstention|(?<![a-z])idk(?![a-z])", re.IGNORECASE)


@evidence("eval/", identifies="unrewarded-abstention")
def only_abstention_fell(log: Context) -> str | None:
    fell = log.finding("eval-regression")
    names = fell.signals if fell and not log.score_fell else []
    if not names or not all(map(SET_NAME.search, names)) or len(names) == len(log.signals.evals):
        return None
    scores = log[names[0]].values
    rose_first = scores.max() - scores[0] > 0.2 * (scores[0] - scores[-1])  # Then abstention was rewarded.
    return None if rose_first else f"only {names[0]} fell, and by its name it tests abstention"


@evidence(rules_out="unrewarded-abstention")
def no_sign_of_lost_abstention(log: Context) -> str | None:
    return None if only_abstention_fell(log) else "nothing shows that the model has stopped abstaining"
