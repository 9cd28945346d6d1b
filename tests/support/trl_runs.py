"""Real GRPOTrainer runs of a tiny model."""

import io
import json
import os
from contextlib import redirect_stderr

import tiny
from datasets import Dataset
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from whyrl.integrations.trl import DoctorCallback
from whyrl.rewards import math_reward

STEPS, WRECKED_AT = 32, 21


def short_number(completions, **kwargs):
    return [sum(map(str.isdigit, text[:2])) / 2 * (len(text) < 8) for text in completions]


class Wreck(TrainerCallback):
    """A real collapse on cue: from here on the model writes letters where it meant digits."""

    def on_step_begin(self, args, state, control, model, **kwargs):
        words = model.lm_head.weight.data
        if state.global_step + 1 == WRECKED_AT:
            words[14:24], words[24:34] = 2 * words[4:14], 2 * words[4:14]
        if state.global_step + 1 >= WRECKED_AT:
            words[4:14] = words[-1] = 0


def trainer_for(model, out, *callbacks, rewards=(short_number,), **settings):
    defaults = {
        "max_steps": STEPS,
        "learning_rate": 5e-3,
        "lr_scheduler_type": "constant",
        "per_device_train_batch_size": 32,
        "num_generations": 8,
        "max_completion_length": 12,
        "generation_kwargs": {"sequence_bias": [[[tiny.EOS], 3.0]]},  # or a random model would seldom stop
        "logging_steps": 1,
        "save_steps": 14,
    }
    plain = {"use_cpu": True, "bf16": False, "report_to": [], "disable_tqdm": True, "activation_checkpointing": False}
    data = Dataset.from_list([{"prompt": f"{a}+{b}=?", "answer": str(a + b)} for a in range(8) for b in range(8)])
    args = GRPOConfig(str(out), **plain | defaults | settings)
    return GRPOTrainer(str(model), list(rewards), args, data, callbacks=list(callbacks))


def with_math(model, out, *callbacks):
    return trainer_for(model, out, *callbacks, rewards=(short_number, math_reward), max_steps=20)


def be_a_rank(rank, port, model, out):
    """One of two, as torchrun would start it."""
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2, "MASTER_PORT": port}
    os.environ |= {name: str(value) for name, value in place.items()} | {"MASTER_ADDR": "127.0.0.1"}
    trainer = trainer_for(model, out, Wreck(), DoctorCallback("stop"), per_device_train_batch_size=16)
    with redirect_stderr(io.StringIO()) as said:
        trainer.train()
    (out / f"rank-{rank}").write_text(json.dumps([trainer.state.global_step, said.getvalue()]))
