"""The learning rate at each step."""

import math

from whyrl.recipe.schema import Train


def learning_rate(train: Train, step: int) -> float:
    """Steps count from 1. Neither the first nor the last has a rate of 0, which would waste its rollout."""
    if step <= train.warmup_steps:
        return train.lr * step / train.warmup_steps
    if train.schedule == "constant":
        return train.lr
    progress = (step - train.warmup_steps - 1) / (train.steps - train.warmup_steps)
    return train.lr * (1 + math.cos(math.pi * progress)) / 2
