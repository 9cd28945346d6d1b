"""A dialect says how to pass settings to another trainer, and where that trainer leaves its log and checkpoints."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from whyrl.doctor.logs.discovery import STATE_FILE
from whyrl.runs import Run

CONSOLE = "console.log"  # An arm's output goes in this file of its folder.


@dataclass(frozen=True)
class Schedule:
    folder: Path
    every: int  # steps between evaluations
    is_forked: bool


class Dialect:
    names: ClassVar[Mapping[str, str]]  # the trainer's own name for each recipe key
    reserved: ClassVar[tuple[str, ...]]  # A name that begins with one of these decides how an arm is judged.

    def arguments(self, settings: Mapping[str, Any]) -> list[str]:
        """Return the arguments for settings, which may be under recipe keys or the trainer's own names."""
        raise NotImplementedError

    def controls(self, schedule: Schedule, config: Mapping[str, Any]) -> dict[str, Any]:
        """Return the settings that make an arm evaluate and save. `config` is the run's own, as far as it is known."""
        raise NotImplementedError

    def log_file(self, folder: Path) -> Path | None:
        """Return an arm's log, which shows a step only once that step's checkpoint is complete."""
        raise NotImplementedError

    def samples_per_item(self, run: Run, config: Mapping[str, Any]) -> int:
        return 1


class Trl(Dialect):
    names: ClassVar = {
        "seed": "seed",
        "train.lr": "learning_rate",
        "train.warmup_steps": "warmup_steps",
        "train.weight_decay": "weight_decay",
        "train.max_grad_norm": "max_grad_norm",
        "rollout.group_size": "num_generations",
        "rollout.max_tokens": "max_completion_length",
        "rollout.temperature": "temperature",
        "algorithm.epochs": "num_iterations",
        "algorithm.kl_coef": "beta",
        "algorithm.entropy_coef": "entropy_coef",
        "algorithm.clip_low": "epsilon",
        "algorithm.clip_high": "epsilon_high",
        "algorithm.mask_truncated": "mask_truncated_completions",
    }
    reserved = ("eval_", "save_", "output_dir", "max_steps", "num_train_epochs", "seed", "reward_funcs", "resume_")

    def arguments(self, settings: Mapping[str, Any]) -> list[str]:
        arguments = []
        for key, value in settings.items():
            values = value if isinstance(value, list) else [value]
            arguments += [
                f"--{self.names.get(key, key)}",
                *(each if isinstance(each, str) else json.dumps(each) for each in values),
            ]
        return arguments

    def controls(self, schedule: Schedule, config: Mapping[str, Any]) -> dict[str, Any]:
        """`max_steps` is left alone, since the learning rate's schedule depends on it. The arm is stopped instead."""
        evaluating = {"eval_strategy": "steps", "eval_steps": schedule.every, "eval_on_start": True, "logging_steps": 1}
        saving = {"save_strategy": "steps", "save_steps": schedule.every, "save_total_limit": 2}
        return evaluating | saving | ({"push_to_hub": False} if config.get("push_to_hub", True) else {})

    def log_file(self, folder: Path) -> Path | None:
        saved = sorted(folder.glob(f"checkpoint-*/{STATE_FILE}"), key=lambda file: (len(str(file)), file))
        states = [folder / STATE_FILE, *reversed(saved)]
        return next((file for file in states if file.is_file()), None)

    def samples_per_item(self, run: Run, config: Mapping[str, Any]) -> int:
        samples = config.get("num_generations_eval") or run.settings.get("rollout.group_size")
        return samples if isinstance(samples, int) else 1


class Verl(Dialect):
    names: ClassVar = {
        "seed": "data.seed",
        "train.lr": "actor_rollout_ref.actor.optim.lr",
        "train.warmup_steps": "actor_rollout_ref.actor.optim.lr_warmup_steps",
        "train.weight_decay": "actor_rollout_ref.actor.optim.weight_decay",
        "rollout.group_size": "actor_rollout_ref.rollout.n",
        "rollout.max_tokens": "data.max_response_length",
        "rollout.temperature": "actor_rollout_ref.rollout.temperature",
        "algorithm.epochs": "actor_rollout_ref.actor.ppo_epochs",
        "algorithm.kl_coef": "actor_rollout_ref.actor.kl_loss_coef",
        "algorithm.entropy_coef": "actor_rollout_ref.actor.entropy_coeff",
        "algorithm.clip_low": "actor_rollout_ref.actor.clip_ratio_low",
        "algorithm.clip_high": "actor_rollout_ref.actor.clip_ratio_high",
    }
    reserved = ("trainer.", "data.val_", "data.seed", "actor_rollout_ref.rollout.val_kwargs", "reward", "custom_reward")

    def arguments(self, settings: Mapping[str, Any]) -> list[str]:
        # The coefficient may be that of the KL in the loss or of the KL in the reward.
        in_reward = (
            {"algorithm.kl_ctrl.kl_coef": settings["algorithm.kl_coef"]} if "algorithm.kl_coef" in settings else {}
        )
        values = {
            key: json.dumps(value, separators=(",", ":"), ensure_ascii=False)
            for key, value in {**settings, **in_reward}.items()
        }
        return [f"{self.names.get(key, key)}={value}" for key, value in values.items()]

    def controls(self, schedule: Schedule, config: Mapping[str, Any]) -> dict[str, Any]:
        """A fork loads only the weights, since verl's optimizer state would bring back the old learning rate."""
        start = (
            {"actor_rollout_ref.actor.checkpoint.load_contents": ["model"]}
            if schedule.is_forked
            else {"trainer.resume_mode": "disable"}
        )
        return start | {
            "trainer.default_local_dir": str(schedule.folder),
            "trainer.logger": ["console"],
            "trainer.val_before_train": True,
            "trainer.test_freq": schedule.every,
            "trainer.save_freq": schedule.every,
        }

    def log_file(self, folder: Path) -> Path | None:
        return folder / CONSOLE


DIALECTS: dict[str, Dialect] = {"trl": Trl(), "verl": Verl()}
