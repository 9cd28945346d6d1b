"""Decide which files of a folder tell of the same run, and make one run of them."""

import re
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np

from whyrl.doctor.logs.folder import FileRun, run_root
from whyrl.doctor.logs.key_heuristics import is_eval
from whyrl.doctor.logs.samples import Samples
from whyrl.doctor.logs.steps import by_step
from whyrl.runs import Run, Sample, Signal

TELLING_SIGNALS = ("reward", "grad_norm", "entropy", "response_length", "loss")
TRAINER_SIGNALS = frozenset({"loss", "lr", "grad_norm", "kl", "entropy"})


def merged(found: list[FileRun]) -> list[FileRun]:
    by_home = defaultdict(list)
    for entry in found:
        if entry.run.signals or entry.run.samples or entry.run.crash:
            by_home[run_root(entry.path)].append(entry)
    return _without_copies([entry for entries in by_home.values() for entry in _merged_at_home(entries)])


def _without_copies(entries: list[FileRun]) -> list[FileRun]:
    """A console log often lies a folder or two above the output folder that it describes."""
    homes = [run_root(entry.path) for entry in entries]
    kept = dict(enumerate(entries))
    for above, console in enumerate(entries):
        for below in kept:
            run = kept[below].run
            if homes[above] in homes[below].parents and _is_copy(console.run, run):
                kept[below] = replace(kept[below], run=_fuller_first(run, kept.pop(above).run))
                break
    return list(kept.values())


def _is_copy(a: Run, b: Run) -> bool:
    """Every curve must agree: two dead runs have the same reward."""
    shared = [name for name in TELLING_SIGNALS if name in a.signals and name in b.signals]
    return bool(shared) and all(_agree(a.signals[name], b.signals[name]) for name in shared)


def _fuller_first(a: Run, b: Run) -> Run:
    size_a, size_b = (sum(len(signal.steps) for signal in run.signals.values()) for run in (a, b))
    return _combined(a, b) if size_a >= size_b else _combined(b, a)


def _merged_at_home(entries: list[FileRun]) -> list[FileRun]:
    dumps = [entry for entry in entries if _is_dump(entry.run)]
    evals = [entry for entry in entries if not _is_dump(entry.run) and _is_eval_file(entry)]
    logs = [entry for entry in entries if not _is_dump(entry.run) and not _is_eval_file(entry)]
    if logs:
        logs += [replace(entry, run=_as_eval(entry.run)) for entry in evals]
    runs: list[FileRun] = []
    # Those with a reward first: each of the others then has the runs to choose from.
    for entry in sorted(logs or evals, key=lambda entry: "reward" not in entry.run.signals):
        for index, other in enumerate(runs):
            if run := _joined(other, entry, is_only=len(runs) == 1):
                runs[index] = replace(other, run=run)
                break
        else:
            runs.append(entry)
    if not dumps:
        return runs
    dump = _all_dumps([entry for entry in dumps if not _is_eval_file(entry)] or dumps)
    if len(runs) != 1:
        return [*runs, dump]
    run = runs[0].run
    signals = run.signals if "reward" in run.signals else dump.run.signals | run.signals
    return [replace(runs[0], run=replace(run, signals=signals, samples=dump.run.samples))]


def _is_dump(run: Run) -> bool:
    """Whether the file is a list of completions, rather than a log that shows some."""
    return bool(run.samples) and not run.crash and not TRAINER_SIGNALS & run.signals.keys()


def _is_eval_file(entry: FileRun) -> bool:
    is_trainer_log = TRAINER_SIGNALS & entry.run.signals.keys() - {"loss", "entropy"} or entry.run.crash
    return is_eval(entry.path.stem) and not is_trainer_log and "train" not in entry.path.stem.lower()


def _as_eval(run: Run) -> Run:
    scores = run.family("eval") or ({"eval/heldout": run.signals["reward"]} if "reward" in run.signals else {})
    return replace(run, signals=scores, method="unknown")


def _joined(first: FileRun, second: FileRun, *, is_only: bool) -> Run | None:
    """One run from two files, if they are copies, a run and its resumption, or each a part of the signals."""
    a, b = first.run, second.run
    if a.name != b.name or (first.path == second.path):
        return None
    shared = next((name for name in TELLING_SIGNALS if name in a.signals and name in b.signals), None)
    if shared is None:
        is_named_alike = _kind(first.path) == _kind(second.path) and bool(a.name)
        fits = is_only or is_named_alike or first.path.stem == second.path.stem
        return _combined(a, b) if fits and not a.family("eval").keys() & b.signals.keys() else None
    x, y = a.signals[shared], b.signals[shared]
    if _is_copy(a, b):
        return _fuller_first(a, b)
    is_events = "tfevents" in first.path.name and first.path.parent == second.path.parent
    if _kind(first.path) == _kind(second.path) and (
        y.steps[0] > x.steps[min(1, len(x.steps) - 1)] or (is_events and _is_retry(x, y))
    ):
        return _continued(a, b, [int(y.steps[0])] if y.steps[0] <= x.steps[-1] else [])
    return None


def _kind(path: Path) -> str:
    """A file's name, less what changes from one launch to the next."""
    return re.sub(r"\d+|(?<=tfevents).*|^run-\w+(?=\.wandb)|^wandb_export.*|resumed?|[_.-]", "", path.name)


def _is_retry(first: Signal, second: Signal) -> bool:
    """TensorBoard takes a folder for one run. Two long curves from the start are two runs all the same."""
    return len(first.steps) < len(second.steps) / 2 or second.steps[0] > first.steps[0]


def _agree(a: Signal, b: Signal) -> bool:
    """Whether two curves are one, allowing for a console's rounding and for rows that were numbered from 1."""
    _, in_a, in_b = np.intersect1d(a.steps, b.steps, return_indices=True)
    size = min(len(a.steps), len(b.steps))
    for x, y in ((a.values[in_a], b.values[in_b]), (a.values[:size], b.values[:size])):
        if len(x) >= size / 2 and np.mean(np.isclose(x, y, rtol=1e-3, atol=6e-4, equal_nan=True)) > 0.95:
            return True
    return False


def _combined(main: Run, other: Run) -> Run:
    signals = main.signals | {name: signal for name, signal in other.signals.items() if name not in main.signals}
    last = max((signal.steps[-1] for signal in main.signals.values()), default=0)
    # Another file's crash stands only if this one did not go on past it.
    crash = other.crash if other.crash and (other.crash.step is None or other.crash.step >= last - 1) else None
    return replace(
        main,
        framework=other.framework if main.framework == "custom" or other.framework == "unsloth" else main.framework,
        signals=signals,
        method=other.method if main.method == "unknown" or other.method == "rl" else main.method,
        settings=other.settings | main.settings,
        eval_items=other.eval_items | main.eval_items,
        samples=max(main.samples, other.samples, key=len),
        crash=main.crash or (crash and replace(crash, step=int(last) if signals else None)),
        unmapped=list(dict.fromkeys(main.unmapped + other.unmapped)),
        notes=list(dict.fromkeys(main.notes + other.notes)),
        unread=main.unread or ("" if "reward" in main.signals else other.unread),
    )


def _continued(first: Run, second: Run, restarts: list[int]) -> Run:
    return replace(
        _combined(second, replace(first, crash=None)),
        signals=_chained([first, second]),
        samples=_thinned([first, second]),
        unread=second.unread or first.unread,
        restarts=sorted({*first.restarts, *restarts, *second.restarts}),
    )


def _chained(runs: list[Run]) -> dict[str, Signal]:
    pieces = defaultdict(list)
    for run in runs:
        for name, signal in run.signals.items():
            pieces[name].append(signal)
    signals = {}
    for name, parts in pieces.items():
        steps, values = by_step(
            np.concatenate([part.steps for part in parts]), np.concatenate([part.values for part in parts])
        )
        signals[name] = replace(parts[-1], steps=steps, values=values)
    return signals


def _thinned(runs: list[Run]) -> list[Sample]:
    samples = Samples()
    for sample in sorted((sample for run in runs for sample in run.samples), key=lambda sample: sample.step or 0):
        samples.add(sample)
    return samples.kept()


def _all_dumps(dumps: list[FileRun]) -> FileRun:
    runs = [entry.run for entry in dumps]
    run = replace(runs[0], signals=_chained(runs), samples=_thinned(runs), restarts=[])
    return FileRun(dumps[0].path if len(dumps) == 1 else run_root(dumps[0].path) / "rollouts", run)
