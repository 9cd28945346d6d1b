"""The math grader reads a word only where a completion marks it as the answer, so it fails a plain "Paris"."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from whyrl.doctor.diagnosis import Finding, Severity
from whyrl.envs.problems import Problem
from whyrl.errors import InputError
from whyrl.formatting import counted
from whyrl.rewards import check_math
from whyrl.trainer.preflight.findings import make_finding, spread
from whyrl.trainer.setup import RunSetup

REFERENCES = 100  # This many of each set are read.
WARNING, CRITICAL, REFUSED = 0.05, 0.2, 0.5  # These are fractions of a set's references.
WORDS = re.compile(r"(?=.*[^\W\d_]{2})[^\d\\^=+*/<>$]+")
MARK = re.compile(r"\bbox(ed)?\b|<answer>|####|\banswer is\b|\banswer:[ \t]*\S", re.IGNORECASE)


class WordAnswers(NamedTuple):
    fraction: float
    problems: list[Problem]
    evidence: str
    fix: str
    is_certain: bool  # An environment may ask for a box itself.


def require_gradable_answers(setup: RunSetup) -> None:
    """Refuse a source or an eval set in which most answers, given just as the data has them, would score as wrong."""
    for found in find_word_answers(setup):
        if found.fraction >= REFUSED and found.is_certain:
            first = found.problems[0]
            raise InputError(f"{first.place}: the answer is {first.answer!r:.60}. {found.evidence} {found.fix}")


def check_word_answers(setup: RunSetup) -> Iterator[Finding]:
    for found in find_word_answers(setup):
        severity: Severity = "critical" if found.fraction >= CRITICAL and found.is_certain else "warning"
        examples = [f"{each.place}: {each.answer}" for each in found.problems]
        yield make_finding("bad-reference", severity, found.evidence, examples, fix=found.fix)


def find_word_answers(setup: RunSetup) -> Iterator[WordAnswers]:
    recipe = setup.recipe
    if recipe.task.extract == "boxed" or any(MARK.search(each.completion) for each in spread(setup.examples, 20)):
        return  # The user wants a marked answer, or the demonstrations teach one.
    sets = [
        (f"`{name}`", f'`eval.grader = {{ {name} = "text" }}`', recipe.grader_of(name), items)
        for name, items in setup.eval_sets.items()
    ]
    for name in () if recipe.algorithm.is_teacher_only else reversed(setup.weights):
        setting = 'its `reward = "text"`' if name else '`reward.correctness = "text"`'
        sets.insert(
            0,
            (f"`{name or 'task.train'}`", setting, recipe.for_source(name).reward.correctness, setup.problems_of(name)),
        )
    for label, setting, grader, problems in sets:
        if grader != "math" or not (read := spread([each for each in problems if each.answer], REFERENCES)):
            continue
        task = recipe.for_source(read[0].source).task
        failed = [
            each for each in read if not MARK.search(f"{task.system_prompt} {each.prompt}") and fails_itself(each)
        ]
        if len(failed) >= WARNING * len(read):
            evidence = (
                f"Of {counted(len(read), 'reference')} read from {label}, the `math` grader marks {len(failed):,} "
                "wrong against themselves: it reads a word only if it is marked as the answer."
            )
            fix = f"For answers in words, set {setting}. To keep `math`, ask for \\boxed{{}} in `task.system_prompt`."
            yield WordAnswers(len(failed) / len(read), failed, evidence, fix, not task.multi_turn)


def fails_itself(problem: Problem) -> bool:
    answer = problem.answer or ""
    return bool(WORDS.fullmatch(answer)) and check_math(answer, answer) is False
