"""Part a value from the unit or the noun that follows it."""

import re
from string import ascii_lowercase
from typing import NamedTuple

_SPELLINGS = {
    "%": "percent percentage pct",
    "°": "deg degree",
    "rad": "radian",
    "mm": "millimeter millimetre",
    "cm": "centimeter centimetre",
    "m": "meter metre",
    "km": "kilometer kilometre",
    "in": "inch inches",
    "ft": "foot feet",
    "yd": "yard",
    "mi": "mile",
    "mg": "milligram",
    "g": "gram",
    "kg": "kilogram",
    "lb": "pound",
    "oz": "ounce",
    "ml": "milliliter millilitre",
    "l": "liter litre",
    "s": "second",
    "min": "minute",
    "h": "hr hour",
    "day": "",
    "week": "",
    "month": "",
    "year": "",
    "dollar": "usd",
    "cent": "",
    "am": "a.m",
    "pm": "p.m",
}
_UNITS = {spelling: unit for unit, spellings in _SPELLINGS.items() for spelling in (unit, *spellings.split())}
_SCALES = {"hundred": 2, "thousand": 3, "million": 6, "billion": 9, "trillion": 12}
# Words that change or blur the value: "5 squared" and "5 or more" are not 5.
_NOT_UNITS = re.compile(
    r"(?i)\b(?:or|and|not|no|plus|minus|times|over|squared|cubed|factorial|root|dozens?|half|halves|thirds?|fourths?"
    r"|fifths?|tenths?|hundredths?|least|most|maybe|wrong|incorrect)\b"
)
_WORD = r"(?:[^\W\d_]|[°%'./])+(?:\^\{[23]\}|\^\{-[123]\})?"
_TAIL = re.compile(rf"(?:(?<=[\d}})])|(?<=\\pi)) ?(?=[^\W\d_]|[°%])({_WORD}(?:[ -]{_WORD}){{0,5}})$")
_BASE = re.compile(r"([0-9A-F]+)_\{? ?(\d+) ?\}?")


class Quantity(NamedTuple):
    value: str
    unit: str = ""
    """Empty if there is none, or if it is a mere noun."""


def read_quantity(text: str, *, variables: bool = True) -> Quantity:
    """`variables`: whether the m of `5m` could be one, rather than metres."""
    text = text.replace(" ^", "^")
    if (match := _BASE.fullmatch(text)) and text[0].isdigit():
        return Quantity(match[1], f"base {match[2]}")
    match = _TAIL.search(text)
    if not match or re.search(r"\\(?:sin|cos|tan|cot|sec|csc)", text):  # in sin 20°, the degrees are the argument's
        return Quantity(text)
    if _NOT_UNITS.search(re.sub(r"(?<=\w) (?:squared|cubed)", "", match[1])):
        return Quantity(text)
    value, words = text[: match.start()].strip(), re.findall(r"[%°]|[^\s%°]+", match[1].lower())
    if words[0] in _SCALES:
        return Quantity(f"{value}e{_SCALES[words[0]]}")
    head = re.split(r"[/^]", words[0])[0]
    unit = _UNITS.get(head) or (_UNITS.get(head.removesuffix("s"), "") if len(head) > 2 else "")
    spaced = text[match.start()] == " "
    if unit and (spaced or len(head) > 1 or unit in "%°" or not variables):
        # A rate has too many spellings to tell two apart.
        return Quantity(value, "" if "/" in match[1] or "per" in words else unit)
    # Letters that could be variables stay: 2x, 3 ab, 4 xyz, 5 i.
    is_noun = (
        (spaced and len(head) > 2 and head not in ascii_lowercase)
        or head in ("st", "nd", "rd", "th", "sq")
        or not head.isascii()
    )
    is_symbol = spaced and re.fullmatch(r"[NJWVKL]|k[NJWV]|Hz|Pa", match[1])
    return Quantity(value) if (is_noun and not re.search("[α-ω]", head)) or is_symbol else Quantity(text)
