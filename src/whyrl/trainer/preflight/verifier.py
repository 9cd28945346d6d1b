"""Whether the verifier agrees with the true outcome on the starting model's own episodes.

Before a verifier is trained on, its agreement with the true outcome is measured, shown and stored.
"""

from collections.abc import Iterator
from dataclasses import asdict, replace

from whyrl.doctor.diagnosis import Finding, Severity
from whyrl.doctor.formatting import counted
from whyrl.errors import PreflightFailed
from whyrl.runs.folder import write_document
from whyrl.trainer.generate import has_reward_variance, next_prompts
from whyrl.trainer.job import Job
from whyrl.trainer.preflight.findings import make_finding
from whyrl.trainer.preflight.initial_rollouts import Group, flatten, sample
from whyrl.trainer.rollout.episode import Episode
from whyrl.trainer.verifier.agreement import FEW_PROBLEMS, Agreement, agreement
from whyrl.trainer.verifier.judge import Judge, verify

SOME_UNSCORED, MOST_UNSCORED = 0.05, 0.5

GROUPS = 32
ENOUGH = 8  # groups that disagree. With fewer, as many groups again are sampled


def try_verifier(judge: Judge, episodes: list[Episode]) -> tuple[Agreement, list[Finding]]:
    """The graded `episodes` are left as they were."""
    episodes = [replace(episode, extra=dict(episode.extra), rewards=dict(episode.rewards)) for episode in episodes]
    verify(judge, episodes)
    measured, pays = agreement(episodes), judge.recipe.verifier.weight > 0
    return measured, [*faults(measured, episodes, pays), *disagreement(measured, pays)]


def faults(measured: Agreement, episodes: list[Episode], pays: bool) -> Iterator[Finding]:
    if measured.unscored >= SOME_UNSCORED:
        errors = dict.fromkeys(error for episode in episodes if (error := episode.extra.get("verifier_error")))
        evidence = f"The verifier gave no score for {measured.unscored:.0%} of the episodes."
        severity: Severity = "critical" if pays and measured.unscored >= MOST_UNSCORED else "warning"
        fix = "Mend what its error names. While `verifier.weight` is above 0, those episodes are not trained on."
        yield make_finding("missing-reward", severity, evidence, errors, fix=fix)


def disagreement(measured: Agreement, pays: bool) -> Iterator[Finding]:
    if measured.beats_chance or measured.unscored == 1:
        return
    within, fix = measured.within, ""
    if within.n < FEW_PROBLEMS:
        evidence = (
            f"{counted(within.n, 'problem')} had both a better and a worse episode with a score. It takes "
            f"{FEW_PROBLEMS} to tell whether the verifier ranks them rightly."
        )
        fix = "Sample more prompts with --limit, or add easier problems."
        if pays:
            fix = "Raise `verifier.trial_prompts`, or add easier problems. Until then, set `verifier.weight = 0`."
    else:
        verdict = "worse than chance" if measured.is_backwards else "not shown to be better than chance"
        evidence = (
            f"Within a group, the verifier ranks the better episode higher {within.mean:.0%} of the time (95% interval "
            f"{within.low:.0%} to {within.high:.0%}, on {counted(within.n, 'problem')}): {verdict}."
        )
        if measured.overall.low > 0.5:
            evidence += f" Its overall AUC of {measured.overall.mean:.2f} includes telling easy problems from hard."
    severity: Severity = "critical" if pays else "warning" if measured.is_backwards else "info"
    yield make_finding("weak-verifier", severity, evidence, fix=fix)


def measure_verifier(job: Job) -> None:
    """Of the policy as RL starts. Training is refused unless the verifier is shown to beat chance."""
    setup, file = job.setup, job.folder.path / "verifier.json"
    file.unlink(missing_ok=True)  # of a start that was refused
    if not setup.verifier or not setup.recipe.verifier.weight:
        return
    setup.tell_rewards(0, 0)
    with job.interrupts.allowed(), job.progress.working("Measuring the verifier against the true outcome"):
        measured, findings = try_verifier(setup.verifier, flatten(groups := first_groups(job)))
    stored = {"beats_chance": measured.beats_chance} | asdict(measured)
    stored |= {name: None for name in ("overall", "within") if not getattr(measured, name).n}
    write_document(file, stored)

    job.progress.say(f"Verifier: {measured.describe()}.", "cyan")
    for finding in findings:
        job.progress.finding(finding)
    if measured.unscored >= MOST_UNSCORED:
        reason = f"fails on {measured.unscored:.0%} of episodes"
    elif measured.is_backwards:
        reason = "prefers wrong episodes to right ones"
    elif not measured.beats_chance:
        reason = "is not shown to rank episodes better than chance"
    else:
        return
    is_undecided = measured.unscored < MOST_UNSCORED and not measured.is_backwards
    more = f"measure it on more prompts with --set verifier.trial_prompts={4 * len(groups)}, " * is_undecided
    raise PreflightFailed(
        f"verifier.weight: the verifier {reason}, so training did not begin. See {file}.\n"
        f"Mend `[verifier]`, {more}or only log its scores with --set verifier.weight=0. "
        "Add --resume to reuse the folder."
    )


def first_groups(job: Job) -> list[Group]:
    """The prompts and seeds of `whyrl check`. How many never depends on the verifier's scores."""
    setup = job.setup
    asked = setup.recipe.verifier.trial_prompts
    groups = sample(setup, job.sampler, next_prompts(setup.problems, 0, asked or GROUPS, setup.recipe.seed))
    if not asked and sum(map(has_reward_variance, groups)) < ENOUGH:
        groups += sample(setup, job.sampler, next_prompts(setup.problems, GROUPS, GROUPS, setup.recipe.seed))
    return groups
