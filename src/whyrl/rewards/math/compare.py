"""This module compares two answers. It settles structure and plain numbers itself, and delegates the algebra."""

import re
from dataclasses import dataclass
from fractions import Fraction
from typing import Protocol

from whyrl.rewards.math.notation import normalize, read_choice, without_choice
from whyrl.rewards.math.numerals import Numeral, read_numeral, read_quantity, rounds_to
from whyrl.rewards.math.structure import (
    EQUALS,
    INEQUALITY,
    NAME,
    are_conditions,
    assigned_names,
    coordinates,
    is_grouping,
    join_conditions,
    list_items,
    matrix_cells,
    matrix_rows,
    split,
    too_deep,
    unbracket,
)

MAX_ITEMS = 64

_WORDS = re.compile(r"(?=.*[^\W\d_]{3})[^\W\d_]+(?:[ '-][^\W\d_]+){0,4}")
_CLOCK = re.compile(r"\d\d?:[0-5]\d(?::[0-5]\d)?")
_LITERAL = re.compile(r".*(?:\\ldots|:.*:).*|\d\d?:[0-5]\d")


class Algebra(Protocol):
    def parses(self, latex: str) -> bool: ...

    def approximate(self, latex: str) -> Fraction | None: ...

    def equivalent(self, answer: str, gold: str) -> bool: ...


@dataclass(frozen=True)
class AnswerComparer:
    algebra: Algebra

    def readable(self, gold: str) -> bool:
        """Tell whether a reference can be parsed, so that an answer could match it."""
        gold = normalize(gold)
        return not too_deep(gold) and gold.lower() not in ("nan", "null", "n/a") and self._readable(gold)

    def same(self, answer: str, gold: str) -> bool:
        answer, gold = normalize(answer), normalize(gold)
        if re.fullmatch(r"[A-J]|\( ?[A-Ja-j] ?\)", gold) or (re.match(r"\( ?[A-J] ?\) ", gold) and read_choice(answer)):
            return read_choice(answer) == read_choice(gold)
        answer, gold = without_choice(answer), without_choice(gold)
        if "." in answer + gold and all(re.fullmatch(r"-?\d+[.,]\d+", text) for text in (answer, gold)):
            answer, gold = answer.replace(",", "."), gold.replace(",", ".")  # This is a decimal comma, not a list.
        return not too_deep(answer) and self._same(answer, gold)

    def _readable(self, gold: str) -> bool:
        parts = matrix_cells(gold) or list_items(gold)
        if parts == [gold]:
            parts = list_items(unbracket(gold)[1])
        if parts == [gold]:
            name, *values = split(gold, EQUALS)
            parts = values if values and NAME.fullmatch(name) else [name, *values]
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
        answers, golds = list_items(answer), list_items(gold)
        if min(len(answers), len(golds)) == 1 and any(map(are_conditions, (answers, golds))):
            return self._same_values(join_conditions(answer, answers), join_conditions(gold, golds))
        if min(len(answers), len(golds)) == 1 < max(len(answers), len(golds)) and r"\cup" in answer + gold:
            return self._same_values(answer, gold)
        if unbracket(gold)[0] == "{}" and coordinates(answers) and not coordinates(golds):
            return False  # A point or an interval is not the set of its two numbers.
        if answers != [answer] or golds != [gold]:
            return self._same_lists(answers, golds)
        answer_sides, gold_sides = split(answer, EQUALS), split(gold, EQUALS)
        if len(answer_sides) > 1 or len(gold_sides) > 1:
            return self._same_equations(answer_sides, gold_sides)
        if matrix_cells(answer) or matrix_cells(gold):
            return self._same_matrices(answer, gold)
        (answer_brackets, answer_inside), (gold_brackets, gold_inside) = unbracket(answer), unbracket(gold)
        if is_grouping(answer_brackets, answer_inside):
            return self._same(answer_inside, gold)
        if is_grouping(gold_brackets, gold_inside):
            return self._same(answer, gold_inside)
        if answer_brackets and gold_brackets:
            answers, golds = split(answer_inside, "[,;]"), split(gold_inside, "[,;]")
            return (answer_brackets == gold_brackets or len(golds) > 2) and self._in_order(answers, golds)
        return self._same_values(answer, gold)

    def _same_lists(self, answers: list[str], golds: list[str]) -> bool:
        """Compare solutions in any order. Every candidate must be one, so a hedge matches no single reference."""
        if len(answers) > MAX_ITEMS:
            return False
        if (point := coordinates(golds)) and self._in_order(answers, point):  # (1, 2) as 1, 2 or as x = 1, y = 2
            return True
        if len(golds) > 1 and (point := coordinates(answers)):
            return self._in_order(point, golds)
        if len(assigned_names(golds)) > 1 and not assigned_names(answers):
            return self._in_order(answers, golds)
        if len(golds) == 1:
            return all(self._same(answer, golds[0]) for answer in answers)
        unused = list(answers)
        for gold in golds:
            if (match := next((answer for answer in unused if self._same(answer, gold)), None)) is None:
                return False
            unused.remove(match)
        return not unused

    def _same_equations(self, answer: list[str], gold: list[str]) -> bool:
        if len(gold) == 1:
            return self._states(answer, gold[0])
        if NAME.fullmatch(gold[0]):
            if len(answer) == 1 or _without_spaces(answer[0]) == _without_spaces(gold[0]):
                return self._states(answer, _stated_value(gold))
            if read_numeral(gold[-1]):  # `2x = 10` is the question, not its answer
                return answer[-1] == gold[0] and self._same(answer[0], gold[-1])
        elif read_numeral(gold[-1]) and not re.search(r"(?<![\\a-z])[a-z]", gold[0]):
            return self._states(answer, gold[-1])
        return len(answer) > 1 and self.algebra.equivalent(f"{answer[0]}={answer[-1]}", f"{gold[0]}={gold[-1]}")

    def _states(self, sides: list[str], gold: str) -> bool:
        """Tell whether a chain such as `x = 2 + 3 = 5` or `√2 ≈ 1.41` arrives at `gold`."""
        if len(sides) == 1:
            return self._same(sides[0], gold)
        if any(map(INEQUALITY.search, sides)):
            return False
        if sides[-1] == "0" and re.search(r"\d[a-z].*[-+]|[a-z]\^.*[-+]", sides[0]):
            return False  # An equation in standard form does not state zero.
        if self._same(_stated_value(sides), gold):
            return True
        # The exact side counts too, if the decimal is really its rounding and not a second guess.
        exact, decimal = sides[-2:]
        if not re.fullmatch(r"-?[0-9]+\.[0-9]+", decimal) or not self._same(exact, gold):
            return False
        value = numeral.value if (numeral := read_numeral(exact)) else self.algebra.approximate(exact)
        return value is not None and rounds_to(value, decimal)

    def _same_matrices(self, answer: str, gold: str) -> bool:
        answer_rows, gold_rows = matrix_rows(answer), matrix_rows(gold)
        if answer_rows and gold_rows:
            return len(answer_rows) == len(gold_rows) and all(map(self._in_order, answer_rows, gold_rows))
        rows, point = answer_rows or gold_rows, coordinates([gold if answer_rows else answer])
        if point:
            is_vector = len(rows) == 1 or all(len(row) == 1 for row in rows)
            return is_vector and self._in_order(matrix_cells(answer) or point, matrix_cells(gold) or point)
        return self._same_values(answer, gold)

    def _in_order(self, answers: list[str], golds: list[str]) -> bool:
        return len(answers) == len(golds) and all(map(self._same, answers, golds))

    def _same_values(self, answer: str, gold: str) -> bool:
        # Words are compared as text: as products of letters, "tan" would equal "ant".
        if _WORDS.fullmatch(gold) and not read_numeral(gold) and re.fullmatch(r"[\w '-]+", answer):
            return _without_spaces(answer).casefold() == _without_spaces(gold).casefold()
        gold, gold_unit = read_quantity(gold)
        answer, answer_unit = read_quantity(answer, variables=read_numeral(gold) is None)
        if answer_unit and gold_unit and answer_unit != gold_unit:
            return False
        if _CLOCK.fullmatch(gold) and ":" in answer:  # As ratios, 2:20 would equal 3:30.
            return _without_spaces(answer).lstrip("0") == gold.lstrip("0")
        answer_number, gold_number = read_numeral(answer), read_numeral(gold)
        if answer_number and gold_number:
            return _same_numbers(answer_number, answer_unit == "%", gold_number, gold_unit == "%")
        if _without_spaces(answer) == _without_spaces(gold):
            return True
        # If the reference is a plain number, an unevaluated calculation only restates the question.
        if (gold_number and not gold_number.slack and "^" not in gold) or _LITERAL.fullmatch(gold):
            return False
        return self.algebra.equivalent(answer, gold)


def _same_numbers(answer: Numeral, answer_percent: bool, gold: Numeral, gold_percent: bool) -> bool:
    if gold.worked_out and not answer.worked_out:
        return False
    if gold_percent and not answer_percent:
        return answer.equals(gold) or answer.equals(gold.percent())
    if answer_percent and not gold_percent:  # A bare 28 may mean 28%, but a bare 0.28 never means 0.28%.
        return answer.percent().equals(gold) or (abs(gold.value) >= 1 and answer.equals(gold))
    return answer.equals(gold)


def _stated_value(sides: list[str]) -> str:
    """Return the last side of a chain of equalities, or the number in one such as `42 = 6 * 7`."""
    if read_numeral(sides[0]) and not read_numeral(read_quantity(sides[-1]).value):
        return sides[0]
    return sides[-1]


def _without_spaces(text: str) -> str:
    """Remove all spaces except those between two numbers."""
    return re.sub(r"(?<!\d) | (?!\d)", "", text)
