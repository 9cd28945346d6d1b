"""Numbers and quotations as findings print them."""

from whyrl.stats.series import Change

QUOTE_LENGTH = 240


def number(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e6 else f"{value + 0.0:.3g}"


def moved(change: Change) -> str:
    verb = "rose" if change.after > change.before else "fell"
    return f"{verb} from {number(change.before)} to {number(change.after)}"


def clause(evidence: str) -> str:
    """The first sentence, fit to stand inside another."""
    sentence = evidence.partition(". ")[0].rstrip(".")
    return sentence if sentence[:2].isupper() else sentence[0].lower() + sentence[1:]


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def quote(text: str) -> str:
    """A completion on one line, with its middle left out if it is long: the answer is at the end."""
    line = " ".join(text.split())
    if len(line) <= QUOTE_LENGTH:
        return line or "(empty)"
    return f"{line[: QUOTE_LENGTH // 3]} … {line[-2 * QUOTE_LENGTH // 3 :]}"
