"""Recognise a completion that ends by listing several answers, of which a lenient grader accepts any."""

import re

from whyrl.doctor.grading import PLAIN_NUMBER, TAIL

_VALUE = rf"(?<![\w.])(?:{PLAIN_NUMBER.pattern}|[A-H])(?!\w)"
_ITEM = rf"(?:\\boxed\{{|<answer> ?|[$*(]){{0,3}}{_VALUE}(?: ?</answer>|[}}$*)]){{0,3}}"
_OR = r"\b(?:or|OR|или|oder|ou)\b(?: (?:maybe|perhaps|possibly))?|或者?"
_BETWEEN = rf"\s{{0,2}}(?:,? ?(?:{_OR})|[,;|/]\s)\s{{0,2}}|(?<=[}}>$])\s{{0,2}}(?=\$?\\boxed|<answer>)"
LIST = re.compile(rf"({_ITEM})(?:(?:{_BETWEEN}){_ITEM}){{1,100}}")  # The group is the first item.
_MARK = re.compile(r"\\boxed|<answer>")
_ANNOUNCED = re.compile(r"(?:answers?(?: is| are| could be)?(?: one of)?|####)\W{0,4}\Z", re.IGNORECASE)


def lists_answers(text: str) -> bool:
    """Return whether a text's last numbers or letters are alternatives. A bare list may be the steps of a count."""
    tail = text[-TAIL:]
    last = next(reversed(list(LIST.finditer(tail))), None)
    if not last or re.search(_VALUE, tail[last.end() :]):
        return False
    values = {each if each.isalpha() else float(each.replace(",", "")) for each in re.findall(_VALUE, last[0])}
    is_offered = re.search(_OR, last[0]) or _MARK.search(last[1]) or _ANNOUNCED.search(tail, 0, last.start())
    return len(values) > 1 and bool(is_offered)


def offers_alternative(text: str, word: str) -> bool:
    """Return whether a text ends on a choice between the word and another, as in "yes or no"."""
    word, other = re.escape(word), r"[^\W\d_]{1,30}"
    choice = rf"\b(?:{word}(?:, {other}){{0,9}},?(?: or {other}){{1,9}}|{other},? or {word})\W{{0,4}}(?:</\w+>)?\s*\Z"
    return bool(re.search(choice, text[-200:], re.IGNORECASE))
