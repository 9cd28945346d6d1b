"""The one record of an episode. It keeps the sampled tokens, so nothing is ever tokenised twice."""

from dataclasses import dataclass, field
from typing import Any, Literal

from whyrl.envs.problems import Problem


@dataclass(frozen=True)
class Segment:
    """A stretch of tokens that share one context."""

    ids: list[int]
    mask: list[bool]  # the tokens that the policy wrote. The rest are attended to, and never trained on
    logprobs: list[float] = field(default_factory=list)  # the sampler's, one for each of those; none in SFT
    version: int = 0  # the training steps behind the policy that sampled

    @classmethod
    def of(cls, prompt: list[int], reply: list[int], logprobs: list[float], version: int = 0) -> "Segment":
        return cls(prompt + reply, [False] * len(prompt) + [True] * len(reply), logprobs, version)


@dataclass
class Episode:
    problem: Problem
    group: int  # episodes of one group are each other's baseline
    segments: list[Segment]
    completion: str = ""
    stop: Literal["stop", "length"] = "stop"
    entropy: float = 0.0  # of the sampling distribution, summed over the policy's tokens
    reward: float | None = None  # None: unscored
    rewards: dict[str, float | None] = field(default_factory=dict)  # its components
    error: str | None = None  # why it is unscored
    extra: dict[str, Any] = field(default_factory=dict)  # what the reward functions logged about it
    kept: bool = True  # False if dynamic sampling passed its group over

    @property
    def length(self) -> int:
        return sum(sum(segment.mask) for segment in self.segments)

    @property
    def written(self) -> list[int]:
        return [id for segment in self.segments for id, own in zip(segment.ids, segment.mask, strict=True) if own]


def by_group(episodes: list[Episode]) -> list[list[Episode]]:
    groups: dict[int, list[Episode]] = {}
    for episode in episodes:
        groups.setdefault(episode.group, []).append(episode)
    return list(groups.values())
