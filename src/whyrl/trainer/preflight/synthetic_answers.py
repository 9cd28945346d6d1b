"""Synthetic completions, which are known to be right or wrong, are built here to test a reward on."""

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

# A user's function may want any of these, so all are tried, and the highest-scoring is taken as its format.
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

BATCH_PROBLEMS = 12
COPIES = 2


def synthetic_episode(setup: RunSetup, problem: Problem, text: str) -> Episode:
    """Return an episode in which the model replies with `text` at once."""
    episode = Episode(problem, 0, [Segment.of([], setup.chat.encode(text), [])], text)
    if setup.recipe.task.multi_turn:
        opening = as_messages(problem.prompt, "user") if problem.prompt else []  # An environment may write it.
        episode.messages = [*opening, {"role": "assistant", "content": text}]
    return episode


def fill_form(form: str, answer: str) -> str:
    return form.replace(SLOT, answer)


def forms_from_prompt(instructions: str) -> list[str]:
    """Return forms made of the tags that a prompt asks for, in its order, with the answer inside the last two."""
    tags = list(dict.fromkeys(re.findall(r"</?[A-Za-z_]{2,30}>", instructions)))
    if not 2 <= len(tags) <= 8:
        return []
    *reasoning, opening, closing = tags
    parts = [*reasoning[:1], *([REASONING] if reasoning else []), *reasoning[1:], opening, SLOT, closing]
    return ["".join(parts), "\n".join(parts)]


def forms_from_samples(episodes: Sequence[Episode], count: int = 2) -> list[str]:
    """Return the model's best samples with their answer taken out. They show a format that no prompt spells out."""
    scored = [episode for episode in episodes if episode.reward is not None and episode.problem.answer]
    forms = []
    for episode in sorted(scored, key=lambda episode: episode.reward or 0.0, reverse=True):
        form = re.sub(rf"(?<![\w.]){re.escape(episode.problem.answer or '')}(?!\w|\.\d)", SLOT, episode.completion)
        if SLOT in form:
            forms.append(form)
    return list(dict.fromkeys(forms))[:count]


def wrong_answer(answer: str, problems: Sequence[Problem]) -> str:
    """Return a wrong answer that looks as much like `answer` as possible, so that only correctness separates them."""
    has_words = re.search(r"(?<![\\a-zA-Z])[a-zA-Z]{2}", answer)
    if re.search("[0-9]", answer) and not has_words:
        return answer.translate(str.maketrans("0123456789", "5678912344"))
    own = answer.casefold()
    others = (problem.answer for problem in problems if problem.answer)
    return next((other for other in others if other.casefold() not in own and own not in other.casefold()), "unknown")


def equivalent_spellings(answer: str) -> Iterator[str]:
    """Yield other ways to write a number."""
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
    wrong: int  # the number of wrong answers that were scored
    false_positives: list[Episode]  # those that scored as high as the right answer to their problem
    texts: int  # the number of distinct completions whose copies were all scored
    unstable: int  # those whose copies scored far apart


def score_mixed_batch(setup: RunSetup, problems: list[Problem], form: str, low: float, high: float) -> MixedBatch:
    """Score right and wrong answers to many problems in one shuffled batch, each of them twice.

    Probing one problem at a time misses a reward that is random, that returns its scores out of order, or that is wrong
    on only part of the data. `low` and `high` are what the reward gives to no answer and to a right one.
    """
    rng, groups, batch = random.Random(0), [], []
    for problem in spread(problems, BATCH_PROBLEMS):
        answers = problem.answer or "", wrong_answer(problem.answer or "", problems)
        texts = [fill_form(form, answer) for answer in answers]
        right, wrong = ([synthetic_episode(setup, problem, text) for _ in range(COPIES)] for text in texts)
        groups.append((right, wrong))
        batch += rng.sample([*right, *wrong], 2 * COPIES)
    compute_rewards(setup, batch, auxiliary=False)

    margin = (high - low) / 2
    false_positives = []
    for right, wrong in groups:
        threshold = max([low + margin, *_scores(right)]) - ZERO_VARIANCE_TOLERANCE
        false_positives += [episode for episode in wrong if any(score >= threshold for score in _scores([episode]))]
    copies = [scored for group in groups for each in group if len(scored := _scores(each)) == COPIES]
    unstable = sum(max(scored) - min(scored) >= margin for scored in copies)
    return MixedBatch(sum(len(_scores(wrong)) for _, wrong in groups), false_positives, len(copies), unstable)


def _scores(episodes: list[Episode]) -> list[float]:
    return [score for each in episodes if not each.error and (score := each.rewards.get(CORRECT)) is not None]
