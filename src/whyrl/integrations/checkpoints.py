"""A Hugging Face Trainer's checkpoints: which is the last good one, and keeping it from `save_total_limit`."""

import os
import shutil
from dataclasses import dataclass, field
from pathlib import Path

from whyrl.doctor.diagnosis import Diagnosis
from whyrl.doctor.report import summary
from whyrl.doctor.stopping import last_good_weights
from whyrl.files.atomic import remove_folder

# The Trainer rotates `checkpoint-*`, and pushes to the hub whatever does not start with that or with `_`.
KEPT = "_last_good_step"


@dataclass
class Checkpoints:
    folder: Path
    saved: set[int] = field(default_factory=set)  # by this run: the folder may hold another's too
    resumed_at: int = 0
    kept: int | None = None

    @classmethod
    def resumed(cls, folder: Path, step: int) -> "Checkpoints":
        numbers = (path.name.rpartition("-")[2] for name in ("checkpoint", KEPT) for path in folder.glob(f"{name}-*"))
        return cls(folder, {int(number) for number in numbers if number.isdecimal() and int(number) <= step}, step)

    def path(self, step: int) -> Path | None:
        """The kept copy if this run made one, since that will last."""
        kept, original = self._places(step)
        places = (kept, original) if step == self.kept or step <= self.resumed_at else (original,)
        return next((path for path in places if path.is_dir()), None)

    def last_good(self, diagnosis: Diagnosis) -> int | None:
        """Of a run that is not yet broken, the last before a warning: that may be tomorrow's collapse."""
        if diagnosis.verdict == "broken":
            return self._until(last_good_weights(diagnosis) or 0)
        before = (self._until((finding.onset_step or 0) - 1) for finding in summary.serious(diagnosis.findings))
        return min((step for step in before if step is not None), default=None)

    def keep(self, step: int) -> None:
        """By hard links, which take no time, and no room until the original is deleted. One is kept at a time."""
        kept, original = self._places(step)
        if step != self.kept and original.is_dir():
            remove_folder(kept)  # an earlier run's
            draft = kept.with_name(f".{kept.name}.tmp")
            try:
                shutil.copytree(original, draft, copy_function=os.link)
                draft.rename(kept)
            finally:
                shutil.rmtree(draft, ignore_errors=True)
        if self.kept not in (None, step):
            remove_folder(self.folder / f"{KEPT}-{self.kept}")
        self.kept = step

    def _until(self, step: int) -> int | None:
        return max((saved for saved in self.saved if saved <= step and self.path(saved)), default=None)

    def _places(self, step: int) -> tuple[Path, Path]:
        return self.folder / f"{KEPT}-{step}", self.folder / f"checkpoint-{step}"
