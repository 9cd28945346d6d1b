"""References as data sets hold them."""

import math
from typing import Any

ACCEPTED = "golden_answers"  # the column under which a problem lists every right answer, as in FlashRAG's files


def accepted_answers(gold: Any) -> list[str]:
    """A string, a number, or a list or array of them, as the strings that count as right. Missing values give none."""
    gold = gold.tolist() if hasattr(gold, "tolist") else gold
    if isinstance(gold, list | tuple | set | frozenset):
        return [answer for item in gold for answer in accepted_answers(item)]
    if gold is None or isinstance(gold, dict | bytes) or (isinstance(gold, float) and math.isnan(gold)):
        return []
    text = str(gold).strip()
    return [text] if text else []
