"""This is the cache of lab runs that `lab_seeds.py` and `lab_plots.py` share.

A run's metrics file is kept under a name that includes a hash of its settings and base model, so cases whose fixed
runs are the same run share it. Delete the folder after a change to the trainer, the guard or a fault.
"""

import gc
import hashlib
import json
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any
from unittest.mock import patch

from whyrl.doctor.experiment.candidates import REMEDIES
from whyrl.files.atomic import write_atomically
from whyrl.lab.case import Arm, Case
from whyrl.lab.cases import CASES
from whyrl.lab.experiment import train_arm, write_inputs
from whyrl.recipe.load import build_recipe, nest
from whyrl.rewards import check_math
from whyrl.runs.records import Intervention
from whyrl.trainer.models.tiny_models import cache_name
from whyrl.trainer.rollout.chat import Chat

# The damage in these cases shows on the target set. `lab_regressions.py` and `swe_gains.py` measure the others.
TARGET_CASES = [name for name, case in CASES.items() if not (case.regression_set or case.behaviours)]
# Three cases have seeds of their own, so that ten seeds a case give healthy runs on forty distinct seeds.
FIRST_SEED = {"ungated-auxiliary": 10, "off-policy-drift": 20, "masked-truncation": 30}


def seeds_of(case: Case, count: int) -> range:
    first = FIRST_SEED.get(case.name, 0)
    return range(first, first + count)


def is_mendable(case: Case) -> bool:
    """Return whether the guard can fix the case. It changes settings, and cannot remove a bug."""
    return case.cause in REMEDIES and not case.fault


def resolved(settings: dict[str, Any]) -> dict[str, Any]:
    """Return the settings as a flat recipe, with every default filled in."""
    return build_recipe(nest({"model.name": "base", **settings}), "the lab").flat()


def metrics_path(case: Case, arm: Arm, seed: int, out: Path) -> Path:
    defaults = resolved({"task.train": "train.jsonl"})
    settings = {key: value for key, value in case.settings(arm).items() if value != defaults.get(key)}
    models = [cache_name(model) for model in case.models]
    inputs = [models, settings, case.fault if case.is_faulty(arm) else "", case.question, case.prompts]
    digest = hashlib.sha256(json.dumps(inputs, sort_keys=True).encode()).hexdigest()[:8]
    name = "fixed" if arm == "fixed" else f"{case.name}-{arm}"
    return out / f"{name}-{digest}-seed{seed}.jsonl"


def interventions_path(metrics: Path) -> Path:
    return metrics.with_suffix(".guard.json")


def interventions_of(metrics: Path) -> list[Intervention]:
    path = interventions_path(metrics)
    return [Intervention(**each) for each in json.loads(path.read_text())["interventions"]] if path.exists() else []


def measure(case: Case, arm: Arm, seed: int, out: Path) -> None:
    """Train one run and store its metrics and interventions, unless they are stored already."""
    path = metrics_path(case, arm, seed, out)
    if path.exists():
        return
    print(f"{case.name}, {arm}, seed {seed}", file=sys.stderr, flush=True)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name) / arm
        write_inputs(case, folder.parent)
        result = train_arm(case, arm, folder.parent, seed)
        if result.interrupted_by:
            sys.exit(128 + result.interrupted_by)
        if result.rollbacks or result.halted:
            write_atomically(interventions_path(path), (folder / "guard.json").read_text())
        write_atomically(path, (folder / "metrics.jsonl").read_text())


@contextmanager
def metrics_only() -> Iterator[None]:
    """Save time without changing a metric: write no report or rollout, and render and grade each text once."""

    def memoize(render: Callable[..., list[int]]) -> Callable[..., list[int]]:
        rendered: dict[tuple[str, str], list[int]] = {}

        def ids(chat: Chat, *messages: Any) -> list[int]:
            if (key := (chat.tokenizer.name_or_path, str((chat.calls, messages)))) not in rendered:
                rendered[key] = render(chat, *messages)
            return rendered[key]

        return ids

    gc.freeze()  # Otherwise each collection walks all of torch and transformers.
    with (
        patch("whyrl.trainer.launch.write_report", lambda trainer: ""),
        patch("whyrl.trainer.step_logger.rollout_record", lambda episode, step: {}),
        patch("whyrl.trainer.evaluate.lacks_answer", lambda *_: None),
        patch("whyrl.rewards.adapters.check_math", cache(check_math)),
        patch.object(Chat, "prompt_ids", memoize(Chat.prompt_ids)),
        patch.object(Chat, "next_prompt_ids", memoize(Chat.next_prompt_ids)),
    ):
        yield
