"""Compare how two equal expressions are written: factored, expanded or simplified. This runs only in a worker."""

from collections import Counter
from typing import Any

import sympy


def is_unfinished(answer: sympy.Expr, gold: sympy.Expr, given: sympy.Expr, task: str) -> bool:
    """Tell whether `answer` stops short of `gold` on the way from `given`. All three have the same value."""
    if _structure(gold) in (_structure(given), _structure(answer)):
        return False
    if _structure(answer) == _structure(given):
        return True
    if task == "factor" and (wanted := _factors(gold)).total() > 1:
        made = _factors(answer)
        return made != wanted and _variable_factors(made) <= _variable_factors(wanted)
    if task == "expand" and _is_expanded(gold):
        return not _is_expanded(answer)
    if task and _largest_radicand(answer) > _largest_radicand(gold) > 0:
        return True
    return _size(answer) >= _size(given) > _size(gold)


def _structure(expression: Any) -> Any:
    """Describe an unevaluated expression, whatever the order of its parts and the spelling of a division."""
    if isinstance(expression, sympy.Add):
        terms = [_structure(term) for term in _flattened(expression, sympy.Add) if term != 0]
        return terms[0] if len(terms) == 1 else ("+", frozenset(Counter(terms).items()))
    if isinstance(expression, sympy.Mul | sympy.Rational):
        factors = Counter(part for factor in _flattened(expression, sympy.Mul) for part in _parts(factor))
        factors[-1] %= 2
        factors[1] = factors["^", 1, -1] = 0
        found = list(factors.elements()) or [1]
        return found[0] if len(found) == 1 else ("*", frozenset((+factors).items()))
    name = "^" if isinstance(expression, sympy.Pow) else expression.func.__name__
    return (name, *map(_structure, expression.args)) if expression.args else expression


def _parts(factor: Any) -> list[Any]:
    """Split a number into its sign, its numerator and its denominator."""
    if isinstance(factor, sympy.Rational):
        return [-1 if factor.p < 0 else 1, abs(factor.p), ("^", factor.q, -1)]
    return [_structure(factor)]


def _flattened(expression: Any, kind: type) -> list[Any]:
    if not isinstance(expression, kind):
        return [expression]
    return [part for argument in expression.args for part in _flattened(argument, kind)]  # type: ignore[attr-defined]


def _factors(expression: sympy.Expr) -> Counter[sympy.Expr]:
    """Count the factors as they are written, each up to its sign."""
    factors: Counter[sympy.Expr] = Counter()
    for factor in _flattened(expression, sympy.Mul):
        is_power = isinstance(factor, sympy.Pow) and factor.exp.is_Integer and factor.exp > 0
        if is_power:
            factors.update({base: count * int(factor.exp) for base, count in _factors(factor.base).items()})
        else:
            value = sympy.expand(factor.doit())
            factors[-value if value.could_extract_minus_sign() else value] += 1
    del factors[sympy.Integer(1)]
    return factors


def _variable_factors(factors: Counter[sympy.Expr]) -> int:
    """Count the factors with a variable. One that divides, as in x/x, cancels another."""
    return sum(n * (1 if factor.is_polynomial() else -1) for factor, n in factors.items() if factor.free_symbols)


def _is_expanded(expression: sympy.Expr) -> bool:
    """Tell whether no product is left to multiply out, and like terms are collected."""
    terms = _flattened(expression, sympy.Add)
    expanded = [sympy.expand(term.doit()) for term in terms]
    return len(terms) == len(sympy.Add.make_args(sympy.Add(*expanded))) and not any(term.is_Add for term in expanded)


def _largest_radicand(expression: sympy.Expr) -> int:
    roots = (power for power in expression.atoms(sympy.Pow) if power.exp.is_Rational and not power.exp.is_Integer)
    return max((int(root.base) for root in roots if root.base.is_Integer), default=0)


def _size(expression: Any) -> int:
    """Count the numbers and variables. Signs, factors of 1 and the way that a division is parsed do not count."""
    if isinstance(expression, sympy.Rational):
        return (abs(expression.p) != 1) + (expression.q != 1)
    return sum(map(_size, expression.args)) if expression.args else 1
