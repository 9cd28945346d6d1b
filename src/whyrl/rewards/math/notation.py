"""This module normalises the many spellings of an answer."""

import re
import unicodedata
from collections.abc import Iterator

FUNCTIONS = "arcsin|arccos|arctan|sinh|cosh|tanh|sin|cos|tan|cot|sec|csc|ln|log|exp|sqrt|pi"

_SYMBOLS = str.maketrans(
    dict.fromkeys("−–—‐‑", "-")
    | dict.fromkeys("\u200b\u200c\u200d\ufeff", "")
    | {"⁄": "/", "∕": "/", "。": ".", "、": ",", "×": r"\times ", "·": r"\cdot ", "⋅": r"\cdot ", "÷": r"\div "}
    | {"π": r"\pi ", "∞": r"\infty ", "√": r"\sqrt ", "±": r"\pm ", "∪": r"\cup ", "∈": r"\in ", "…": r"\ldots "}
    | {"≤": r"\le ", "≥": r"\ge ", "≠": r"\ne ", "≈": r"\approx ", "∅": r"\emptyset ", "ℝ": r"\mathbb{R}"}
    | {"α": r"\alpha ", "β": r"\beta ", "θ": r"\theta ", "λ": r"\lambda ", "º": "°", "℃": "°C", "℉": "°F"}
)
_WRAPPER = re.compile(
    r"\\(?:text(?:bf|it|rm|normal|tt|sf)?|math(?:rm|bf|it|sf)|mbox|boldsymbol|bm|underline|boxed|fbox|(?:text)?color\{\w+\})"
    r"\s*\{((?:[^{}]|\{[^{}]*\})*)\}"
)
_BEFORE_UNWRAPPING = [
    (r"\\\\(?=[dt]?frac|sqrt|pi|text|left|right|infty)(?!.*\\end)", r"\\"),  # escaped once too often
    (r"(?<!\\)\\[()\[\]]|\\?\$|[€£¥₹]|`", ""),
    (r"\\(?:left|right|[bB]igg?[lr]?)(?![a-zA-Z])\.?|\\(?:displaystyle|textstyle|rm|bf)(?![a-zA-Z])", ""),
    (r"(?<=\d)(?:,\\!|\{,\}|\\,|\\ )\s*(?=\d{3}(?!\d))|\\!", ""),
    (r"(?<=\d)\{,\}(?=\d)", "."),
    (r"(?<!\\)\\[,;: ]|\\q?quad|~|\s+", " "),
    (r"(?<=[\w)])\*\*(?=[\w(-])", "^"),
    (r"\*\*+|^ ?[*_]+|[*_]+\.? ?$", ""),
    (r"\\[dtc]frac", r"\\frac"),
    (r"\^ ?(?:\\circ|\{ ?\\circ ?\})|\\(?:text)?degree\b", "°"),
    (r"\\%", "%"),
    (r"\b(?:np|numpy|math)\.(?=[a-z]{2})", ""),  # Minerva's references hold np.arcsin(10/13)
    (r"^ ?\{?([\w. -]+?) ?\\over(?![a-z]) ?([\w. -]+)\}? ?$", r"\\frac{\1}{\2}"),
]
_AFTER_UNWRAPPING = [
    (r"\\frac ?(\d|\{[^{}]*\}) ?(\d)", r"\\frac{\1}{\2}"),
    (r"\\frac ?(\d) ?\{", r"\\frac{\1}{"),
    (r"\\frac\{\{([^{}]*)\}\}", r"\\frac{\1}"),
    (rf"(?<![a-zA-Z\\])({FUNCTIONS})(?![a-zA-Z])", r"\\\1"),
    (r"(?i)(?<![a-z\\])inf(?:inity)?\b", r"\\infty"),
    (r"\+ ?\\infty(?= ?(?:[)\]]|$))", r"\\infty"),
    (r"\\sqrt ?(\d+|[a-z]\b)", r"\\sqrt{\1}"),
    (r"\^ ?(-?\d+)", r"^{\1}"),
    (r"<=|\\leq(?:slant)?", r"\\le "),
    (r">=|\\geq(?:slant)?", r"\\ge "),
    (r"\\[lc]?dots|\.\.\.+", r"\\ldots "),
    (r"\\varnothing|^ ?(?:\\\{ ?\\\}|(?i:no solutions?|(?:the )?empty set)\.?) ?$", r"\\emptyset"),
    (r"\\langle", "("),
    (r"\\rangle", ")"),
    (r"(?<=[)\]]) ?U ?(?=[(\[])", r"\\cup "),
    (r"^ ?\\\{ ?[a-z] ?(?:\\in ?\\mathbb\{R\} ?)?(?:\\mid|[|:])([^|]*)\\\} ?$", r"\1"),  # {x | x > 1}
    (r"(?i)^ ?(?:the )?(?:final )?answer(?: is|:)", ""),
    (r"(?i)^ ?(?:about|approximately|exactly|\\approx|=) ?", ""),
    (r" +", " "),
]
# These words are part of a value. Without them, "negative 4" and "4 and a half" would be read as 4.
_IN_WORDS = [
    (r"(?i)\bnegative (?=\d)|(?:^|(?<=\bis )|(?<=[:=] ))minus (?=\d)", "-"),
    (r"(?i)(?<=\d) and (?:a|one)[ -]half\b", " 1/2"),
    (r"(?i)\b(?:the )?square root of (\d+)(?![.,/]?\d)", r"\\sqrt{\1}"),
]
_CHOICE = re.compile(r"(?:(?i:option|choice) )?(?:\( ?([A-Ja-j]) ?\)|([A-Ja-j])(?:$|[).:]))(.*)")
_GROUPED = re.compile(r"(?<![\d.])(?<!\d,)[1-9]\d{0,2}(?:(?:,\d{3})+|(?: \d{3})+(?!/)|(?:,\d\d)+,\d{3})(?!,?\d)")


def normalize(text: str) -> str:
    """Return LaTeX without markup that has no meaning: delimiters, fonts, spacing, currency, thousands separators."""
    text = _ascii(text)
    for pattern, replacement in _BEFORE_UNWRAPPING:
        text = re.sub(pattern, replacement, text)
    for _ in range(4):
        text = _WRAPPER.sub(r" \1 ", text)
    for pattern, replacement in _AFTER_UNWRAPPING:
        text = re.sub(pattern, replacement, text)
    return _ungroup(_brace_arguments(text)).strip().rstrip(".,; ")


def words_to_symbols(text: str) -> str:
    for pattern, replacement in _IN_WORDS:
        text = re.sub(pattern, replacement, text)
    return text


def without_choice(text: str) -> str:
    """Drop a leading choice letter, so that `(B) 12` becomes `12`."""
    match = re.fullmatch(r"\( ?[A-E] ?\) (.+)", text)
    return match[1] if match and read_choice(text) else text


def read_choice(text: str) -> str | None:
    """Return the letter in `B`, `(B) 12` or `Option B`, or None if the text names another choice too."""
    match = _CHOICE.fullmatch(text)
    if not match or re.search(r"\([A-J]\)|\b[A-J][).:]|(?:\bor|\band|[,/]) ?\(?[A-Ja-j]\b|^ ?[A-J]$", match[3]):
        return None
    return (match[1] or match[2]).upper()


def depths(text: str) -> Iterator[int]:
    """Yield the number of open brackets before each character. Any kind closes any other, as in [0, 1)."""
    depth = 0
    for character in text:
        yield depth
        depth += (character in "([{") - (character in ")]}")


def _ascii(text: str) -> str:
    if text.isascii():
        return text
    # Separate these first, since NFKC would turn 2³ into 23, and 2½ into 21/2.
    text = re.sub("[⁻⁰¹²³⁴-⁹]+", r"^{\g<0>}", text.translate(_SYMBOLS))
    text = re.sub("[¼-¾⅐-⅞]", r" \g<0>", text)
    return unicodedata.normalize("NFKC", text).translate(_SYMBOLS)


def _brace_arguments(text: str) -> str:
    """Write the arguments in `\\sqrt(x+1)` and `2^(n-1)` in braces, as LaTeX does."""
    for match in reversed(list(re.finditer(r"(?:\\sqrt|\^) ?\(", text))):
        start = match.end() - 1
        levels = [*depths(text[start:] + " ")]
        if 0 in levels[1:]:
            end = start + levels.index(0, 1)
            text = f"{text[:start]}{{{text[start + 1 : end - 1]}}}{text[end:]}"
    return text


def _ungroup(text: str) -> str:
    """Drop thousands separators, except in a point, an interval or a set, where (2,100) is two numbers."""
    levels = list(depths(re.sub(r"(\\frac)\{([^{}]*)\}\{([^{}]*)\}", r"\1 \2  \3 ", text)))
    return _GROUPED.sub(lambda match: match[0] if levels[match.start()] else re.sub("[, ]", "", match[0]), text)
