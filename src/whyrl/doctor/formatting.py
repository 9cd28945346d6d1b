"""Numbers and quotations as findings print them."""

import math

from whyrl.stats.series import Change

QUOTE_LENGTH = 240
SUBJECTS = {"teacher_kl": "Teacher KL", "grad_norm": "The gradient norm", "kl": "KL"}


def number(value: float | None) -> str:
    """Three significant digits, in at most nine characters."""
    if value is None:
        return "-"
    if math.isnan(value):
        return "NaN"
    if 999.5 <= abs(value) < 1e6:
        return f"{value:,.0f}"
    return f"{value + 0.0:.3g}"  # adding 0 turns -0 into 0


def moved(change: Change) -> str:
    verb = "rose" if change.after > change.before else "fell"
    return f"{verb} from {number(change.before)} to {number(change.after)}"


def subject(signal: str) -> str:
    """A signal's name at the head of a sentence. One that is a key, such as eval/math, keeps its case."""
    return SUBJECTS.get(signal) or (signal if "/" in signal else signal.capitalize())


def clause(evidence: str) -> str:
    """The first sentence, fit to stand inside another."""
    sentence = evidence.partition(". ")[0].rstrip(".")
    return sentence if sentence[:2].isupper() else sentence[0].lower() + sentence[1:]


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def duration(seconds: float) -> str:
    """Return the time in the largest unit of which it holds at least two."""
    for unit, size in (("day", 86_400), ("hour", 3600), ("minute", 60)):
        if seconds >= 2 * size:
            return counted(round(seconds / size), unit)
    return counted(max(1, round(seconds)), "second")


def quote(text: str) -> str:
    """A completion on one line, with its middle left out if it is long: the answer is at the end."""
    line = " ".join(text.split())
    if len(line) <= QUOTE_LENGTH:
        return line or "(empty)"
    return f"{line[: QUOTE_LENGTH // 3]} … {line[-2 * QUOTE_LENGTH // 3 :]}"
