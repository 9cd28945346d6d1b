"""These phrases recur in the sentences of findings."""

from whyrl.formatting import number
from whyrl.stats.series import Change

SUBJECTS = {"teacher_kl": "Teacher KL", "grad_norm": "The gradient norm", "kl": "KL"}


def describe_change(change: Change) -> str:
    verb = "rose" if change.after > change.before else "fell"
    return f"{verb} from {number(change.before)} to {number(change.after)}"


def capitalize_signal(signal: str) -> str:
    """Return a signal's name as the start of a sentence. A key such as eval/math keeps its case."""
    return SUBJECTS.get(signal) or (signal if "/" in signal else signal.capitalize())


def as_clause(evidence: str) -> str:
    """Return the first sentence of a finding's evidence, in a form that fits inside another sentence."""
    sentence = evidence.partition(". ")[0].rstrip(".")
    return sentence if sentence[:2].isupper() else sentence[0].lower() + sentence[1:]
