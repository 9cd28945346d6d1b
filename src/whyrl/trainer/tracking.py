"""TensorBoard and Weights & Biases, for those who ask."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from whyrl.errors import InputError, require
from whyrl.files.masking import masked
from whyrl.recipe.schema import Recipe
from whyrl.runs.folder import RunFolder
from whyrl.trainer.models.loading import short_error

Tracker = Callable[[int, Mapping[str, float]], None]


def require_trackers(recipe: Recipe) -> None:
    for name in recipe.train.log_to:
        require(name, name)


@contextmanager
def open_trackers(recipe: Recipe, folder: RunFolder, first_step: int) -> Iterator[list[Tracker]]:
    openers = {"tensorboard": tensorboard, "wandb": weights_and_biases}
    with ExitStack() as stack:
        yield [stack.enter_context(openers[name](recipe, folder, first_step)) for name in set(recipe.train.log_to)]


@contextmanager
def tensorboard(recipe: Recipe, folder: RunFolder, first_step: int) -> Iterator[Tracker]:
    from torch.utils.tensorboard import SummaryWriter

    def track(step: int, metrics: Mapping[str, float]) -> None:
        for name, value in metrics.items():
            writer.add_scalar(name, value, step)
        writer.flush()

    # The purge hides the steps that a killed run logged after its last checkpoint.
    with SummaryWriter(str(folder.path / "tensorboard"), purge_step=first_step) as writer:
        yield track


@contextmanager
def weights_and_biases(recipe: Recipe, folder: RunFolder, first_step: int) -> Iterator[Tracker]:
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
        run.define_metric("*", step_metric="step")  # W&B's own step cannot go back, and a resumed run does
        yield lambda step, metrics: run.log({"step": step, **metrics})
