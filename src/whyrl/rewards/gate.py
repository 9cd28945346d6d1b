"""The correctness gate."""

import math


def gated(correctness: float | None, auxiliary: float | None) -> float | None:
    """`c + c * sigmoid(c) * auxiliary`: auxiliary rewards pay only as far as the answer is correct.

    Unscored correctness (None or NaN) stays unscored. An auxiliary of None or NaN does not apply.
    """
    if correctness is None or math.isnan(correctness):
        return None
    # Below zero the formula would turn a bonus into a penalty, so a grader that scores -1 keeps the gate shut.
    if correctness <= 0 or auxiliary is None or math.isnan(auxiliary):
        return float(correctness)
    return correctness + correctness / (1 + math.exp(-correctness)) * auxiliary
