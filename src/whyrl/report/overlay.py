"""Several runs side by side: how their settings differ, and where each stood at the same step."""

from dataclasses import dataclass

from whyrl.report import words
from whyrl.report.curves import level
from whyrl.runs import Run, Signal

NOT_LOGGED = "not logged"


@dataclass(frozen=True)
class Matched:
    signal: str
    first: int  # the steps over which each level is taken
    last: int
    levels: list[float | None]  # a run


def differences(runs: list[Run]) -> dict[str, list[str]]:
    """Each setting that not all runs share, with every run's value. A log with no settings at all makes none differ."""
    keys = sorted({key for run in runs for key in run.settings})
    known = [run.settings for run in runs if run.settings]
    return {
        key: [str(run.settings.get(key, NOT_LOGGED)) for run in runs]
        for key in keys
        if any(settings.get(key) != known[0].get(key) for settings in known)
    }


def at_matched_steps(runs: list[Run]) -> list[Matched]:
    """Each shared signal's level over the last twentieth of the steps that every run with it has reached."""
    rows = []
    for name in words.signals_to_show(runs, []):
        signals = [run.signals.get(name) for run in runs]
        logged = [signal.steps for signal in signals if signal]
        start, last = int(max(steps[0] for steps in logged)), int(min(steps[-1] for steps in logged))
        if len(logged) < 2 or start > last:
            continue
        first = last - (last - start) // 20
        rows.append(Matched(name, first, last, [_level_between(name, each, first, last) for each in signals]))
    return rows


def _level_between(name: str, signal: Signal | None, first: int, last: int) -> float | None:
    if signal is None:
        return None
    window = signal.values[(signal.steps >= first) & (signal.steps <= last)]
    return level(name, window) if len(window) else None
