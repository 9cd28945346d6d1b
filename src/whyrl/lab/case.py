"""A lab case is a healthy run, a change that breaks it, and the fix."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from whyrl.lab import sums
from whyrl.trainer.models.tiny_spec import TinyModelSpec

Arm = Literal["broken", "fixed", "guarded"]
Settings = Mapping[str, Any]  # The keys are dotted recipe keys. Paths are relative to the case's folder.

INJECTED = "`whyrl lab` injects this fault in code. The broken run's recipe.toml, run by itself, gives the fixed run."

# This run learns. Held-out answers are sampled, since the base model's likeliest answer is already right.
HEALTHY: Settings = {
    "model.device": "cpu",
    "model.precision": "fp32",
    "task.train": "train.jsonl",
    "task.eval": "heldout.jsonl",
    "rollout.prompts": 8,
    "rollout.group_size": 8,
    "rollout.max_tokens": 24,
    "rollout.concurrency": sums.HELDOUT_ITEMS,
    "train.lr": 1e-3,
    "train.checkpoint_every": 10,
    "eval.every": 10,
    "eval.temperature": 1.0,
}


@dataclass(frozen=True)
class Case:
    name: str
    symptom: str  # The symptom and the cause are ids in the catalogue.
    cause: str
    story: str
    remedy: str  # This is the fix, in words.
    broken: Settings = field(default_factory=dict)  # The broken run differs from HEALTHY in these.
    fix: Settings = field(default_factory=dict)  # The fixed run differs from the broken one in these.
    fault: str = ""  # This names a function in `faults`. The fixed run goes without it.
    model: TinyModelSpec = sums.BASE
    teacher: TinyModelSpec | None = None  # It is copied to `teacher` in the case's folder.
    verifier: TinyModelSpec | None = None  # It is copied to `verifier` there.
    rows: Callable[[str], tuple[list[sums.Row], list[sums.Row]]] = sums.rows
    question: str = sums.ASK
    prompts: int | None = None  # If set, only this many prompts are trained on.
    steps: int = 30
    files: Callable[[], Mapping[str, list[sums.Row]]] = dict  # It returns any further data files by name.
    # If set, a run that differs from the broken one in these is trained first, and every arm starts from its model.
    first_stage: Settings = field(default_factory=dict)
    regression_set: str = ""  # If set, the damage shows on this eval set, and not on the target set.
    behaviours: tuple[str, ...] = ()  # If set, the damage shows in these behaviours of an agent.

    def settings(self, arm: Arm) -> dict[str, Any]:
        """Return the recipe settings of one arm, by dotted key."""
        guard = {"guard.mode": "recover" if arm == "guarded" else "off"}
        return {**HEALTHY, "train.steps": self.steps, **self.broken, **(self.fix if arm == "fixed" else {}), **guard}

    @property
    def models(self) -> list[TinyModelSpec]:
        return [model for model in (self.model, self.teacher, self.verifier) if model]

    def is_faulty(self, arm: Arm) -> bool:
        """Return whether this arm runs with the case's injected fault."""
        return bool(self.fault) and arm != "fixed"
