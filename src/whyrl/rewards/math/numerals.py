"""This module reads plain numbers exactly and without sympy, and separates a value from its unit or noun."""

import re
from dataclasses import dataclass
from fractions import Fraction
from string import ascii_lowercase
from typing import NamedTuple

MAX_POWER_BITS = 20_000

_UNSIGNED = r"(?:[0-9]+\.?[0-9]*|\.[0-9]+)"
_SIGNED = rf"[+-]?{_UNSIGNED}"
_EXPONENT = r"\{?\(?([+-]?[0-9]{1,4})\)?\}?"
_DECIMAL = re.compile(_UNSIGNED)
_SCIENTIFIC = re.compile(rf"({_UNSIGNED})(?:[eE]|\s*(?:\\times|\\cdot|\*|x)\s*10\s*\^\s*){_EXPONENT}")
_TERM = rf"\s*({_SIGNED}|[0-9]+\^\{{[0-9]+\}})\s*"
_FRACTION = re.compile(
    rf"(?:([0-9]+)(?:\s+(?=[0-9]+ ?/)|\s*(?=\\)))?(?:\\frac\{{{_TERM}\}}\{{{_TERM}\}}|(?![+-]){_TERM}[/:]{_TERM})"
)
_REPEATING = re.compile(r"([0-9]*)\.([0-9]*)\\(?:overline|bar|dot)\{?([0-9]+)\}?")
_POWER = re.compile(rf"([0-9]+)\s*\^\s*{_EXPONENT}")

_SMALL = "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen"
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_ONES = f"{_SMALL} seventeen eighteen nineteen".split()
_SPELT = {word: value for value, word in enumerate(_ONES)} | {
    f"{tens}-{_ONES[ones]}" if ones else tens: 10 * index + ones
    for index, tens in enumerate(_TENS.split(), start=2)
    for ones in range(10)
}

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
# These words change or blur the value: "5 squared" and "5 or more" are not 5.
_NOT_UNITS = re.compile(
    r"(?i)\b(?:or|and|not|no|plus|minus|times|over|squared|cubed|factorial|root|dozens?|half|halves|thirds?|fourths?"
    r"|fifths?|tenths?|hundredths?|least|most|maybe|wrong|incorrect)\b"
)
_WORD = r"(?:[^\W\d_]|[°%'./])+(?:\^\{[23]\}|\^\{-[123]\})?"
_TAIL = re.compile(rf"(?:(?<=[\d}})])|(?<=\\pi)) ?(?=[^\W\d_]|[°%])({_WORD}(?:[ -]{_WORD}){{0,5}})$")
_BASE = re.compile(r"([0-9A-F]+)_\{? ?(\d+) ?\}?")


@dataclass(frozen=True)
class Numeral:
    value: Fraction
    slack: Fraction = Fraction(0)  # A decimal that is long enough to be a rounding may be off by its last place.
    worked_out: bool = True  # This is False for a division that comes out whole, such as 84/2.

    def equals(self, other: "Numeral") -> bool:
        return self.value == other.value or self._shortens(other.value) or other._shortens(self.value)

    def percent(self) -> "Numeral":
        return Numeral(self.value / 100, self.slack / 100, self.worked_out)

    def _shortens(self, value: Fraction) -> bool:
        """Tell whether rounding or truncating `value` gives this number."""
        return self.value * value > 0 and -self.slack / 2 <= abs(value) - abs(self.value) < self.slack


def read_numeral(text: str) -> Numeral | None:
    """Parse an integer, a decimal, a fraction or ratio, a mixed number, scientific notation, one power or a word."""
    numeral = _read_unsigned(text[1:].lstrip() if text.startswith(("+", "-")) else text)
    if numeral and text.startswith("-"):
        return Numeral(-numeral.value, numeral.slack, numeral.worked_out)
    return numeral


def rounds_to(value: Fraction, decimal: str) -> bool:
    """Tell whether `value` is within one unit of the decimal's last place, however few places it has."""
    return abs(value - Fraction(decimal)) < Fraction(1, 10 ** len(decimal.partition(".")[2]))


def _read_unsigned(text: str) -> Numeral | None:
    if _DECIMAL.fullmatch(text):
        return Numeral(Fraction(text), _slack(text))
    if (spelt := _SPELT.get(text.lower().replace(" ", "-"))) is not None:
        return Numeral(Fraction(spelt))
    if match := _SCIENTIFIC.fullmatch(text):
        scale = Fraction(10) ** int(match[2])
        return Numeral(Fraction(match[1]) * scale, _slack(match[1]) * scale)
    if match := _FRACTION.fullmatch(text):
        top, bottom = read_numeral(match[2] or match[4]), read_numeral(match[3] or match[5])
        if not top or not bottom or bottom.value == 0:
            return None
        value = int(match[1] or 0) + top.value / bottom.value
        return Numeral(value, worked_out=bottom.value == 1 or value.denominator > 1)
    if match := _REPEATING.fullmatch(text):
        whole, fixed, cycle = match.groups()
        return Numeral(Fraction(f"0{whole}.{fixed}") + Fraction(int(cycle), (10 ** len(cycle) - 1) * 10 ** len(fixed)))
    if match := _POWER.fullmatch(text):
        base, exponent = int(match[1]), int(match[2])
        if base and base.bit_length() * abs(exponent) <= MAX_POWER_BITS:
            return Numeral(Fraction(base) ** exponent)
    return None


def _slack(decimal: str) -> Fraction:
    """Return one unit in the last place if there are six places or more. It scales, so tiny values stay distinct."""
    whole, _, places = decimal.partition(".")
    places = places.rstrip("0")
    significant = len((whole + places).lstrip("0"))
    if len(places) < 6 or significant < 4:
        return Fraction(0)
    # Past 15 digits, a float's last ones are noise: 0.30000000000000004.
    return Fraction(1, 10 ** max(6, len(places) - max(0, significant - 15)))


class Quantity(NamedTuple):
    value: str
    unit: str = ""  # It is empty if there is none, or only a noun.


def read_quantity(text: str, *, variables: bool = True) -> Quantity:
    """Split a value from its unit. With `variables`, the m in `5m` is a variable rather than metres."""
    text = text.replace(" ^", "^")
    if (match := _BASE.fullmatch(text)) and text[0].isdigit():
        return Quantity(match[1], f"base {match[2]}")
    match = _TAIL.search(text)
    if not match or re.search(r"\\(?:sin|cos|tan|cot|sec|csc)", text):  # In sin 20°, the ° is the argument's.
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
