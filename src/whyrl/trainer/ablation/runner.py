"""`RecipeRunner` turns the arms of a whyrl run into jobs, and reads their stored scores back."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from whyrl.doctor.diagnose import diagnose_run
from whyrl.doctor.experiment.arms import Arm, Look, arm_folder
from whyrl.doctor.experiment.candidates import Changes
from whyrl.doctor.experiment.scores import HeldOutScore, ItemScores
from whyrl.doctor.verdict import reason_to_stop
from whyrl.errors import InputError
from whyrl.files.atomic import remove_folder
from whyrl.recipe.evaluation import model_keys
from whyrl.recipe.load import nest, revise_recipe
from whyrl.recipe.markers import Trait
from whyrl.recipe.schema import Recipe, keys_marked
from whyrl.runs import Run
from whyrl.runs.folder import RunFolder, read_lines, step_name
from whyrl.runs.measurement import Measurement
from whyrl.trainer.ablation.jobs import Job
from whyrl.trainer.manifest import digest
from whyrl.trainer.parent import Parent, require_forkable

# Nothing may stop an arm, roll it back or send it to a tracker.
ARM_SETTINGS = {"guard.mode": "off", "train.log_to": [], "train.keep_checkpoints": 1}
SAMPLES, MAX_SAMPLES_PER_ITEM = 500, 8  # A small held-out set is sampled until it gives about this many scores.


def grading_of(recipe: Recipe, items: int, grader: str = "") -> dict[str, Any]:
    """Return the settings that score every arm: those of the run's own target set, or with another `grader`."""
    grader, samples = grader or recipe.grader_of(recipe.target_set), recipe.eval.samples
    if recipe.eval.temperature:
        samples = max(samples, min(math.ceil(SAMPLES / items), MAX_SAMPLES_PER_ITEM))
    keys = ("task.extract", "reward.timeout", "reward.function_timeout", *model_keys(grader))
    fixed = {key: value for key, value in recipe.flat().items() if key in keys}
    return fixed | {"reward.correctness": grader, "eval.grader": grader, "eval.samples": samples}


def revised(recipe: Recipe, changes: Changes, source: str = "the change") -> Recipe:
    """Return the recipe with the changes, and without any setting that they leave unused."""
    return revise_recipe(recipe.model_dump(), nest(changes), source)[0]


@dataclass
class RecipeRunner:
    recipe: Recipe  # the control's
    out: Path
    parent: RunFolder | None  # It is None in a sweep.
    grading: dict[str, Any]
    execute: Callable[[list[Job]], list[str]]  # It runs the jobs, and returns the error of each, or "".
    seeds: int = 1
    quiet: bool = False
    notes: list[str] = field(default_factory=list)
    eval_every: int = 0  # With 0, an arm is evaluated only at its looks.
    trained_on: set[str] | None = None  # These held-out items are in the control's training data.

    def accepts(self, changes: Changes) -> bool:
        try:
            require_forkable(self.recipe, revised(self.recipe, changes))
        except InputError:
            return False
        return True

    def folder(self, arm: Arm, seed: int = 0) -> Path:
        return arm_folder(self.out / "arms", arm, seed, self.seeds)

    def held_out_curve(self, steps: Sequence[int]) -> dict[int, HeldOutScore]:
        """Evaluate these checkpoints of the parent, in the way that the arms will be."""
        assert self.parent
        recipe, scratch = self.arm_recipe({}, 0), RunFolder(self.out / ".parent")
        files = {step: self.start_file(recipe, step) for step in steps}
        job = Job(recipe, scratch, Parent(self.parent, 0), self.grading, files, trains=False, quiet=True)
        if job.missing and (error := self.execute([job])[0]):
            raise InputError(f"The run's checkpoints could not be evaluated. {error}")
        remove_folder(scratch.path)
        return {step: self.read_scores([file]) for step, file in files.items()}

    def train(self, arms: Sequence[Arm], until: int) -> list[Look]:
        jobs = [[self.job(arm, seed, until) for seed in range(self.seeds)] for arm in arms]
        due = [job for seeds in jobs for job in seeds if job.missing]
        errors = dict(zip((job.folder for job in due), self.execute(due) if due else (), strict=True))
        return [self.look(arm, seeds, until, errors) for arm, seeds in zip(arms, jobs, strict=True)]

    def discard(self, arm: Arm) -> None:
        for seed in range(self.seeds):
            remove_folder(self.folder(arm, seed) / "checkpoints")

    def arm_recipe(self, changes: Changes, seed: int) -> Recipe:
        own = {"seed": (self.recipe.seed + seed) % 2**32, "eval.every": self.eval_every}
        return revised(self.recipe, ARM_SETTINGS | changes | own)

    def job(self, arm: Arm, seed: int, until: int) -> Job:
        recipe, folder = self.arm_recipe(arm.candidate.changes, seed), self.folder(arm, seed)
        end = arm_folder(self.out / "scores", arm, seed, self.seeds) / f"{step_name(until)}.jsonl"
        scores = {arm.fork_step: self.start_file(recipe, arm.fork_step), until: end}
        parent = Parent(self.parent, arm.fork_step) if self.parent else None
        return Job(recipe, RunFolder(folder), parent, self.grading, scores, quiet=self.quiet)

    def start_file(self, recipe: Recipe, step: int) -> Path:
        """Return the file for the scores at the fork. Arms that start from the same weights and limits share it."""
        keys = (*keys_marked(Trait.EVAL_METHOD), *keys_marked(Trait.FIXED))
        method = {key: value for key, value in recipe.flat().items() if key in keys} | self.grading
        return self.out / "scores" / "start" / f"{step_name(step)}-{digest(method)}.jsonl"

    def look(self, arm: Arm, seeds: list[Job], until: int, errors: dict[RunFolder, str]) -> Look:
        rows = [[row for row in read_lines(job.folder.metrics) if row["step"] <= until] for job in seeds]
        if error := next(filter(None, (errors.get(job.folder) for job in seeds)), None):
            return Look(max([arm.step, *(row["step"] for each in rows for row in each[-1:])]), error=error)
        scores = {step: self.read_scores([job.scores[step] for job in seeds]) for step in (arm.fork_step, until)}
        if "task.train" in arm.candidate.changes and trained_items(seeds[0].scores[until]) - (self.trained_on or set()):
            return Look(until, error="Its training data holds held-out items, so its score would show nothing.")
        logs = [log_of(job, each) for job, each in zip(seeds, rows, strict=True)]
        return Look(
            until, scores, is_broken=2 * sum(bool(reason_to_stop(diagnose_run(log))) for log in logs) > len(logs)
        )

    def read_scores(self, files: Sequence[Path]) -> ItemScores:
        """Read one file for each seed. Items that were also trained on are left out, unless too few others remain."""
        seeds = [Measurement.of_records(read_lines(file)) for file in files]
        if unscored := [file for file, seed in zip(files, seeds, strict=True) if not seed.is_scored]:
            for file in unscored:
                file.unlink()
            raise InputError("The grader scored no held-out sample. Mend it, and run the same command again.")
        items = seeds[0].by_item.keys()
        if self.trained_on is None:  # The first scores to be read are the control's.
            self.trained_on = seen = trained_items(files[0])
            fate = "They are left out." if 2 * len(seen) <= len(items) else "A gain may therefore be memorisation."
            self.notes += [f"{len(seen)} of the {len(items)} held-out items are also trained on. {fate}"] * bool(seen)
        kept = items - self.trained_on if 2 * len(self.trained_on) <= len(items) else items
        return ItemScores([{item: each for item, each in seed.scores.items() if item in kept} for seed in seeds])


def trained_items(file: Path) -> set[str]:
    return {item for item, samples in Measurement.of_records(read_lines(file)).by_item.items() if samples[0].trained_on}


def log_of(job: Job, rows: list[dict[str, Any]]) -> Run:
    return replace(Run.of_rows(job.folder.path.name, "whyrl", rows).without_timings(), settings=job.recipe.flat())
