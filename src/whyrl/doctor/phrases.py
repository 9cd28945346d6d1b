"""These phrases recur in the sentences of findings."""

from whyrl.formatting import number
from whyrl.stats.series import Change

SUBJECTS = {"teacher_kl": "Teacher KL", "grad_norm": "The gradient norm", "kl": "KL"}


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
