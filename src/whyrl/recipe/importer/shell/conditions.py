"""`test`, `[` and `[[` are decided here. The result is None where it depends on a file or on a command's output."""

import operator
from fnmatch import fnmatchcase

from whyrl.recipe.importer.shell.expansion import UNKNOWN, UNSET

COMPARISONS = {f"-{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}


def decide(words: list[str]) -> bool | None:
    """Decide a test from its expanded words. A variable that the script never sets counts as empty."""
    if "(" in words:
        return None
    for connectives, decisive in ((("||", "-o"), True), (("&&", "-a"), False)):
        if at := next((index for index, word in enumerate(words) if word in connectives), 0):
            sides = decide(words[:at]), decide(words[at + 1 :])
            return decisive if decisive in sides else None if None in sides else not decisive
    if words[:1] == ["!"]:
        return negate(decide(words[1:]))
    words = [UNSET.sub("", word) for word in words]
    if any(map(UNKNOWN.search, words)):
        return None
    match words:
        case [] | ["-n", ""]:
            return False
        case [value] | ["-n", value]:
            return bool(value)
        case ["-z", value]:
            return not value
        case [left, "=" | "==" | "!=" as relation, right]:
            return (left == right or fnmatchcase(left, right)) != (relation == "!=")
        case [left, relation, right] if relation in COMPARISONS:
            try:
                return bool(COMPARISONS[relation](int(left), int(right)))
            except ValueError:
                return None
    return None


def negate(result: bool | None) -> bool | None:
    return None if result is None else not result
