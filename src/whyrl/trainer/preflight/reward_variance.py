"""These checks find out whether the starting model's rollouts would give a gradient and, if not, why."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

from whyrl.doctor.diagnosis import Finding, Severity
from whyrl.envs.transcript import Call, calls, opening_length
from whyrl.formatting import counted, number
from whyrl.recipe.sections import REWARD_MODEL, VERIFIER
from whyrl.rewards import check_math
from whyrl.trainer.evaluate import lacks_answer
from whyrl.trainer.generate import has_reward_variance
from whyrl.trainer.inference.sampler import Sampler
from whyrl.trainer.objectives.advantages import ZERO_VARIANCE_TOLERANCE
from whyrl.trainer.preflight.findings import FIX_ERROR, make_finding
from whyrl.trainer.preflight.initial_rollouts import (
    Group,
    InitialRolloutStats,
    Tell,
    correctness_scores,
    flatten,
    groups_of,
    sample,
    truncated_fraction,
)
from whyrl.trainer.rollout.episode import Episode
from whyrl.trainer.setup import RunSetup

FEWEST_SOURCE_GROUPS = 6
ENOUGH = 0.2  # this fraction of groups must have reward variance. Groups of 8 reach it at a uniform pass rate of 3%
MANY, NEARLY_ALL = 0.25, 0.9  # fractions of the completions
LARGE_GAIN_FACTOR = 1.5
RETRY_GROUPS, RETRY_FACTOR, MIN_RETRY_TOKENS = 16, 4, 64  # truncated groups are sampled again with a longer limit
BROKEN_TOOL_RATE = 0.8  # a working tool may well reject half of an untrained model's calls


@dataclass(frozen=True)
class LongerRetry:
    """Truncated groups were sampled again with a longer limit, which continues the same completions."""

    max_tokens: int
    before: list[Group]
    after: list[Group]

    @property
    def means(self) -> list[tuple[float, float]]:
        pairs = zip(map(correctness_scores, self.before), map(correctness_scores, self.after), strict=True)
        return [(fmean(before), fmean(after)) for before, after in pairs if before and after]

    @property
    def improved(self) -> int:
        return sum(after > before + ZERO_VARIANCE_TOLERANCE for before, after in self.means)

    @property
    def helps(self) -> bool:
        """Return whether too many groups improved for it to be luck, and many more than got worse."""
        harmed = sum(after < before - ZERO_VARIANCE_TOLERANCE for before, after in self.means)
        return self.improved >= max(ENOUGH * len(self.before), 2 * harmed)


def judge_signal(
    setup: RunSetup,
    sampler: Sampler,
    groups: list[Group],
    stats: InitialRolloutStats,
    is_reward_sound: bool,
    report: Tell,
) -> list[Finding]:
    """Report a lack of reward variance with its cause, and any truncated, unanswered or unscored completions.

    If the reward is known to score wrongly, a lack of variance says nothing about the task, and gets no cause.
    """
    varied = stats.teaching
    lacks_variance = varied.mean < ENOUGH
    by_turn = share_with_turn_signal(groups) if setup.recipe.algorithm.sampling == "plain" else 0.0
    severity: Severity = "critical" if varied.high < ENOUGH and by_turn < ENOUGH else "warning"
    limit_is_suspect = stats.truncated >= (MANY if lacks_variance else NEARLY_ALL) and stats.all_right < 0.5
    retry = retry_with_longer_limit(setup, sampler, groups, report) if is_reward_sound and limit_is_suspect else None

    findings = []
    if retry and retry.helps:
        findings.append(length_cap_finding(setup, stats, retry, severity))
    elif lacks_variance and is_reward_sound:
        findings.append(explain_zero_variance(setup, retry.after if retry else groups, stats, retry, severity))
    if lacks_variance:
        rest = f"and only those give a gradient. It takes about {ENOUGH:.0%}."
        if by_turn:
            rest = f"where it takes about {ENOUGH:.0%}. Turn rewards differ in {by_turn:.0%}, and give a gradient too."
        evidence = (
            f"{round(varied.mean * varied.n)} of {counted(varied.n, 'group')} have reward variance (95% interval "
            f"{varied.low:.0%} to {varied.high:.0%}), {rest}"
        )
        findings.append(make_finding("no-reward-variance", severity, evidence))
    explained = {finding.id for finding in findings}
    others = [*check_truncation(setup, stats, retry), *check_missing_answers(groups, stats, setup)]
    others += check_unscored(groups, stats)
    return findings + [finding for finding in others if finding.id not in explained]


def share_with_turn_signal(groups: list[Group]) -> float:
    totals = ([sum(each.turn_rewards) for each in group if each.reward is not None] for group in groups)
    return fmean(bool(sums) and max(sums) - min(sums) > ZERO_VARIANCE_TOLERANCE for sums in totals)


def retry_with_longer_limit(setup: RunSetup, sampler: Sampler, groups: list[Group], report: Tell) -> LongerRetry | None:
    limit = setup.recipe.rollout.max_tokens
    truncated = [group for group in groups if truncated_fraction([group])][:RETRY_GROUPS]
    longer = max(RETRY_FACTOR * limit, MIN_RETRY_TOKENS)
    if context := setup.source.context_length:
        prompt = max(len(group[0].segments[0].ids) - group[0].length for group in truncated if group[0].segments)
        longer = min(longer, context - prompt)
    if longer <= limit:
        return None
    report(f"Sampling {counted(len(truncated), 'truncated group')} again, with up to {longer} tokens")
    problems = {group[0].group: group[0].problem for group in truncated}
    return LongerRetry(longer, truncated, sample(setup, sampler, problems, longer))


def length_cap_finding(setup: RunSetup, stats: InitialRolloutStats, retry: LongerRetry, severity: Severity) -> Finding:
    before, after = map(fmean, zip(*retry.means, strict=True))
    if stats.truncated >= NEARLY_ALL and after >= LARGE_GAIN_FACTOR * before:
        severity = "critical"  # any reward variance is then luck
    evidence = (
        f"{stats.truncated:.0%} of completions are cut off at {setup.recipe.rollout.max_tokens} tokens. Allowed "
        f"{retry.max_tokens}, {retry.improved} of {counted(len(retry.before), 'group')} do better: their mean score "
        f"goes from {number(before)} to {number(after)}, and {truncated_fraction(retry.after):.0%} are still cut off."
    )
    examples = [episode.completion for episode in flatten(retry.before) if episode.stop == "length"][:1]
    fix = f"Raise `rollout.max_tokens` to {retry.max_tokens} or more."
    return make_finding("length-cap", severity, evidence, examples, fix=fix)


def explain_zero_variance(
    setup: RunSetup, groups: list[Group], stats: InitialRolloutStats, retry: LongerRetry | None, severity: Severity
) -> Finding:
    """Return the first cause of zero-variance groups that the samples support."""
    if stats.unscored >= 0.5:
        return next(check_unscored(groups, stats))
    if stats.all_right >= 1 - 2 * ENOUGH and stats.all_wrong < ENOUGH:
        evidence = f"{stats.all_right:.0%} of groups score alike above 0, and the mean is {number(stats.score.mean)}."
        return make_finding("task-too-easy", severity, evidence)
    if (copies := fmean(len({episode.completion for episode in group}) == 1 for group in groups)) >= 0.5:
        evidence = (
            f"At temperature {setup.recipe.rollout.temperature:g}, {copies:.0%} of groups are copies of one text."
        )
        return make_finding("sampling-override", severity, evidence, fix="Raise `rollout.temperature`; 1.0 is usual.")
    if unrewarded := unrewarded_right_answers(setup, groups):
        id = "extraction-failure" if setup.recipe.rewards == ["math"] else "reward-false-negative"
        evidence = f"In {len(unrewarded)} of {counted(len(groups), 'group')}, a right answer gets no reward."
        return make_finding(id, severity, evidence, unrewarded)
    if stats.all_right >= ENOUGH:
        evidence = f"{stats.all_right:.0%} of groups are all right and {stats.all_wrong:.0%} all wrong."
        return make_finding("binary-reward", severity, evidence)
    rate = stats.score
    evidence = (
        f"The mean score is {number(rate.mean)} (95% interval {number(rate.low)} to {number(rate.high)}), "
        f"and in {stats.all_wrong:.0%} of groups nothing is right."
    )
    if retry:
        tried = counted(len(retry.before), "group")
        evidence += f" Allowed {retry.max_tokens} tokens, the score rises in {retry.improved} of {tried}."
    example = min(flatten(groups), key=lambda episode: (episode.stop == "length", episode.reward or 0))
    answer = f" (the answer is {example.problem.answer})" if example.problem.answer else ""
    return make_finding("task-too-hard", severity, evidence + tool_use(flatten(groups)), [example.completion + answer])


def check_sources(setup: RunSetup, groups: list[Group]) -> Iterator[Finding]:
    """Report a source that gives no gradient, which the others would hide in a mean over all of them."""
    for name in setup.mixture if any(map(has_reward_variance, groups)) else ():
        own = groups_of(name, groups)
        if len(own) < FEWEST_SOURCE_GROUPS or any(map(has_reward_variance, own)):
            continue
        if scores := [score for group in own for score in correctness_scores(group)]:
            mean = number(sum(scores) / len(scores))
            evidence = (
                f"None of the {len(own)} groups of the source `{name}` has reward variance. Its mean score is {mean}."
            )
            yield make_finding("no-reward-variance", "warning", evidence)
        else:
            evidence = f"Every episode of the source `{name}` is unscored: {own[0][0].error or 'its reward gave None'}"
            yield make_finding("missing-reward", "critical", evidence)


def unrewarded_right_answers(setup: RunSetup, groups: list[Group]) -> list[str]:
    """If many groups have one, return from each an unrewarded completion that the most lenient grader accepts."""
    unrewarded: list[str] = []
    for group in groups:
        if setup.recipe.for_source(group[0].problem.source).reward.correctness in ("env", VERIFIER, REWARD_MODEL):
            continue
        failed = (episode for episode in group if any(score <= 0 for score in correctness_scores([episode])))
        right = (e for e in failed if check_math(e.completion, e.problem.answer, timeout=setup.recipe.reward.timeout))
        if episode := next(right, None):
            unrewarded.append(f"{episode.completion} (the answer is {episode.problem.answer})")
    return unrewarded if len(unrewarded) >= ENOUGH * len(groups) else []


def check_truncation(setup: RunSetup, stats: InitialRolloutStats, retry: LongerRetry | None) -> Iterator[Finding]:
    if stats.truncated < MANY:
        return
    evidence = f"{stats.truncated:.0%} of completions reach the cap of {setup.recipe.rollout.max_tokens} tokens."
    if setup.recipe.algorithm.mask_truncated:
        masked = f"{evidence} `algorithm.mask_truncated` leaves them out of the loss."
        yield make_finding("masked-truncation", "critical" if stats.truncated >= 1 - ENOUGH else "warning", masked)
    if retry and not retry.helps and (still := truncated_fraction(retry.after)) >= NEARLY_ALL:
        evidence += f" At {retry.max_tokens}, {still:.0%} still do: the model may need far more, or may never stop."
        yield make_finding("truncation", "warning", evidence, causes=["eos-mismatch", "length-cap"])
    elif stats.teaching.mean >= ENOUGH and not (retry and retry.helps):
        evidence += " Enough groups still have reward variance. Expect shorter answers."
        yield make_finding("truncation", "info", evidence)
    else:
        yield make_finding("truncation", "warning" if retry and retry.helps else "info", evidence)


def check_missing_answers(groups: list[Group], stats: InitialRolloutStats, setup: RunSetup) -> Iterator[Finding]:
    if stats.no_answer and stats.no_answer >= MANY:
        evidence = f"{stats.no_answer:.0%} of completions finish with no answer that the grader can find."
        examples = [episode.completion for episode in flatten(groups) if lacks_answer(setup.recipe, episode)][:1]
        yield make_finding("extraction-failure", "warning", evidence, examples)
        yield make_finding("format-errors", "info", "Those completions score as wrong, whatever they say.")


def check_unscored(groups: list[Group], stats: InitialRolloutStats) -> Iterator[Finding]:
    if stats.unscored >= 0.05:
        is_raised = all(episode.stop != "fault" for episode in flatten(groups))  # else an environment may have failed
        errors = list(dict.fromkeys(episode.error for episode in flatten(groups) if episode.error))
        culprit = "The reward gave no score for" if is_raised else "The environment failed, or gave no score, for"
        evidence = f"{culprit} {stats.unscored:.0%} of the model's completions."
        severity: Severity = "critical" if stats.unscored >= 0.5 else "warning"
        yield make_finding("missing-reward", severity, evidence, errors, fix=FIX_ERROR if errors and is_raised else "")


def broken_tools(episodes: Sequence[Episode]) -> Iterator[Finding]:
    """Report each tool that fails on most valid calls. Its errors go only to the model, so nothing else shows them."""
    made = [call for episode in episodes for call in valid_calls(episode)]
    for name in dict.fromkeys(call.name for call in made):
        own = [call for call in made if call.name == name]
        if len(errors := [call.result for call in own if call.error]) >= BROKEN_TOOL_RATE * len(own):
            evidence = f"`{name}` raised or timed out in {len(errors)} of {counted(len(own), 'valid call')}."
            yield make_finding("broken-tool", "warning", evidence, dict.fromkeys(errors))


def tool_use(episodes: Sequence[Episode]) -> str:
    """Return a sentence on tool calls for the evidence of a task that is too hard, or "" if there are no tools."""
    if not any(episode.tools for episode in episodes):
        return ""
    calling = sum(bool(valid_calls(episode)) for episode in episodes)
    return f" {calling} of {counted(len(episodes), 'episode')} made a valid tool call."


def valid_calls(episode: Episode) -> list[Call]:
    own = episode.messages[opening_length(episode.messages, len(episode.turns)) :]
    return [call for call in calls(own) if call.error != "invalid"]
