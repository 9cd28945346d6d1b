"""Each step is logged to the run folder, to the console, and to TensorBoard or Weights & Biases if the recipe asks."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

from whyrl.errors import InputError, require
from whyrl.files.masking import masked
from whyrl.recipe.schema import Recipe
from whyrl.runs.folder import RunFolder, append_line, write_lines
from whyrl.trainer.console import ConsoleLogger
from whyrl.trainer.metrics import rollout_record
from whyrl.trainer.models.loading import short_error
from whyrl.trainer.rollout.episode import Episode

Tracker = Callable[[int, Mapping[str, float]], None]


@dataclass
class StepLogger:
    folder: RunFolder
    console: ConsoleLogger
    trackers: list[Tracker] = field(default_factory=list)

    def write(self, recipe: Recipe, step: int, episodes: list[Episode], metrics: dict[str, float]) -> None:
        """Store the step's rollouts and its row of `metrics.jsonl`."""
        if episodes and not recipe.algorithm.is_supervised:
            write_lines(self.folder.rollouts(step), masked([rollout_record(each, step) for each in episodes]))
        append_line(self.folder.metrics, {"step": step} | metrics | {"time/clock": round(time.time(), 3)})

    def report(self, step: int, episodes: list[Episode], metrics: dict[str, float]) -> None:
        """Send the step to the trackers and the console."""
        for track in self.trackers:
            track(step, metrics)
        self.console.step(step, metrics, episodes)

    @contextmanager
    def open_trackers(self, recipe: Recipe, first_step: int) -> Iterator[None]:
        openers = {"tensorboard": open_tensorboard, "wandb": open_wandb}
        with ExitStack() as stack:
            for name in set(recipe.train.log_to):
                self.trackers.append(stack.enter_context(openers[name](recipe, self.folder, first_step)))
            yield


def require_trackers(recipe: Recipe) -> None:
    for name in recipe.train.log_to:
        require(name, name)


@contextmanager
def open_tensorboard(recipe: Recipe, folder: RunFolder, first_step: int) -> Iterator[Tracker]:
    from torch.utils.tensorboard import SummaryWriter

    def track(step: int, metrics: Mapping[str, float]) -> None:
        for name, value in metrics.items():
            writer.add_scalar(name, value, step)
        writer.flush()

    # The purge hides the steps that a killed run logged after its last checkpoint.
    with SummaryWriter(str(folder.path / "tensorboard"), purge_step=first_step) as writer:
        yield track


@contextmanager
def open_wandb(recipe: Recipe, folder: RunFolder, first_step: int) -> Iterator[Tracker]:
    """The project, the account and offline mode come from W&B's own environment variables."""
    import wandb

    try:
        run: Any = wandb.init(
            dir=folder.path,
            name=folder.path.name,
            id=folder.read_manifest()["id"],
            resume="allow",
            config=masked(recipe.flat()),
        )
    except wandb.Error as error:
        raise InputError(
            f"W&B did not start: {short_error(error)} Run `wandb login`, or set WANDB_MODE=offline."
        ) from None
    with run:
        run.define_metric("*", step_metric="step")  # W&B's own step cannot go back, as a resumed run's does.
        yield lambda step, metrics: run.log({"step": step, **metrics})
