"""Find whole formulas in a line of prose, so that 3/4 is not read as 4, nor 12 + 30 as 30."""

import re
from dataclasses import dataclass

from whyrl.rewards.math.notation import FUNCTIONS

_TOKEN = re.compile(
    r"(?P<delimited>\$\$.+?\$\$|\\\(.+?\\\)|\\\[.+?\\\]|(?<![\\\d])\$(?![\d,.]+ [a-zA-Z]{2})[^$]+(?<!\\)\$(?!\d))"
    r"|(?P<operator>[-+*/^=<>−–×÷·±≤≥≠≈√∪⁄]|(?<=\d):(?=\d)"
    r"|(?<=\d )(?:x|plus|minus|times|divided by)(?= \d)"
    r"|\\(?:times|cdot|div|pm|approx|leq?|geq?|cup|in)(?![a-zA-Z]))"
    r"|(?P<open>[(\[{]|\\\{)|(?P<close>[)\]}]|\\\})"
    r"|(?P<suffix> ?(?:\\?%|°|(?:percent|hundred|thousand|million|billion|trillion|[ap]\.?m|[AP]\.?M)\b))"
    r"|(?P<value>\d+ \d+/\d+|\d{1,3}(?: \d{3})+(?!\d)"
    r"|(?:\d+(?:(?:,|\{,\}|,\\!|\\,)\d+)*(?:\.\d+)?|(?<![\w.])\.\d+)(?:[eE][-+]?\d+)?"
    rf"|\\[a-zA-Z]+|(?:{FUNCTIONS})(?![a-zA-Z])|[π∞¼-¾⅐-⅞⁻⁰¹²³⁴-⁹_]|[a-zA-Z](?![a-zA-Z'’])|(?<=\d)!(?= ?[-+*/=]))"
    r"|(?P<skip>\\[,;! $]|[ \t$€£¥₹])"
    r"|(?P<prose>[a-zA-Z][a-zA-Z'’]*\d*|.)"
)
_HAS_NUMBER = re.compile(r"(?<![\d_])\d|\\(?:pi|infty|frac|sqrt)|[π∞¼-¾⅐-⅞]")
_NEGATION = re.compile(r"(?i)(?:\bnot|n't|\bnever|\bthan|\binstead of)(?: be| equal(?: to)?)? ?$")
# These match the text between two candidates. With "or", any short text does.
_LISTED = re.compile(r"(?i)[\s,;]*(?:and\s*)?")
_ALTERNATIVE = re.compile(r"(?i)(?:[^.!?\n]{0,24}|[.!?]\s*)\b(?:or|alternatively)\b[^.!?\n]{0,24}")


@dataclass(frozen=True)
class Formula:
    start: int
    end: int
    text: str


def find_formulas(line: str) -> list[Formula]:
    """Return the formulas that hold a number and are not negated, as "not 41" is."""
    formulas = []
    for run in _runs(line):
        run = _trim(run)
        if run:
            start, end = run[0].start(), run[-1].end()
            if _HAS_NUMBER.search(line[start:end]) and not _NEGATION.search(line[max(0, start - 24) : start]):
                formulas.append(Formula(start, end, line[start:end]))
    return formulas


def find_expressions(line: str) -> list[str]:
    """Return every formula of a line, also those without a number, such as `(a+b)(a-b)`."""
    return [line[run[0].start() : run[-1].end()] for run in map(_trim, _runs(line)) if run]


def are_candidates(gap: str) -> bool:
    """Tell whether the answers on either side of `gap` are offered together, as a list or as alternatives."""
    gap = re.sub(r"\\text|\\q?quad|\\[()\[\],; ]|[$*{}]|\b[a-z](?:_\{?\d\}?)? ?=", " ", gap[:200])
    gap = re.sub(r" +", " ", gap)
    return len(gap) < 100 and bool(_LISTED.fullmatch(gap) or _ALTERNATIVE.fullmatch(gap))


def with_candidates(line: str, formulas: list[Formula], index: int) -> str:
    """Return one formula and the neighbours that are offered with it, separated by commas."""

    def joined(i: int) -> bool:
        gap = line[formulas[i].end : formulas[i + 1].start]
        return bool(gap.strip()) and are_candidates(gap)

    first = last = index % len(formulas)
    while first > 0 and joined(first - 1):
        first -= 1
    while last + 1 < len(formulas) and joined(last):
        last += 1
    return ", ".join(formula.text for formula in formulas[first : last + 1])


def _runs(line: str) -> list[list[re.Match[str]]]:
    """Split a line into runs of math tokens. A run ends at a word, and where two operands meet across a space."""
    runs: list[list[re.Match[str]]] = [[]]
    braces = brackets = 0
    for token in _TOKEN.finditer(line):
        kind, run = token.lastgroup, runs[-1]
        if kind == "skip":
            continue
        if kind == "prose" and not (braces or (brackets and token[0] == ",")):
            runs.append([])
            brackets = 0
            continue
        if run and not braces and not brackets and _are_apart(run[-1], token):
            runs.append([])
        runs[-1].append(token)
        step = (kind == "open") - (kind == "close")
        braces = max(0, braces + step * (token[0] in "{}"))
        brackets = max(0, brackets + step)
    return runs


def _are_apart(left: re.Match[str], right: re.Match[str]) -> bool:
    if left.end() == right.start() or (left[0].startswith("\\") and left.lastgroup == "value"):
        return False
    if right.lastgroup == "value" and right[0].startswith("\\"):
        return left[0].isalpha()
    return left.lastgroup not in ("operator", "open") and right.lastgroup in ("value", "open", "delimited")


def _trim(run: list[re.Match[str]]) -> list[re.Match[str]]:
    """Strip the surrounding prose's brackets and dashes. A dangling `+` stays, since that sum was cut off."""
    balance = sum((token.lastgroup == "open") - (token.lastgroup == "close") for token in run)
    while run:
        first, last = run[0], run[-1]
        is_sign = first[0] in "-−–" and len(run) > 1 and not first.string[first.end()].isspace()
        is_hyphen = first.start() > 0 and first.string[first.start() - 1].isalpha() and first[0].isascii()
        is_infix = first.lastgroup == "operator" and first[0] not in ("√", "±", r"\pm", "<", ">")
        if is_infix and (is_hyphen or not is_sign):
            run = run[1:]
        elif balance > 0 and first.lastgroup == "open":
            run, balance = run[1:], balance - 1
        elif balance < 0 and last.lastgroup == "close":
            run, balance = run[:-1], balance + 1
        elif last.lastgroup == "operator" and (last[0] in "*–" or last.string[last.end() :][:1].isalpha()):
            run = run[:-1]  # 5-day, 3/hour
        else:
            break
    return run
