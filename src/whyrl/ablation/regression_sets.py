"""The target set ranks the arms of a sweep. This adds what each finished arm did to the other eval sets."""

from dataclasses import replace
from pathlib import Path

from whyrl.doctor.experiment.result import AblationResult, ArmSummary, SetSummary
from whyrl.formatting import interval
from whyrl.recipe.schema import Recipe
from whyrl.runs.folder import RunFolder, read_lines
from whyrl.runs.measurement import Measurement, changed_keys
from whyrl.stats.paired import compare


def with_regression_sets(result: AblationResult, recipe: Recipe) -> AblationResult:
    """Return the result with each finished arm's scores on the regression sets, and with any loss in its summary."""
    names = [name for name in recipe.eval_sets if name != recipe.target_set]
    finished = [arm for arm in result.arms if arm.step == recipe.train.steps and not arm.error]
    if not names or not finished:
        return result
    comparisons, notes = len(names) * max(1, len(result.arms) - 1), list(result.notes)
    sets: dict[str, dict[str, SetSummary]] = {arm.name: {} for arm in result.arms}
    for name in names:
        control = _read_seeds(result.arms[0], result.seeds, "after", name)
        for arm in finished:
            before, after = (_read_seeds(arm, result.seeds, when, name) for when in ("before", "after"))
            if not (control and before and after):
                notes.append(f"{arm.name} has no scores on `{name}` to compare.")
            elif changed := changed_keys(control[0].method, after[0].method):
                notes.append(f"{arm.name} is not compared on `{name}`, since it has another {' and '.join(changed)}.")
            else:
                start, end, theirs = ([seed.scores for seed in each] for each in (before, after, control))
                gain, lead = (compare(other, end, comparisons=comparisons) for other in (start, theirs))
                lead_ci = (0.0, 0.0) if arm is result.arms[0] else lead.ci
                sets[arm.name][name] = SetSummary(*gain.means, gain.ci, lead.delta, lead_ci)
    arms = [replace(arm, sets=sets[arm.name]) for arm in result.arms]
    return replace(result, arms=arms, notes=notes, summary=" ".join([result.summary, *_describe_losses(arms)]))


def _read_seeds(arm: ArmSummary, seeds: int, when: str, name: str) -> list[Measurement]:
    """Return one measurement for each seed, or none if any is missing."""
    folders: list[Path] = [arm.folder.with_name(f"seed-{seed}") for seed in range(seeds)] if seeds > 1 else [arm.folder]
    files = [RunFolder(folder).evals(when) / f"{name}.jsonl" for folder in folders]
    return [Measurement.of_records(read_lines(file)) for file in files] if all(map(Path.is_file, files)) else []


def _describe_losses(arms: list[ArmSummary]) -> list[str]:
    """Name each set that the control or a winning arm damaged, and the arm that did best on it."""
    sentences = []
    for arm in (arm for arm in arms if arm.status in ("control", "works")):
        for name, scores in arm.sets.items():
            if scores.gain_ci[1] >= 0:
                continue
            sentences.append(f"On `{name}`, {arm.name} fell from {scores.before:.3f} to {scores.after:.3f}.")
            best = max((each for each in arms if name in each.sets), key=lambda each: each.sets[name].after)
            if arm.status == "control" and (lead := best.sets[name]).ci[0] > 0:
                sentences.append(f"There, {best.name} beats it by {lead.delta:+.3f} ({interval(*lead.ci, '+.3f')}).")
    return sentences
