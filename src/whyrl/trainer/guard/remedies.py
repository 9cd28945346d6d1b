"""A remedy is one of the catalogue's fixes as a change to the recipe. None touches the user's reward or data."""

from dataclasses import dataclass

from whyrl.doctor import catalogue
from whyrl.doctor.diagnosis import Diagnosis
from whyrl.doctor.experiment.candidates import REMEDIES, Changes
from whyrl.doctor.report.summary import describe_doubt, name_cause
from whyrl.recipe.load import with_changes
from whyrl.recipe.schema import Recipe
from whyrl.recipe.validate import conflict_errors, unused_keys


@dataclass(frozen=True)
class Remedy:
    cause: str | None
    change: Changes  # It is empty if only the user can fix the cause, and then `refusal` says why.
    refusal: str = ""
    back_to: int | None = None  # It is set if an ablation chose the checkpoint.
    proof: str = ""  # This says what an ablation showed.


def choose_remedy(diagnosis: Diagnosis, recipe: Recipe, max_tokens: int | None) -> Remedy:
    """Return the fix of the stated cause. A change made on a guess could hide the fault, or make it worse."""
    if (stated := diagnosis.stated_cause) is None:
        guesses = ", ".join(map(name_cause, diagnosis.causes[:3]))
        return Remedy(None, {}, f"{describe_doubt(diagnosis)} The likeliest: {guesses or 'none'}.".strip())
    cause = stated.id
    if cause not in REMEDIES and (area := catalogue.entry(cause).area) in ("data", "reward", "seams"):
        where = "outside the recipe" if area == "seams" else f"in the {area}, which the guard never changes"
        return Remedy(cause, {}, f"The cause lies {where}.")
    settings, is_too_low = recipe.flat(), cause == "learning-rate" and stated.direction == "low"
    proposed = REMEDIES[cause](settings) if cause in REMEDIES and not is_too_low else {}
    change = {key: value for key, value in proposed.items() if value != settings[key]}
    changed = with_changes(recipe, change)
    fits = max_tokens is None or changed.rollout.max_tokens <= max_tokens
    if change.keys() - unused_keys(changed).keys() and fits and not any(conflict_errors(changed)):
        return Remedy(cause, change)
    return Remedy(cause, {}, "No setting is left that would address the cause.")
