"""Grade a math answer: in this process where that is exact and instant, else in a worker with a deadline."""

import functools
import math
import re
import warnings
from typing import Any, NoReturn

from whyrl.errors import InputError
from whyrl.rewards.math.compare import AnswerComparer
from whyrl.rewards.math.extract import Truncated, final_answer, reference_answer
from whyrl.rewards.math.formulas import find_expressions
from whyrl.rewards.math.notation import normalize
from whyrl.rewards.math.numerals import read_numeral, read_quantity
from whyrl.rewards.math.pool import POOL, GraderUnavailable
from whyrl.rewards.math.structure import EQUALS, split, too_deep
from whyrl.rewards.references import accepted_answers

DEFAULT_TIMEOUT = 5.0
REFERENCE_TIMEOUT = 20.0  # This is separate from the answer's, so a short timeout never rejects a reference.

_INTEGER = re.compile(r"0|-?[1-9][0-9]*")
MAX_QUESTION_CHARS = 4000  # Read from the end, where a few-shot prompt has its own question.
MAX_EXPRESSIONS = 16
MAX_EXPRESSION_CHARS = 300

_TASKS = {
    "factor": r"factor(?:i[sz]\w+|ed|ing)?\b|faktoris|product of (?:its )?(?:prime|linear)|因式分解|分解因式",
    "expand": r"expand|expansion\b|multiply out|展开",
    "rewrite": r"simplif|simplest|reduce\b|lowest terms|convert|scientific notation|化简"
    r"|(?:as|to|into) an? (?:\w+ )?(?:fraction|decimal|mixed number)",
}


def check_math(
    completion: str,
    gold: Any,
    extract: str = "auto",
    *,
    timeout: float = DEFAULT_TIMEOUT,
    question: str = "",
    truncated: bool = False,
) -> bool | None:
    """Tell whether the completion's final answer equals `gold`: a number, LaTeX, a worked solution, or a list of those.

    `extract="boxed"` reads a box or nothing; `"auto"` reads a marked answer, else the last number. An answer that takes
    more than `timeout` seconds is wrong. None means unscored: the reference is unreadable or the grader is down.

    Given the `question`, an answer that only restates its expression is wrong. If the completion is `truncated`, only a
    marked answer is read.
    """
    if not 0 < timeout < math.inf:
        raise InputError(f"`timeout` is {timeout!r}. Give a positive number of seconds.")
    answer = final_answer(Truncated(completion) if truncated else completion, extract)
    try:
        references = _references(gold)
        if not references:
            return None
        return answer is not None and any(
            _same(answer, reference, timeout) and not _restates(answer, reference, question, timeout)
            for reference in references
        )
    except GraderUnavailable as error:
        warnings.warn(f"Math answers are going unscored, as the grader is down: {error}", RuntimeWarning, stacklevel=2)
        return None


class _NeedsWorker(Exception):
    """The comparison needs algebra, which runs only in a worker process."""


class _NoAlgebra:
    """This replaces the `symbolic` module in the caller's process."""

    def _defer(self, *args: str, **kwargs: str) -> NoReturn:
        raise _NeedsWorker

    parses = approximate = equivalent = _defer


_IN_PROCESS = AnswerComparer(_NoAlgebra())


def _references(gold: Any) -> list[str]:
    return [reference for text in accepted_answers(gold) if (reference := _read_reference(text)) is not None]


@functools.lru_cache(maxsize=4096)
def _read_reference(text: str) -> str | None:
    reference = reference_answer(re.sub(r"""\A(["'])([^"']+)\1\Z""", r"\2", text))  # Drop the quotes of "6".
    if reference is None or _INTEGER.fullmatch(reference):
        return reference
    try:
        readable = _IN_PROCESS.readable(reference)
    except _NeedsWorker:
        readable = POOL.ask(["readable", reference], REFERENCE_TIMEOUT)
    return reference if readable else None


def _same(answer: str, reference: str, timeout: float) -> bool:
    if _INTEGER.fullmatch(answer) and _INTEGER.fullmatch(reference):
        return answer == reference
    try:
        return _IN_PROCESS.same(answer, reference)
    except _NeedsWorker:
        return POOL.ask(["same", answer, reference], timeout)


def _restates(answer: str, reference: str, question: str, timeout: float) -> bool:
    """Tell whether a correct answer only restates the question. If that takes too long to tell, it does not.

    "Factor", "expand" and "simplify" ask for another form of an expression that the question already holds, so
    comparing by value would reward copying it.
    """
    if not question or answer == reference:
        return False
    answer, reference, question = normalize(answer), normalize(reference), question[-MAX_QUESTION_CHARS:]
    given, task = given_expressions(question), requested_rewrite(question)
    if is_copied(answer, reference, given, task):
        return True
    answer, reference = last_side(answer), last_side(reference)
    is_number = all(read_numeral(read_quantity(text).value) for text in (answer, reference))
    if answer == reference or is_number or not given:
        return False
    return POOL.ask(["restates", answer, reference, task, *given], timeout)


def requested_rewrite(question: str) -> str:
    """Return `factor`, `expand` or `rewrite` if the question asks for that, and an empty string otherwise."""
    return next((task for task, words in _TASKS.items() if re.search(rf"(?i)(?<![a-z])(?:{words})", question)), "")


def given_expressions(question: str) -> list[str]:
    """Return the question's last formulas, normalised. An equation counts whole, and side by side."""
    found = (text for text in find_expressions(" ".join(question.split())) if len(text) <= MAX_EXPRESSION_CHARS)
    wholes = [normalize(text) for text in list(found)[-MAX_EXPRESSIONS:]]
    parts = (part for whole in wholes if not too_deep(whole) for part in (whole, *split(whole, EQUALS)))
    return [part for part in dict.fromkeys(parts) if part]


def last_side(answer: str) -> str:
    """Return the last side of a chain such as `f(x) = 2x + 2 = 2(x + 1)`."""
    return split(answer, r"(?<![<>!])=")[-1]


def is_copied(answer: str, gold: str, given: list[str], task: str) -> bool:
    """Tell whether the answer is, letter for letter, a number or an equation of the question, and the reference is not.

    A number other than a power counts only where another form is asked for: elsewhere, a result may equal a given.
    """
    is_number = read_numeral(last_side(answer)) is not None
    is_equation = "=" in answer and "=" in gold and last_side(answer) != last_side(gold)
    is_power = re.fullmatch(r"\d+ ?\^\{\d+\}", answer)
    if not (is_equation or is_power or (is_number and task)):
        return False
    answer, gold = (answer, gold) if is_equation else (last_side(answer), last_side(gold))
    if re.fullmatch(r"[-\d.]+", answer + gold):  # 5.00 is not another form of 5.
        return False
    written = {_spelling(text) for text in given}
    return _spelling(answer) in written and _spelling(gold) not in written


def _spelling(text: str) -> str:
    return re.sub(r"\\cdot|\\times|[\s{}*]", "", re.sub(r"\\frac\{(\w+)\}\{(\w+)\}", r"\1/\2", text))
