"""These checks find out whether the teacher beats the student, and whether a proxy teacher is close to the full one."""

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
MIN_WIN_RATE = 0.1  # the teacher must do better on this fraction of the tasks
MAX_PROXY_KL = 0.05  # nats per token; this is the book's bound for any proxy teacher
TOP_K = 32


@dataclass(frozen=True)
class TeacherComparison:
    """The student and the teacher each made one greedy attempt at the same tasks."""

    student: float  # mean scores
    teacher: float
    teacher_only: Estimate  # the fraction of tasks on which the teacher does better
    student_only: float
    teacher_truncated: float


@dataclass(frozen=True)
class TeacherSurvey:
    kl: Estimate  # from the student to the teacher, in nats per token
    contest: TeacherComparison | None  # None if nothing could be scored
    stand_in_kl: Estimate | None  # from `teacher.stands_in_for` to the teacher


def survey_teacher(
    setup: RunSetup, teacher: Teacher, student: Sampler, problems: dict[int, Problem], episodes: list[Episode]
) -> tuple[TeacherSurvey, list[Problem]]:
    """Measure the teacher on the student's `episodes` and on `problems`. Also return the problems that it wins."""
    batch = as_batch(setup, episodes)
    teacher_sampler: Sampler
    if served := setup.served_teacher:
        logprobs, teacher_sampler = served.logprobs(batch), ReplicaPool([served.server], setup.chat.stop_ids)
    else:
        logprobs = batch.logprobs(teacher.policy, range(len(episodes)))
        teacher_sampler = LocalSampler(teacher.policy, setup.chat.stop_ids, setup.recipe.rollout.concurrency)
    kl = by_episode(batch, batch.tokens.rollout_logprobs - logprobs)
    by_student = attempt(setup, student, problems)
    by_teacher = attempt(setup, teacher_sampler, problems)
    scored = [(a.reward, b.reward, b) for a, b in zip(by_student, by_teacher, strict=True)]
    pairs = [(a, b, episode) for a, b, episode in scored if a is not None and b is not None]
    won = [episode.problem for a, b, episode in pairs if b > a + ZERO_VARIANCE_TOLERANCE]
    comparison = None
    if pairs:
        comparison = TeacherComparison(
            student=fmean(a for a, _, _ in pairs),
            teacher=fmean(b for _, b, _ in pairs),
            teacher_only=Estimate(len(won) / len(pairs), *wilson(len(won), len(pairs)), len(pairs)),
            student_only=fmean(a > b + ZERO_VARIANCE_TOLERANCE for a, b, _ in pairs),
            teacher_truncated=fmean(episode.truncated for episode in by_teacher),
        )
    gap = measure_proxy_kl(setup, teacher.policy, batch) if setup.recipe.teacher.stands_in_for else None
    return TeacherSurvey(kl, comparison, gap), won


def attempt(setup: RunSetup, sampler: Sampler, problems: dict[int, Problem]) -> list[Episode]:
    episodes = generate_episodes(setup, sampler, problems, 1, 0.0, "check")
    compute_rewards(setup, episodes, auxiliary=False)
    return episodes


def measure_proxy_kl(setup: RunSetup, proxy: Policy, batch: Batch) -> Estimate:
    """Return the KL from the full teacher to its proxy, over the former's top tokens at the student's positions."""
    source = find_teacher(setup.recipe, "stands_in_for", setup.chat, setup.longest_episode)
    full = Teacher(load_policy(source, setup.recipe.model.device), "top-k", TOP_K, len(source.tokenizer))

    def compare(micro: list[int]) -> torch.Tensor:  # -> [its tokens]
        top = batch.measure(full.policy, micro, [full.extra_outputs])
        read = batch.measure(
            proxy, micro, [lambda chunk: {"top": chunk.at(top["top_ids"][chunk.tokens].to(proxy.device))}]
        )
        return top_k_kl(top["top_logprobs"], read["top"])

    return by_episode(batch, torch.cat(list(map(compare, batch.micro_batches(range(len(batch.episodes)))))))


def judge_losses(setup: RunSetup, episodes: list[Episode]) -> Iterator[Finding]:
    """Report episodes that are left out of the update, since they learn nothing from the teacher either."""
    needs_reward = not setup.recipe.algorithm.is_teacher_only
    dropped = [each for each in episodes if (each.reward is None if needs_reward else each.stop == "fault")]
    if (fraction := len(dropped) / len(episodes)) >= 0.05:
        errors = list(dict.fromkeys(episode.error for episode in dropped if episode.error))
        evidence = f"{fraction:.0%} of the model's episodes are unscored, so the teacher's KL is not trained on them."
        yield make_finding("missing-reward", "critical" if fraction >= 0.5 else "warning", evidence, errors[:2])


def judge_teacher(setup: RunSetup, stats: TeacherSurvey) -> Iterator[Finding]:
    if (gap := stats.stand_in_kl) and gap.mean > MAX_PROXY_KL:
        evidence = (
            f"On the student's own tokens, the teacher is {number(gap.mean)} nats per token from "
            f"`teacher.stands_in_for` ({number(gap.low)} to {number(gap.high)}). The limit is {MAX_PROXY_KL}."
        )
        yield make_finding("teacher-drift", "critical" if gap.low > MAX_PROXY_KL else "warning", evidence)
    if not (comparison := stats.contest):
        return
    wins = comparison.teacher_only
    if wins.mean >= MIN_WIN_RATE and comparison.teacher > comparison.student:
        return
    severity: Severity = "critical" if wins.high < MIN_WIN_RATE or comparison.student_only > wins.high else "warning"
    evidence = (
        f"The teacher does better on {round(wins.mean * wins.n)} of {counted(wins.n, 'task')}, and worse on "
        f"{round(comparison.student_only * wins.n)}. It scores {number(comparison.teacher)}, and the student "
        f"{number(comparison.student)}."
    )
    if comparison.teacher_truncated >= 0.5:
        limit = setup.recipe.rollout.max_tokens
        evidence += f" {comparison.teacher_truncated:.0%} of its replies reach {limit} tokens."
        yield make_finding("length-cap", severity, evidence)
    else:
        id = "task-too-easy" if comparison.student >= 1 - MIN_WIN_RATE else "weak-teacher"
        yield make_finding(id, severity, evidence)
