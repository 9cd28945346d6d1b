"""RL post-training for language models that tells you what broke and why."""

import logging
from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

from whyrl.errors import InputError, require

if TYPE_CHECKING:
    from whyrl.doctor.diagnosis import Diagnosis
    from whyrl.trainer.result import TrainResult

__all__ = ["InputError", "diagnose", "train"]

# transformers imports torchao wherever it is installed, which then warns of kernels for other hardware, and of enums.
logging.getLogger("torchao").addFilter(lambda record: not str(record.msg).startswith("Failed to load"))
logging.getLogger("torch.utils._pytree").addFilter(lambda record: "is an Enum subclass" not in str(record.msg))


def diagnose(path: str | PathLike[str], *, run: str | None = None) -> "Diagnosis":
    """Diagnose the run in a log or a folder. If it holds several, `run` chooses one by its name, or the end of it."""
    from whyrl.doctor.diagnose import diagnose_run
    from whyrl.doctor.logs import read

    runs = read(Path(path))
    chosen = [each for each in runs if each.name == run] or [each for each in runs if each.name.endswith(run or "")]
    if len(chosen) != 1:
        trouble = f"has no run named `{run}`" if not chosen else f"holds {len(chosen)} runs"
        names = ", ".join(repr(each.name) for each in chosen or runs)
        raise InputError(f"{path} {trouble}. Choose one with run=, from: {names}.")
    return diagnose_run(chosen[0])


def train(
    recipe: str | PathLike[str],
    out: str | PathLike[str],
    *,
    overrides: Sequence[str] = (),
    resume: bool = False,
    fork_from: str | None = None,
    trust_code: bool = False,
) -> "TrainResult":
    """Train by a recipe file or a built-in recipe's name, into the run folder `out`. `overrides` are `KEY=VALUE`.

    `fork_from` is `RUN@STEP`, the checkpoint to start from. The recipe.toml of somebody else's run needs `trust_code`
    if it names code. Under torchrun, only rank 0 returns. The other processes end when it is done.
    """
    from whyrl.recipe.load import parse_override
    from whyrl.runs.folder import RunFolder
    from whyrl.runs.stored_recipe import open_recipe
    from whyrl.trainer.fsdp import torchrun_rank

    if torchrun_rank():
        from whyrl.trainer.fsdp.worker import run_worker

        run_worker()
    # The recipe and the folder first, since importing PyTorch takes seconds.
    checked, folder = open_recipe(str(recipe), overrides, trust_code=trust_code), RunFolder(Path(out).expanduser())
    require("train", "torch", "transformers", "peft")
    from whyrl.trainer.output_dir import explain_disk_errors, validate_output_dir
    from whyrl.trainer.parent import Parent, find_parent

    parent = None if fork_from is None else Parent.parse(fork_from)
    if parent:
        if parent.folder.path in folder.path.resolve().parents:
            raise InputError(f"A fork only reads its parent. Give --out a folder outside {parent.folder.path}.")
        checked = parent.inherit_guard_changes(checked, [key for key, _ in map(parse_override, overrides)])
    with explain_disk_errors(folder):
        unstarted = find_parent(folder, parent) if resume else parent
        validate_output_dir(folder, checked, resume)
        if unstarted:
            unstarted.validate(checked)
    from whyrl.trainer import launch

    return launch.train(checked, folder.path, resume, parent=parent)
