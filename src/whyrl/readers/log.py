"""What every format is read into: rows of numbers under the log's own keys, before any is given a meaning."""

import math
import re
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from whyrl.errors import InputError
from whyrl.files.numbers import to_number
from whyrl.files.tables import find_column
from whyrl.readers.samples import Samples, completion_key
from whyrl.readers.words import step_rank, words
from whyrl.runs import Crash

MAX_KEYS = 5000
MAX_KEY_LENGTH = 200
MAX_DEPTH = 8
MAX_RUNS = 200

KIND_KEYS = ("type", "phase", "split", "mode", "event", "kind", "stage", "record_type", "event_type", "log_type")
RUN_KEYS = (
    *("run_name", "run", "run_id", "experiment", "experiment_name", "exp", "exp_name", "name", "label", "variant"),
    *("method", "algorithm", "algo", "condition", "arm", "config", "setting", "model", "model_name", "seed"),
)
SET_KEYS = ("dataset", "benchmark", "eval_set", "data_source")
NAME_KEYS = ("metric", "metric_name", "tag", "key", "variable", "series", "name")
VALUE_KEYS = ("value", "metric_value", "scalar")
WRAPPERS = frozenset({"data", "metrics", "logs", "log", "stats", "scalars", "values", "payload"})
CONFIG_KEYS = frozenset({"config", "args", "cfg", "hparams", "hyperparameters", "settings"})
SUMMARY_KINDS = frozenset({("summary",), ("final",), ("final", "summary"), ("train", "end"), ("run", "summary")})
ALMOST_A_NUMBER = re.compile(r"[^\w]{0,3}\d[\d.,' ]{0,30}\D{0,8}")
STEP_OF_TOTAL = re.compile(r"\s*(\d{1,12})\s*/\s*\d+\s*")


@dataclass(frozen=True)
class Column:
    rows: NDArray[np.int64]  # [points], increasing
    values: NDArray[np.float64]  # [points]

    def where(self, keep: NDArray[np.bool_]) -> "Column":
        return Column(self.rows[keep], self.values[keep])


@dataclass(frozen=True)
class Roles:
    """The keys of a row that say what the row is, rather than hold a measurement."""

    is_summary: bool
    kinds: tuple[str, ...]
    eval_flags: tuple[str, ...]
    runs: tuple[str, ...]
    eval_set: str | None
    long_form: tuple[str, str] | None


@dataclass
class Log:
    path: Path
    label: str = ""  # which run this is, where the file holds several
    framework: str = ""  # set where the format or a banner tells, and the keys may not
    config: dict[str, Any] = field(default_factory=dict)  # under dotted keys, as the framework spells them
    samples: Samples = field(default_factory=Samples)
    crash: Crash | None = None
    notes: list[str] = field(default_factory=list)
    size: int = 0
    sample_rows: int = 0
    text_cells: Counter[str] = field(default_factory=Counter)  # by key
    misspelt: dict[str, str] = field(default_factory=dict)  # by key, a text that was meant as a number
    # A run's name is stored as a number, so that it is a column like any other.
    codes: dict[str, dict[str, int]] = field(default_factory=lambda: defaultdict(dict))
    # Rows with the same keys share two flat arrays: 8 bytes a value, where a dict a row would take 100.
    _blocks: dict[tuple[str, ...], tuple["array[int]", "array[float]"]] = field(default_factory=dict)
    _plain: tuple[str, ...] = ()  # the keys of the latest row that held mere numbers
    _spellings: dict[str, str] = field(default_factory=dict)  # of a long table's names, by their lower case

    def add(self, record: Mapping[str, Any]) -> None:
        """One logged row: nested or flat, wide or long, with numbers as numbers or as text."""
        if self._add_like_the_last(record):
            return
        numbers: dict[str, float] = {}
        texts: dict[str, str] = {}
        self._flatten(record, "", numbers, texts, MAX_DEPTH)
        if math.isnan(numbers.get("train_runtime", 0)):  # pandas has padded the Trainer's history with NaN
            numbers = {key: value for key, value in numbers.items() if not math.isnan(value)}
        roles = _roles((*numbers, *texts))
        kinds = [words(texts[key][:MAX_KEY_LENGTH]) for key in roles.kinds if key in texts]
        if roles.is_summary or SUMMARY_KINDS.intersection(kinds):
            return
        is_flagged = any(numbers.pop(key) for key in roles.eval_flags if numbers.get(key) in (0, 1))
        is_eval = is_flagged or any("eval" in kind or kind == ("held", "out") for kind in kinds)
        if completion_key(tuple(record)) and not is_eval:
            seen = self.samples.seen
            self.samples.add_record(record, numbers)
            self.sample_rows += self.samples.seen > seen
            if self.samples.step is not None and self.samples.seen > seen:
                numbers.setdefault("step", self.samples.step)
        if roles.long_form:
            self._widen(*roles.long_form, numbers, texts)
        if is_eval:
            numbers = _as_eval(numbers, texts.get(roles.eval_set or "", "")[:MAX_KEY_LENGTH])
        for key in roles.runs:
            if name := texts.get(key) or (key in numbers and f"{key}={numbers.pop(key):g}"):
                numbers[key] = self.codes[key].setdefault(name, len(self.codes[key]))
        self._append(numbers)
        self.text_cells.update(texts.keys())
        for key, text in texts.items():
            if self.text_cells[key] == 1 and ALMOST_A_NUMBER.fullmatch(text) and len(self.misspelt) < MAX_KEYS:
                self.misspelt[key] = text
        is_plain = not (texts or roles.runs or roles.long_form) and list(record) == list(numbers)
        self._plain = tuple(numbers) if is_plain and not completion_key(tuple(record)) else self._plain

    def columns(self) -> dict[str, Column]:
        pieces: dict[str, list[Column]] = defaultdict(list)
        for keys, (rows, values) in self._blocks.items():
            numbers = np.frombuffer(rows, dtype=np.int64)
            table = np.frombuffer(values).reshape(len(rows), len(keys))
            for index, key in enumerate(keys):
                if len(key) <= MAX_KEY_LENGTH and (key in pieces or len(pieces) < MAX_KEYS):
                    pieces[key].append(Column(numbers, table[:, index]))
        return {key: _joined(columns) for key, columns in pieces.items()}

    def renumber(self, key: str, numbers: list[int]) -> None:
        """Replace each value of `key`, an index, with that entry of `numbers`."""
        for keys, (_, values) in self._blocks.items():
            if key in keys:
                column = np.frombuffer(values)[keys.index(key) :: len(keys)]
                column[:] = np.asarray(numbers)[column.astype(np.int64)]

    def _widen(self, name_key: str, value_key: str, numbers: dict[str, float], texts: dict[str, str]) -> None:
        """{"metric": "reward", "value": 1} becomes {"reward": 1}."""
        if name_key in texts and (value_key in numbers or value_key in texts):
            name = texts.pop(name_key)[: MAX_KEY_LENGTH + 1]
            name = self._spellings.setdefault(name.lower(), name)
            if value_key in numbers:
                numbers[name] = numbers.pop(value_key)
            else:
                texts[name] = texts.pop(value_key)

    def _add_like_the_last(self, record: Mapping[str, Any]) -> bool:
        """The quick way, for a row of mere numbers under keys that have been seen to need nothing more."""
        if not record or tuple(record) != self._plain:
            return False
        rows, values = self._blocks[self._plain]
        try:
            values.fromlist(list(map(float, record.values())))
        except (TypeError, ValueError, OverflowError):
            return False
        rows.append(self.size)
        self.size += 1
        return True

    def _append(self, numbers: Mapping[str, float]) -> None:
        if not numbers:
            return
        keys = tuple(numbers)
        rows, values = self._blocks.get(keys) or self._blocks.setdefault(keys, (array("q"), array("d")))
        rows.append(self.size)
        values.fromlist(list(numbers.values()))
        self.size += 1

    def _flatten(
        self, record: Mapping[str, Any], prefix: str, numbers: dict[str, float], texts: dict[str, str], room: int
    ) -> None:
        for key, value in record.items():
            name = prefix + key
            if len(name) > MAX_KEY_LENGTH:
                continue
            if type(value) is float:
                numbers[name] = value
            elif isinstance(value, dict):
                if key in CONFIG_KEYS:
                    self.config.update(dotted(value))
                elif room:
                    self._flatten(value, prefix if key in WRAPPERS else f"{name}/", numbers, texts, room - 1)
            elif (number := _number(name, value)) is not None:
                numbers[name] = number
            elif isinstance(value, str) and (text := value.strip()):
                texts[name] = text


def _joined(columns: list[Column]) -> Column:
    if len(columns) == 1:
        return columns[0]
    rows = np.concatenate([column.rows for column in columns])
    order = np.argsort(rows, kind="stable")
    return Column(rows[order], np.concatenate([column.values for column in columns])[order])


def _as_eval(numbers: Mapping[str, float], name: str = "") -> dict[str, float]:
    """An eval row's keys, set apart from the same keys in training rows."""
    prefix = f"eval/{name}/" if name else "eval/"
    keep = [step_rank(key) or key in RUN_KEYS or (not name and words(key)[:1] == ("eval",)) for key in numbers]
    return {key if kept else prefix + key: value for kept, (key, value) in zip(keep, numbers.items(), strict=True)}


def limit_runs(count: int, path: Path) -> None:
    if count > MAX_RUNS:
        raise InputError(f"{path}: holds more than the limit of {MAX_RUNS} runs. Export fewer at a time.")


def dotted(tree: Mapping[str, Any], prefix: str = "", room: int = MAX_DEPTH) -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        if not isinstance(value, dict):
            yield f"{prefix}{key}", value
        elif room and len(f"{prefix}{key}") <= MAX_KEY_LENGTH:
            yield from dotted(value, f"{prefix}{key}.", room - 1)


def _number(key: str, value: Any) -> float | None:
    if isinstance(value, list):  # a value for each sample of the step
        with suppress(TypeError, OverflowError, ZeroDivisionError):
            return sum(value) / len(value)
        return None
    if isinstance(value, str):
        if not 0 < len(value) < 40:
            return None
        if "/" in value and step_rank(key) and (match := STEP_OF_TOTAL.fullmatch(value)):
            return float(match[1])
    return to_number(value)


@lru_cache(maxsize=256)
def _roles(keys: tuple[str, ...]) -> Roles:
    def among(wanted: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(key for name in wanted for key in keys if key.lower().replace(" ", "_") == name)

    name, value = find_column(keys, NAME_KEYS), find_column(keys, VALUE_KEYS)
    return Roles(
        # The Hugging Face Trainer's closing row can repeat `reward`.
        is_summary=any(key.endswith("train_runtime") for key in keys),
        kinds=among(KIND_KEYS),
        eval_flags=among(("eval", "is_eval", "is_val", "is_validation")),
        runs=among(RUN_KEYS),
        eval_set=find_column(keys, SET_KEYS),
        long_form=(name, value) if name and value else None,
    )
