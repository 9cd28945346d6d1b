"""When two answers are the same. Structure and plain numbers are settled here; algebra is handed on."""

import re
from dataclasses import dataclass
from typing import Protocol

from whyrl.rewards.notation import depths, normalize, split, unbracket
from whyrl.rewards.numerals import Numeral, read_numeral
from whyrl.rewards.units import read_quantity

MAX_ITEMS = 64
MAX_BRACKETS_DEEP = 20

_SEPARATOR = r"[,;]? ?\b(?:or|and)\b|[,;]"
_EQUALS = r"(?<![<>!])=|\\approx|\\in\b"
_INEQUALITY = re.compile(r"[<>]|\\(?:le|ge|neq?|lt|gt)\b")
_NAME = re.compile(r"(?:[^\W\d]+|\\[a-zA-Z]+ ?[A-Z]*)(?:_\w|_\{[^{}]*\})?'*(?: ?\([\w, ]+\))?|\([a-z](?:, ?[a-z])+\)")
_CHOICE = re.compile(r"(?:(?i:option|choice) )?(?:\( ?([A-Ja-j]) ?\)|([A-Ja-j])(?:$|[).:]))(.*)")
_WORDS = re.compile(r"(?=.*[^\W\d_]{3})[^\W\d_]+(?:[ '-][^\W\d_]+){0,4}")
_CLOCK = re.compile(r"\d\d?:[0-5]\d(?::[0-5]\d)?")
_LITERAL = re.compile(r".*(?:\\ldots|:.*:).*|\d\d?:[0-5]\d")
_MATRIX = re.compile(r"[(\[]? ?\\begin\{(?:[pb]?matrix|array\}\{[lcr]+)\}(.*?)\\end\{\w+\} ?[)\]]?")


class Algebra(Protocol):
    def parses(self, latex: str) -> bool: ...

    def equivalent(self, answer: str, gold: str) -> bool: ...


@dataclass(frozen=True)
class Grader:
    algebra: Algebra

    def readable(self, gold: str) -> bool:
        gold = normalize(gold)
        return not _too_deep(gold) and gold.lower() not in ("nan", "null", "n/a") and self._readable(gold)

    def same(self, answer: str, gold: str) -> bool:
        answer, gold = normalize(answer), normalize(gold)
        if re.fullmatch(r"[A-J]|\( ?[A-Ja-j] ?\)", gold) or (re.match(r"\( ?[A-J] ?\) ", gold) and _choice(answer)):
            return _choice(answer) == _choice(gold)
        if re.fullmatch(r"-?\d+\.\d+", gold) and re.fullmatch(r"-?\d+,\d+", answer):
            answer = answer.replace(",", ".")
        return not _too_deep(answer) and self._same(answer, gold)

    def _readable(self, gold: str) -> bool:
        parts = _cells(gold) or _items(gold)
        if parts == [gold]:
            parts = _items(unbracket(gold)[1])
        if parts == [gold]:
            parts = split(gold, _EQUALS)
        if parts != [gold]:
            return len(parts) <= MAX_ITEMS and all(self._readable(part) for part in parts)
        value = read_quantity(gold).value
        if read_numeral(value) or _WORDS.fullmatch(gold) or _LITERAL.fullmatch(value):
            return True
        # The parser would read a sentence as a product of its letters.
        is_prose = len(re.findall(r"(?<![\\{\w])[a-zA-Z]{3,}(?= |$)", value)) > 2
        return bool(value) and not is_prose and self.algebra.parses(value)

    def _same(self, answer: str, gold: str) -> bool:
        if answer == gold or not answer:
            return answer == gold
        answers, golds = _items(answer), _items(gold)
        if answers != [answer] or golds != [gold]:
            return self._same_lists(answers, golds)
        answer_sides, gold_sides = split(answer, _EQUALS), split(gold, _EQUALS)
        if len(answer_sides) > 1 or len(gold_sides) > 1:
            return self._same_equations(answer_sides, gold_sides)
        if _cells(answer) or _cells(gold):
            return self._same_matrices(answer, gold)
        (answer_brackets, answer_inside), (gold_brackets, gold_inside) = unbracket(answer), unbracket(gold)
        if _is_grouping(answer_brackets, answer_inside):
            return self._same(answer_inside, gold)
        if _is_grouping(gold_brackets, gold_inside):
            return self._same(answer, gold_inside)
        if answer_brackets and gold_brackets:
            answers, golds = split(answer_inside, "[,;]"), split(gold_inside, "[,;]")
            return (answer_brackets == gold_brackets or len(golds) > 2) and self._in_order(answers, golds)
        return self._same_values(answer, gold)

    def _same_lists(self, answers: list[str], golds: list[str]) -> bool:
        """Solutions in any order. Every candidate must be a solution, so a hedge matches no single reference."""
        if len(answers) > MAX_ITEMS:
            return False
        if all(_INEQUALITY.search(answer) for answer in answers) and len(golds) == 1 < len(answers):
            return self._same_values(" or ".join(answers), golds[0])
        if all(_INEQUALITY.search(gold) for gold in golds) and len(answers) == 1 < len(golds):
            return self._same_values(answers[0], " or ".join(golds))
        if point := _coordinates(golds):  # (1, 2) may be given as 1, 2 or as x = 1, y = 2
            return self._in_order(answers, point) or all(self._same(answer, golds[0]) for answer in answers)
        if len(golds) > 1 and (point := _coordinates(answers)):
            return self._in_order(point, golds)
        if len(_names(golds)) > 1 and not _names(answers):
            return self._in_order(answers, golds)
        matches = [[self._same(answer, gold) for gold in golds] for answer in answers]
        paired = all(map(any, matches)) and all(map(any, zip(*matches, strict=True)))
        return paired and len(golds) in (1, len(answers))

    def _same_equations(self, answer: list[str], gold: list[str]) -> bool:
        if len(gold) == 1:  # `x = 5` and `2 + 3 = 5` both state 5
            return not any(map(_INEQUALITY.search, answer)) and self._same(_stated_value(answer), gold[0])
        if _NAME.fullmatch(gold[0]):
            if len(answer) == 1 or _squash(answer[0]) == _squash(gold[0]):
                return self._same(_stated_value(answer), _stated_value(gold))
            if read_numeral(gold[-1]):  # `2x = 10` is the question, not its answer
                return answer[-1] == gold[0] and self._same(answer[0], gold[-1])
        elif read_numeral(gold[-1]) and not re.search(r"(?<![\\a-z])[a-z]", gold[0]):
            return self._same(_stated_value(answer), gold[-1])
        return len(answer) > 1 and self.algebra.equivalent(f"{answer[0]}={answer[-1]}", f"{gold[0]}={gold[-1]}")

    def _same_matrices(self, answer: str, gold: str) -> bool:
        answer_rows, gold_rows = _rows(answer), _rows(gold)
        if answer_rows and gold_rows:
            return len(answer_rows) == len(gold_rows) and all(map(self._in_order, answer_rows, gold_rows))
        rows, point = answer_rows or gold_rows, _coordinates([gold if answer_rows else answer])
        if point:
            is_vector = len(rows) == 1 or all(len(row) == 1 for row in rows)
            return is_vector and self._in_order(_cells(answer) or point, _cells(gold) or point)
        return self._same_values(answer, gold)

    def _in_order(self, answers: list[str], golds: list[str]) -> bool:
        return len(answers) == len(golds) and all(map(self._same, answers, golds))

    def _same_values(self, answer: str, gold: str) -> bool:
        if _WORDS.fullmatch(gold) and re.fullmatch(r"[\w '-]+", answer):  # as products, "tan" would equal "ant"
            return _squash(answer).casefold() == _squash(gold).casefold()
        (answer, answer_unit), (gold, gold_unit) = read_quantity(answer), read_quantity(gold)
        if answer_unit and gold_unit and answer_unit != gold_unit:
            return False
        if _CLOCK.fullmatch(gold) and ":" in answer:  # as ratios, 2:20 would equal 3:30
            return _squash(answer).lstrip("0") == gold.lstrip("0")
        answer_number, gold_number = read_numeral(answer), read_numeral(gold)
        if answer_number and gold_number:
            return _same_numbers(answer_number, answer_unit == "%", gold_number, gold_unit == "%")
        if _squash(answer) == _squash(gold):
            return True
        # Against a plain number, a calculation is the question handed back.
        if (gold_number and not gold_number.slack and "^" not in gold) or _LITERAL.fullmatch(gold):
            return False
        return self.algebra.equivalent(answer, gold)


def _same_numbers(answer: Numeral, answer_percent: bool, gold: Numeral, gold_percent: bool) -> bool:
    if gold.worked_out and not answer.worked_out:
        return False
    if gold_percent and not answer_percent:
        return answer.equals(gold) or answer.equals(gold.percent())
    if answer_percent and not gold_percent:  # a bare 28 may mean 28%, but a bare 0.28 never means 0.28%
        return answer.percent().equals(gold) or (abs(gold.value) >= 1 and answer.equals(gold))
    return answer.equals(gold)


def _choice(text: str) -> str | None:
    """The letter of `B`, `(B) 12` or `Option B`; None if the text names another too."""
    match = _CHOICE.fullmatch(text)
    if not match or re.search(r"\([A-J]\)|\b[A-J][).:]|(?:\bor|\band|[,/]) ?\(?[A-Ja-j]\b|^ ?[A-J]$", match[3]):
        return None
    return (match[1] or match[2]).upper()


def _items(text: str) -> list[str]:
    """The members of a list or a set, with ± spelt out."""
    brackets, inside = unbracket(text)
    if _WORDS.fullmatch(text) and not re.search(_SEPARATOR, text):
        return [text]
    items = [item for item in split(inside if brackets == "{}" else text, _SEPARATOR) if item] or [text]
    return [re.sub(r"\\pm(?![a-z]) ?", sign, item) for item in items for sign in ("+-" if r"\pm" in item else "+")]


def _coordinates(items: list[str]) -> list[str]:
    brackets, inside = unbracket(items[0])
    parts = split(inside, "[,;]")
    return parts if len(items) == 1 and len(parts) > 1 and (brackets == "()" or len(parts) > 2) else []


def _names(items: list[str]) -> set[str]:
    """The unknowns that the items assign to. x_1 and x_2 are roots of one unknown."""
    return {sides[0].partition("_")[0] for item in items if len(sides := split(item, _EQUALS)) > 1}


def _stated_value(sides: list[str]) -> str:
    """Of a chain of equalities, the last side; but in `42 = 6 * 7`, the number."""
    if read_numeral(sides[0]) and not read_numeral(read_quantity(sides[-1]).value):
        return sides[0]
    return sides[-1]


def _rows(text: str) -> list[list[str]]:
    match = _MATRIX.fullmatch(text)
    rows = match[1].split(r"\\") if match and r"\begin" not in match[1] else []
    return [[cell.strip() for cell in row.split("&")] for row in rows if row.strip()]


def _cells(text: str) -> list[str]:
    return [cell for row in _rows(text) for cell in row]


def _is_grouping(brackets: str, inside: str) -> bool:
    return brackets in ("()", "[]") and len(split(inside, "[,;]")) == 1


def _squash(text: str) -> str:
    """Without spaces, except those that part two numbers."""
    return re.sub(r"(?<!\d) | (?!\d)", "", text)


def _too_deep(text: str) -> bool:
    return max(depths(text), default=0) > MAX_BRACKETS_DEEP
