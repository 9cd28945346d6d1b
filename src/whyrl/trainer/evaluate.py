"""Held-out evaluation, with the training run's own rendering, and each set's grader.

A second opinion on a training reward that also evaluates: does the completion give the reference answer?

Which rows of an eval set are independent evidence: neither repeats of another row, nor trained on.
"""

import re
from collections.abc import Sequence
from numbers import Real
from typing import Any

import numpy as np

from whyrl.envs.problems import ID_COLUMNS, Problem
from whyrl.files.masking import masked
from whyrl.files.tables import find_column
from whyrl.recipe.schema import Recipe
from whyrl.rewards.math.extract import final_answer, final_text
from whyrl.rewards.math.grader import check_math
from whyrl.rewards.references import ACCEPTED
from whyrl.rewards.text_answers import check_text, normalize_text
from whyrl.runs.folder import RunFolder, read_lines
from whyrl.runs.measurement import Measurement
from whyrl.trainer.generate import compute_rewards, generate_episodes
from whyrl.trainer.hashes import data_hash, template_hash
from whyrl.trainer.inference.sampler import Sampler
from whyrl.trainer.metrics import transcript_record
from whyrl.trainer.rollout.episode import Episode, Segment
from whyrl.trainer.setup import RunSetup

ROW_NUMBERS = (*ID_COLUMNS, "idx", "index")

NUMBER = re.compile(r"-?\d+(?:\.\d+)?")
FORMULA = re.compile(r"[\d\\^=]")
MOST_CANDIDATES = 3  # a completion that holds the reference among more answers than this is guessing


def repeats(setup: RunSetup, problems: list[Problem]) -> dict[str, str]:
    """Map the id of each row that repeats an earlier problem to the id of that one."""
    first: dict[str, str] = {}
    ids = {each.id: first.setdefault(str((each.prompt, hidden_part(setup, each))), each.id) for each in problems}
    return {id: original for id, original in ids.items() if id != original}


def count_items(setup: RunSetup) -> dict[str, int]:
    return {name: len(rows) - len(repeats(setup, rows)) for name, rows in setup.eval_sets.items()}


def trained_on(setup: RunSetup, problems: list[Problem]) -> list[Problem]:
    """Return those of `problems` that are trained on, up to case, spacing, final punctuation and the system prompt."""

    def question(problem: Problem) -> str:
        prompt = problem.prompt
        text = prompt if isinstance(prompt, str) else "".join(m["content"] for m in prompt if m["role"] == "user")
        return "".join(text.casefold().split()).rstrip("?.!:")

    trained: dict[str, set[str]] = {}
    for problem in (*setup.problems, *(example.problem for example in setup.examples)):
        trained.setdefault(question(problem), set()).add(hidden_part(setup, problem))
    # An environment may open different problems with one prompt. Only then does the rest of the row tell them apart.
    is_shared = len(set(map(question, problems))) < len(problems) - len(repeats(setup, problems))
    return [
        each
        for each in problems
        if (parts := trained.get(question(each))) and (not is_shared or hidden_part(setup, each) in parts)
    ]


def hidden_part(setup: RunSetup, problem: Problem) -> str:
    """Return what an environment may know of a problem beyond its prompt. A single turn has nothing more."""
    if not setup.recipe.task.multi_turn:
        return ""
    columns = {name: cell for name, cell in problem.columns.items() if not find_column([name], ROW_NUMBERS)}
    return str((problem.answer, columns))


def match_references(episodes: Sequence[Episode]) -> list[bool | None]:
    """Return True where a built-in grader accepts a completion, False where it is plainly wrong, and otherwise None."""
    labels = {normalize_text(episode.problem.answer) for episode in episodes if episode.problem.answer}
    return [match_reference(episode, labels) for episode in episodes]


def match_reference(episode: Episode, labels: set[str]) -> bool | None:
    completion, reference = episode.completion, episode.problem.answer
    if not reference:
        return None
    if check_text(completion, episode.problem.columns.get(ACCEPTED, reference)):
        return True
    if FORMULA.search(reference) and (verdict := check_math(completion, reference)) is not False:
        return verdict
    # The user's function may read a format that the built-in graders do not.
    if NUMBER.fullmatch(reference):
        candidates = {float(number) for number in NUMBER.findall(completion)}
        return None if float(reference) in candidates and len(candidates) <= MOST_CANDIDATES else False
    words = f" {normalize_text(completion)} "
    named = {label for label in labels if f" {label} " in words}
    is_every_label = len(named) == len(labels) > 1
    return (
        None if normalize_text(reference) in named and len(named) <= MOST_CANDIDATES and not is_every_label else False
    )


def evaluate(setup: RunSetup, sampler: Sampler, problems: list[Problem], name: str = "") -> list[dict[str, Any]]:
    """Return a record for each sample, scored by the grader of the set `name`, which is the target set by default.

    Every evaluation of a run draws the same random numbers, so differences are paired.
    """
    recipe = setup.recipe
    name = name or recipe.target_set
    grader = recipe.grader_of(name)
    episodes = generate_episodes(
        setup, sampler, dict(enumerate(problems)), recipe.eval.samples, recipe.eval.temperature, "eval"
    )
    compute_rewards(setup, episodes, auxiliary=False, scorer=setup.eval_scorers.get(name))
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


def method_of(setup: RunSetup, problems: list[Problem], name: str) -> dict[str, Any]:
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
        method |= {"environment": setup.env_factory.identity, **limits}
    return method


def lacks_answer(recipe: Recipe, episode: Episode, grader: str = "") -> bool | None:
    """Whether it finished, and the grader finds no answer in it. None: only the user's function could say."""
    if (grader := grader or recipe.reward.correctness) not in ("math", "text"):
        return None
    text = episode.completion
    answer = final_answer(text, recipe.task.extract) if grader == "math" else final_text(text)
    return episode.stop == "stop" and answer is None


def regrade(setup: RunSetup, name: str, records: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Score stored single-turn completions with the grader as it is now. One that it fails on keeps its score."""
    problems = {problem.id: problem for problem in setup.eval_sets[name]}
    episodes = []
    for record in records:
        text, stop_ids = record["completion"], [] if record["truncated"] else [min(setup.chat.stop_ids)]
        segment = Segment.of([], [*setup.chat.encode(text), *stop_ids], [])
        episodes.append(
            Episode(problems[record["id"]], 0, [segment], text, "length" if record["truncated"] else "stop")
        )
    compute_rewards(setup, episodes, auxiliary=False, scorer=setup.eval_scorers.get(name))
    return [
        record if episode.reward is None else {**first_score(record, episode), **record, **verdict}
        for record, episode, verdict in zip(records, episodes, verdicts(setup, name, episodes), strict=True)
    ]


def first_score(record: dict[str, Any], episode: Episode) -> dict[str, Any]:
    return {} if record["score"] == episode.reward else {"first_score": record["score"]}


def verdicts(setup: RunSetup, name: str, episodes: list[Episode]) -> list[dict[str, Any]]:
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
