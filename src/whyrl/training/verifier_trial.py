"""Before a verifier is trained on, its agreement with the true outcome is measured, shown and stored."""

from dataclasses import asdict

from whyrl.errors import Refusal
from whyrl.runs.folder import write_document
from whyrl.training.job import Job
from whyrl.training.preflight.survey import Group, flatten, sample
from whyrl.training.preflight.verifier import MOST_UNSCORED, try_verifier
from whyrl.training.sampling.collect import disagrees, draw

GROUPS = 32
ENOUGH = 8  # groups that disagree. With fewer, as many groups again are sampled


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
    raise Refusal(
        f"verifier.weight: the verifier {reason}, so training did not begin. See {file}.\n"
        f"Mend `[verifier]`, {more}or only log its scores with --set verifier.weight=0. "
        "Add --resume to reuse the folder."
    )


def first_groups(job: Job) -> list[Group]:
    """The prompts and seeds of `whyrl check`. How many never depends on the verifier's scores."""
    setup = job.setup
    asked = setup.recipe.verifier.trial_prompts
    groups = sample(setup, job.sampler, draw(setup.problems, 0, asked or GROUPS, setup.recipe.seed))
    if not asked and sum(map(disagrees, groups)) < ENOUGH:
        groups += sample(setup, job.sampler, draw(setup.problems, GROUPS, GROUPS, setup.recipe.seed))
    return groups
