"""RL post-training for language models that tells you what broke and why."""

from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

from whyrl.errors import InputError

if TYPE_CHECKING:
    from whyrl.doctor.diagnosis import Diagnosis

__all__ = ["InputError", "diagnose"]


def diagnose(path: str | PathLike[str], *, run: str | None = None) -> "Diagnosis":
    """Diagnose the run in a log or a folder. If it holds several, `run` chooses one by its name, or the end of it."""
    from whyrl.doctor import examine
    from whyrl.readers import read

    runs = read(Path(path))
    chosen = [each for each in runs if each.name == run] or [each for each in runs if each.name.endswith(run or "")]
    if len(chosen) != 1:
        trouble = f"has no run named `{run}`" if not chosen else f"holds {len(chosen)} runs"
        names = ", ".join(repr(each.name) for each in chosen or runs)
        raise InputError(f"{path} {trouble}. Choose one with run=, from: {names}.")
    return examine(chosen[0])
