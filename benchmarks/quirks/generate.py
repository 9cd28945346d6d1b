"""Train the benchmark's runs. A run that is already in the folder is skipped, so the command can be run again."""

import json
import shutil
import time
from pathlib import Path
from statistics import fmean
from unittest.mock import patch

from datasets import Dataset
from faults.generate import quieten
from transformers import AutoTokenizer, PrinterCallback
from trl import GRPOConfig, GRPOTrainer
from trl.trainer import grpo_trainer

from quirks import rewards
from quirks.rewards import RunState
from quirks.scenarios import SETS, STEPS
from quirks.tasks import TASKS
from whyrl.recipe.load import build_recipe, nest
from whyrl.runs.folder import write_lines
from whyrl.trainer import launch

PROMPTS, GROUP_SIZE, MAX_TOKENS, LR = 12, 8, 64, 6e-4
FIRST_SEED = {"development": 0, "sealed": 100}


def generate(folder: Path, name: str) -> None:
    quieten()
    for number, scenario in enumerate(SETS[name]):
        out, seed, started = folder / f"{name}-{number:02}", FIRST_SEED[name] + number, time.process_time()
        if (out / "truth.json").exists():
            continue
        shutil.rmtree(out, ignore_errors=True)
        out.mkdir(parents=True)
        state = rewards.start(scenario, seed)
        (train_whyrl if scenario.trainer == "whyrl" else train_trl)(state, seed, out / "run")
        series = {"accuracy": state.accuracy, "quirk": state.quirk}
        truth = {key: [fmean(each) for _, each in sorted(steps.items()) if each] for key, steps in series.items()}
        (out / "truth.json").write_text(json.dumps(truth))
        print(f"{out.name}: {time.process_time() - started:.0f} s", flush=True)


def train_whyrl(state: RunState, seed: int, out: Path) -> None:
    task, data = TASKS[state.scenario.task], out.with_name("train.jsonl")
    write_lines(data, task.rows())
    grader, *auxiliary = (f"quirks.rewards:{name}" for name in state.components)
    settings = {
        "seed": seed,
        "model.name": str(task.model()),
        "model.device": "cpu",
        "model.precision": "fp32",
        "task.train": str(data),
        "reward.correctness": grader,
        "reward.function_timeout": 0,
        "rollout.prompts": PROMPTS,
        "rollout.group_size": GROUP_SIZE,
        "rollout.max_tokens": MAX_TOKENS,
        "train.steps": STEPS,
        "train.lr": LR,
        "train.checkpoint_every": 1000,
        "guard.mode": "off",
    }
    if auxiliary:
        settings |= {"reward.auxiliary": auxiliary, "reward.combine": "sum"}
    if task.is_agent:
        settings |= {"task.env": "quirks.rewards:Desk", "rollout.max_turns": 7}
    with patch.object(launch, "write_report"):
        launch.train(build_recipe(nest(settings | dict(state.scenario.settings)), out.parent.name), out, quiet=True)
    for weights in ("checkpoints", "model"):
        shutil.rmtree(out / weights, ignore_errors=True)


def train_trl(state: RunState, seed: int, out: Path) -> None:
    task = TASKS[state.scenario.task]
    args = GRPOConfig(
        str(out),
        seed=seed,
        max_steps=STEPS,
        learning_rate=LR,
        lr_scheduler_type="constant",
        num_generations=GROUP_SIZE,
        per_device_train_batch_size=PROMPTS * GROUP_SIZE,
        max_completion_length=MAX_TOKENS,
        logging_steps=1,
        log_completions=True,
        save_strategy="no",
        use_cpu=True,
        bf16=False,
        report_to=[],
        disable_tqdm=True,
        activation_checkpointing=False,
    )
    data = Dataset.from_list([row | {"prompt": [{"role": "user", "content": row["prompt"]}]} for row in task.rows()])
    functions = [getattr(rewards, name) for name in state.components]
    tokenizer = AutoTokenizer.from_pretrained(task.model(), padding_side="left")
    trainer = GRPOTrainer(str(task.model()), functions, args, data, processing_class=tokenizer)
    trainer.remove_callback(PrinterCallback)
    with patch.object(grpo_trainer, "print_prompt_completions_sample"):
        trainer.train()
    trainer.save_state()
