"""Whether the samples would give a gradient and, if not, why.

What became of the samples' tool calls. A tool's error goes only to the model, so nothing else would show it.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

from whyrl.doctor.diagnosis import Finding, Severity
from whyrl.envs.transcript import Call, calls, opening_length
from whyrl.formatting import counted, number
from whyrl.rewards import check_math
from whyrl.trainer.evaluate import lacks_answer
from whyrl.trainer.inference.sampler import Sampler
from whyrl.trainer.objectives.advantages import ZERO_VARIANCE_TOLERANCE
from whyrl.trainer.preflight.findings import MEND_ERROR, make_finding
from whyrl.trainer.preflight.initial_rollouts import (
    Group,
    InitialRolloutStats,
    Tell,
    correctness,
    cut_off,
    flatten,
    sample,
)
from whyrl.trainer.rollout.episode import Episode
from whyrl.trainer.setup import RunSetup

MOSTLY = 0.8  # a sound tool may well refuse half of what an untrained model asks of it

ENOUGH = 0.2  # of groups must disagree. Groups of 8 reach it at an even pass rate of 3%
MANY_CUT, ALL_CUT = 0.25, 0.9
MUCH_BETTER = 1.5  # times the score
RETRIED = 16  # groups that are sampled again under a longer cap
LONGER, SHORTEST_RETRY = 4, 64  # times the cap; tokens


def broken_tools(episodes: Sequence[Episode]) -> Iterator[Finding]:
    made = [call for episode in episodes for call in valid_calls(episode)]
    for name in dict.fromkeys(call.name for call in made):
        own = [call for call in made if call.name == name]
        if len(errors := [call.result for call in own if call.error]) >= MOSTLY * len(own):
            evidence = f"`{name}` raised or timed out in {len(errors)} of {counted(len(own), 'valid call')}."
            yield make_finding("broken-tool", "warning", evidence, dict.fromkeys(errors))


def tool_use(episodes: Sequence[Episode]) -> str:
    """A sentence to append to the evidence of a task that is too hard; empty if there are no tools."""
    if not any(episode.tools for episode in episodes):
        return ""
    calling = sum(bool(valid_calls(episode)) for episode in episodes)
    return f" {calling} of {counted(len(episodes), 'episode')} made a valid tool call."


def valid_calls(episode: Episode) -> list[Call]:
    own = episode.messages[opening_length(episode.messages, len(episode.turns)) :]
    return [call for call in calls(own) if call.error != "invalid"]


@dataclass(frozen=True)
class Retry:
    """The same completions, allowed to go on."""

    max_tokens: int
    before: list[Group]
    after: list[Group]

    @property
    def means(self) -> list[tuple[float, float]]:
        pairs = zip(map(correctness, self.before), map(correctness, self.after), strict=True)
        return [(fmean(before), fmean(after)) for before, after in pairs if before and after]

    @property
    def rescued(self) -> int:
        return sum(after > before + ZERO_VARIANCE_TOLERANCE for before, after in self.means)

    @property
    def helps(self) -> bool:
        """On enough groups not to be luck, and on many more than it harms."""
        harmed = sum(after < before - ZERO_VARIANCE_TOLERANCE for before, after in self.means)
        return self.rescued >= max(ENOUGH * len(self.before), 2 * harmed)


def judge_signal(
    setup: RunSetup, sampler: Sampler, groups: list[Group], survey: InitialRolloutStats, sound: bool, tell: Tell
) -> list[Finding]:
    """`sound` is false if the reward is known to pay wrongly: its ties then say nothing about the task."""
    teaching = survey.teaching
    is_starved = teaching.mean < ENOUGH
    stepwise = share_with_turn_signal(groups) if setup.recipe.algorithm.sampling == "plain" else 0.0
    severity: Severity = "critical" if teaching.high < ENOUGH and stepwise < ENOUGH else "warning"
    suspect_cap = survey.truncated >= (MANY_CUT if is_starved else ALL_CUT) and survey.all_right < 0.5
    retry = try_longer(setup, sampler, groups, tell) if sound and suspect_cap else None

    findings = []
    if retry and retry.helps:
        findings.append(length_cap(setup, survey, retry, severity))
    elif is_starved and sound:
        findings.append(why_tied(setup, retry.after if retry else groups, survey, retry, severity))
    if is_starved:
        rest = f"and only those give a gradient. It takes about {ENOUGH:.0%}."
        if stepwise:
            rest = f"where it takes about {ENOUGH:.0%}. Turn rewards differ in {stepwise:.0%}, and give a gradient too."
        evidence = (
            f"{round(teaching.mean * teaching.n)} of {counted(teaching.n, 'group')} disagree (95% interval "
            f"{teaching.low:.0%} to {teaching.high:.0%}), {rest}"
        )
        findings.append(make_finding("no-reward-variance", severity, evidence))
    explained = {finding.id for finding in findings}
    others = [*truncation(setup, survey, retry), *unanswered(groups, survey, setup), *unscored(groups, survey)]
    return findings + [finding for finding in others if finding.id not in explained]


def share_with_turn_signal(groups: list[Group]) -> float:
    earned = ([sum(each.turn_rewards) for each in group if each.reward is not None] for group in groups)
    return fmean(bool(sums) and max(sums) - min(sums) > ZERO_VARIANCE_TOLERANCE for sums in earned)


def try_longer(setup: RunSetup, sampler: Sampler, groups: list[Group], tell: Tell) -> Retry | None:
    cap, cut = setup.recipe.rollout.max_tokens, [group for group in groups if cut_off([group])][:RETRIED]
    longer = max(LONGER * cap, SHORTEST_RETRY)
    if context := setup.source.context_length:
        longer = min(
            longer, context - max(len(group[0].segments[0].ids) - group[0].length for group in cut if group[0].segments)
        )
    if longer <= cap:
        return None
    tell(f"Sampling {counted(len(cut), 'truncated group')} again, with up to {longer} tokens")
    return Retry(longer, cut, sample(setup, sampler, {group[0].group: group[0].problem for group in cut}, longer))


def length_cap(setup: RunSetup, survey: InitialRolloutStats, retry: Retry, severity: Severity) -> Finding:
    before, after = map(fmean, zip(*retry.means, strict=True))
    if survey.truncated >= ALL_CUT and after >= MUCH_BETTER * before:
        severity = "critical"  # the groups that disagree do so by luck
    evidence = (
        f"{survey.truncated:.0%} of completions are cut off at {setup.recipe.rollout.max_tokens} tokens. Allowed "
        f"{retry.max_tokens}, {retry.rescued} of {counted(len(retry.before), 'group')} do better: their mean score "
        f"goes from {number(before)} to {number(after)}, and {cut_off(retry.after):.0%} are still cut off."
    )
    examples = [episode.completion for episode in flatten(retry.before) if episode.stop == "length"][:1]
    fix = f"Raise `rollout.max_tokens` to {retry.max_tokens} or more."
    return make_finding("length-cap", severity, evidence, examples, fix=fix)


def why_tied(
    setup: RunSetup, groups: list[Group], survey: InitialRolloutStats, retry: Retry | None, severity: Severity
) -> Finding:
    """The first explanation that the samples bear out."""
    if survey.unscored >= 0.5:
        return next(unscored(groups, survey))
    if survey.all_right >= 1 - 2 * ENOUGH and survey.all_wrong < ENOUGH:
        evidence = f"{survey.all_right:.0%} of groups tie above 0, and the mean score is {number(survey.score.mean)}."
        return make_finding("task-too-easy", severity, evidence)
    if (alike := fmean(len({episode.completion for episode in group}) == 1 for group in groups)) >= 0.5:
        evidence = f"At temperature {setup.recipe.rollout.temperature:g}, {alike:.0%} of groups are copies of one text."
        return make_finding("sampling-override", severity, evidence, fix="Raise `rollout.temperature`; 1.0 is usual.")
    if refused := refused_answers(setup, groups):
        is_format = setup.recipe.reward.correctness == "math"
        evidence = f"In {len(refused)} of {counted(len(groups), 'group')}, a right answer goes unpaid."
        return make_finding("extraction-failure" if is_format else "reward-false-negative", severity, evidence, refused)
    if survey.all_right >= ENOUGH:
        evidence = f"{survey.all_right:.0%} of groups are all right and {survey.all_wrong:.0%} all wrong."
        return make_finding("binary-reward", severity, evidence)
    rate = survey.score
    evidence = (
        f"The mean score is {number(rate.mean)} (95% interval {number(rate.low)} to {number(rate.high)}), "
        f"and in {survey.all_wrong:.0%} of groups nothing is right."
    )
    if retry:
        tried = counted(len(retry.before), "group")
        evidence += f" Allowed {retry.max_tokens} tokens, the score rises in {retry.rescued} of {tried}."
    example = min(flatten(groups), key=lambda episode: (episode.stop == "length", episode.reward or 0))
    answer = f" (the answer is {example.problem.answer})" if example.problem.answer else ""
    return make_finding("task-too-hard", severity, evidence + tool_use(flatten(groups)), [example.completion + answer])


def refused_answers(setup: RunSetup, groups: list[Group]) -> list[str]:
    """An unpaid completion that the most lenient reading finds right, from each group that has one, if many do."""
    refused: list[str] = []
    if setup.recipe.reward.correctness == "env":
        return refused
    for group in groups:
        unpaid = (episode for episode in group if any(score <= 0 for score in correctness([episode])))
        right = (e for e in unpaid if check_math(e.completion, e.problem.answer, timeout=setup.recipe.reward.timeout))
        if episode := next(right, None):
            refused.append(f"{episode.completion} (the answer is {episode.problem.answer})")
    return refused if len(refused) >= ENOUGH * len(groups) else []


def truncation(setup: RunSetup, survey: InitialRolloutStats, retry: Retry | None) -> Iterator[Finding]:
    if survey.truncated < MANY_CUT:
        return
    evidence = f"{survey.truncated:.0%} of completions reach the cap of {setup.recipe.rollout.max_tokens} tokens."
    if setup.recipe.algorithm.mask_truncated:
        masked = f"{evidence} `algorithm.mask_truncated` leaves them out of the loss."
        yield make_finding("masked-truncation", "critical" if survey.truncated >= 1 - ENOUGH else "warning", masked)
    if retry and not retry.helps and (still := cut_off(retry.after)) >= ALL_CUT:
        evidence += f" At {retry.max_tokens}, {still:.0%} still do: the model may need far more, or may never stop."
        yield make_finding("truncation", "warning", evidence, causes=["eos-mismatch", "length-cap"])
    elif survey.teaching.mean >= ENOUGH and not (retry and retry.helps):
        yield make_finding(
            "truncation", "info", f"{evidence} Enough groups disagree all the same. Expect shorter answers."
        )
    else:
        yield make_finding("truncation", "warning" if retry and retry.helps else "info", evidence)


def unanswered(groups: list[Group], survey: InitialRolloutStats, setup: RunSetup) -> Iterator[Finding]:
    if survey.no_answer and survey.no_answer >= MANY_CUT:
        evidence = f"{survey.no_answer:.0%} of completions finish with no answer that the grader can find."
        examples = [episode.completion for episode in flatten(groups) if lacks_answer(setup.recipe, episode)][:1]
        yield make_finding("extraction-failure", "warning", evidence, examples)
        yield make_finding("format-errors", "info", "Those completions score as wrong, whatever they say.")


def unscored(groups: list[Group], survey: InitialRolloutStats) -> Iterator[Finding]:
    if survey.unscored >= 0.05:
        is_raised = all(episode.stop != "fault" for episode in flatten(groups))  # else an environment may have failed
        errors = list(dict.fromkeys(episode.error for episode in flatten(groups) if episode.error))
        evidence = f"The reward gave no score for {survey.unscored:.0%} of the model's completions."
        severity: Severity = "critical" if survey.unscored >= 0.5 else "warning"
        yield make_finding("missing-reward", severity, evidence, errors, fix=MEND_ERROR if errors and is_raised else "")
