"""A completion is checked against its reference here, as a second opinion on a reward that the user wrote."""

import re
from collections.abc import Iterable
from typing import Any

from whyrl.rewards.math.grader import check_math
from whyrl.rewards.text_answers import check_text, normalize_text

NUMBER = re.compile(r"-?\d+(?:\.\d+)?")
FORMULA = re.compile(r"[\d\\^=]")
MOST_CANDIDATES = 3  # A completion that holds the reference among more answers than this is guessing.


def reference_labels(references: Iterable[str | None]) -> set[str]:
    return {normalize_text(reference) for reference in references if reference}


def match_reference(completion: str, reference: str | None, labels: set[str], accepted: Any = None) -> bool | None:
    """Return True if a built-in grader accepts the completion, False if it is plainly wrong, and otherwise None.

    `labels` are the set's references, from `reference_labels`. `accepted` lists other wordings of this one.
    """
    if not reference:
        return None
    if check_text(completion, accepted or reference):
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
