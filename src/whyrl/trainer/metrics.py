"""A step's episodes become metrics and stored records here, before dynamic sampling filters any of them out."""

from statistics import fmean, stdev
from typing import Any

import torch

from whyrl.runs.measurement import Measurement
from whyrl.stats.intervals import mean_interval
from whyrl.trainer.objectives.advantages import ZERO_VARIANCE_TOLERANCE
from whyrl.trainer.rollout.episode import Episode, by_group


def rollout_metrics(episodes: list[Episode], needs_reward: bool = True) -> dict[str, float]:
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
        samples["turns"] = [len(episode.turns) for episode in multi_turn]
        samples["out_of_turns"] = [episode.stop == "turns" for episode in multi_turn]
        for name in dict.fromkeys(name for episode in multi_turn for name in episode.behaviours):
            samples[f"behaviour/{name}"] = [episode.behaviours.get(name) for episode in multi_turn]
    known = {name: [value for value in values if value is not None] for name, values in samples.items()}
    entropy = sum(episode.entropy for episode in episodes) / max(1, sum(known["response_length"]))
    return {name: fmean(values) for name, values in known.items() if values} | {"entropy": entropy}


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


def eval_metric(name: str, measurement: Measurement) -> dict[str, float]:
    return {f"eval/{name}": mean_interval([*measurement.scores.values()]).mean} if measurement.is_scored else {}
