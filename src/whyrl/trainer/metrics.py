"""A step's episodes become metrics and stored records here, before dynamic sampling filters any of them out."""

import re
from collections.abc import Mapping
from statistics import fmean, stdev
from typing import Any

import torch

from whyrl.envs import Problem
from whyrl.runs.measurement import Measurement
from whyrl.stats.intervals import mean_interval
from whyrl.trainer.objectives.advantages import ZERO_VARIANCE_TOLERANCE
from whyrl.trainer.rollout.episode import Episode, by_group

MAX_SOURCES = 64  # A `data_source` column with more values than this in one step is not a list of sources.
SOURCE_METRICS = ("reward", "zero_variance", "unscored", "response_length")
SOURCE_EVAL = re.compile(r"(?:source/.+/)?eval/([^/]+)")


def rollout_metrics(
    episodes: list[Episode], needs_reward: bool = True, chances: Mapping[int, float] | None = None
) -> dict[str, float]:
    """Return the metrics of a rollout. `chances` are those with which a curriculum took its groups.

    A mean over episodes counts each by the inverse of that chance. So it still describes all the data, and does not
    fall merely because the curriculum has begun to skip the problems that are solved.
    """
    weights = [1 / (chances or {}).get(episode.group, 1.0) for episode in episodes]
    groups = [[e.reward for e in group if e.reward is not None] for group in by_group(episodes)]
    comparable = [rewards for rewards in groups if len(rewards) > 1]
    names = dict.fromkeys(name for episode in episodes for name in episode.rewards)
    samples: dict[str, list[Any]] = {
        "reward": [episode.reward for episode in episodes],
        **{f"reward/{name}": [episode.rewards.get(name) for episode in episodes] for name in names},
        "reward_std": [stdev(rewards) for rewards in comparable],
        "zero_variance": [max(rewards) - min(rewards) <= ZERO_VARIANCE_TOLERANCE for rewards in comparable],
        "unscored": [episode.reward is None if needs_reward else bool(episode.error) for episode in episodes],
        "response_length": [episode.length for episode in episodes],
        "truncated": [episode.truncated for episode in episodes],
    }
    if multi_turn := [episode for episode in episodes if episode.messages]:
        samples["turns"] = [len(episode.turns) if episode.messages else None for episode in episodes]
        samples["out_of_turns"] = [episode.stop == "turns" if episode.messages else None for episode in episodes]
        for name in dict.fromkeys(name for episode in multi_turn for name in episode.behaviours):
            samples[f"behaviour/{name}"] = [episode.behaviours.get(name) for episode in episodes]
    metrics: dict[str, float] = {}
    for name, values in samples.items():
        counts = [1.0] * len(values) if name in ("reward_std", "zero_variance", "unscored") else weights
        if known := [(value, count) for value, count in zip(values, counts, strict=True) if value is not None]:
            metrics[name] = fmean([value for value, _ in known], [count for _, count in known])
    weighted = list(zip(episodes, weights, strict=True))
    entropy = sum(e.entropy * weight for e, weight in weighted) / max(
        1, sum(e.length * weight for e, weight in weighted)
    )
    return metrics | {"entropy": entropy}


def data_source_of(problem: Problem) -> str:
    """Return the name in verl's `data_source` column, if the problem has one."""
    cell = problem.columns.get("data_source")
    return " ".join(str(cell).split())[:100] if isinstance(cell, str | int) else ""


def source_metrics(episodes: list[Episode], needs_reward: bool, chances: Mapping[int, float]) -> dict[str, float]:
    """Return the metrics of each source that has episodes in this step, and those of each `data_source`."""
    is_split = len({data_source_of(episode.problem) for episode in episodes}) <= MAX_SOURCES
    by_source: dict[str, list[Episode]] = {}
    for episode in episodes:
        for name in filter(None, dict.fromkeys([episode.problem.source, data_source_of(episode.problem) * is_split])):
            by_source.setdefault(name, []).append(episode)
    metrics: dict[str, float] = {}
    for name, own in by_source.items():
        measured = rollout_metrics(own, needs_reward, chances)
        metrics |= {f"source/{name}/{key}": measured[key] for key in SOURCE_METRICS if key in measured}
        if "reward/correct" in measured:
            metrics[f"source/{name}/correct"] = measured["reward/correct"]
        metrics[f"source/{name}/share"] = len(own) / len(episodes)
    return metrics


def cost_metrics(
    episodes: list[Episode], device: torch.device, started: float, sampled: float, updated: float, synced: float
) -> dict[str, float]:
    """Return the durations of a step's phases, from the times at which they ended, and the GPU's peak memory."""
    metrics = {
        "time/step": synced - started,
        "time/sample": sampled - started,
        "time/update": updated - sampled,
        "time/sync": synced - updated,
        "time/tokens_per_second": sum(episode.length for episode in episodes) / (synced - started),
    }
    return metrics | ({"memory": torch.cuda.max_memory_allocated(device) / 1e9} if device.type == "cuda" else {})


def rollout_record(episode: Episode, step: int) -> dict[str, Any]:
    """Return the line that `rollouts/` stores for an episode."""
    segments = [
        {
            "ids": segment.ids,
            "mask": [int(flag) for flag in segment.mask],
            "logprobs": [round(logprob, 6) for logprob in segment.logprobs],
            "version": segment.version,
        }
        | ({"teacher": [round(logprob, 6) for logprob in segment.teacher]} if segment.teacher else {})
        for segment in episode.segments
    ]
    return {
        "step": step,
        "group": episode.group,
        "id": episode.problem.id,
        **({"source": name} if (name := episode.problem.source or data_source_of(episode.problem)) else {}),
        "prompt": episode.problem.prompt,
        "completion": episode.completion,
        "answer": episode.problem.answer,
        "reward": episode.reward,
        "rewards": episode.rewards,
        "advantage": round(episode.advantage, 6),
        "error": episode.error,
        "stop": episode.stop,
        "length": episode.length,
        "kept": episode.kept,
        "extra": episode.extra,
        **transcript_record(episode),
        "segments": segments,
    }


def transcript_record(episode: Episode) -> dict[str, Any]:
    """Return the keys that a multi-turn episode adds. With `messages` and `tools`, a line is also an SFT example."""
    keys = ("messages", "tools", "turns", "turn_rewards", "behaviours", "stop", "error", "extra")
    return {key: getattr(episode, key) for key in keys} if episode.messages else {}


def eval_metrics(name: str, records: list[dict[str, Any]]) -> dict[str, float]:
    """Return an eval set's mean score and, if its rows have several values of `data_source`, the mean of each."""
    parts = {f"eval/{name}": records}
    if 1 < len(sources := dict.fromkeys(each["source"] for each in records if "source" in each)) <= MAX_SOURCES:
        parts |= {f"source/{own}/eval/{name}": [r for r in records if r.get("source") == own] for own in sources}
    measured = {key: Measurement.of_records(part) for key, part in parts.items()}
    return {key: mean_interval([*each.scores.values()]).mean for key, each in measured.items() if each.is_scored}


def eval_set_of(metric: str) -> str:
    """Return the eval set that a metric scores, which is empty for a metric of training."""
    return found[1] if (found := SOURCE_EVAL.fullmatch(metric)) else ""
