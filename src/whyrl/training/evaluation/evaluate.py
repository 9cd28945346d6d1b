"""Held-out evaluation, with the training run's own rendering, and each set's grader."""

from pathlib import Path
from typing import Any

from whyrl.envs.problems import Problem
from whyrl.recipe.schema import Recipe
from whyrl.rewards.extract import final_answer, final_text
from whyrl.rollout.episode import Episode
from whyrl.rollout.sampler import Sampler
from whyrl.runs.folder import read_lines
from whyrl.training.record.hashes import data_hash, template_hash
from whyrl.training.record.metrics import transcript_record
from whyrl.training.sampling.collect import grade, play
from whyrl.training.setup import Setup


def evaluate(setup: Setup, sampler: Sampler, problems: list[Problem], name: str = "") -> list[dict[str, Any]]:
    """Return a record for each sample, scored by the grader of the set `name`, which is the target set by default.

    Every evaluation of a run draws the same random numbers, so differences are paired.
    """
    recipe = setup.recipe
    name = name or recipe.target_set
    grader = recipe.grader_of(name)
    episodes = play(setup, sampler, dict(enumerate(problems)), recipe.eval.samples, recipe.eval.temperature, "eval")
    grade(setup, episodes, auxiliary=False, scorer=setup.eval_scorers.get(name))
    method = {
        "data_hash": data_hash(problems),
        "template_hash": template_hash(setup),
        "system_prompt": recipe.task.system_prompt,
        "temperature": recipe.eval.temperature,
        "max_tokens": recipe.rollout.max_tokens,
        "samples": recipe.eval.samples,
        "extract": recipe.task.extract,
        "grader": setup.graders[grader],
    }
    if recipe.task.multi_turn:
        limits = recipe.rollout.model_dump(include={"max_turns", "max_context", "max_tool_chars"})
        method |= {"environment": setup.gym.identity, **limits}
    return [
        {
            "id": episode.problem.id,
            "sample": index % recipe.eval.samples,
            "score": episode.reward,
            "prompt": episode.problem.prompt,
            "answer": episode.problem.answer,
            "completion": episode.completion,
            "truncated": episode.truncated,
            "no_answer": lacks_answer(recipe, episode, grader),
            "tokens": episode.length,
            "model": recipe.model.name,
            "seed": recipe.seed,
            "method": method,
            **transcript_record(episode),
        }
        for index, episode in enumerate(episodes)
    ]


def lacks_answer(recipe: Recipe, episode: Episode, grader: str = "") -> bool | None:
    """Whether it finished, and the grader finds no answer in it. None: only the user's function could say."""
    if (grader := grader or recipe.reward.correctness) not in ("math", "text"):
        return None
    text = episode.completion
    answer = final_answer(text, recipe.task.extract) if grader == "math" else final_text(text)
    return episode.stop == "stop" and answer is None


def scores_by_item(records: list[dict[str, Any]]) -> dict[str, list[float]]:
    """Unscored samples are left out."""
    scores: dict[str, list[float]] = {}
    for record in records:
        if record["score"] is not None:
            scores.setdefault(record["id"], []).append(record["score"])
    return scores


def stored_scores(folder: Path, name: str) -> dict[str, list[float]]:
    return scores_by_item(read_lines(folder / f"{name}.jsonl"))
