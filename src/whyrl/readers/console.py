"""Console output. Each way of printing metrics is read into a log of its own, and the most telling one is kept."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from whyrl.readers import grids, pairs
from whyrl.readers.crashes import Errors
from whyrl.readers.keys import Keys, choose, framework_of
from whyrl.readers.log import Log
from whyrl.readers.printed_samples import PrintedSamples
from whyrl.readers.progress import BAR, Progress
from whyrl.readers.settings import printed_config
from whyrl.readers.source import Source
from whyrl.readers.words import counts_updates, step_rank, words

ESCAPES = re.compile(r"\x1b\[[0-9;?]{0,40}[A-Za-z]")
# What Docker, Ray, torchrun and srun put before a line.
PREFIX = re.compile(
    r"(?:\d{4}-\d\d-\d\dT[\d:.]{8,20}Z ?|\(\w{1,60} pid=\d+[^)]{0,60}\) ?|\[(?:rank|default)\d+\]: ?){1,4}"
)
SIGNAL_WORD = re.compile(r"rew|loss|acc|score|entropy|kl|return|success|correct|grad|len|pass@|\br ?[=:]")
STEP_WORD = re.compile(r"step|iter|ep|update|batch|round|rollout|/ ?\d+\]")
EVAL_WORD = re.compile(r"(?<![a-z_/])(?:eval|evaluation|val|validation|test|held-?out)(?![a-z_/])")
COUNTED_DICT = re.compile(r"(step|rollout|perf|eval|iter|iteration)[ :=]{1,2}(\d{1,12})\b[^{]{0,20}$", re.IGNORECASE)
AREAL_STEP = re.compile(r"Train step (\d{1,12})/(\d{1,12}) done")
FINISHED = re.compile(r"'train_runtime'|Final validation metrics|Training (?:complete|finished)", re.IGNORECASE)
BANNERS = {
    "unsloth": "Unsloth",
    "verl": "verl/trainer",
    "areal": "areal",
    "slime": "slime/",
    "openrlhf": "openrlhf",
    "trl": "trl/trainer",
}
MAX_PREAMBLE = 5000
MAX_LINE = 200_000
MAX_FREE_LINE = 2000

# On a tie the earlier wins. "lines" each give their step; "blocks" follow a heading that does.
DIALECTS = ("verl", "dicts", "boxes", "grid", "lines", "blocks", "bar")


def read(source: Source) -> list[Log]:
    if b"<tr" in source.data and b"</table>" in source.data:
        source = Source(source.path, grids.html_as_lines(source.text()).encode())
    screen = Screen(source)
    for line in _clean_lines(source):
        screen.see(line)
    return [screen.log()]


def _clean_lines(source: Source) -> Iterator[str]:
    for line in source.lines():
        is_torn = not line.endswith("\n")
        line = line[:MAX_LINE].rstrip()
        if "\x1b" in line:
            line = ESCAPES.sub("", line)
        if prefix := PREFIX.match(line):
            line = line[prefix.end() :]
        if is_torn and pairs.VERL_ROW.search(line):
            line = line.rpartition(" - ")[0]  # the last number may have lost digits
        yield line


class Screen:
    """Everything learnt from the lines so far."""

    def __init__(self, source: Source) -> None:
        self.path = source.path
        self.logs = {dialect: Log(source.path) for dialect in DIALECTS}
        self.errors, self.progress, self.grid, self.samples = Errors(), Progress(), grids.Grid(), PrintedSamples()
        self.preamble: list[str] = []
        self.stepless = Log(source.path)  # printed dicts, numbered by row until the bars have all been seen
        self.box: dict[str, float] = {}
        self.heading: dict[str, float] = {}
        self.step: int | None = None  # the latest that training is known to have reached
        self.is_framework = False

    def see(self, line: str) -> None:
        if self.samples.see(line, self.step):
            return
        if "%|" in line:
            line = self._bars(line)
        if not line or self._framework_row(line):
            return
        self.errors.see(line)
        if len(line) < MAX_FREE_LINE and FINISHED.search(line):
            self.errors.is_finished = True
        if not self.is_framework and len(line) < MAX_FREE_LINE and self._home_made_row(line):
            return
        if len(self.preamble) < MAX_PREAMBLE and not self.is_framework:
            self.preamble.append(line)

    def log(self) -> Log:
        self._close_box()
        steps = self.progress.steps()
        numbered = self._numbered(steps)
        log = max([*list(self.logs.values())[:1], numbered, *list(self.logs.values())[1:]], key=_worth)
        if log is numbered and steps is None and log.size:
            log.notes.append("The rows give no step and there is no progress bar, so they are numbered from 1.")
        crash, notes = self.errors.outcome()
        text = "\n".join(self.preamble)
        framework = next((name for name, banner in BANNERS.items() if banner in text), "")
        log.notes += notes
        return replace(
            log, crash=crash, framework=framework, config=printed_config(self.preamble), samples=self.samples.finish()
        )

    def _bars(self, line: str) -> str:
        """Note each bar, and return what was printed after the last."""
        end = 0
        for bar in BAR.finditer(line):
            label, position, total = line[end : bar.start()].strip(" 0123456789"), int(bar[1]), int(bar[2])
            end = bar.end()
            if (
                self.progress.see(label, position, total)
                and total == max(self.progress.positions)
                and not self.logs["verl"].size
            ):
                if self.step is not None or position < total:
                    self._moved(position)
                    self.errors.is_finished = position == total and not label
            if "=" in bar[0] and (row := pairs.free_row(bar[0].partition(", ")[2])):
                self.logs["bar"].add({"epoch": _first_number(label)} | row | {"step": position})
        return line[end:].strip() if end else line

    def _framework_row(self, line: str) -> bool:
        if "step:" in line and (row := pairs.verl_row(line)) and any("/" in key for key in row):
            self.is_framework = True
            self._add("verl", row)
        elif "Initial validation metrics: {" in line:
            self.logs["verl"].add({"step": 0} | pairs.dict_row(line[line.index("{") :]))
        elif "Train step" in line and (match := AREAL_STEP.search(line)):
            self._close_box()
            self.heading, self.is_framework = {"step": float(match[1])}, True
            self._moved(int(match[1]))
            self.errors.is_finished = match[1] == match[2]
        elif line.lstrip()[:1] in "│|" and not self.grid.names and (boxed := grids.boxed_pairs(line)):
            if not self.box.keys().isdisjoint(boxed):
                self._close_box()
            self.box = (self.box or dict(self.heading)) | boxed
        else:
            return "{" in line and self._dicts(line)
        return True

    def _dicts(self, line: str) -> bool:
        before, brace, rest = line.partition("{")
        if not rest.startswith(("'", '"')) or "validation metrics" in before:
            return False
        row = pairs.dict_row(brace + rest)
        if len(row) < 2 and not COUNTED_DICT.search(before[-60:]) or not _is_metrics(tuple(row)):
            return False
        if "train_runtime" in row:
            self.errors.is_finished = True
            return True
        if EVAL_WORD.search(before.lower()):
            row = {"phase": "eval"} | row
        if counted := COUNTED_DICT.search(before[-60:]):
            row = {"step": float(counted[2])} | row
        self.is_framework = (
            self.is_framework or "learning_rate" in row and "epoch" in row or "rollout/raw_reward" in row
        )
        if any(map(counts_updates, row)):
            self._add("dicts", row)
            return True
        is_training = not any(key.startswith("eval") for key in row) and row.get("phase") != "eval"
        if is_training:
            self.progress.mark_row()
            # With a bar in the log, rows may be flushed after the traceback, and prove nothing.
            if not self.progress.positions:
                self._moved(len(self.progress.at_rows))
        self.stepless.add(row | {"step": len(self.progress.at_rows)})
        return True

    def _home_made_row(self, line: str) -> bool:
        if row := self.grid.row(line):
            self._add("grid", row)
            return True
        lower = line.lower()
        has_signal = SIGNAL_WORD.search(lower)
        if not (has_signal or STEP_WORD.search(lower)) or not (row := pairs.free_row(line)):
            return False
        counters = {key: value for key, value in row.items() if step_rank(key)}
        measured = next((key for key in row if key not in counters and SIGNAL_WORD.search(key.lower())), None)
        if counters and (measured or len(row) <= len(counters) + 1):
            self.heading = counters
        if not measured:
            return False
        if EVAL_WORD.search(lower.partition(measured.lower())[0]):
            for dialect in ("lines", "blocks"):
                self.logs[dialect].add({"phase": "eval"} | self.heading | row)
        elif counters:
            self._add("lines", row)
            self.logs["blocks"].add(row)
        elif self.heading:
            self._add("blocks", self.heading | row)
        elif len(row) > 1:
            self.logs["blocks"].add(row)
        return bool(counters)

    def _add(self, dialect: str, row: dict[str, Any]) -> None:
        self.logs[dialect].add(row)
        counter = (
            "step" if "step" in row else min(filter(step_rank, row), key=lambda key: step_rank(key) or (), default="")
        )
        step = _first_number(str(row.get(counter)))
        # slime's `train/` rows count updates, not steps.
        if step is not None and "train/step" not in row and (step != self.step or dialect != "blocks"):
            self._moved(step)

    def _moved(self, step: int) -> None:
        self.errors.moved(restarted=self.step is None or step <= self.step)
        self.step = step

    def _close_box(self) -> None:
        self.logs["boxes"].add(self.box)
        self.box = {}

    def _numbered(self, steps: list[int] | None) -> Log:
        if steps:
            self.stepless.renumber("step", [0, *steps])
        return self.stepless


def _is_metrics(keys: tuple[str, ...]) -> bool:
    """Whether a printed dict holds measurements rather than settings."""
    return any(
        {"loss", "reward", "accuracy", "score", "rollout", "perf", "eval", "entropy"} & set(words(key)) for key in keys
    )


def _first_number(text: str) -> int | None:
    return int(match[0]) if (match := re.search(r"[0-9]{1,15}", text)) else None


def _worth(log: Log) -> tuple[bool, bool, int]:
    """A known framework's rows beat any others, then rows with a reward do, then more signals do."""
    columns = log.columns()
    framework = framework_of(Keys(columns))
    chosen = choose(columns, framework, {})
    lengths = {signal: len(columns[choice.key].rows) for signal, choice in chosen.items()}
    return (
        framework != "custom" and bool(chosen),
        lengths.get("reward", 0) > 1,
        sum(count > 1 for count in lengths.values()),
    )
