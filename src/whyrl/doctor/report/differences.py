"""Several runs are compared here, by their settings and by their signals at the steps that they share."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from whyrl.doctor.logs.settings import SETTING_NAMES
from whyrl.doctor.report import summary
from whyrl.doctor.report.curves import typical_value
from whyrl.runs import Run, Signal

NOT_LOGGED = "not logged"
# These settings name a run or its files, so they differ between any two runs.
BOOKKEEPING = re.compile(
    r"(?:out(?:put)?|log(?:ging)?|save|local|ckpt|checkpoint|hydra\.run)[_.](?:dir|path)$|(?:run|exp(?:eriment)?)_(?:name|id)$|"
    r"hub_model_id$|wandb"
)


@dataclass(frozen=True)
class SettingDifferences:
    """Each table maps a setting to its value in every run."""

    differing: dict[str, list[str]]  # Two runs log different values.
    partly_logged: dict[str, list[str]]  # Some runs log one value, and the others log none.


def compare_settings(runs: list[Run]) -> SettingDifferences:
    """Compare every setting, under the log's own name. Runs of different trainers are also compared by recipe key."""
    own = _compare([run.config for run in runs])
    known = _compare([run.settings for run in runs])
    # A column that never changed in one run is a metric, and no setting, if it changed in another.
    changing = {key for run in runs for key in run.columns if key not in run.config}
    logged_by_all = [name for name, values in own.items() if NOT_LOGGED not in values]
    rows = {key: values for key, values in known.items() if not _is_among(key, logged_by_all)}
    rows |= {key: values for key, values in own.items() if key not in changing}
    ordered = sorted(rows.items(), key=lambda row: (bool(BOOKKEEPING.search(row[0])), row[0]))
    differing = {key: values for key, values in ordered if len(set(values) - {NOT_LOGGED}) > 1}
    return SettingDifferences(differing, {key: values for key, values in ordered if key not in differing})


def _compare(settings: Sequence[Mapping[str, Any]]) -> dict[str, list[str]]:
    """Return every run's value of each setting that differs. A log with no settings at all makes none differ."""
    rows = {key: [_format(each.get(key, NOT_LOGGED)) for each in settings] for logged in settings for key in logged}
    return {
        key: row
        for key, row in rows.items()
        if len({value for value, each in zip(row, settings, strict=True) if each}) > 1
    }


def _format(value: Any) -> str:
    """Format a value, so that 8 equals 8.0."""
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value)


def _is_among(recipe_key: str, names: list[str]) -> bool:
    """Return whether one of a trainer's own `names` stands for the recipe key."""
    return any(f".{name}".endswith(f".{alias}") for name in names for alias in SETTING_NAMES.get(recipe_key, ()))


@dataclass(frozen=True)
class MatchedValues:
    """One signal's value in each run, over the same steps."""

    signal: str
    first: int  # the first and last step that each value covers
    last: int
    levels: list[float | None]  # one per run


def compare_at_matched_steps(runs: list[Run]) -> list[MatchedValues]:
    """Return each shared signal's value over the last twentieth of the steps that all its runs have reached."""
    rows = []
    for name in summary.signals_to_show(runs, []):
        signals = [run.signals.get(name) for run in runs]
        logged = [signal.steps for signal in signals if signal]
        start, last = int(max(steps[0] for steps in logged)), int(min(steps[-1] for steps in logged))
        if len(logged) < 2 or start > last:
            continue
        first = last - (last - start) // 20
        rows.append(MatchedValues(name, first, last, [_level_between(name, each, first, last) for each in signals]))
    return rows


def _level_between(name: str, signal: Signal | None, first: int, last: int) -> float | None:
    if signal is None:
        return None
    window = signal.values[(signal.steps >= first) & (signal.steps <= last)]
    return typical_value(name, window) if len(window) else None
