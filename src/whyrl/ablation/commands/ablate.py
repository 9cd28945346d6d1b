"""`ablate_command` plans from another trainer's log, and then searches as for a whyrl run, with one look per arm."""

import math
import os
import re
import shlex
from dataclasses import replace
from pathlib import Path
from typing import Any

from whyrl.ablation.commands.dialects import DIALECTS, Dialect, Trl
from whyrl.ablation.commands.held_out import HeldOut, read_held_out, read_one_run, training_scores
from whyrl.ablation.commands.hf_checkpoint import count_weights
from whyrl.ablation.commands.runner import CommandRunner
from whyrl.ablation.commands.template import Template
from whyrl.ablation.outputs import write_outputs
from whyrl.ablation.request import AblationRequest
from whyrl.doctor.diagnose import diagnose_run
from whyrl.doctor.diagnosis import Diagnosis
from whyrl.doctor.experiment import reward_checks
from whyrl.doctor.experiment.arms import CONTROL, Arm, require_control
from whyrl.doctor.experiment.candidates import Candidate, Changes, find_candidates, merge_candidates, requested
from whyrl.doctor.experiment.plan import Plan, default_budget, find_failure, first_wave, make_plan, with_comparisons
from whyrl.doctor.experiment.result import AblationResult, summarize
from whyrl.doctor.experiment.search import Search
from whyrl.doctor.logs.discovery import STATE_FILE, find_checkpoints, read_config_beside
from whyrl.doctor.signals import ASSUMED_ITEMS
from whyrl.errors import InputError, did_you_mean
from whyrl.files.atomic import unused_path
from whyrl.recipe.schema import DEFAULTS
from whyrl.recipe.spelling import parse_toml_value
from whyrl.runs import Run
from whyrl.runs.folder import read_document, write_document


def ablate_command(request: AblationRequest) -> AblationResult:
    source, template = Path(request.source).expanduser(), Template.parse(request.command or "")
    run = read_one_run(source)
    dialect = choose_dialect(request, source, run)
    config = read_config_beside(source / STATE_FILE if source.is_dir() else source)
    held_out = read_held_out(source, run, dialect.samples_per_item(run, config))
    curve = held_out.scores if len(held_out.scores) > 1 else training_scores(run)
    if not curve:
        raise InputError(f"{source} holds too few steps to show a failure.")
    diagnosis, tries = diagnose_run(run), parse_tries(request, dialect, held_out)
    graded = reward_checks.graded_samples(run)
    checks = [
        *reward_checks.check_repeats(graded),
        *reward_checks.check_references(graded, diagnosis),
        *reward_checks.check_components(graded),
    ]

    trained = run.last_step or 0
    planned = max(trained, run.activity.planned_steps or run.settings.get("train.steps", 0))
    saved = [step for step in run.checkpoints or () if step < planned] if template.takes_checkpoint else []
    measure = "held-out score" if curve is held_out.scores else "mean training reward"
    failure = find_failure(run, diagnosis, curve, {0, *saved}, any(check.cause for check in checks), measure)
    if not (failure.fork_step or template.can_start_afresh or failure.kind == "none"):
        raise InputError(
            f"{source} has no checkpoint from before the trouble. Leave {{checkpoint}} out of --command, "
            "to train from the start."
        )
    budget = request.budget or request.seeds * default_budget(run, planned)
    candidates = list_candidates(run, diagnosis, tries, dialect, source)
    plan, every = with_one_look(
        make_plan(failure, candidates, trained, planned, budget, request.seeds), trained, planned
    )

    gpus = split_gpus(request)
    runner = CommandRunner(template, dialect, run, config, request.out, every, request.seeds, gpus, request.say)
    with request.open_folder({"the run": [str(source.resolve()), trained]}):
        request.print_checks(checks)
        if "train.lr" not in run.settings and failure.kind in ("collapse", "stall") and plan.least_cost <= budget:
            request.say(f"The log lacks its settings, so the control first trains to step {plan.horizon} to show them.")
            settings, weights = inspect_control(runner, plan)
            runner.run = run = replace(run, settings=settings | run.settings)
            diagnosis = diagnose_run(run)
            candidates = list_candidates(run, diagnosis, tries, dialect, source, weights)
            plan = with_comparisons(replace(plan, candidates=candidates))
        arms = request.print_plan(plan, runner, run)
        outcome = Search(plan, arms, template.can_start_afresh).run()
        arms.discard_losers()
        result = summarize(plan, arms, outcome, lambda arm: runner.folder(arm) if arm.looks else source, checks)
        result = replace(result, notes=describe_limits(held_out), command=command_to_go_on(result, runner))
        write_outputs(
            request.out, result, run.name, lambda arm: runner.read_log(arm.folder, min(arm.scores)), (run, diagnosis)
        )
    return result


def list_candidates(
    run: Run, diagnosis: Diagnosis, tries: list[Changes], dialect: Dialect, source: Path, weights: int | None = None
) -> list[Candidate]:
    folders = [*(run.checkpoints or {}).values(), source, Path(str(run.settings.get("model.name")))]
    found = find_candidates(run, diagnosis, weights or next(filter(None, map(count_weights, folders)), None))
    found = [each for each in found if each.changes.keys() <= dialect.names.keys()]
    return merge_candidates([*(requested(each, run.settings, found) for each in tries), *found], run.settings)


def inspect_control(runner: CommandRunner, plan: Plan) -> tuple[dict[str, Any], int | None]:
    """Train the control, and return its settings and its model's size. The search will find its stored result."""
    (look,) = runner.train([control := Arm("control", CONTROL, plan.failure.fork_step)], plan.horizon)
    require_control(look)
    folder, file = runner.folder(control), runner.out / "scores/control/model.json"
    if not file.exists():  # The control's weights are deleted at the end, and a repeat must make the same plan.
        sizes = map(count_weights, find_checkpoints(folder).values())
        write_document(file, {"weights": next(filter(None, sizes), None)})
    return runner.read_log(folder, control.fork_step).settings, read_document(file)["weights"]


def choose_dialect(request: AblationRequest, source: Path, run: Run) -> Dialect:
    if run.framework == "whyrl":
        raise InputError(f"{source} is whyrl's own run, which needs no --command.")
    if run.framework not in DIALECTS:
        raise InputError(f"{source} is a log of `{run.framework}`, and --command knows the flags of TRL and verl only.")
    if run.method in ("sft", "dpo"):
        raise InputError(f"{source} is the log of {run.method.upper()}, and the doctor judges only RL.")
    if request.overrides:
        raise InputError("--set changes a recipe. Put a setting that all arms share in --command itself.")
    request.require_outside(source)
    return DIALECTS[run.framework]


def parse_tries(request: AblationRequest, dialect: Dialect, held_out: HeldOut) -> list[Changes]:
    """Return each `--try` as changes, under recipe keys where the trainer's setting has one."""
    keys, tries = {name: key for key, name in dialect.names.items()}, []
    for settings in request.tried_settings():
        changes: dict[str, Any] = {}
        for name, _, text in (setting.partition("=") for setting in settings):
            key = keys.get(name := name.strip().removeprefix("--"), name)
            if dialect.names.get(key, key).lstrip("+").startswith(dialect.reserved):
                raise InputError(
                    f"--try {name}: it decides how arms are judged, so all must share it. Put it in --command."
                )
            if key == "reward_weights" and not re.search(r"rewards[/_]", held_out.key):
                raise InputError(
                    "--try reward_weights: the log has no held-out score for correctness alone, "
                    "so the arm would be judged by a reward that it changed."
                )
            is_cut_short = any(own.startswith(key) for own in keys)  # argparse would take it for the whole name.
            if key not in dialect.names and (
                key in DEFAULTS or is_cut_short or ("." in key and isinstance(dialect, Trl))
            ):
                raise InputError(
                    f"--try {name}: give the trainer's own name for this "
                    f"setting.{did_you_mean(key, [*keys, *dialect.names])}"
                )
            changes[key] = value = parse_toml_value(text.strip())
            if key in dialect.names and not isinstance(value, int | float):
                raise InputError(f"--try {name}: {text!r} is not a number, true or false.")
        tries.append(changes)
    return tries


def with_one_look(plan: Plan, trained: int, planned: int) -> tuple[Plan, int]:
    """Return the plan for arms that cannot pause, and their interval of evaluation, which divides all of its steps."""
    fork, needed = plan.failure.fork_step, plan.horizon - plan.failure.fork_step
    # A logged mean is noisier than paired items, so arms run as long as leaves room for one beyond the first wave.
    arms = max(1, len(first_wave(plan.candidates))) + 2
    length = max(needed, min(plan.budget // (plan.seeds * arms), trained - fork))
    divisors = [step for step in range(1, length + 1) if fork % step == 0]
    every = min(divisors, key=lambda step: abs(math.log(4 * step / length)))
    rounded = every * min(max(length // every, math.ceil(needed / every)), (planned - fork) // every)
    return with_comparisons(replace(plan, looks=[fork + rounded], horizon=fork + rounded)), every


def split_gpus(request: AblationRequest) -> list[str | None]:
    """Divide CUDA_VISIBLE_DEVICES among the workers. The default is one worker, as a script may use every GPU."""
    workers = request.workers or 1
    visible = [each for each in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if each]
    if workers == 1 or not visible:
        return [None] * workers
    if workers > len(visible):
        raise InputError(f"--workers {workers}: CUDA_VISIBLE_DEVICES lists only {len(visible)}.")
    size = len(visible) // workers
    return [",".join(visible[worker * size : (worker + 1) * size]) for worker in range(workers)]


def describe_limits(held_out: HeldOut) -> list[str]:
    notes = ["The log holds only mean scores, so the intervals are approximate."]
    if not held_out.is_size_known:
        notes.append(f"It does not show the size of the held-out set, which is taken to be {ASSUMED_ITEMS} items.")
    return notes


def command_to_go_on(result: AblationResult, runner: CommandRunner) -> str | None:
    """Return the user's command with the fix. It starts from the winning arm if it takes a checkpoint."""
    if not result.winners:
        return None
    saved = find_checkpoints(result.winners[0].folder) if runner.template.takes_checkpoint else {}
    complete = [step for step in saved if step <= result.winners[0].step and step % runner.every == 0]
    out = unused_path(runner.out.with_name(f"{runner.out.name}-continued"))
    return shlex.join(
        runner.template.fill(out, runner.dialect.arguments(result.changes), saved[max(complete)] if complete else None)
    )
