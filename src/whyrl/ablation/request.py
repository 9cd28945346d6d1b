"""An `AblationRequest` holds the arguments of `whyrl ablate`, and opens the folder in which the ablation is kept."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from rich.console import Console
from rich.text import Text
from safetensors import SafetensorError

from whyrl.doctor.experiment.arms import Arms, Runner
from whyrl.doctor.experiment.plan import Plan
from whyrl.doctor.experiment.reward_checks import Check
from whyrl.doctor.report.ablation import describe_check, describe_look, describe_plan
from whyrl.errors import InputError
from whyrl.files.atomic import remove_folder
from whyrl.files.masking import masked
from whyrl.files.text import printable
from whyrl.runs import Run
from whyrl.runs.folder import RunFolder, read_document, write_document

MAX_TRIES = 32
RECORD = "ablation.json"
OWN_FILES = ("arms.json", "checks.json", "result.json", "recipe.toml", "report.html")
NEXT_SETTING = re.compile(r"[\s,]+(?=\+{0,2}[A-Za-z_][\w.]*=)")


@dataclass(frozen=True)
class AblationRequest:
    source: str
    out: Path
    tries: Sequence[str] = ()
    overrides: Sequence[str] = ()
    seeds: int = 1
    budget: int | None = None
    workers: int | None = None
    command: str | None = None
    trust_code: bool = False
    quiet: bool = False

    def tried_settings(self) -> list[list[str]]:
        """Return the `KEY=VALUE` pairs of each `--try`. One arm may have several, separated by spaces."""
        if len(self.tries) > MAX_TRIES:
            raise InputError(f"--try is given {len(self.tries)} times, and the limit is {MAX_TRIES}.")
        for text in self.tries:
            if not re.match(r"\s*[+\w.-]+\s*=\s*\S", text):
                raise InputError(f"--try {text}: write KEY=VALUE, as in --try train.lr=1e-6")
        return [_split_settings(text.strip()) for text in self.tries]

    def require_outside(self, run: Path) -> None:
        if run.is_dir() and self.out.resolve().is_relative_to(run.resolve()):
            raise InputError(f"The run's own folder is only read. Give --out a folder outside {run}.")

    def say(self, text: str, style: str = "") -> None:
        console = Console(stderr=True, quiet=self.quiet, markup=False, emoji=False, highlight=False, soft_wrap=True)
        console.print(Text(printable(masked(text)), style))

    def print_checks(self, checks: Sequence[Check]) -> None:
        for check in checks:
            self.say(f"Check, {check.name}: {describe_check(check)}", "yellow" if check.cause else "")

    def print_plan(self, plan: Plan, runner: Runner, run: Run | None = None) -> Arms:
        """Print the plan with its cost, and return its arms, which will print each look."""
        timed = run.signals.get("time/step") if run else None
        for line in describe_plan(plan, float(np.median(timed.values)) if timed else None):
            self.say(line)
        arms: Arms = Arms(
            runner, plan.budget, plan.seeds, lambda arm: self.say(describe_look(arm, arms)), self.out / "arms.json"
        )
        return arms

    @contextmanager
    def open_folder(self, inputs: Mapping[str, Any]) -> Iterator[None]:
        """Lock the folder. It may hold an earlier start, if that had the same arguments and the same `inputs`."""
        record = {"--try": list(self.tries), "--set": list(self.overrides), "--seeds": self.seeds}
        record = masked(record | {"--command": self.command} | dict(inputs))
        if self.out.exists() and not self.out.is_dir():
            raise InputError(f"{self.out} is a file. Give --out a new folder.")
        try:
            self.out.mkdir(parents=True, exist_ok=True)
            with RunFolder(self.out).locked():
                self._require_same_start(record)
                write_document(self.out / RECORD, {"request": record})
                yield
        except (OSError, SafetensorError) as error:
            raise InputError(
                f"Cannot write to {self.out}: {error}. No finished arm is lost: fix that, "
                "and run the same command again."
            ) from None

    def _require_same_start(self, record: dict[str, Any]) -> None:
        if not (self.out / RECORD).exists():
            if not all(entry.match(".*.tmp") or entry.name == "lost+found" for entry in self.out.iterdir()):
                raise InputError(f"{self.out} is not empty, and holds no ablation. Give --out a new folder.")
            return
        earlier = read_document(self.out / RECORD).get("request")
        if not (
            differing := [key for key in record if not isinstance(earlier, dict) or earlier.get(key) != record[key]]
        ):
            return
        if any(path.parent.name != "start" for path in (self.out / "scores").rglob("step-*")):
            raise InputError(
                f"{self.out} holds an ablation that differs in {', '.join(differing)}. "
                "Repeat its command to continue it, or give another --out."
            )
        for name in ("arms", "scores"):  # No arm has a result yet, so nothing is lost.
            remove_folder(self.out / name)
        for name in OWN_FILES:
            (self.out / name).unlink(missing_ok=True)


def _split_settings(text: str) -> list[str]:
    """Split before each `KEY=` that is outside quotes and brackets."""
    parts, start = list[str](), 0
    for match in NEXT_SETTING.finditer(text):
        part = text[start : match.start()]
        is_open = any(part.count(mark) % 2 for mark in "\"'") or any(
            part.count(a) > part.count(b) for a, b in ("[]", "{}")
        )
        if not is_open:
            parts, start = [*parts, part], match.end()
    return [*parts, text[start:]]
