"""A worker compares answers here by value, with math-verify and stricter checks, and by their written form."""

import contextlib
import functools
import re
from collections import Counter
from fractions import Fraction
from typing import Any

import sympy
from latex2sympy2_extended import NormalizationConfig, latex2sympy, normalize_latex
from latex2sympy2_extended.latex2sympy2 import ConversionConfig
from math_verify import verify
from math_verify.grader import should_treat_as_complex
from sympy.parsing import sympy_parser

from whyrl.rewards.math.numerals import Numeral, read_numeral

DIGITS = 60
_REPAIRS = NormalizationConfig(basic_latex=True, malformed_operators=True, units=False, nits=False, boxed="none")
_UNEVALUATED = re.compile(r"\\(?:int|sum|prod|lim|det)(?![a-z])|\\frac\{d\}")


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


def forbid_eval() -> None:
    """The LaTeX parser hands numerals to `sympify`, which evals them. From here on it reads them without eval.

    That also makes every decimal an exact fraction. Names, which sympy's own modules pass, become symbols.
    """

    def read_atom(text: str, *_: Any, **__: Any) -> sympy.Basic:
        if text.isidentifier():
            return sympy.Symbol(text)
        value = Fraction(text)
        return sympy.Rational(value.numerator, value.denominator)

    sympy_parser.parse_expr = read_atom


def parses(latex: str) -> bool:
    parsed = _parse(latex)
    return parsed is not None and not parsed.has(sympy.nan, sympy.zoo) and not re.search(r"/ ?0$|\}\{0\}", latex)


def approximate(latex: str) -> Fraction | None:
    """Return the value of a real constant, or None for anything else."""
    parsed = _parse(latex)
    value = parsed.evalf(DIGITS) if isinstance(parsed, sympy.Expr) else None
    return Fraction(str(value)) if isinstance(value, sympy.Float) else None


def equivalent(answer_latex: str, gold_latex: str) -> bool:
    if answer_latex.count("'") != gold_latex.count("'"):
        return False  # The parser drops primes.
    if _UNEVALUATED.search(answer_latex) and not _UNEVALUATED.search(gold_latex):
        return False  # sympy would do the work that the model was asked for.
    real = not should_treat_as_complex(f"{answer_latex} {gold_latex}")
    answer, gold = _parse(answer_latex, real), _parse(gold_latex, real)
    if answer is None or gold is None:
        return False
    if isinstance(answer, sympy.MatrixBase | sympy.MatrixExpr) or isinstance(gold, sympy.MatrixBase | sympy.MatrixExpr):
        return _verify(answer.doit(), gold.doit())
    if isinstance(answer, sympy.Eq) and isinstance(gold, sympy.Eq):
        return _same_equation(answer, gold)
    if (gold_set := _solution_set(gold)) is not None:
        unknowns = answer.free_symbols | gold.free_symbols
        if isinstance(gold, sympy.Set) and gold.free_symbols:
            return _verify(answer, gold)
        answer_set = _solution_set(answer)
        return answer_set is not None and len(unknowns) <= 1 and _verify(answer_set, gold_set)
    if isinstance(answer, sympy.Expr) and isinstance(gold, sympy.Expr):
        for numeral, other in ((read_numeral(answer_latex), gold_latex), (read_numeral(gold_latex), answer_latex)):
            if numeral and numeral.slack:
                return (value := approximate(other)) is not None and numeral.equals(Numeral(value))
        return _same_expression(answer, gold)
    if isinstance(answer, sympy.Expr | sympy.Set) or isinstance(gold, sympy.Expr):
        return False
    return set() != _inequalities(answer) == _inequalities(gold) or _verify(answer, gold)


def restates(answer_latex: str, gold_latex: str, task: str, *given_latex: str) -> bool:
    """Tell whether the question gives the reference in another form, and the answer has not got from there to it."""
    real = not should_treat_as_complex(f"{answer_latex} {gold_latex}")
    answer, gold = _parse(answer_latex, real), _parse(gold_latex, real)
    if not isinstance(answer, sympy.Expr) or not isinstance(gold, sympy.Expr) or gold_latex in given_latex:
        return False
    givens = (_parse(latex, real) for latex in given_latex if not _UNEVALUATED.search(latex))
    return any(
        is_unfinished(answer, gold, given, task)
        for given in givens
        if isinstance(given, sympy.Expr)
        and given.free_symbols >= gold.free_symbols
        and not _differ_somewhere(given, gold)
        and _same_expression(given, gold)
    )


@functools.lru_cache(maxsize=1024)
def _parse(latex: str, real: bool = True) -> Any:
    """Parse the whole text or return None. math-verify's own `parse` would settle for any piece that it can read."""
    for word, join in ((" or ", sympy.Or), (" and ", sympy.And)):
        if word in latex:
            parts = [_parse(part, real) for part in latex.split(word)]
            return join(*parts) if all(isinstance(part, sympy.Rel | sympy.And) for part in parts) else None
    try:
        parsed = latex2sympy(
            normalize_latex(re.sub(r"([\d.]+) ?°", r"(\\frac{\1\\pi}{180})", latex), _REPAIRS),
            is_real=real or None,
            normalization_config=None,
            conversion_config=ConversionConfig(lowercase_symbols=False),
        )
    except Exception:  # The parser raises no narrower class.
        return None
    if not isinstance(parsed, sympy.Basic | sympy.MatrixBase):
        return None
    units = {symbol: sympy.I for symbol in parsed.free_symbols if str(symbol) == "i"}
    return parsed.xreplace(units) if units and isinstance(parsed, sympy.Expr) else parsed


def _verify(answer: Any, gold: Any) -> bool:
    return verify(gold, answer, timeout_seconds=None)


def _same_expression(answer: sympy.Expr, gold: sympy.Expr) -> bool:
    """Compare by value. math-verify's tolerance is absolute and equates all tiny values, so check numerically too."""
    if answer == gold:
        return True
    answer, gold = answer.doit(), gold.doit()
    if (answer - gold).is_Rational:
        return answer - gold == 0
    if _differ_somewhere(answer, gold):
        return False
    # Roots and logarithms split and merge only for positive variables.
    difference = answer - gold if (answer - gold).has(sympy.Abs) else sympy.posify(answer - gold)[0]
    return _verify(answer, gold) or sympy.simplify(difference) == 0


def _differ_somewhere(answer: sympy.Expr, gold: sympy.Expr) -> bool:
    unknowns = sorted(answer.free_symbols | gold.free_symbols, key=str)
    for offset in (2, 5, -45):
        point = {unknown: sympy.Rational(offset + 3 * i, 7) + i for i, unknown in enumerate(unknowns)}
        with contextlib.suppress(TypeError, ValueError, ZeroDivisionError):  # The expression has no value here.
            a, b = answer.evalf(DIGITS, subs=point), gold.evalf(DIGITS, subs=point)
            if offset < 0 and not (a.is_real and b.is_real):
                continue
            # An exact zero against a sum that cancels leaves only rounding noise, far below the digits asked for.
            scale = max(abs(a), abs(b)) if a != 0 and b != 0 else sympy.Float(10) ** -DIGITS
            if abs(a - b) > scale * sympy.Float(10) ** (20 - DIGITS):
                return True
    return False


def _inequalities(parsed: Any) -> set[sympy.Rel]:
    """Return the inequalities of a chain in canonical direction, so that a < b < c equals c > b > a."""
    links = parsed.args if isinstance(parsed, sympy.And) else [parsed]
    return {link.canonical for link in links if isinstance(link, sympy.Rel)}


def _same_equation(answer: sympy.Eq, gold: sympy.Eq) -> bool:
    """Tell whether one equation is a multiple of the other. math-verify would equate any two with no solutions."""
    ratio = sympy.simplify((answer.lhs - answer.rhs).doit() / (gold.lhs - gold.rhs).doit())
    return answer == gold or bool(ratio.is_number and ratio.is_finite and ratio != 0)


def _solution_set(parsed: Any) -> sympy.Set | None:
    """Return a set, or the set that a solved inequality such as `0 < x <= 2` describes. `2x < 4` is not solved."""
    if isinstance(parsed, sympy.Set):
        return parsed
    if isinstance(parsed, sympy.And | sympy.Or):
        parts = [_solution_set(part) for part in parsed.args]
        if any(part is None for part in parts) or len(parsed.free_symbols) != 1:
            return None
        return sympy.Intersection(*parts) if isinstance(parsed, sympy.And) else sympy.Union(*parts)
    if isinstance(parsed, sympy.Rel) and not isinstance(parsed, sympy.Eq):
        sides = parsed.args
        if any(side.is_Symbol for side in sides) and any(side.is_number for side in sides):
            return parsed.doit().as_set()
    return None
