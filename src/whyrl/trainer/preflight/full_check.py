"""`whyrl check` tests the inputs and the memory, samples the starting model, and runs the consistency checks."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from whyrl.doctor.diagnosis import Finding
from whyrl.doctor.fixes import with_applicable_fixes
from whyrl.envs.problems import Problem
from whyrl.errors import InputError
from whyrl.files.targets import note_output, require_writable
from whyrl.formatting import counted, sort_by_severity
from whyrl.recipe.schema import Recipe
from whyrl.rewards.references import ACCEPTED
from whyrl.runs.folder import RunFolder, write_lines
from whyrl.trainer.build import open_learner, open_sampler
from whyrl.trainer.generate import has_reward_variance
from whyrl.trainer.inference.sampler import Sampler, keep_awake
from whyrl.trainer.learner.learner import Learner
from whyrl.trainer.preflight import consistency
from whyrl.trainer.preflight.findings import spread
from whyrl.trainer.preflight.initial_rollouts import (
    Group,
    InitialRolloutStats,
    Tell,
    flatten,
    is_continuous,
    repeating,
    sample,
    summarize_rollouts,
)
from whyrl.trainer.preflight.inputs import check_inputs, nearest_folder, require_effective_claim_penalty
from whyrl.trainer.preflight.memory.estimate import PROMPT, MemoryEstimate, gigabytes
from whyrl.trainer.preflight.memory.gpus import Machine, this_machine
from whyrl.trainer.preflight.memory.proposal import Fit, GpuLayout, check_memory
from whyrl.trainer.preflight.reward_variance import (
    ENOUGH,
    broken_tools,
    check_sources,
    judge_signal,
    share_with_turn_signal,
)
from whyrl.trainer.preflight.rewards import probe_reward, require_working_reward
from whyrl.trainer.preflight.teacher import TASKS, TeacherSurvey, judge_losses, judge_teacher, survey_teacher
from whyrl.trainer.preflight.verifier import sample_trial_set, try_verifier
from whyrl.trainer.preflight.word_answers import require_gradable_answers
from whyrl.trainer.prompt_stream import next_problems
from whyrl.trainer.rollout.episode import Episode
from whyrl.trainer.setup import RunSetup, build_setup
from whyrl.trainer.teacher_checks import find_teacher
from whyrl.trainer.verifier.agreement import Agreement
from whyrl.trainer.warm_start import run_warm_start

GROUPS = 32
FEWEST_GROUPS = 8  # A smaller sample says too little about truncation, errors and the task to pass.
REFERENCES = 2000  # This many references of each set are parsed.

Verdict = Literal["go", "too-few-to-tell", "fix-first"]


@dataclass(frozen=True)
class PreflightReport:
    verdict: Verdict
    findings: list[Finding]  # The most severe come first, and a cause comes before its symptom.
    sampled: InitialRolloutStats | None  # None in SFT and in distillation
    seams: dict[str, bool]  # This says whether each consistency check passed.
    teachable: int | None  # This counts the prompts that were written out.
    teacher: TeacherSurvey | None = None
    verifier: Agreement | None = None
    memory: MemoryEstimate | None = None  # None without a GPU
    layouts: list[GpuLayout] = field(default_factory=list)  # These would fit, if the recipe's own does not.
    doubt: str | None = None  # why the sample is too small for a verdict, and what would settle it


def decide_verdict(findings: list[Finding], doubt: str | None) -> Verdict:
    if any(finding.severity == "critical" for finding in findings):
        return "fix-first"
    return "too-few-to-tell" if doubt else "go"


def why_too_few(setup: RunSetup, groups: list[Group], stats: InitialRolloutStats | None) -> str | None:
    """Say why the samples cannot show that the recipe can learn. `stats` is None if it need not learn by reward."""
    count, available = len(groups), len(setup.problems)
    if count < 2 * GROUPS:
        more = "Leave out --limit" + f", or give --limit {2 * GROUPS} or more" * (available >= 2 * GROUPS) + "."
    elif count < available:
        more = f"Sample more with --limit {min(4 * count, available)}."
    else:
        more = "Every prompt was sampled. Add prompts, or raise `rollout.group_size`."
    if 0 < count < FEWEST_GROUPS:
        return f"A verdict takes at least {FEWEST_GROUPS} groups, and the sample has {count}. {more}"
    if stats is None or stats.teaching.low >= ENOUGH or (count >= 2 * GROUPS and stats.teaching.mean >= ENOUGH):
        return None
    if setup.recipe.algorithm.sampling == "plain" and share_with_turn_signal(groups) >= ENOUGH:
        return None
    interval = f"{stats.teaching.low:.0%} to {stats.teaching.high:.0%}"
    return f"About {ENOUGH:.0%} of groups need reward variance, and this sample allows {interval}. {more}"


def check_memory_only(recipe: Recipe, machine: Machine, prompt: int | None = None) -> PreflightReport:
    """Check only the memory, for any machine. This reads nothing but the models' configs."""
    return add_memory_findings(
        PreflightReport("go", [], None, {}, None), check_memory(recipe, machine, prompt or PROMPT), recipe
    )


def add_memory_findings(report: PreflightReport, fit: Fit | None, recipe: Recipe) -> PreflightReport:
    findings = with_applicable_fixes(
        sort_by_severity([*(fit.findings if fit else []), *report.findings]), recipe.flat()
    )
    estimated = replace(report, memory=fit.memory, layouts=fit.layouts) if fit else report
    return replace(estimated, verdict=decide_verdict(findings, report.doubt), findings=findings)


def check(
    recipe: Recipe,
    out: Path | None = None,
    prompts: int | None = None,
    teachable: Path | None = None,
    progress: Tell = lambda _: None,
) -> PreflightReport:
    """Check a run that would go to `out`. By default, it samples as many `prompts` as the verdict needs."""
    is_sft = recipe.algorithm.is_supervised
    if is_sft and (teachable or prompts):
        raise InputError("SFT samples nothing, so --limit and --write-teachable would have no effect. Leave them out.")
    if teachable and recipe.sources:
        raise InputError(
            "--write-teachable writes one file, and `task.train` lists sources that may each have their own reward. "
            'Check one at a time with --set task.train=FILE, or set `task.curriculum = "pass-rate"`.'
        )
    if teachable:
        require_writable(teachable, recipe.data_paths, "teachable")
    with repeating(progress) as repeated:
        return run_checks(recipe, out, prompts, teachable, repeated)


def run_checks(
    recipe: Recipe, out: Path | None, prompts: int | None, teachable: Path | None, progress: Tell
) -> PreflightReport:
    progress("Checking the data and the model")
    setup = build_setup(recipe, progress=progress)
    if recipe.teacher.stands_in_for:
        find_teacher(recipe, "stands_in_for", setup.chat, setup.longest_episode)
    require_working_reward(setup)
    require_gradable_answers(setup)
    require_effective_claim_penalty(setup)
    input_findings = check_inputs(setup, out or Path("run"), REFERENCES)
    fit = estimate_local_memory(setup, progress)
    if fit and fit.memory.cannot_start:
        return add_memory_findings(PreflightReport("fix-first", input_findings, None, {}, None), fit, recipe)

    progress("Loading the weights")
    place = nearest_folder(out) if out else None
    with ExitStack() as resources:
        scratch = Path(resources.enter_context(tempfile.TemporaryDirectory(prefix=".whyrl-check-", dir=place)))
        learner = open_learner(setup, RunFolder(scratch), resources)
        sampler = resources.enter_context(open_sampler(setup, learner, scratch))
        return add_memory_findings(
            check_starting_model(setup, learner, sampler, input_findings, place, prompts, teachable, progress),
            fit,
            recipe,
        )


def estimate_local_memory(setup: RunSetup, progress: Tell) -> Fit | None:
    """Estimate the memory with the data's own lengths, and print it at once in case the check itself runs out."""
    if setup.recipe.model.device not in ("auto", "cuda") or not (machine := this_machine()):
        return None
    example = max((len(segment.ids) for example in setup.examples for segment in example.segments), default=0)
    # An example that is longer than any episode counts as one with a longer prompt.
    fit = check_memory(setup.recipe, machine, max(setup.longest_prompt, example - setup.recipe.rollout.max_tokens))
    peak = max(gpu.peak for gpu in fit.memory.cards)
    progress(f"Memory is estimated at {gigabytes(peak)} per GPU, of {gigabytes(machine.gpu.memory)}")
    for finding in fit.findings:
        progress(f"{finding.evidence} {finding.causes[0].fix}")
    return fit


def check_starting_model(
    setup: RunSetup,
    learner: Learner,
    sampler: Sampler,
    input_findings: list[Finding],
    scratch: Path | None,
    prompts: int | None,
    teachable: Path | None,
    progress: Tell,
) -> PreflightReport:
    recipe, is_sft = setup.recipe, setup.recipe.algorithm.is_supervised
    if recipe.warm_start.data:
        warm_start(setup, learner, sampler, progress)
    setup.set_reward_state(0, 0)

    is_rewarded = recipe.algorithm.uses_reward
    prompts = prompts or recipe.verifier.trial_prompts or None
    groups = (
        []
        if is_sft
        else sample_initial_groups(setup, sampler, prompts if is_rewarded else min(prompts or GROUPS, GROUPS), progress)
    )
    stats = summarize_rollouts(setup, groups) if is_rewarded else None
    if is_rewarded and is_continuous(groups):
        input_findings = [each for each in input_findings if each.id != "binary-reward"]
    teachable_problems = [group[0].problem for group in groups if is_rewarded and has_reward_variance(group)]
    progress("Probing the reward")
    findings = [*probe_reward(setup, flatten(groups)), *broken_tools(flatten(groups))]
    findings += check_sources(setup, groups) if is_rewarded else []
    if learner.teacher and recipe.algorithm.sampling != "dynamic":  # Zero-variance groups matter only if dropped.
        findings += judge_losses(setup, flatten(groups))
        doubt = why_too_few(setup, groups, None)
    else:
        doubt = why_too_few(setup, groups, stats)
        is_sound = not any(each.id == "reward-false-positive" and each.severity == "critical" for each in findings)
        findings += judge_signal(setup, sampler, groups, stats, is_sound, progress) if stats else []
    episodes = [each for each in flatten(groups) if each.segments] or spread(setup.examples, consistency.EXAMPLES)
    if not episodes:
        raise InputError(f"No episode could start. {groups[0][0].error}")
    teacher = None
    if learner.teacher:
        progress("Comparing the teacher with the student")
        problems = next_problems(setup, 0, min(prompts or TASKS, len(setup.problems)))
        teacher, won = survey_teacher(setup, learner.teacher, sampler, problems, spread(episodes, TASKS))
        findings += judge_teacher(setup, teacher)
        teachable_problems += won
    verifier = None
    if setup.verifier:
        progress("Comparing the verifier's scores with the true outcomes")
        trial = sample_trial_set(setup, sampler) if recipe.verifier.trial_set else groups
        verifier, doubts = try_verifier(setup, setup.verifier, trial)
        findings += doubts
    written = write_teachable(teachable, recipe, teachable_problems) if teachable else None

    progress("Running the consistency checks")
    tried = dict(run_consistency_checks(setup, learner, sampler, episodes, scratch))
    # A failed consistency check comes first, since it may be what spoils the samples.
    findings = sort_by_severity(
        [*(each for failures in tried.values() for each in failures), *findings, *input_findings]
    )
    passed = {name: not failures for name, failures in tried.items()}
    return PreflightReport(
        decide_verdict(findings, doubt), findings, stats, passed, written, teacher, verifier, doubt=doubt
    )


def warm_start(setup: RunSetup, learner: Learner, sampler: Sampler, progress: Tell) -> None:
    """Run the whole warm start, since a verdict on part of it would be about another run."""
    steps = setup.recipe.warm_start.steps
    progress(f"Running the warm start, since RL begins after it: from step 1 of {steps}")
    for step, _ in run_warm_start(setup, learner, sampler):
        if step < steps and step % max(1, steps // 5) == 0:
            progress(f"Running the warm start, since RL begins after it: from step {step + 1} of {steps}")


def sample_initial_groups(setup: RunSetup, sampler: Sampler, prompts: int | None, progress: Tell) -> list[Group]:
    """Sample the first prompts that training would, and as many again if their reward variance is borderline."""
    rollout, groups = setup.recipe.rollout, list[Group]()
    batch = max(1, rollout.concurrency // rollout.group_size)  # This many are sampled at once anyway.

    def sample_until(count: int) -> None:
        with keep_awake(sampler):
            while (start := len(groups)) < count:
                end = min(start + batch, count)
                progress(
                    f"Sampling prompts {start + 1} to {end} of {count}, {counted(rollout.group_size, 'time')} each"
                )
                groups.extend(sample(setup, sampler, next_problems(setup, start, end - start)))

    sample_until(min(prompts, len(setup.problems)) if prompts else GROUPS)
    teaching = summarize_rollouts(setup, groups).teaching
    if not prompts and teaching.low < ENOUGH <= teaching.high:
        sample_until(2 * GROUPS)
    return groups


def run_consistency_checks(
    setup: RunSetup, learner: Learner, sampler: Sampler, episodes: list[Episode], scratch: Path | None
) -> Iterator[tuple[str, list[Finding]]]:
    yield "template", list(consistency.template(setup, episodes))
    yield "round_trip", list(consistency.round_trip(setup, episodes))
    badly_masked = list(
        consistency.mask(setup, episodes + spread(setup.examples if setup.problems else [], consistency.EXAMPLES))
    )
    yield "mask", badly_masked
    failures = badly_masked or list(consistency.forward_pass(setup, learner, episodes))
    if not badly_masked:
        yield "forward_pass", failures
    if not failures:  # The other checks compare log-probs.
        if setup.problems:
            yield "sync", list(consistency.sync(learner, sampler, setup.chat.prompt_ids(episodes[0].problem.prompt)))
        yield "checkpoint", list(consistency.reload(setup, learner, episodes, scratch))


def write_teachable(path: Path, recipe: Recipe, teachable_problems: list[Problem]) -> int:
    """Write the prompts whose groups have reward variance. If there are none, an existing file is left alone."""
    problems = {problem.id: problem for problem in teachable_problems}
    if problems:
        write_lines(path, (problem_to_row(problem, recipe) for problem in problems.values()))
        note_output(path, "teachable")
    return len(problems)


def problem_to_row(problem: Problem, recipe: Recipe) -> dict[str, Any]:
    """Return a row with every column, so that the same recipe and the same reward functions can read it."""
    is_choice = recipe.reward.correctness == "text" and ACCEPTED in problem.columns
    answer = {} if problem.answer is None else {"answer": problem.columns[ACCEPTED] if is_choice else problem.answer}
    return {"id": problem.id, recipe.task.prompt_column or "prompt": problem.prompt} | answer | problem.columns
