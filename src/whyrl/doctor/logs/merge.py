"""Decide which files of a folder describe the same run, and merge them into one."""

import re
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from whyrl.doctor.logs.discovery import run_root
from whyrl.doctor.logs.keys import is_eval
from whyrl.doctor.logs.samples import SampleBuffer
from whyrl.doctor.logs.steps import reduce_by_step
from whyrl.runs import Run, Sample, Signal

IDENTIFYING_SIGNALS = ("reward", "grad_norm", "entropy", "response_length", "loss")
TRAINER_SIGNALS = frozenset({"loss", "lr", "grad_norm", "kl", "entropy"})
# This console log of prime-rl leaves filtered episodes out of its reward, so it may disagree with its own run.
ORCHESTRATOR = "orchestrator"


@dataclass(frozen=True)
class FileRun:
    """One run as read from one file. The run's name is still only its label within that file."""

    path: Path
    run: Run

    @property
    def has_content(self) -> bool:
        return bool(self.run.signals or self.run.samples or self.run.crash)


def merge_runs(file_runs: list[FileRun]) -> list[FileRun]:
    """Merge the files that describe the same run, and leave out those that hold nothing useful."""
    by_root = defaultdict(list)
    for entry in file_runs:
        if entry.has_content:
            by_root[run_root(entry.path)].append(entry)
    merged = [entry for entries in by_root.values() for entry in _merge_within_folder(entries)]
    return _merge_copies_across_folders(merged)


def _merge_copies_across_folders(entries: list[FileRun]) -> list[FileRun]:
    """Merge a console log into the run that it copies, whose output folder often lies a level or two below it."""
    roots = [run_root(entry.path) for entry in entries]
    kept = dict(enumerate(entries))
    for above, console in enumerate(entries):
        for below in kept:
            run = kept[below].run
            if roots[above] in roots[below].parents and _is_copy(console.run, run):
                kept[below] = replace(kept[below], run=_combine_copies(run, kept.pop(above).run))
                break
    return list(kept.values())


def _is_copy(a: Run, b: Run) -> bool:
    """Return whether two runs are the same. Every shared curve must agree, since two dead runs have equal rewards."""
    shared = [name for name in IDENTIFYING_SIGNALS if name in a.signals and name in b.signals]
    return bool(shared) and all(_curves_agree(a.signals[name], b.signals[name]) for name in shared)


def _combine_copies(a: Run, b: Run) -> Run:
    size_a, size_b = (sum(len(signal.steps) for signal in run.signals.values()) for run in (a, b))
    return _combine(a, b) if size_a >= size_b else _combine(b, a)


def _merge_within_folder(entries: list[FileRun]) -> list[FileRun]:
    """Merge the training logs, evaluation files and dumps of completions that share one run root."""
    dumps = [entry for entry in entries if is_dump(entry.run)]
    evals = [entry for entry in entries if not is_dump(entry.run) and _is_eval_file(entry)]
    logs = [entry for entry in entries if not is_dump(entry.run) and not _is_eval_file(entry)]
    if logs:
        logs += [replace(entry, run=_to_eval_run(entry.run)) for entry in evals]
    runs: list[FileRun] = []
    # Files with a reward go first, so that each other file has all the runs to choose from.
    for entry in sorted(
        logs or evals, key=lambda entry: ("reward" not in entry.run.signals, entry.path.stem == ORCHESTRATOR)
    ):
        for index, other in enumerate(runs):
            if run := _try_join(other, entry, is_only=len(runs) == 1):
                runs[index] = replace(other, run=run)
                break
        else:
            runs.append(entry)
    if not dumps:
        return runs
    dump = merge_dumps([entry for entry in dumps if not _is_eval_file(entry)] or dumps)
    if len(runs) != 1:
        return [*runs, dump]
    run = runs[0].run
    signals = run.signals if "reward" in run.signals else dump.run.signals | run.signals
    return [replace(runs[0], run=replace(run, signals=signals, samples=dump.run.samples))]


def is_dump(run: Run) -> bool:
    """Return whether the file is a list of completions, rather than a log that shows some."""
    return bool(run.samples) and not run.crash and not TRAINER_SIGNALS & run.signals.keys()


def _is_eval_file(entry: FileRun) -> bool:
    is_trainer_log = TRAINER_SIGNALS & entry.run.signals.keys() - {"loss", "entropy"} or entry.run.crash
    return is_eval(entry.path.stem) and not is_trainer_log and "train" not in entry.path.stem.lower()


def _to_eval_run(run: Run) -> Run:
    scores = run.family("eval") or ({"eval/heldout": run.signals["reward"]} if "reward" in run.signals else {})
    return replace(run, signals=scores, method="unknown")


def _try_join(first: FileRun, second: FileRun, *, is_only: bool) -> Run | None:
    """Join two files into one run if they are copies, a run and its resumption, or each a part of the signals."""
    a, b = first.run, second.run
    if a.name != b.name or (first.path == second.path):
        return None
    shared = next((name for name in IDENTIFYING_SIGNALS if name in a.signals and name in b.signals), None)
    if shared is None:
        is_named_alike = _name_pattern(first.path) == _name_pattern(second.path) and bool(a.name)
        fits = is_only or is_named_alike or first.path.stem == second.path.stem
        return _combine(a, b) if fits and not a.family("eval").keys() & b.signals.keys() else None
    if a.framework == b.framework == "prime-rl" and (first.path.stem, second.path.stem) == ("metrics", ORCHESTRATOR):
        return _combine(a, replace(b, notes=[]))
    x, y = a.signals[shared], b.signals[shared]
    if _is_copy(a, b):
        return _combine_copies(a, b)
    is_events = "tfevents" in first.path.name and first.path.parent == second.path.parent
    starts_later = y.steps[0] > x.steps[min(1, len(x.steps) - 1)]
    if _name_pattern(first.path) == _name_pattern(second.path) and (starts_later or (is_events and _is_retry(x, y))):
        return _concatenate_runs(a, b, [int(y.steps[0])] if y.steps[0] <= x.steps[-1] else [])
    return None


def _name_pattern(path: Path) -> str:
    """Return a file's name without the parts that change from one launch to the next."""
    return re.sub(r"\d+|(?<=tfevents).*|^run-\w+(?=\.wandb)|^wandb_export.*|resumed?|[_.-]", "", path.name)


def _is_retry(first: Signal, second: Signal) -> bool:
    """Return whether `second` restarts `first`. Two long curves from the start are two runs, even in one folder."""
    return len(first.steps) < len(second.steps) / 2 or second.steps[0] > first.steps[0]


def _curves_agree(a: Signal, b: Signal) -> bool:
    """Return whether two curves are the same, allowing for a console's rounding and for rows numbered from 1."""
    _, in_a, in_b = np.intersect1d(a.steps, b.steps, return_indices=True)
    size = min(len(a.steps), len(b.steps))
    for x, y in ((a.values[in_a], b.values[in_b]), (a.values[:size], b.values[:size])):
        if len(x) >= size / 2 and np.mean(np.isclose(x, y, rtol=1e-3, atol=6e-4, equal_nan=True)) > 0.95:
            return True
    return False


def _combine(main: Run, other: Run) -> Run:
    """Return `main` with the signals, settings and crash that only `other` has."""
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
        config=other.config | main.config,
        eval_items=other.eval_items | main.eval_items,
        samples=max(main.samples, other.samples, key=len),
        crash=main.crash or (crash and replace(crash, step=int(last) if signals else None)),
        unmapped=list(dict.fromkeys(main.unmapped + other.unmapped)),
        notes=list(dict.fromkeys(main.notes + other.notes)),
        unread=main.unread or ("" if "reward" in main.signals else other.unread),
    )


def _concatenate_runs(first: Run, second: Run, restarts: list[int]) -> Run:
    return replace(
        _combine(second, replace(first, crash=None)),
        signals=_concatenate_signals([first, second]),
        samples=_pool_samples([first, second]),
        unread=second.unread or first.unread,
        restarts=sorted({*first.restarts, *restarts, *second.restarts}),
    )


def _concatenate_signals(runs: list[Run]) -> dict[str, Signal]:
    pieces = defaultdict(list)
    for run in runs:
        for name, signal in run.signals.items():
            pieces[name].append(signal)
    signals = {}
    for name, parts in pieces.items():
        steps = np.concatenate([part.steps for part in parts])
        steps, values = reduce_by_step(steps, np.concatenate([part.values for part in parts]))
        signals[name] = replace(parts[-1], steps=steps, values=values)
    return signals


def _pool_samples(runs: list[Run]) -> list[Sample]:
    samples = SampleBuffer()
    for sample in sorted((sample for run in runs for sample in run.samples), key=lambda sample: sample.step or 0):
        samples.add(sample)
    return samples.kept()


def merge_dumps(dumps: list[FileRun]) -> FileRun:
    runs = [entry.run for entry in dumps]
    run = replace(runs[0], signals=_concatenate_signals(runs), samples=_pool_samples(runs), restarts=[])
    return FileRun(dumps[0].path if len(dumps) == 1 else run_root(dumps[0].path) / "rollouts", run)
