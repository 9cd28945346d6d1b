"""These functions write a case's input files and train its runs."""

import copy
import random
import shutil
from pathlib import Path

from whyrl.files.atomic import write_atomically
from whyrl.lab import answer_rewards, bonuses, calculator, drill, faults, sums
from whyrl.lab.case import INJECTED, Arm, Case, Settings
from whyrl.recipe.load import build_recipe, nest
from whyrl.recipe.paths import resolve_paths
from whyrl.recipe.schema import Recipe
from whyrl.runs.folder import RunFolder, write_lines
from whyrl.trainer.launch import train
from whyrl.trainer.models.tiny_models import base_model
from whyrl.trainer.result import TrainResult

FIRST_STAGE = "first-stage"


def write_inputs(case: Case, folder: Path) -> None:
    """Write the files that the case's recipes name."""
    folder.mkdir(parents=True, exist_ok=True)
    (train_rows, heldout_rows), settings = case.rows(case.question), case.settings("fixed")
    write_lines(folder / "train.jsonl", train_rows[: case.prompts])
    write_lines(folder / "heldout.jsonl", heldout_rows)
    for name, extra_rows in case.files().items():
        write_lines(folder / name, extra_rows)
    if examples := settings.get("warm_start.data"):
        rng = random.Random(0)
        replies = {pair: sums.reply(case.question, pair, rng, box=True) for pair in sums.split().train}
        rows = ({"prompt": case.question.format(*pair), "completion": reply} for pair, reply in replies.items())
        write_lines(folder / examples, rows)
    for code in map(Path, (bonuses.__file__, answer_rewards.__file__, calculator.__file__, drill.__file__)):
        if code.name in str(settings):
            shutil.copyfile(code, folder / code.name)
    for role, model in (("teacher", case.teacher), ("verifier", case.verifier)):
        if model:
            shutil.copytree(base_model(model), folder / settings[f"{role}.name"], dirs_exist_ok=True)


def lab_recipe(case: Case, model: Path, settings: Settings, folder: Path, seed: int) -> Recipe:
    tables = nest({"seed": seed, "model.name": str(model), **copy.deepcopy(dict(settings))})
    resolve_paths(tables, folder.absolute())
    return build_recipe(tables, f"lab case {case.name}")


def train_arm(case: Case, arm: Arm, folder: Path, seed: int) -> TrainResult:
    """Train an ordinary run in `folder / arm`, on the files from `write_inputs`. The arms share any first stage."""
    model = (folder / FIRST_STAGE / "model").absolute() if case.first_stage else base_model(case.model)
    if not model.is_dir():
        settings = {**case.settings("broken"), **case.first_stage}
        first = train(lab_recipe(case, base_model(case.model), settings, folder, seed), model.parent, quiet=True)
        if first.interrupted_by:
            return first
    fault = getattr(faults, case.fault) if case.is_faulty(arm) else None
    result = train(lab_recipe(case, model, case.settings(arm), folder, seed), folder / arm, quiet=True, fault=fault)
    if fault:
        recipe = RunFolder(folder / arm).recipe
        write_atomically(recipe, f"# {INJECTED}\n{recipe.read_text(encoding='utf-8')}")
    return result
