"""Where a step's rollout comes from: sampled now, or in the background while earlier steps were trained.

Sampling runs ahead in rounds, and weights are synced only between rounds. So which weights write which rollout never
depends on timing. No round crosses a checkpoint or an evaluation: nothing is in flight there, so nothing can be lost.
"""

from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from itertools import takewhile
from threading import Event

from whyrl.trainer.generate import collect
from whyrl.trainer.inference.sampler import Completion, Request, Sampler
from whyrl.trainer.metrics import rollout_metrics
from whyrl.trainer.rollout.episode import Episode
from whyrl.trainer.setup import RunSetup
from whyrl.trainer.verifier.agreement import verifier_metrics


@dataclass(frozen=True)
class RolloutBatch:
    episodes: list[Episode]
    metrics: dict[str, float]
    drawn: int  # prompts so far, its own included


@dataclass
class RolloutQueue:
    setup: RunSetup
    is_landmark: Callable[[int], bool]  # whether a step ends with a checkpoint or an evaluation
    ready: deque[RolloutBatch] = field(default_factory=deque)
    coming: Future[list[RolloutBatch]] | None = None
    abandoned: Event = field(default_factory=Event)

    def take(self, sampler: Sampler, step: int, drawn: int) -> RolloutBatch:
        if not self.ready:
            self.ready.extend(self.coming.result() if self.coming else self.sample(sampler, [step], drawn))
            self.coming = None
            if steps := self.next_round(step + len(self.ready)):
                if sampler.version != step - 1:
                    sampler.sync(step - 1)
                worker = ThreadPoolExecutor(1, "whyrl-rollouts")
                self.coming = worker.submit(
                    self.sample, CancellableSampler(sampler, self.abandoned), steps, self.ready[-1].drawn
                )
                worker.shutdown(wait=False)
        return self.ready.popleft()

    def sync(self, sampler: Sampler, step: int) -> None:
        """Give the sampler the weights of `step`, unless a round is under way."""
        if not self.ready and not self.coming:
            sampler.sync(step)

    def next_round(self, first: int) -> list[int]:
        """A round of n steps is sampled during the n before it, so its last is 2n - 1 steps stale."""
        recipe = self.setup.recipe
        size = 0 if recipe.algorithm.is_supervised else (recipe.sampler.max_staleness + 1) // 2
        return list(takewhile(lambda step: not self.is_landmark(step - 1), range(first, first + size)))

    def sample(self, sampler: Sampler, steps: list[int], drawn: int) -> list[RolloutBatch]:
        rollouts = []
        for step in steps:
            self.setup.tell_rewards(step - 1, drawn)
            episodes = collect(self.setup, self.setup.recipe, sampler, drawn)
            drawn += len({episode.group for episode in episodes})
            rollouts.append(RolloutBatch(episodes, self.measure(episodes, step - 1 - sampler.version), drawn))
        return rollouts

    def measure(self, episodes: list[Episode], staleness: int) -> dict[str, float]:
        recipe = self.setup.recipe
        if recipe.algorithm.is_supervised:
            return {}
        sampled = rollout_metrics(episodes, needs_reward=not recipe.algorithm.is_teacher_only)
        age = {"staleness": float(staleness)} if recipe.sampler.max_staleness else {}
        return sampled | verifier_metrics(episodes) | age | self.setup.logged_by_rewards()

    def abandon(self) -> None:
        """Drop whatever was sampled ahead. Its prompts have not been counted, and so come again."""
        self.abandoned.set()
        wait([self.coming] if self.coming else [])
        self.ready, self.coming, self.abandoned = deque(), None, Event()


class CancellableSampler:
    """A sampler for the background, which gives up at its next turn once nobody wants the rollout."""

    def __init__(self, sampler: Sampler, abandoned: Event) -> None:
        self.sampler, self.abandoned, self.version = sampler, abandoned, sampler.version

    def sample(self, requests: Sequence[Request], max_tokens: int, temperature: float) -> list[Completion]:
        if self.abandoned.is_set():
            raise CancelledError
        return self.sampler.sample(requests, max_tokens, temperature)

    def sync(self, version: int) -> None:
        raise RuntimeError("The learner may be in mid-update: only the loop's own thread syncs.")
