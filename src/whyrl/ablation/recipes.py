"""A whyrl run is ablated here, and a recipe is swept. Read `ablate_run` for the outline."""

import shlex
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from whyrl.ablation.outputs import write_outputs
from whyrl.ablation.regression_sets import with_regression_sets
from whyrl.ablation.request import AblationRequest
from whyrl.ablation.rescoring import check_row_alignment, score_twice
from whyrl.ablation.workers import assign_gpus, open_workers
from whyrl.doctor.diagnose import diagnose_run
from whyrl.doctor.diagnosis import Diagnosis
from whyrl.doctor.experiment import reward_checks
from whyrl.doctor.experiment.arms import Arms
from whyrl.doctor.experiment.candidates import Changes, find_candidates, merge_candidates, requested, reward_candidates
from whyrl.doctor.experiment.plan import Plan, default_budget, find_failure, make_plan
from whyrl.doctor.experiment.result import AblationResult, format_changes, summarize
from whyrl.doctor.experiment.reward_checks import Check
from whyrl.doctor.experiment.search import Outcome, Search
from whyrl.doctor.experiment.sweep import plan_sweep, run_sweep
from whyrl.doctor.logs import read
from whyrl.errors import InputError
from whyrl.files.atomic import unused_path, write_atomically
from whyrl.recipe.load import dump_recipe, flatten, nest, parse_override
from whyrl.recipe.paths import resolve_paths
from whyrl.recipe.schema import Recipe
from whyrl.rewards.reference_match import FORMULA
from whyrl.runs import Run
from whyrl.runs.checkpoint import find_damage
from whyrl.runs.folder import RunFolder, read_document, validate, write_document
from whyrl.runs.records import confounds
from whyrl.runs.stored_recipe import open_recipe, without_secrets
from whyrl.trainer.ablation.runner import RecipeRunner, grading_of, revised
from whyrl.trainer.eval_items import count_items
from whyrl.trainer.fork import parent_revisions
from whyrl.trainer.manifest import digest, input_hashes, reward_hashes
from whyrl.trainer.parent import Parent, require_forkable
from whyrl.trainer.preflight.memory.model_dims import read_recipe_dims
from whyrl.trainer.preflight.rewards import require_working_reward
from whyrl.trainer.setup import RunSetup, build_setup

MAX_CURVE = 8  # At most this many of the run's checkpoints are evaluated.
# An arm that changed one of these would be judged on other items, or by other rules, than the control.
JUDGING_KEYS = ("eval.", "task.eval", "task.prompt_column", "task.answer_column", "task.env", "swe.", "seed")
IDLE_KEYS = (
    "guard.",
    "promote.",
    "train.steps",
    "train.epochs",
    "train.log_to",
    "train.keep_checkpoints",
    "train.checkpoint_every",
)


def ablate_run(request: AblationRequest) -> AblationResult:
    folder = RunFolder(Path(request.source).expanduser().resolve())
    (run,) = read(folder.path)
    diagnosis, parent = diagnose_run(run), Parent(folder, run.last_step or 0)
    require_ablatable(run, diagnosis)
    request.require_outside(folder.path)
    recipe = open_recipe(folder.recipe, request.overrides, trust_code=request.trust_code)
    recipe = revised(
        parent.inherit_guard_changes(recipe, [key for key, _ in map(parse_override, request.overrides)]), {}
    )
    require_forkable(parent.recipe, recipe)
    tries = parse_tries(request, recipe, is_fork=True)
    setup, dims = prepare(recipe, parent), read_recipe_dims(recipe).policy
    recipe = setup.recipe  # It has `train.epochs` as steps.
    run, steps = replace(run, settings=run.settings | recipe.flat()), usable_checkpoints(folder, recipe, diagnosis)

    with (
        request.open_folder({"the run": [parent.id, parent.step]} | describe_inputs(setup)),
        open_workers(assign_gpus(recipe, dims.weights, request.workers)) as execute,
    ):
        # The free checks come first, because a reward that fails them cannot judge the arms.
        checks = stored_checks(request, lambda: list(run_checks(folder, setup, run, diagnosis)))
        request.print_checks(checks)
        is_faulty = any(check.cause and not check.component and check.cause != "bad-reference" for check in checks)
        grader = sound_grader(setup, run) if is_faulty else ""
        grading = grading_of(recipe, count_items(setup)[recipe.target_set], grader)
        runner = RecipeRunner(recipe, request.out, folder, grading, execute, request.seeds, request.quiet)
        runner.notes += describe_judge(recipe, folder, grader)
        if is_faulty and not grader:
            runner.notes.append(
                "No sound grader is at hand, so the held-out scores are in doubt too. Add --set eval.grader=..."
            )
        if parent.guard_changes:
            runner.notes.append(
                f"The guard had set `{format_changes(parent.guard_changes)}`, and the control has that too."
            )

        request.say(f"Evaluating the run at steps {', '.join(map(str, steps))}.")
        curve = runner.held_out_curve(steps)
        forkable = [step for step in steps if step < recipe.train.steps]
        failure = find_failure(run, diagnosis, curve, forkable, any(check.cause for check in checks))
        found = [
            *find_candidates(run, diagnosis, dims.trained(recipe.model)),
            *reward_candidates(run, diagnosis, checks, grader),
        ]
        found = merge_candidates([*(requested(each, run.settings, found) for each in tries), *found], run.settings)
        budget = request.budget or request.seeds * default_budget(run, recipe.train.steps)
        candidates = [each for each in found if runner.accepts(each.changes)]
        plan = make_plan(failure, candidates, parent.step, recipe.train.steps, budget, request.seeds)
        arms = request.print_plan(plan, runner, run)
        result = conclude(plan, arms, Search(plan, arms).run(), runner, checks)
        write_outputs(request.out, result, folder.path.name, lambda arm: read(arm.folder)[0], (run, diagnosis))
    return result


def sweep_recipe(request: AblationRequest) -> AblationResult:
    recipe = open_recipe(request.source, request.overrides, trust_code=request.trust_code)
    if not request.tries:
        raise InputError(
            f"{request.source} is a recipe, so give the changes to compare with --try, or give a run's folder."
        )
    settings, tries = recipe.flat(), parse_tries(request, recipe, is_fork=False)
    candidates = merge_candidates([requested(changes, settings, ()) for changes in tries], settings)
    if not candidates:
        raise InputError("Every --try repeats a value that the recipe has already, so there is nothing to compare.")
    recipe = (setup := prepare(recipe)).recipe  # It has `train.epochs` as steps.
    plan = plan_sweep(candidates, recipe.train.steps, request.budget, request.seeds)
    with (
        request.open_folder(describe_inputs(setup)),
        open_workers(assign_gpus(recipe, read_recipe_dims(recipe).policy.weights, request.workers)) as execute,
    ):
        grading = grading_of(recipe, count_items(setup)[recipe.target_set])
        runner = RecipeRunner(recipe, request.out, None, grading, execute, request.seeds, request.quiet)
        runner.notes += describe_judge(recipe, None, "")
        if "eval.every" in dict(map(parse_override, request.overrides)):
            runner.eval_every = recipe.eval.every
        arms = request.print_plan(plan, runner)
        result = with_regression_sets(conclude(plan, arms, run_sweep(plan, arms), runner, []), recipe)
        write_outputs(request.out, result, Path(request.source).name, lambda arm: read(arm.folder)[0])
    return result


def conclude(plan: Plan, arms: Arms, outcome: Outcome, runner: RecipeRunner, checks: list[Check]) -> AblationResult:
    """Return the result. If a change is proved, write the recipe with it, and add the command that goes on."""
    arms.discard_losers()
    stand_in = runner.parent.path if runner.parent else runner.out  # A run that did not fail is its own control.
    result = summarize(plan, arms, outcome, lambda arm: runner.folder(arm) if arm.looks else stand_in, checks)
    result = replace(result, notes=runner.notes)
    if not result.winners:
        (runner.out / "recipe.toml").unlink(missing_ok=True)  # An ablation with another budget may have left it.
        return result
    file, winner, fixed = runner.out / "recipe.toml", result.winners[0], revised(runner.recipe, result.changes)
    write_atomically(file, f"# It has the fix {format_changes(result.changes)}\n{dump_recipe(without_secrets(fixed))}")
    out = unused_path(runner.out.with_name(f"{runner.out.name}-continued"))
    has_weights = RunFolder(winner.folder).checkpoint(winner.step).is_dir()  # Under a smaller budget, it may have lost.
    start = f"{winner.folder}@{winner.step}" if has_weights else f"{stand_in}@{result.fork_step}"
    command = [
        "whyrl",
        "train",
        str(file),
        *(["--from", start] if has_weights or runner.parent else []),
        "--out",
        str(out),
    ]
    if has_weights and winner.step == fixed.train.steps:
        command += ["--set", f"train.steps={2 * winner.step}"]
    return replace(result, recipe=file, command=shlex.join(command))


def require_ablatable(run: Run, diagnosis: Diagnosis) -> None:
    if run.method == "sft":
        raise InputError(f"{run.folder} is an SFT run, and the doctor judges only RL. Sweep its recipe with --try.")
    if run.activity.status in ("running", "hung"):
        raise InputError(
            f"{run.folder} is still training, and may delete the checkpoint that the arms need. Stop it first."
        )
    if not run.last_step:
        raise InputError(f"{run.folder} has not trained a step, so there is nothing to repeat. {diagnosis.summary}")


def usable_checkpoints(folder: RunFolder, recipe: Recipe, diagnosis: Diagnosis) -> list[int]:
    """Return step 0 and the intact checkpoints, thinned to keep the last good one and the last."""
    saved = folder.steps("checkpoints")
    good = [step for step in saved if step <= (diagnosis.last_good_step or 0)]
    chosen = {*saved[:: -(len(saved) // MAX_CURVE + 1)], *good[-2:], *saved[:1]}
    intact = sorted(step for step in chosen if not find_damage(folder.checkpoint(step)))
    if recipe.warm_start.data and 0 not in intact:
        raise InputError(f"{folder.path} has no intact checkpoint of step 0, which holds its warm start.")
    if not any(intact):
        raise InputError(
            f"{folder.path} has no intact checkpoint after step 0, so its failure cannot be measured. "
            f"To compare changes from the start, give its recipe: whyrl ablate {folder.recipe} --try KEY=VALUE"
        )
    return sorted({0, *intact})


def parse_tries(request: AblationRequest, recipe: Recipe, *, is_fork: bool) -> list[Changes]:
    """Return each `--try` as changes, once the recipe is shown to take them."""
    tries = []
    for text, settings in zip(request.tries, request.tried_settings(), strict=True):
        changes = dict(map(parse_override, settings))
        resolve_paths(tables := nest(changes), Path.cwd())
        changed = revised(recipe, flatten(tables), f"--try {text}")
        for key in changes:
            if key.startswith(JUDGING_KEYS):
                raise InputError(f"--try {text}: `{key}` decides how arms are judged, so all must share it. Use --set.")
            if key.startswith(IDLE_KEYS):
                raise InputError(f"--try {text}: `{key}` makes no difference to what an arm learns by a given step.")
        before, after = (each.for_eval_set(recipe.target_set).task for each in (recipe, changed))
        for key in ("env", "prompt_column", "answer_column"):
            if getattr(before, key) != getattr(after, key):
                raise InputError(
                    f"--try {text}: the `{key}` of the source `{recipe.target_set}` decides how arms are judged, "
                    "so all must share it. Use --set."
                )
        if is_fork:
            require_forkable(recipe, changed)
        tries.append({key: changed.flat().get(key, value) for key, value in changes.items()})
    return tries


def prepare(recipe: Recipe, parent: Parent | None = None) -> RunSetup:
    if not recipe.eval_sets:
        raise InputError("Arms are judged on a held-out set, and the recipe has none. Add --set task.eval=FILE.")
    setup = build_setup(recipe, commits=parent_revisions(parent, recipe) if parent else {}, parent=parent)
    require_working_reward(setup)
    return setup


def describe_inputs(setup: RunSetup) -> dict[str, Any]:
    """Return what must stay the same for a stopped ablation to be continued."""
    hashes = {
        "the recipe": setup.recipe.flat(),
        "the data": input_hashes(setup, True),
        "the reward": reward_hashes(setup),
    }
    return {name: digest(value) for name, value in hashes.items()}


def run_checks(folder: RunFolder, setup: RunSetup, run: Run, diagnosis: Diagnosis) -> Iterator[Check]:
    graded = reward_checks.graded_samples(run)
    yield from list(score_twice(folder, setup)) or reward_checks.check_repeats(graded)
    yield from check_row_alignment(folder, setup)
    if any(":" in reward for reward in setup.recipe.rewards):  # A built-in grader would only agree with itself.
        yield from reward_checks.check_references(graded, diagnosis)
    yield from reward_checks.check_components(graded)


def stored_checks(request: AblationRequest, compute: Callable[[], list[Check]]) -> list[Check]:
    """Check only once. A reward that is random could give a continued ablation another plan."""
    file = request.out / "checks.json"
    if not file.exists():
        write_document(file, {"checks": list(map(asdict, compute()))})
    return validate(file, read_document(file).get("checks"), list[Check])


def sound_grader(setup: RunSetup, run: Run) -> str:
    """Return a grader to stand in for a faulty reward: the held-out set's own, or a built-in one that suits."""
    recipe = setup.recipe
    if (own := recipe.grader_of(recipe.target_set)) not in recipe.rewards:
        return own
    graded = reward_checks.graded_samples(run)
    problems = [*setup.problems, *setup.eval_sets[recipe.target_set]]
    if sum(bool(graded.is_right(sample)) for sample in graded.samples) < reward_checks.MIN_SAMPLES or not all(
        each.answer for each in problems
    ):
        return ""
    return "math" if 2 * sum(bool(FORMULA.search(each.answer or "")) for each in problems) > len(problems) else "text"


def describe_judge(recipe: Recipe, parent: RunFolder | None, grader: str) -> list[str]:
    """Return what a reader must know about the grader that scores the arms."""
    if grader and grader != recipe.grader_of(recipe.target_set):
        return [f"The training reward failed a check, so the built-in `{grader}` grader scored the held-out set."]
    notes = (
        [f"The run began with this finding: {each}" for each in confounds(parent, recipe.target_set)] if parent else []
    )
    if recipe.is_self_graded(recipe.target_set):
        notes.append(
            "The control's training reward scored the held-out set. `eval.grader` names an independent grader."
        )
    return notes
