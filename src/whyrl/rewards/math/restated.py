"""Tell whether an answer that equals the reference has left undone the rewriting that the question asked for.

"Factor", "expand" and "simplify" ask for another form of an expression that the question already holds, so comparing
by value would reward copying it. The functions here read the texts. `symbolic` compares their structure, in a worker.
"""

import re

from whyrl.rewards.math.formulas import find_expressions
from whyrl.rewards.math.notation import normalize
from whyrl.rewards.math.numerals import read_numeral
from whyrl.rewards.math.structure import EQUALS, split, too_deep

MAX_QUESTION_CHARS = 4000  # Read from the end, where a few-shot prompt has its own question.
MAX_EXPRESSIONS = 16
MAX_EXPRESSION_CHARS = 300

_TASKS = {
    "factor": r"factor(?:i[sz]\w+|ed|ing)?\b|faktoris|product of (?:its )?(?:prime|linear)|因式分解|分解因式",
    "expand": r"expand|expansion\b|multiply out|展开",
    "rewrite": r"simplif|simplest|reduce\b|lowest terms|convert|scientific notation|化简"
    r"|(?:as|to|into) an? (?:\w+ )?(?:fraction|decimal|mixed number)",
}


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
