"""A lossy sampler and a verifier are each measured before step 1, and training is refused if they fail."""

from dataclasses import asdict

from whyrl.errors import PreflightFailed
from whyrl.runs.folder import write_document
from whyrl.trainer.generate import has_reward_variance, next_prompts
from whyrl.trainer.job import Job
from whyrl.trainer.preflight.initial_rollouts import Group, flatten, sample
from whyrl.trainer.preflight.logprob_parity import measure_fidelity
from whyrl.trainer.preflight.verifier import MOST_UNSCORED, try_verifier

GROUPS = 32
ENOUGH = 8  # groups that disagree. With fewer, as many groups again are sampled


def require_fidelity(job: Job) -> None:
    if not job.setup.recipe.sampler.may_be_lossy or not job.setup.problems:
        return
    with job.interrupts.allowed(), job.progress.working("Comparing the sampler with the trainer"):
        measured = measure_fidelity(job.setup, job.learner.policy, job.sampler)
    write_document(job.folder.path / "sampler.json", asdict(measured))
    job.progress.say(f"Sampler: {measured.describe()}.", "cyan")
    if not measured.passed:
        raise PreflightFailed(
            "The sampler is too far from the trainer, so training did not begin: see `whyrl explain lossy-rollout`.\n"
            "Choose a less lossy one, or raise `sampler.max_kl` to go on regardless. Add --resume to reuse the folder."
        )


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
