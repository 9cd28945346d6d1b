"""This check measures whether the verifier agrees with the true outcome on the starting model's episodes."""

import json
from collections.abc import Iterator
from dataclasses import replace

from whyrl.doctor.diagnosis import Finding, Severity
from whyrl.formatting import counted
from whyrl.recipe.sections import VerifierConfig
from whyrl.trainer.inference.sampler import Sampler
from whyrl.trainer.preflight.findings import make_finding
from whyrl.trainer.preflight.initial_rollouts import Group, flatten, sample
from whyrl.trainer.rollout.episode import Episode
from whyrl.trainer.setup import RunSetup
from whyrl.trainer.verifier.agreement import FEW_PROBLEMS, Agreement, agreement
from whyrl.trainer.verifier.judge import Judge, verify

SOME_UNSCORED, MOST_UNSCORED = 0.05, 0.5
TRIAL_SET_PROMPTS = 64


def sample_trial_set(setup: RunSetup, sampler: Sampler) -> list[Group]:
    """Sample a group for each of the first problems of `verifier.trial_set`, as training would."""
    settings = setup.recipe.verifier
    problems = setup.eval_sets[settings.trial_set][: settings.trial_prompts or TRIAL_SET_PROMPTS]
    return sample(setup, sampler, dict(enumerate(problems)))


def trial_set_cap(setup: RunSetup, wanted: int) -> str:
    """Say what keeps `verifier.trial_set` from giving `wanted` prompts, or return "" if nothing does."""
    name, limit = setup.recipe.verifier.trial_set, setup.recipe.eval.limit
    if not name or (size := len(setup.eval_sets[name])) >= wanted:
        return ""
    if size == limit:
        return f"`eval.limit` cuts the trial set `{name}` to {counted(size, 'problem')}"
    return f"the trial set `{name}` has only {counted(size, 'problem')}"


def advise_more_prompts(setup: RunSetup, tried: int) -> str:
    """Return a clause that says how to run the trial on more than the `tried` prompts."""
    settings, limit = setup.recipe.verifier, setup.recipe.eval.limit
    asked = settings.trial_prompts or TRIAL_SET_PROMPTS
    if (cap := trial_set_cap(setup, tried + 1)) and tried != limit:
        return f"measure it on a larger set ({cap})"
    wanted = max(4 * tried, asked if settings.trial_set else 0)
    changes = [f"--set verifier.trial_prompts={wanted}"] * (not settings.trial_set or wanted > asked)
    changes += [f"--set eval.limit={wanted}"] * (bool(settings.trial_set) and 0 < limit < wanted)
    return f"measure it on more prompts with {' '.join(changes)}"


def advise_logging_only(settings: VerifierConfig) -> str:
    """Return a clause that says how to only log the scores. It resets the keys that would be refused as unused."""
    defaults = {name: VerifierConfig.model_fields[name].default for name in ("discount", "trial_prompts", "trial_set")}
    resets = [
        f" --set verifier.{name}={json.dumps(value)}"
        for name, value in defaults.items()
        if getattr(settings, name) != value
    ]
    return f"only log its scores with --set verifier.weight=0{''.join(resets)}"


def try_verifier(setup: RunSetup, judge: Judge, groups: list[Group]) -> tuple[Agreement, list[Finding]]:
    """Run the verifier on copies of the graded episodes, and return its agreement with them and any findings."""
    episodes = [
        replace(episode, extra=dict(episode.extra), rewards=dict(episode.rewards)) for episode in flatten(groups)
    ]
    verify(judge, episodes)
    measured, has_weight = agreement(episodes), judge.recipe.verifier.weight > 0
    more = advise_more_prompts(setup, len(groups))
    return measured, [
        *check_unscored_episodes(measured, episodes, has_weight),
        *check_ranking(measured, has_weight, more),
    ]


def check_unscored_episodes(measured: Agreement, episodes: list[Episode], has_weight: bool) -> Iterator[Finding]:
    if measured.unscored >= SOME_UNSCORED:
        errors = dict.fromkeys(error for episode in episodes if (error := episode.extra.get("verifier_error")))
        evidence = f"The verifier gave no score for {measured.unscored:.0%} of the episodes."
        severity: Severity = "critical" if has_weight and measured.unscored >= MOST_UNSCORED else "warning"
        fix = "Fix the error that it reports. While `verifier.weight` is above 0, those episodes are not trained on."
        yield make_finding("missing-reward", severity, evidence, errors, fix=fix)


def check_ranking(measured: Agreement, has_weight: bool, more_prompts: str) -> Iterator[Finding]:
    if measured.beats_chance or measured.unscored == 1:
        return
    within, fix = measured.within, ""
    if within.n < FEW_PROBLEMS:
        evidence = (
            f"{counted(within.n, 'problem')} had both a better and a worse episode with a score. It takes "
            f"{FEW_PROBLEMS} to tell whether the verifier ranks them correctly."
        )
        fix = "Sample more prompts with --limit, or add easier problems."
        if has_weight:
            fix = (
                f"Name a set of easier problems in `verifier.trial_set`, or {more_prompts}. "
                "Until then, set `verifier.weight = 0`."
            )
    else:
        verdict = "worse than chance" if measured.is_backwards else "not shown to be better than chance"
        evidence = (
            f"Within a group, the verifier ranks the better episode higher {within.mean:.0%} of the time (95% interval "
            f"{within.low:.0%} to {within.high:.0%}, on {counted(within.n, 'problem')}): {verdict}."
        )
        if measured.overall.low > 0.5:
            evidence += f" Its overall AUC of {measured.overall.mean:.2f} includes telling easy problems from hard."
    severity: Severity = "critical" if has_weight else "warning" if measured.is_backwards else "info"
    yield make_finding("weak-verifier", severity, evidence, fix=fix)
