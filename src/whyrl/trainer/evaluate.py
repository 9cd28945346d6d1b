"""Held-out sets are evaluated here, with the training run's own prompt rendering and each set's grader."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from numbers import Real
from typing import Any

import numpy as np

from whyrl.envs.problems import Problem
from whyrl.files.masking import masked
from whyrl.recipe.schema import Recipe
from whyrl.rewards.math.extract import final_answer, final_text
from whyrl.rewards.reference_match import match_reference, reference_labels
from whyrl.rewards.references import ACCEPTED
from whyrl.runs.folder import RunFolder, write_lines
from whyrl.runs.measurement import Measurement
from whyrl.trainer.console import ConsoleLogger
from whyrl.trainer.drift import drift_metrics
from whyrl.trainer.eval_items import repeats, trained_on
from whyrl.trainer.generate import compute_rewards, generate_episodes
from whyrl.trainer.inference.sampler import Sampler, with_restarts
from whyrl.trainer.learner.learner import Learner
from whyrl.trainer.manifest import data_hash, template_hash
from whyrl.trainer.metrics import data_source_of, eval_metrics, transcript_record
from whyrl.trainer.rollout.episode import Episode, Segment
from whyrl.trainer.setup import RunSetup


@dataclass(frozen=True)
class Evaluator:
    """This evaluates the policy during a run, and stores the scores in the run folder."""

    folder: RunFolder
    learner: Learner
    sampler: Sampler
    console: ConsoleLogger

    def run(self, setup: RunSetup, step: int) -> dict[str, float]:
        """Evaluate the learner's weights on every eval set, store the records under `step`, and return the metrics."""
        metrics: dict[str, float] = {}
        setup.set_reward_state(step, 0)
        sampler = self.exact_sampler(setup)
        for name, problems in setup.eval_sets.items():
            with self.console.working(f"Evaluating {name}"):
                records = with_restarts(sampler, sampler.version, partial(evaluate, setup, sampler, problems, name))
            write_lines(self.folder.evals(step or "before") / f"{name}.jsonl", records)
            measurement = Measurement.of_records(records)
            metrics |= eval_metrics(name, records)
            self.console.evaluated(step, name, measurement)
        return metrics

    def exact_sampler(self, setup: RunSetup) -> Sampler:
        """Return a sampler of the trained model itself, even if the rollouts come from a quantized copy."""
        if setup.recipe.sampler.quantization == "none":
            return self.sampler
        return self.learner.sampler(setup.chat.stop_ids, setup.recipe.rollout.concurrency)

    def measure_drift(self, setup: RunSetup, step: int) -> dict[str, float]:
        return drift_metrics(setup, self.folder, self.learner.policy, step, self.console)


def is_eval_step(recipe: Recipe, step: int) -> bool:
    return step in (0, recipe.train.steps) or recipe.eval.is_due(step)


def evaluate(setup: RunSetup, sampler: Sampler, problems: list[Problem], name: str = "") -> list[dict[str, Any]]:
    """Return a record for each sample, scored by the grader of the set `name`, which is the target set by default.

    Every evaluation of a run draws the same random numbers, so differences are paired.
    """
    name = name or setup.recipe.target_set
    recipe, grader = setup.recipe, setup.recipe.grader_of(name)
    episodes = generate_episodes(
        setup, sampler, dict(enumerate(problems)), recipe.eval.samples, recipe.eval.temperature, "eval"
    )
    compute_rewards(setup, episodes, auxiliary=False, scorer=setup.eval_scorers.get(name))
    method = method_of(setup, problems, name)
    originals, seen = repeats(setup, problems), {problem.id for problem in trained_on(setup, problems)}
    texts = masked(
        [{"prompt": e.problem.prompt, "answer": e.problem.answer, "completion": e.completion} for e in episodes]
    )
    transcripts = masked(list(map(transcript_record, episodes)))
    return [
        {
            "id": episode.problem.id,
            "sample": index % recipe.eval.samples,
            **verdict,
            **texts[index],
            "truncated": episode.truncated,
            "no_answer": lacks_answer(recipe, episode, grader),
            "tokens": episode.length,
            "model": recipe.model.name,
            "seed": recipe.seed,
            "method": method,
            **({"repeat_of": originals[episode.problem.id]} if episode.problem.id in originals else {}),
            **({"trained_on": True} if episode.problem.id in seen else {}),
            **({"source": label} if (label := data_source_of(episode.problem)) else {}),
            **transcripts[index],
        }
        for index, (episode, verdict) in enumerate(zip(episodes, verdicts(setup, name, episodes), strict=True))
    ]


def method_of(setup: RunSetup, problems: list[Problem], name: str) -> dict[str, Any]:
    """Return everything but the model that decides the scores of the set `name`."""
    setup = setup.for_source(name)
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
    sampling = {"top_p": recipe.eval.top_p, "top_k": recipe.eval.top_k, "stop": recipe.rollout.stop}
    method |= {key: value for key, value in sampling.items() if value != {"top_p": 1, "top_k": 0, "stop": []}[key]}
    if imports := "".join(setup.imports[spec] or "" for spec in (recipe.grader_of(name), recipe.task.env)):
        method["imports"] = imports
    if recipe.task.multi_turn:
        limits = recipe.rollout.model_dump(include={"max_turns", "max_context", "max_tool_chars"})
        method |= {"environment": setup.env_factory.identity, **limits}
    return method


def lacks_answer(recipe: Recipe, episode: Episode, grader: str = "") -> bool | None:
    """Return whether the episode finished with no answer in it, or None if only the user's grader could say."""
    if (grader := grader or recipe.for_source(episode.problem.source).reward.correctness) not in ("math", "text"):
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


def match_references(episodes: Sequence[Episode]) -> list[bool | None]:
    """Check the completions against their references, as a second opinion on a training reward that also evaluates."""
    labels = reference_labels(episode.problem.answer for episode in episodes)
    return [
        match_reference(each.completion, each.problem.answer, labels, each.problem.columns.get(ACCEPTED))
        for each in episodes
    ]
