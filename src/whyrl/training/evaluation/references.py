"""A second opinion on a training reward that also evaluates: does the completion give the reference answer?"""

import re
from collections.abc import Sequence

from whyrl.rewards.math_answers import check_math
from whyrl.rewards.references import ACCEPTED
from whyrl.rewards.text_answers import check_text, normalize_text
from whyrl.rollout.episode import Episode

NUMBER = re.compile(r"-?\d+(?:\.\d+)?")
FORMULA = re.compile(r"[\d\\^=]")
MOST_CANDIDATES = 3  # a completion that holds the reference among more answers than this is guessing


def match_references(episodes: Sequence[Episode]) -> list[bool | None]:
    """Return True where a built-in grader accepts a completion, False where it is plainly wrong, and otherwise None."""
    labels = {normalize_text(episode.problem.answer) for episode in episodes if episode.problem.answer}
    return [match_reference(episode, labels) for episode in episodes]


def match_reference(episode: Episode, labels: set[str]) -> bool | None:
    completion, reference = episode.completion, episode.problem.answer
    if not reference:
        return None
    if check_text(completion, episode.problem.columns.get(ACCEPTED, reference)):
        return True
    if FORMULA.search(reference) and (verdict := check_math(completion, reference)) is not False:
        return verdict
    # The user's function may read a format that the built-in graders do not.
    if NUMBER.fullmatch(reference):
        candidates = {float(number) for number in NUMBER.findall(completion)}
        return None if float(reference) in candidates and len(candidates) <= MOST_CANDIDATES else False
    words = f" {normalize_text(completion)} "
    named = {label for label in labels if f" {label} " in words}
    is_every_label = len(named) == len(labels) > 1
    return (
        None if normalize_text(reference) in named and len(named) <= MOST_CANDIDATES and not is_every_label else False
    )
