"""The `Trainer` holds the components of a run. `build.py` makes them, and `loop.py` drives them."""

from dataclasses import dataclass, field, replace
from typing import Any

from whyrl.recipe.load import with_changes
from whyrl.recipe.schema import Recipe
from whyrl.runs.folder import RunFolder
from whyrl.trainer.checkpoint import CheckpointManager, TrainState
from whyrl.trainer.console import ConsoleLogger
from whyrl.trainer.evaluate import Evaluator
from whyrl.trainer.guard.guard import Guard
from whyrl.trainer.interrupts import Interrupts
from whyrl.trainer.learner.learner import Learner
from whyrl.trainer.rollout_queue import RolloutQueue
from whyrl.trainer.setup import RunSetup
from whyrl.trainer.step_logger import StepLogger


@dataclass
class Trainer:
    """The trainer alone holds the current recipe, which a rollback may change. Components get it as an argument."""

    setup: RunSetup
    folder: RunFolder
    learner: Learner
    rollouts: RolloutQueue
    evaluator: Evaluator
    checkpoints: CheckpointManager
    guard: Guard
    logger: StepLogger
    console: ConsoleLogger
    interrupts: Interrupts = field(default_factory=Interrupts)
    state: TrainState = field(default_factory=TrainState)

    @property
    def recipe(self) -> Recipe:
        return self.setup.recipe

    def change_settings(self, changes: dict[str, Any]) -> None:
        """Apply the guard's changes to the recipe. Nothing else changes the recipe during a run."""
        self.setup = replace(self.setup, recipe=with_changes(self.recipe, changes))

    def restore(self, step: int, source: RunFolder | None = None) -> None:
        """Put the learner, the sampler and the position in the data at a checkpoint of this run, or of `source`."""
        self.rollouts.cancel()
        self.checkpoints.load(self.recipe, step, self.state, source or self.folder)
        self.rollouts.sync_weights(step)
