"""Made-up completions to try a reward on."""

import re
from collections.abc import Iterator, Sequence

from whyrl.envs.cells import as_messages
from whyrl.envs.problems import Problem
from whyrl.rollout.episode import Episode, Segment
from whyrl.training.setup import Setup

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


def made_up(setup: Setup, problem: Problem, text: str) -> Episode:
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
