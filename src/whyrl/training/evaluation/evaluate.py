"""Held-out evaluation, with the training run's own rendering, and each set's grader."""

from numbers import Real
from typing import Any

import numpy as np

from whyrl.envs.problems import Problem
from whyrl.files.masking import masked
from whyrl.recipe.schema import Recipe
from whyrl.rewards.extract import final_answer, final_text
from whyrl.rollout.episode import Episode, Segment
from whyrl.rollout.sampler import Sampler
from whyrl.runs.folder import RunFolder, read_lines
from whyrl.runs.measurement import Measurement
from whyrl.training.evaluation.items import repeats, trained_on
from whyrl.training.evaluation.references import match_references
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
    method = method_of(setup, problems, name)
    originals, seen = repeats(setup, problems), {problem.id for problem in trained_on(setup, problems)}
    return [
        {
            "id": episode.problem.id,
            "sample": index % recipe.eval.samples,
            **verdict,
            **masked(
                {"prompt": episode.problem.prompt, "answer": episode.problem.answer, "completion": episode.completion}
            ),
            "truncated": episode.truncated,
            "no_answer": lacks_answer(recipe, episode, grader),
            "tokens": episode.length,
            "model": recipe.model.name,
            "seed": recipe.seed,
            "method": method,
            **({"repeat_of": originals[episode.problem.id]} if episode.problem.id in originals else {}),
            **({"trained_on": True} if episode.problem.id in seen else {}),
            **masked(transcript_record(episode)),
        }
        for index, (episode, verdict) in enumerate(zip(episodes, verdicts(setup, name, episodes), strict=True))
    ]


def method_of(setup: Setup, problems: list[Problem], name: str) -> dict[str, Any]:
    """Return everything but the model that decides the scores of the set `name`."""
    recipe = setup.recipe
    method = {
        "data_hash": data_hash(problems),
        "template_hash": template_hash(setup),
        "system_prompt": recipe.task.system_prompt,
        "temperature": recipe.eval.temperature,
        "max_tokens": recipe.rollout.max_tokens,
        "samples": recipe.eval.samples,
        "extract": recipe.task.extract,
        "grader": setup.graders[recipe.grader_of(name)],
    }
    if imports := "".join(setup.imports[spec] or "" for spec in (recipe.grader_of(name), recipe.task.env)):
        method["imports"] = imports
    if recipe.task.multi_turn:
        limits = recipe.rollout.model_dump(include={"max_turns", "max_context", "max_tool_chars"})
        method |= {"environment": setup.gym.identity, **limits}
    return method


def lacks_answer(recipe: Recipe, episode: Episode, grader: str = "") -> bool | None:
    """Whether it finished, and the grader finds no answer in it. None: only the user's function could say."""
    if (grader := grader or recipe.reward.correctness) not in ("math", "text"):
        return None
    text = episode.completion
    answer = final_answer(text, recipe.task.extract) if grader == "math" else final_text(text)
    return episode.stop == "stop" and answer is None


def regrade(setup: Setup, name: str, records: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Score stored single-turn completions with the grader as it is now. One that it fails on keeps its score."""
    problems = {problem.id: problem for problem in setup.eval_sets[name]}
    episodes = []
    for record in records:
        text, stop_ids = record["completion"], [] if record["truncated"] else [min(setup.chat.stop_ids)]
        segment = Segment.of([], [*setup.chat.encode(text), *stop_ids], [])
        episodes.append(
            Episode(problems[record["id"]], 0, [segment], text, "length" if record["truncated"] else "stop")
        )
    grade(setup, episodes, auxiliary=False, scorer=setup.eval_scorers.get(name))
    return [
        record if episode.reward is None else {**first_score(record, episode), **record, **verdict}
        for record, episode, verdict in zip(records, episodes, verdicts(setup, name, episodes), strict=True)
    ]


def first_score(record: dict[str, Any], episode: Episode) -> dict[str, Any]:
    return {} if record["score"] == episode.reward else {"first_score": record["score"]}


def verdicts(setup: Setup, name: str, episodes: list[Episode]) -> list[dict[str, Any]]:
    """Return the part of each episode's record that the grader decides."""
    recipe = setup.recipe
    found: list[dict[str, Any]] = [{"score": episode.reward} for episode in episodes]
    if recipe.is_self_graded(name):
        for verdict, matches in zip(found, match_references(episodes), strict=True):
            verdict["matches_reference"] = matches
    for verdict, episode in zip(found, episodes, strict=True):
        if isinstance(acc := episode.extra.get("acc"), Real | np.bool_) and 0 <= float(acc) <= 1:
            verdict["acc"] = float(acc)
    return found


def read_evaluation(folder: RunFolder, stage: int | str, name: str) -> Measurement:
    return Measurement.of_records(read_lines(folder.evals(stage) / f"{name}.jsonl"))
