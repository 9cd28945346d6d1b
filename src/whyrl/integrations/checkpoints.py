"""The last good checkpoint of a Hugging Face Trainer is found here, and protected from `save_total_limit`."""

import os
import shutil
from dataclasses import dataclass, field
from pathlib import Path

from whyrl.doctor.diagnosis import Diagnosis
from whyrl.doctor.report import summary
from whyrl.files.atomic import remove_folder

# The Trainer rotates `checkpoint-*`, and pushes to the hub whatever does not start with that or with `_`.
KEPT_PREFIX = "_last_good_step"


@dataclass
class TrainerCheckpoints:
    folder: Path
    saved: set[int] = field(default_factory=set)  # the steps that this run saved; the folder may hold another's too
    resumed_at: int = 0
    kept: int | None = None

    @classmethod
    def resumed(cls, folder: Path, step: int) -> "TrainerCheckpoints":
        """Return the checkpoints of a run that starts at `step`: those in the folder up to that step."""
        paths = [*folder.glob("checkpoint-*"), *folder.glob(f"{KEPT_PREFIX}-*")]
        numbers = (path.name.rpartition("-")[2] for path in paths)
        return cls(folder, {int(number) for number in numbers if number.isdecimal() and int(number) <= step}, step)

    def path(self, step: int) -> Path | None:
        """Return a step's folder if it exists. The kept copy is preferred if this run made one, since it will last."""
        kept, original = self._kept_and_original(step)
        paths = (kept, original) if step == self.kept or step <= self.resumed_at else (original,)
        return next((path for path in paths if path.is_dir()), None)

    def last_good(self, diagnosis: Diagnosis) -> int | None:
        """Return the last good step. If the run is not broken, it is the last before a warning, which may worsen."""
        if diagnosis.verdict == "broken":
            return self._latest_up_to(diagnosis.last_good_step or 0)
        before = (self._latest_up_to((finding.onset_step or 0) - 1) for finding in summary.serious(diagnosis.findings))
        return min((step for step in before if step is not None), default=None)

    def keep(self, step: int) -> None:
        """Replace the kept checkpoint. It is hard-linked, which takes no time, and no room until the original goes."""
        kept, original = self._kept_and_original(step)
        if step != self.kept and original.is_dir():
            remove_folder(kept)  # left by an earlier run
            temporary = kept.with_name(f".{kept.name}.tmp")
            try:
                shutil.copytree(original, temporary, copy_function=os.link)
                temporary.rename(kept)
            finally:
                shutil.rmtree(temporary, ignore_errors=True)
        if self.kept not in (None, step):
            remove_folder(self.folder / f"{KEPT_PREFIX}-{self.kept}")
        self.kept = step

    def _latest_up_to(self, step: int) -> int | None:
        return max((saved for saved in self.saved if saved <= step and self.path(saved)), default=None)

    def _kept_and_original(self, step: int) -> tuple[Path, Path]:
        return self.folder / f"{KEPT_PREFIX}-{step}", self.folder / f"checkpoint-{step}"
