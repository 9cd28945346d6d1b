"""From `[sampler]` to a sampler that has the learner's weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from whyrl.learner.learner import Learner
from whyrl.learner.replica import Replica
from whyrl.rollout.sampler import Sampler
from whyrl.training.setup import Setup


@contextmanager
def open_sampler(setup: Setup, learner: Learner, scratch: Path) -> Iterator[Sampler]:
    """`scratch` is a folder for weights in transit and servers' logs."""
    recipe = setup.recipe
    if recipe.sampler.has_own_weights:
        yield Replica.of(learner, recipe, setup.chat.stop_ids)
    else:
        yield learner.sampler(setup.chat.stop_ids, recipe.rollout.concurrency)
