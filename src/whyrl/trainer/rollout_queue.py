"""A step's rollout is sampled on demand or, with `sampler.max_staleness`, in the background during earlier steps.

Sampling runs ahead in rounds, and weights are synced only between rounds, so timing never decides which weights sample
which rollout. No round crosses a checkpoint or an evaluation, so a resumed run loses nothing that was in flight.
"""

from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from functools import partial
from itertools import takewhile
from threading import Event

from whyrl.recipe.schema import Recipe
from whyrl.trainer.checkpoint import is_scheduled_checkpoint
from whyrl.trainer.evaluate import is_eval_step
from whyrl.trainer.inference.sampler import Completion, Request, Sampler, is_concurrent, with_restarts
from whyrl.trainer.metrics import rollout_metrics, source_metrics
from whyrl.trainer.prompt_stream import PromptStream
from whyrl.trainer.rollout.episode import Episode
from whyrl.trainer.setup import RunSetup
from whyrl.trainer.verifier.agreement import verifier_metrics

# It moves the stream of prompts on, and returns one step's scored episodes.
Generate = Callable[[RunSetup, Sampler, PromptStream], list[Episode]]


@dataclass(frozen=True)
class RolloutBatch:
    episodes: list[Episode]
    metrics: dict[str, float]
    stream: PromptStream  # This is the run's place in its data after this batch.


@dataclass
class RolloutQueue:
    sampler: Sampler
    ready: deque[RolloutBatch] = field(default_factory=deque)
    pending: Future[list[RolloutBatch]] | None = None
    cancelled: Event = field(default_factory=Event)

    def next_batch(self, generate: Generate, setup: RunSetup, step: int, stream: PromptStream) -> RolloutBatch:
        """Return the rollout of `step`, and start the next round in the background if the recipe allows that."""
        if self.ready:
            return self.ready.popleft()
        collect = partial(self.collect_round, generate, setup, step, stream)
        self.ready.extend(with_restarts(self.sampler, step - 1, collect))
        if steps := next_round(setup.recipe, first=step + len(self.ready)):
            if self.sampler.version != step - 1:
                self.sampler.sync(step - 1)
            sampler, worker = CancellableSampler(self.sampler, self.cancelled), ThreadPoolExecutor(1, "whyrl-rollouts")
            self.pending = worker.submit(sample_round, generate, setup, sampler, steps, self.ready[-1].stream)
            worker.shutdown(wait=False)
        return self.ready.popleft()

    def collect_round(self, generate: Generate, setup: RunSetup, step: int, stream: PromptStream) -> list[RolloutBatch]:
        """Return the round that is under way, or else sample `step`. So a round that has failed is sampled anew."""
        if not self.pending:
            return sample_round(generate, setup, self.sampler, [step], stream)
        wait([self.pending])
        finished, self.pending = self.pending, None
        return finished.result()

    def sync_weights(self, step: int) -> None:
        """Give the sampler the weights of `step`, unless a round is under way."""
        if not self.ready and not self.pending:
            self.sampler.sync(step)

    def cancel(self) -> None:
        """Drop whatever was sampled ahead. Its prompts have not been counted as consumed, so they come again."""
        self.cancelled.set()
        wait([self.pending] if self.pending else [])
        self.ready, self.pending, self.cancelled = deque(), None, Event()


def next_round(recipe: Recipe, first: int) -> list[int]:
    """Return the steps to sample ahead. A round of n is sampled during the n before, so its last is 2n - 1 stale."""
    size = 0 if recipe.algorithm.is_supervised else (recipe.sampler.max_staleness + 1) // 2
    return list(takewhile(lambda step: not is_sync_barrier(recipe, step - 1), range(first, first + size)))


def is_sync_barrier(recipe: Recipe, step: int) -> bool:
    return is_eval_step(recipe, step) or is_scheduled_checkpoint(recipe, step)


def sample_round(
    generate: Generate, setup: RunSetup, sampler: Sampler, steps: list[int], stream: PromptStream
) -> list[RolloutBatch]:
    batches = []
    for step in steps:
        setup.set_reward_state(step - 1, stream.consumed)
        episodes = generate(setup, sampler, stream := stream.for_next_step())
        metrics = batch_metrics(setup, episodes, stream, staleness=step - 1 - sampler.version)
        batches.append(RolloutBatch(episodes, metrics, stream))
    return batches


def batch_metrics(setup: RunSetup, episodes: list[Episode], stream: PromptStream, staleness: int) -> dict[str, float]:
    recipe = setup.recipe
    if recipe.algorithm.is_supervised:
        return {}
    metrics = rollout_metrics(episodes, recipe.algorithm.uses_reward, stream.chances) | verifier_metrics(episodes)
    metrics |= source_metrics(episodes, recipe.algorithm.uses_reward, stream.chances)
    if stream.chances:
        metrics["curriculum/skipped"] = 1 - len(stream.chances) / sum(1 / each for each in stream.chances.values())
    if recipe.sampler.max_staleness:
        metrics["staleness"] = float(staleness)
    return metrics | {f"custom/{name}": value for name, value in setup.scorer.pop_metrics().items()}


class CancellableSampler:
    """This wraps the sampler for the background thread, and raises at the next turn once the round is cancelled."""

    def __init__(self, sampler: Sampler, cancelled: Event) -> None:
        self.sampler, self.cancelled, self.version = sampler, cancelled, sampler.version
        self.is_concurrent = is_concurrent(sampler)

    def sample(self, requests: Sequence[Request], max_tokens: int, temperature: float) -> list[Completion]:
        if self.cancelled.is_set():
            raise CancelledError
        return self.sampler.sample(requests, max_tokens, temperature)

    def sync(self, version: int) -> None:
        raise RuntimeError("Only the loop's thread may sync weights, since the learner may be in mid-update.")
