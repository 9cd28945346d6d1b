"""References as data sets hold them."""

import math
import re
from typing import Any

ACCEPTED = "golden_answers"  # the column under which a problem lists every right answer, as in FlashRAG's files

_QUOTED = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
# A list of texts as JSON, Python or NumPy write it. A list of bare numbers, such as [1, 2], is an interval.
_WRITTEN_LIST = re.compile(rf"[\[(]\s*(?:(?:{_QUOTED})\s*+,?\s*+)++[\])]|\[\s*\]", re.DOTALL)
_ESCAPE = re.compile(r"""\\(?:u([0-9a-fA-F]{4})|([\\'"/]))""")


def accepted_answers(gold: Any) -> list[str]:
    """A string, a number, or a list or array of them, as the strings that count as right. Missing values give none.

    A list may also be written out as text, as a CSV file has it.
    """
    gold = gold.tolist() if hasattr(gold, "tolist") else gold
    if isinstance(gold, list | tuple | set | frozenset):
        return [answer for item in gold for answer in accepted_answers(item)]
    if gold is None or isinstance(gold, dict | bytes) or (isinstance(gold, float) and math.isnan(gold)):
        return []
    text = str(gold).strip()
    if _WRITTEN_LIST.fullmatch(text):
        return [item for quoted in re.findall(_QUOTED, text, re.DOTALL) if (item := _unquoted(quoted))]
    return [text] if text else []


def _unquoted(quoted: str) -> str:
    """Unlike JSON and Python, this leaves `\\frac` and `\\times` alone where their backslash was not doubled."""
    return _ESCAPE.sub(lambda match: match[2] or chr(int(match[1], 16)), quoted[1:-1]).strip()
