"""Take a normalised answer apart: lists, sets, points, matrices and the sides of equations."""

import re

from whyrl.rewards.math.notation import depths

MAX_BRACKETS_DEEP = 20

_SEPARATOR = r"[,;]? ?\b(?:or|and)\b|[,;]"
EQUALS = r"(?<![<>!])=|\\approx|\\in\b"
INEQUALITY = re.compile(r"[<>]|\\(?:le|ge|neq?|lt|gt)\b")
NAME = re.compile(r"(?:[^\W\d]+|\\[a-zA-Z]+ ?[A-Z]*)(?:_\w|_\{[^{}]*\})?'*(?: ?\([\w, ]+\))?|\([a-z](?:, ?[a-z])+\)")
_MATRIX = re.compile(r"[(\[]? ?\\begin\{(?:[pb]?matrix|array\}\{[lcr]+)\}(.*?)\\end\{\w+\} ?[)\]]?")
_PLUS_MINUS = re.compile(r"\\pm(?![a-z]) ?")


def split(text: str, separator: str) -> list[str]:
    """Split at a pattern, but not inside brackets."""
    levels = list(depths(text))
    parts, start = [], 0
    for match in re.finditer(separator, text):
        if levels[match.start()] == 0:
            parts.append(text[start : match.start()].strip())
            start = match.end()
    return [*parts, text[start:].strip()]


def unbracket(text: str) -> tuple[str, str]:
    """Split `[1, 2)` into `[)` and `1, 2`. The brackets are empty unless one pair encloses the whole text."""
    match = re.fullmatch(r"(?:([(\[{])|\\(\{))(.*?)\\?([)\]}])", text)
    if match and 0 not in list(depths(text))[match.start(3) :]:
        return (match[1] or match[2]) + match[4], match[3].strip()
    return "", text


def list_items(text: str) -> list[str]:
    """Return the members of a list or a set, with ± expanded into two."""
    brackets, inside = unbracket(text)
    if len(sides := split(text, "=")) == 2 and NAME.fullmatch(sides[0]):
        names, values = coordinates(sides[:1]), coordinates(sides[1:])
        if names and len(names) == len(values):  # (a, b) = (2, 9)
            return [f"{name}={value}" for name, value in zip(names, values, strict=True)]
    items = [item for item in split(inside if brackets == "{}" else text, _SEPARATOR) if item] or [text]
    return [_PLUS_MINUS.sub(sign, item) for item in items for sign in ("+-" if _PLUS_MINUS.search(item) else "+")]


def are_conditions(items: list[str]) -> bool:
    return len(items) > 1 and all(map(INEQUALITY.search, items))


def join_conditions(text: str, items: list[str]) -> str:
    """Join inequalities with `and` or `or`, since they describe one set and must be parsed together."""
    return (" and " if " and " in text else " or ").join(items)


def coordinates(items: list[str]) -> list[str]:
    brackets, inside = unbracket(items[0])
    parts = split(inside, "[,;]")
    return parts if len(items) == 1 and len(parts) > 1 and (brackets == "()" or len(parts) > 2) else []


def assigned_names(items: list[str]) -> set[str]:
    """Return the unknowns that the items assign to. x_1 and x_2 are roots of one unknown."""
    return {sides[0].partition("_")[0] for item in items if len(sides := split(item, EQUALS)) > 1}


def matrix_rows(text: str) -> list[list[str]]:
    match = _MATRIX.fullmatch(text)
    rows = match[1].split(r"\\") if match and r"\begin" not in match[1] else []
    return [[cell.strip() for cell in row.split("&")] for row in rows if row.strip()]


def matrix_cells(text: str) -> list[str]:
    return [cell for row in matrix_rows(text) for cell in row]


def is_grouping(brackets: str, inside: str) -> bool:
    return brackets in ("()", "[]") and len(split(inside, "[,;]")) == 1


def too_deep(text: str) -> bool:
    return max(depths(text), default=0) > MAX_BRACKETS_DEEP
