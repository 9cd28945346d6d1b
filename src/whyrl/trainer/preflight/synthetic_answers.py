"""Made-up completions to try a reward on.

Score right and wrong answers to many problems in one batch, each of them twice.

Probing one problem at a time misses a reward that is random, that returns its scores out of order, or that is wrong
on only part of the data.
"""

import random
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from whyrl.envs.fields import as_messages
from whyrl.envs.problems import Problem
from whyrl.rewards.scoring import CORRECT
from whyrl.trainer.generate import compute_rewards
from whyrl.trainer.objectives.advantages import ZERO_VARIANCE_TOLERANCE
from whyrl.trainer.preflight.findings import spread
from whyrl.trainer.rollout.episode import Episode, Segment
from whyrl.trainer.setup import RunSetup

SLOT = "\0"  # where a form takes its answer
REASONING = "Let me work through this step by step."

# A user's function may want any of these, so all are tried and the best paid is taken as its own.
FORMS = (
    f"\\boxed{{{SLOT}}}",
    f"The answer is {SLOT}.",
    SLOT,
    f"Answer: {SLOT}",
    f"{REASONING}\n#### {SLOT}",
    f"<answer>{SLOT}</answer>",
    f"<think>{REASONING}</think><answer>{SLOT}</answer>",
    f"<think>\n{REASONING}\n</think>\n<answer>\n{SLOT}\n</answer>",
    f"<reasoning>\n{REASONING}\n</reasoning>\n<answer>\n{SLOT}\n</answer>\n",
    f"<think>\n{REASONING}\n</think>\nThe final answer is $\\boxed{{{SLOT}}}$.",
)

PROBLEMS = 12
COPIES = 2


def made_up(setup: RunSetup, problem: Problem, text: str) -> Episode:
    """Return an episode in which the model replies with `text` at once."""
    episode = Episode(problem, 0, [Segment.of([], setup.chat.encode(text), [])], text)
    if setup.recipe.task.multi_turn:
        opening = as_messages(problem.prompt, "user") if isinstance(problem.prompt, str) else problem.prompt
        episode.messages = [*opening, {"role": "assistant", "content": text}]
    return episode


def fill(form: str, answer: str) -> str:
    return form.replace(SLOT, answer)


def asked_forms(instructions: str) -> list[str]:
    """The tags that a prompt asks for, in its order, with the answer inside the last two."""
    tags = list(dict.fromkeys(re.findall(r"</?[A-Za-z_]{2,30}>", instructions)))
    if not 2 <= len(tags) <= 8:
        return []
    *reasoning, opening, closing = tags
    parts = [*reasoning[:1], *([REASONING] if reasoning else []), *reasoning[1:], opening, SLOT, closing]
    return ["".join(parts), "\n".join(parts)]


def own_forms(episodes: Sequence[Episode], count: int = 2) -> list[str]:
    """The model's best-paid samples with their answer taken out: they show a format that no prompt spells out."""
    scored = [episode for episode in episodes if episode.reward is not None and episode.problem.answer]
    forms = []
    for episode in sorted(scored, key=lambda episode: episode.reward or 0.0, reverse=True):
        form = re.sub(rf"(?<![\w.]){re.escape(episode.problem.answer or '')}(?!\w|\.\d)", SLOT, episode.completion)
        if SLOT in form:
            forms.append(form)
    return list(dict.fromkeys(forms))[:count]


def wrong_answer(answer: str, problems: Sequence[Problem]) -> str:
    """As like the right one as possible, so that only being right tells them apart."""
    has_words = re.search(r"(?<![\\a-zA-Z])[a-zA-Z]{2}", answer)
    if re.search("[0-9]", answer) and not has_words:
        return answer.translate(str.maketrans("0123456789", "5678912344"))
    own = answer.casefold()
    others = (problem.answer for problem in problems if problem.answer)
    return next((other for other in others if other.casefold() not in own and own not in other.casefold()), "unknown")


def same_value(answer: str) -> Iterator[str]:
    """Other ways to write a number."""
    if re.fullmatch(r"-?[0-9]{1,15}", answer):
        yield from (f"{answer}.0", f"{int(answer):,}")
    elif re.fullmatch(r"-?[0-9]+\.[0-9]+", answer):
        yield f"{answer}0"
    elif fraction := re.fullmatch(r"([0-9]+)/([0-9]+)", answer):
        yield f"\\frac{{{fraction[1]}}}{{{fraction[2]}}}"
    elif fraction := re.fullmatch(r"\\frac\{([0-9]+)\}\{([0-9]+)\}", answer):
        yield f"{fraction[1]}/{fraction[2]}"


@dataclass(frozen=True)
class MixedBatch:
    wrong: int  # the wrong answers that were scored
    overpaid: list[Episode]  # those that scored as high as the right answer to their problem
    texts: int  # the distinct completions whose copies were all scored
    unstable: int  # those whose copies scored far apart


def score_mixed_batch(setup: RunSetup, problems: list[Problem], form: str, low: float, high: float) -> MixedBatch:
    """Score answers written in `form`. `low` and `high` are what the reward gives to no answer and to a right one."""
    order, groups, batch = random.Random(0), [], []
    for problem in spread(problems, PROBLEMS):
        answers = problem.answer or "", wrong_answer(problem.answer or "", problems)
        right, wrong = ([made_up(setup, problem, fill(form, answer)) for _ in range(COPIES)] for answer in answers)
        groups.append((right, wrong))
        batch += order.sample([*right, *wrong], 2 * COPIES)
    compute_rewards(setup, batch, auxiliary=False)

    margin = (high - low) / 2
    overpaid = []
    for right, wrong in groups:
        bar = max([low + margin, *scores(right)]) - ZERO_VARIANCE_TOLERANCE
        overpaid += [episode for episode in wrong if any(score >= bar for score in scores([episode]))]
    copies = [scored for group in groups for each in group if len(scored := scores(each)) == COPIES]
    unstable = sum(max(scored) - min(scored) >= margin for scored in copies)
    return MixedBatch(sum(len(scores(wrong)) for _, wrong in groups), overpaid, len(copies), unstable)


def scores(episodes: list[Episode]) -> list[float]:
    return [score for each in episodes if not each.error and (score := each.rewards.get(CORRECT)) is not None]
