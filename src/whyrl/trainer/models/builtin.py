"""Models that need no download: each is trained on first use, and cached."""

import random
import sys
from functools import cache
from pathlib import Path

from whyrl.envs import sums
from whyrl.errors import InputError
from whyrl.files.text import printable
from whyrl.files.user_dirs import cache_path
from whyrl.trainer.models.fixer import FIXER
from whyrl.trainer.models.tiny_spec import TinyModelSpec


@cache
def training_sums() -> list[tuple[str, tuple[int, int]]]:
    """Return the training split of `builtin:sums`, so that its test split is held out from the model too."""
    split = ((row.values["prompt"], row.values["id"].split("+")) for row in sums.rows("train"))
    return [(prompt, (int(a), int(b))) for prompt, (a, b) in split]


def worked_sums(rng: random.Random, count: int) -> list[str]:
    return [
        f"<user> {prompt}<assistant> {sums.working(pair, rng, box=False)}<end>"
        for prompt, pair in rng.sample(training_sums(), count)
    ]


MODELS = {
    "builtin:moe": TinyModelSpec(
        "moe", worked_sums, [" What", " is", " so", " +", " =", ",", "?"], steps=1000, experts=8
    ),
    "builtin:fixer": FIXER,
}


def builtin_model(name: str) -> Path:
    from whyrl.trainer.models.tiny_models import base_model, cache_name  # which imports two architectures

    if name not in MODELS:
        raise InputError(f"No built-in model is called `{name}`. There is: {', '.join(MODELS)}.")
    if not (path := cache_path(cache_name(MODELS[name]))).is_dir():
        message = f"Building `{name}`, once, which can take a few minutes. It is kept in {path}"
        print(printable(message), file=sys.stderr, flush=True)
    return base_model(MODELS[name])
