"""Whether the teacher has anything to teach, and whether a cheaper one teaches what the full one would."""

from collections.abc import Iterator
from dataclasses import dataclass
from statistics import fmean

import torch

from whyrl.doctor.diagnosis import Finding, Severity
from whyrl.envs import Problem
from whyrl.formatting import counted, number
from whyrl.stats.intervals import Estimate, wilson
from whyrl.trainer.generate import compute_rewards, generate_episodes
from whyrl.trainer.inference.local import LocalSampler
from whyrl.trainer.inference.sampler import Sampler
from whyrl.trainer.learner.batch import Batch
from whyrl.trainer.learner.teacher import Teacher
from whyrl.trainer.models.policy import Policy, load_policy
from whyrl.trainer.objectives.advantages import ZERO_VARIANCE_TOLERANCE
from whyrl.trainer.objectives.losses import top_k_kl
from whyrl.trainer.preflight.consistency import as_batch, by_episode
from whyrl.trainer.preflight.findings import make_finding
from whyrl.trainer.rollout.episode import Episode
from whyrl.trainer.setup import RunSetup
from whyrl.trainer.teacher_checks import find_teacher
from whyrl.trainer.vllm.replica_pool import ReplicaPool

TASKS = 64
ENOUGH = 0.1  # of tasks must be the teacher's alone
FAITHFUL = 0.05  # nats a token: the book's bound for any stand-in
TOP_K = 32


@dataclass(frozen=True)
class TeacherComparison:
    """One greedy attempt by each on the same tasks."""

    student: float  # mean scores
    teacher: float
    teacher_only: Estimate  # the share of tasks on which the teacher does better
    student_only: float
    teacher_truncated: float


@dataclass(frozen=True)
class TeacherSurvey:
    kl: Estimate  # from the student to the teacher, in nats a token
    contest: TeacherComparison | None  # None if nothing could be scored
    stand_in_kl: Estimate | None  # from `teacher.stands_in_for` to the teacher


def survey_teacher(
    setup: RunSetup, teacher: Teacher, student: Sampler, problems: dict[int, Problem], episodes: list[Episode]
) -> tuple[TeacherSurvey, list[Problem]]:
    """`episodes` are the student's own. Also returns the problems on which the teacher does better."""
    batch = as_batch(setup, episodes)
    writer: Sampler
    if served := setup.served_teacher:
        logprobs, writer = served.logprobs(batch), ReplicaPool([served.server], setup.chat.stop_ids)
    else:
        logprobs = batch.logprobs(teacher.policy, range(len(episodes)))
        writer = LocalSampler(teacher.policy, setup.chat.stop_ids, setup.recipe.rollout.concurrency)
    kl = by_episode(batch, batch.tokens.sampler - logprobs)
    ours = attempt(setup, student, problems)
    theirs = attempt(setup, writer, problems)
    scored = [(a.reward, b.reward, b) for a, b in zip(ours, theirs, strict=True)]
    pairs = [(a, b, episode) for a, b, episode in scored if a is not None and b is not None]
    won = [episode.problem for a, b, episode in pairs if b > a + ZERO_VARIANCE_TOLERANCE]
    contest = None
    if pairs:
        contest = TeacherComparison(
            student=fmean(a for a, _, _ in pairs),
            teacher=fmean(b for _, b, _ in pairs),
            teacher_only=Estimate(len(won) / len(pairs), *wilson(len(won), len(pairs)), len(pairs)),
            student_only=fmean(a > b + ZERO_VARIANCE_TOLERANCE for a, b, _ in pairs),
            teacher_truncated=fmean(episode.truncated for episode in theirs),
        )
    gap = stand_in_kl(setup, teacher.policy, batch) if setup.recipe.teacher.stands_in_for else None
    return TeacherSurvey(kl, contest, gap), won


def attempt(setup: RunSetup, sampler: Sampler, problems: dict[int, Problem]) -> list[Episode]:
    episodes = generate_episodes(setup, sampler, problems, 1, 0.0, "check")
    compute_rewards(setup, episodes, auxiliary=False)
    return episodes


def stand_in_kl(setup: RunSetup, cheap: Policy, batch: Batch) -> Estimate:
    """Over the full teacher's likeliest tokens, at the places that training would ask about."""
    source = find_teacher(setup.recipe, "stands_in_for", setup.chat, setup.longest_episode)
    full = Teacher(load_policy(source, setup.recipe.model.device), "top-k", TOP_K, len(source.tokenizer))

    def compare(micro: list[int]) -> torch.Tensor:  # -> [its tokens]
        top = batch.measure(full.policy, micro, [full.notes])
        read = batch.measure(
            cheap, micro, [lambda chunk: {"top": chunk.at(top["top_ids"][chunk.tokens].to(cheap.device))}]
        )
        return top_k_kl(top["top_logprobs"], read["top"])

    return by_episode(batch, torch.cat(list(map(compare, batch.micro_batches(range(len(batch.episodes)))))))


def judge_losses(setup: RunSetup, episodes: list[Episode]) -> Iterator[Finding]:
    """An episode that is left out of the update learns nothing from the teacher either."""
    needs_reward = not setup.recipe.algorithm.is_teacher_only
    lost = [each for each in episodes if (each.reward is None if needs_reward else each.stop == "fault")]
    if (share := len(lost) / len(episodes)) >= 0.05:
        errors = list(dict.fromkeys(episode.error for episode in lost if episode.error))
        evidence = f"{share:.0%} of the model's episodes are unscored, so the teacher's KL is not trained on them."
        yield make_finding("missing-reward", "critical" if share >= 0.5 else "warning", evidence, errors[:2])


def judge_teacher(setup: RunSetup, survey: TeacherSurvey) -> Iterator[Finding]:
    if (gap := survey.stand_in_kl) and gap.mean > FAITHFUL:
        evidence = (
            f"On the student's own tokens, the teacher is {number(gap.mean)} nats a token from `teacher.stands_in_for` "
            f"({number(gap.low)} to {number(gap.high)}). A faithful stand-in stays under {FAITHFUL}."
        )
        yield make_finding("teacher-drift", "critical" if gap.low > FAITHFUL else "warning", evidence)
    if not (contest := survey.contest):
        return
    wins = contest.teacher_only
    if wins.mean >= ENOUGH and contest.teacher > contest.student:
        return
    severity: Severity = "critical" if wins.high < ENOUGH or contest.student_only > wins.high else "warning"
    evidence = (
        f"The teacher does better on {round(wins.mean * wins.n)} of {counted(wins.n, 'task')}, and worse on "
        f"{round(contest.student_only * wins.n)}. It scores {number(contest.teacher)}, and the student "
        f"{number(contest.student)}."
    )
    if contest.teacher_truncated >= 0.5:
        cap = setup.recipe.rollout.max_tokens
        yield make_finding(
            "length-cap", severity, f"{evidence} {contest.teacher_truncated:.0%} of its replies reach {cap} tokens."
        )
    else:
        yield make_finding("task-too-easy" if contest.student >= 1 - ENOUGH else "weak-teacher", severity, evidence)
