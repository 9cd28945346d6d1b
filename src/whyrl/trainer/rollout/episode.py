"""The record of an episode. It keeps the sampled tokens, so nothing is ever tokenized twice."""

from dataclasses import dataclass, field, replace
from itertools import compress
from typing import Any, Literal

import numpy as np

from whyrl.envs import Message, Problem
from whyrl.envs.transcript import opening_length
from whyrl.envs.trl import TrlEnvironment
from whyrl.rewards.scoring import TRANSCRIPTS
from whyrl.trainer.inference.sampler import Completion
from whyrl.trainer.models.truncation import Truncation

# Why an episode ended: by itself; at `max_tokens`, `max_context` or `max_turns`; or on an environment error.
Stop = Literal["stop", "length", "context", "turns", "fault"]


@dataclass(frozen=True)
class Segment:
    """A stretch of tokens that share one context."""

    ids: list[int]
    mask: list[bool]  # the tokens that the policy wrote. The rest are attended to, and never trained on
    logprobs: list[float] = field(default_factory=list)  # the sampler's, one for each of those; none in SFT
    version: int = 0  # the training steps behind the policy that sampled
    teacher: list[float] = field(default_factory=list)  # the teacher's log-probs of the same tokens, if any
    # The experts that the sampler chose, heaviest first: [tokens - 1, layers, k], as the last token is never an input.
    routes: np.ndarray | None = field(default=None, compare=False, repr=False)
    # Under top-p or top-k, how each written token's distribution was cut. Where the sampler says how many tokens it
    # kept, that is a plain top-k.
    truncations: list[Truncation] = field(default_factory=list, repr=False)

    @classmethod
    def of(cls, prompt: list[int], reply: list[int], logprobs: list[float], version: int = 0) -> "Segment":
        return cls(prompt + reply, [False] * len(prompt) + [True] * len(reply), logprobs, version)

    @classmethod
    def from_completion(cls, prompt: list[int], completion: Completion, version: int) -> "Segment":
        segment = cls.of(prompt, completion.ids, completion.logprobs, version)
        return replace(segment, routes=completion.routes, truncations=completion.truncations)

    def extended_by(self, turn: "Segment") -> "Segment":
        """Append a turn whose context begins with this segment's tokens."""
        mask, routes = self.mask + turn.mask[len(self.ids) :], None
        if self.routes is not None and turn.routes is not None:  # a token keeps the route that it was sampled under
            routes = np.concatenate([self.routes, turn.routes[len(self.routes) :]])
        logprobs, truncations = self.logprobs + turn.logprobs, self.truncations + turn.truncations
        return Segment(turn.ids, mask, logprobs, self.version, routes=routes, truncations=truncations)


@dataclass
class Episode:
    problem: Problem
    group: int  # episodes of one group are each other's baseline
    segments: list[Segment]
    completion: str = ""  # the text of the last turn
    stop: Stop = "stop"
    entropy: float = 0.0  # of the sampling distribution, summed over the policy's tokens
    reward: float | None = None  # None: unscored
    rewards: dict[str, float | None] = field(default_factory=dict)  # its components
    error: str | None = None  # why it is unscored
    extra: dict[str, Any] = field(default_factory=dict)  # what the reward functions logged about it
    kept: bool = True  # False if dynamic sampling dropped its group
    advantage: float = 0.0  # the mean over its tokens, once it has been trained on
    turns: list[int] = field(default_factory=list)  # the number of tokens generated in each
    turn_rewards: list[float] = field(default_factory=list)  # one per turn, or none. `reward` includes them
    withheld: list[float] = field(default_factory=list)  # per turn, or none: later rewards that it gets no credit for
    # Only where there is an environment:
    messages: list[Message] = field(default_factory=list)
    tools: list[dict[str, Any]] = field(default_factory=list)  # their schemas
    behaviours: dict[str, float | None] = field(default_factory=dict)
    agent_answer: str | None = None  # what an agent that owns its loop returned, or else its last reply
    environment: TrlEnvironment | None = field(default=None, compare=False, repr=False)  # for reward functions to read

    @property
    def truncated(self) -> bool:
        return self.stop in ("length", "context")

    @property
    def length(self) -> int:
        return sum(sum(segment.mask) for segment in self.segments)

    @property
    def written(self) -> list[int]:
        return [id for segment in self.segments for id in compress(segment.ids, segment.mask)]


def add_turn(segments: list[Segment], turn: Segment) -> None:
    """Extend the last segment with the turn, or start another if the template has rewritten the history."""
    if segments and turn.ids[: len(segments[-1].ids)] == segments[-1].ids:
        turn = segments.pop().extended_by(turn)
    segments.append(turn)


def by_group(episodes: list[Episode]) -> list[list[Episode]]:
    groups: dict[int, list[Episode]] = {}
    for episode in episodes:
        groups.setdefault(episode.group, []).append(episode)
    return list(groups.values())


def trl_columns(episodes: list[Episode]) -> dict[str, list[Any]]:
    """Return what TRL gives a reward function about its environments: the instances, and whole transcripts."""
    starts = [opening_length(each.messages, len(each.turns) or 1) for each in episodes]
    parts = [(each.messages[:start], each.messages[start:]) for each, start in zip(episodes, starts, strict=True)]
    return {"environments": [each.environment and each.environment.instance for each in episodes], TRANSCRIPTS: parts}
