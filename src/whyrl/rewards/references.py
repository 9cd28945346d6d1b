"""This module reads reference answers in the forms that data sets hold them."""

import math
import re
from typing import Any

ACCEPTED = "golden_answers"  # This column lists all of a problem's right answers, as in FlashRAG's files.

_QUOTED = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
# This matches a list of strings as JSON, Python or NumPy write it. Bare numbers, as in [1, 2], are an interval.
_WRITTEN_LIST = re.compile(rf"[\[(]\s*(?:(?:{_QUOTED})\s*+,?\s*+)++[\])]|\[\s*\]", re.DOTALL)
_ESCAPE = re.compile(r"""\\(?:u([0-9a-fA-F]{4})|([\\'"/]))""")


def accepted_answers(gold: Any) -> list[str]:
    """Return the right answers in a string, a number, an array, or a list that may be written out as in a CSV file."""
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
    """Strip the quotes. Unlike JSON and Python, leave `\\frac` alone where its backslash was not doubled."""
    return _ESCAPE.sub(lambda match: match[2] or chr(int(match[1], 16)), quoted[1:-1]).strip()
