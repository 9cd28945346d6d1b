"""`whyrl train` runs these checks before step 1. The quick ones need no weights, and the others can refuse the run."""

from dataclasses import asdict
from pathlib import Path

from whyrl.doctor.diagnosis import Finding
from whyrl.doctor.fixes import with_applicable_fixes
from whyrl.errors import PreflightFailed
from whyrl.formatting import sort_by_severity
from whyrl.runs.folder import write_document
from whyrl.trainer.generate import has_reward_variance
from whyrl.trainer.preflight.initial_rollouts import Group, sample
from whyrl.trainer.preflight.inputs import check_inputs
from whyrl.trainer.preflight.logprob_parity import measure_fidelity
from whyrl.trainer.preflight.rewards import probe_reward, require_working_reward
from whyrl.trainer.preflight.verifier import (
    MOST_UNSCORED,
    TRIAL_SET_PROMPTS,
    advise_logging_only,
    advise_more_prompts,
    sample_trial_set,
    trial_set_cap,
    try_verifier,
)
from whyrl.trainer.prompt_stream import next_problems
from whyrl.trainer.setup import RunSetup
from whyrl.trainer.trainer import Trainer
from whyrl.trainer.verifier.agreement import FEW_PROBLEMS

QUICK_REFERENCES = 100  # Only this many of each set are parsed, since a formula takes milliseconds.
GROUPS = 32
ENOUGH = 8  # If fewer groups than this have reward variance, as many groups again are sampled.


def run_quick_checks(setup: RunSetup, out: Path) -> list[Finding]:
    """Check the reward, the data, the settings and the disk, and leave the global RNGs and the scorer as they were."""
    require_working_reward(setup)
    findings = sort_by_severity([*probe_reward(setup), *check_inputs(setup, out, QUICK_REFERENCES)])
    return with_applicable_fixes(findings, setup.recipe.flat())


def require_logprob_parity(trainer: Trainer) -> None:
    if not trainer.recipe.sampler.may_be_lossy or not trainer.setup.problems:
        return
    with trainer.interrupts.allowed(), trainer.console.working("Comparing the sampler with the trainer"):
        measured = measure_fidelity(trainer.setup, trainer.learner.policy, trainer.rollouts.sampler)
    write_document(trainer.folder.path / "sampler.json", asdict(measured))
    trainer.console.say(f"Sampler: {measured.describe()}.", "cyan")
    if not measured.passed:
        raise PreflightFailed(
            "The sampler is too far from the trainer, so training did not begin: see `whyrl explain lossy-rollout`.\n"
            "Choose a less lossy one, or raise `sampler.max_kl` to go on regardless. Add --resume to reuse the folder."
        )


def require_verifier_agreement(trainer: Trainer) -> None:
    """Refuse to train unless the verifier ranks the starting policy's episodes better than chance."""
    setup, file = trainer.setup, trainer.folder.path / "verifier.json"
    file.unlink(missing_ok=True)  # A start that was refused may have left one.
    if not setup.verifier or not setup.recipe.verifier.weight:
        return
    setup.set_reward_state(0, 0)
    with trainer.interrupts.allowed(), trainer.console.working("Measuring the verifier against the true outcome"):
        measured, findings = try_verifier(setup, setup.verifier, groups := sample_first_groups(trainer))
    stored = {"beats_chance": measured.beats_chance} | asdict(measured)
    stored |= {name: None for name in ("overall", "within") if not getattr(measured, name).n}
    write_document(file, stored)

    trainer.console.say(f"Verifier: {measured.describe()}.", "cyan")
    if cap := trial_set_cap(setup, asked := setup.recipe.verifier.trial_prompts or TRIAL_SET_PROMPTS):
        trainer.console.say(f"The trial had fewer than {asked} prompts: {cap}.", "yellow")
    for finding in findings:
        trainer.console.finding(finding)
    if measured.unscored >= MOST_UNSCORED:
        reason = f"fails on {measured.unscored:.0%} of episodes"
    elif measured.is_backwards:
        reason = "prefers wrong episodes to right ones"
    elif not measured.beats_chance:
        reason = "is not shown to rank episodes better than chance"
    else:
        return
    is_undecided = measured.unscored < MOST_UNSCORED and not measured.is_backwards
    more = f"{advise_more_prompts(setup, len(groups))}, " * is_undecided
    more += (
        "measure it on easier problems with `verifier.trial_set`, " * (measured.within.n < FEW_PROBLEMS) * is_undecided
    )
    raise PreflightFailed(
        f"verifier.weight: the verifier {reason}, so training did not begin. See {file}.\n"
        f"Fix `[verifier]`, {more}or {advise_logging_only(setup.recipe.verifier)}. "
        "Add --resume to reuse the folder."
    )


def sample_first_groups(trainer: Trainer) -> list[Group]:
    """Sample with the prompts and seeds of `whyrl check`. How many never depends on the verifier's scores."""
    setup = trainer.setup
    if setup.recipe.verifier.trial_set:
        return sample_trial_set(setup, trainer.rollouts.sampler)
    asked = setup.recipe.verifier.trial_prompts
    groups = sample(setup, trainer.rollouts.sampler, next_problems(setup, 0, asked or GROUPS))
    if not asked and sum(map(has_reward_variance, groups)) < ENOUGH:
        groups += sample(setup, trainer.rollouts.sampler, next_problems(setup, GROUPS, GROUPS))
    return groups
