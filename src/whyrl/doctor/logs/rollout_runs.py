"""Make a run of rollouts alone, or join them to the run whose log they agree with."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from whyrl.doctor.logs.discovery import run_root
from whyrl.doctor.logs.merge import TRAINER_SIGNALS, FileRun, is_dump, merge_dumps
from whyrl.doctor.logs.rollout_curves import CHARACTERS, RolloutCurves, read_curves
from whyrl.doctor.logs.rollouts import RolloutFile
from whyrl.doctor.logs.saved_rollouts import read_samples
from whyrl.errors import InputError
from whyrl.formatting import counted
from whyrl.runs import Run, Signal

FEW_FILES = 4
STEPS_COMPARED = 8
MAX_ERRORS = 3  # standard errors by which a step's rollouts may miss its logged reward
ROUNDING = 1e-3  # of a logged reward
COPY_SECONDS = 60  # Copying a folder may shuffle the times of its files by this much.

ColumnReader = Callable[[Path], list[FileRun]]  # reads a file as a log, which is slow but finds every column


def is_step_files(files: list[RolloutFile]) -> bool:
    """Return whether each file holds one step. The number in the names of a few unknown files may be a rank's."""
    return all(file.step is not None and (file.trainer != "other" or len(files) > FEW_FILES) for file in files)


def has_root(entry: FileRun, root: Path) -> bool:
    return run_root(entry.path) == run_root(root / "rollouts")


def read_step_files(
    root: Path, files: list[RolloutFile], logs: list[FileRun], mapping: Mapping[str, str], read_columns: ColumnReader
) -> FileRun:
    """Return the run in files of one step each. Beside a log of the reward, only the last few are measured."""
    own = [entry.run for entry in logs if has_root(entry, root)]
    has_log = len(own) == 1 and "reward" in own[0].signals and not is_dump(own[0])
    measured = files[-FEW_FILES:] if has_log else files
    curves, run = read_curves(measured), Run("", "custom", {}, "rl")
    if (mapping or not has_log) and (first := _read_as_logs(files[:1], read_columns)):
        run = replace(first[0].run, signals={name: each.until(-1) for name, each in first[0].run.signals.items()})
        known = {name for name, signal in curves.signals().items() if not signal.unit}
        others = [name for name in run.signals.keys() - known if not name.startswith("reward/")]
        if (others and not has_log) or mapping.keys() & set(run.columns):
            run = merge_dumps(_read_as_logs(measured, read_columns) or first).run
    run = with_curves(run, curves, mapping, is_sum=files[0].trainer == "trl")
    notes = [f"Skipped {problem}" for problem in curves.problems[:5]]
    notes += [f"Skipped {counted(curves.other_rows, 'damaged line')} of rollouts."] if curves.other_rows else []
    signals = {name: signal for name, signal in run.signals.items() if len(signal.steps)}
    return FileRun(root / "rollouts", replace(run, signals=signals, samples=read_samples(files, notes), notes=notes))


def with_curves(run: Run, curves: RolloutCurves, mapping: Mapping[str, str], *, is_sum: bool) -> Run:
    """Return a table of completions with the reward of its episodes, and with what its groups show."""
    signals = curves.signals()
    mapped = {target.partition("/")[0] for key, target in mapping.items() if key in (*run.columns, run.step_key)}
    if mapped & {"reward", "step", "ignore"}:  # The reader of rollouts does not know what the user has said.
        return run
    if "reward" not in signals:
        return run
    components = [name for name in signals if name.startswith("reward/")]
    key = " + ".join(name.removeprefix("reward/") for name in components) if is_sum else ""
    signals["reward"] = replace(signals["reward"], key=key or run.signals.get("reward", signals["reward"]).key)
    signals |= {name: replace(signals[name], key=name.removeprefix("reward/")) for name in components}
    for name, signal in run.signals.items():
        is_replaced = name == "reward" or (components and name.startswith("reward/"))
        if len(signal.steps) and not is_replaced:
            signals[name] = signal
    used = {signal.key for signal in signals.values()}
    unmapped = [key for key in run.unmapped if key not in used]
    return replace(run, signals=signals, method="rl", unmapped=unmapped, step_key=run.step_key or "step")


def with_file_curves(entries: list[FileRun], files: list[RolloutFile], mapping: Mapping[str, str]) -> list[FileRun]:
    """Add the curves of one run's files of rollouts to the entries that were read from them as logs."""
    paths = {file.path for file in files}
    runs = [entry.run for entry in entries if entry.path in paths]
    has_others = any(run.name or run.family("eval") for run in runs)  # The rows are not all this run's training.
    if has_others or not any("reward" in run.signals or files[0].trainer == "trl" for run in runs):
        return entries
    curves = read_curves(files)
    steps = {int(step) for run in runs if "reward" in run.signals for step in run.signals["reward"].steps}
    if not (curves.has_only_episodes and steps <= curves.steps.keys()):
        return entries
    is_sum = files[0].trainer == "trl"
    return [
        replace(entry, run=with_curves(entry.run, curves, mapping, is_sum=is_sum)) if entry.path in paths else entry
        for entry in entries
    ]


def without_characters(run: Run) -> Run:
    """Drop lengths in characters from a run with a limit in tokens, with which they would be compared."""
    lengths = run.signals.get("response_length")
    if not (lengths and lengths.unit == CHARACTERS and "rollout.max_tokens" in run.settings):
        return run
    return replace(run, signals={name: signal for name, signal in run.signals.items() if signal is not lengths})


def contradicts(run: Run, files: list[RolloutFile]) -> bool:
    """Return whether the steps or the rewards of these rollouts show that they are not this run's."""
    steps = [file.step for file in files if file.step is not None] or list(read_curves(files).steps)
    first = min(int(signal.steps[0]) for signal in run.signals.values())
    if steps and (max(steps) < first or min(steps) > (run.last_step or 0) + 1):
        return True
    if "reward" not in run.signals:
        return False
    curves = _read_shared_steps(run.signals["reward"], files)
    # TRL's tables lack the weights of the components, so these may agree where their sum does not.
    components = [_agrees(signal, name, curves) for name, signal in run.family("reward").items()]
    return _agrees(run.signals["reward"], "reward", curves) is False and not (
        any(components) and False not in components
    )


def join_rollouts(run: Run, files: list[RolloutFile]) -> Run:
    """Return a log's run with the samples of its rollouts, and with the rewards that only they have."""
    notes = list(run.notes)
    run = replace(run, samples=read_samples(files, notes) or run.samples, notes=notes)
    if "reward" in run.signals:
        return extend_reward(run, files)
    signals = read_curves(files).signals()
    method = "rl" if "reward" in signals and run.method in ("unknown", "sft") else run.method
    return without_characters(replace(run, signals=signals | run.signals, method=method))


def extend_reward(run: Run, files: list[RolloutFile]) -> Run:
    """Add the steps that only the rollouts have so far. TRL writes its log of metrics only with a checkpoint."""
    if not (reward := run.signals.get("reward")) or any(file.step is None for file in files):
        return run
    last = int(reward.steps[-1])
    if not (later := _written_after(last, files)):
        return run
    shared = _read_shared_steps(reward, files)
    if not _agrees(reward, "reward", shared):
        return run
    curves = read_curves(later)
    if curves.steps and curves.steps[newest := max(curves.steps)].episodes < shared.episodes / len(shared.steps) / 2:
        del curves.steps[newest]  # It is still being written.
    added, signals = curves.signals(), dict(run.signals)
    if "reward" not in added:
        return run
    for name, signal in ({"reward": reward} | run.family("reward")).items():
        if name in added and signal.steps[-1] <= last and _agrees(signal, name, shared):
            steps, values = np.append(signal.steps, added[name].steps), np.append(signal.values, added[name].values)
            signals[name] = replace(signal, steps=steps, values=values)
    note = f"The log ends at step {last}. The reward of the later steps is the mean of their rollouts."
    return replace(run, signals=signals, notes=[*run.notes, note])


def is_only_rollouts(files: list[RolloutFile], read_columns: ColumnReader) -> bool:
    """Return whether the files are no log of metrics, which may also show completions."""
    if files[0].trainer != "other":
        return True
    has_metrics = any(
        (TRAINER_SIGNALS - {"entropy", "kl"}) & each.run.signals.keys() for each in read_columns(files[0].path)
    )
    return not has_metrics and read_curves(files[:FEW_FILES]).has_only_episodes


def _read_as_logs(files: list[RolloutFile], read_columns: ColumnReader) -> list[FileRun]:
    entries = []
    for file in files:
        with suppress(InputError, OSError):  # `read_curves` reports it.
            entries += read_columns(file.path)
    return entries


def _written_after(step: int, files: list[RolloutFile]) -> list[RolloutFile]:
    """Return the files of later steps, without those that an earlier launch left before the run was resumed."""
    start = next((index for index, file in enumerate(files) if (file.step or 0) > step), len(files))
    later, before = list[RolloutFile](), 0.0
    with suppress(OSError):
        for index in range(max(start - 1, 0), len(files)):
            if (modified := files[index].path.stat().st_mtime) < before - COPY_SECONDS:
                break
            later += [files[index]] * (index >= start)
            before = modified
    return later


def _read_shared_steps(reward: Signal, files: list[RolloutFile]) -> RolloutCurves:
    """Measure a few of the steps that the log also has: the last ones, and some that are spread before them."""
    shared = sorted({file.step for file in files if file.step is not None} & set(reward.steps.tolist()))
    stride = 2 ** (len(shared) // STEPS_COMPARED).bit_length()  # It seldom changes as a run grows.
    chosen = {None, *shared[::stride], *shared[-STEPS_COMPARED:]}
    return read_curves(file for file in files if file.step in chosen)


def _agrees(signal: Signal, name: str, curves: RolloutCurves) -> bool | None:
    """Return whether a logged curve is that of the rollouts, or None if they share no step.

    Rollouts may be only some of a step's episodes, and a logged value may be the mean of several steps, so the two
    may differ by sampling noise, though not always to the same side.
    """
    scores = []
    for step, value in zip(signal.steps.tolist(), signal.values.tolist(), strict=True):
        if (figures := curves.steps.get(step)) and name in figures.means and np.isfinite(value):
            scores.append((figures.means[name] - value) / (figures.error + ROUNDING * max(abs(value), 1)))
    if not scores:
        return None
    is_near = np.mean(np.abs(scores) <= MAX_ERRORS) >= 0.75
    return bool(is_near and abs(np.median(scores)) <= MAX_ERRORS / np.sqrt(min(len(scores), 2 * STEPS_COMPARED)))
