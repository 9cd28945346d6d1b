"""Give a run the completions that its trainer saved beside its log, or make a run of saved rollouts alone."""

import math
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

from whyrl.doctor.logs.merge import FileRun
from whyrl.doctor.logs.raw_log import RawLog
from whyrl.doctor.logs.rollouts import RolloutFile, find_rollout_files, find_rollouts_beside, read_rollouts
from whyrl.doctor.logs.samples import SampleBuffer, to_sample
from whyrl.doctor.logs.source import STDIN
from whyrl.errors import InputError
from whyrl.runs import Run, Sample

MAX_FILES, MAX_BYTES = 48, 2**28  # that are read for one run's samples
SAMPLES_PER_FILE = 256


def add_saved_samples(entries: list[FileRun]) -> list[FileRun]:
    """Give samples to each run that has none. The runs that share one log cannot be told apart, and get none."""
    counts = Counter(entry.path for entry in entries)
    return [
        replace(entry, run=_with_samples(entry.run, entry.path))
        if counts[entry.path] == 1 and entry.path != STDIN
        else entry
        for entry in entries
    ]


def _with_samples(run: Run, log: Path) -> Run:
    if run.samples or not run.signals or not (files := find_rollouts_beside(log)):
        return run
    samples = SampleBuffer()
    with suppress(OSError):  # A trainer may delete its rollouts while we look.
        for file in _spread(files):
            status = file.path.stat()
            if status.st_size > 4 * MAX_BYTES:
                note = f"Took no completions from {file.path.name}, which is over 1 GiB. `whyrl audit` reads it."
                return replace(run, notes=[*run.notes, note])
            for sample in _read_samples(file, status.st_size, status.st_mtime_ns):
                samples.add(sample)
    return replace(run, samples=samples.kept())


def parse_saved_rollouts(path: Path) -> list[RawLog]:
    """Return the rollouts at a path as a log with a row for each episode, or nothing if it has none."""
    log = RawLog(path / "rollouts" if path.is_dir() else path)
    for file in find_rollout_files(path):
        try:
            for _, record in read_rollouts(file):
                if record:
                    log.add_episode(record)
                else:
                    log.mark_lost()
        except InputError as error:
            log.notes.append(f"Skipped {error}")
    return [log] if log.samples.seen else []


def _spread(files: list[RolloutFile]) -> list[RolloutFile]:
    """Choose evenly spaced files and the last. The stride is a power of two, so a growing run keeps most of them."""
    count = max(min(MAX_FILES, MAX_BYTES // (files[len(files) // 2].path.stat().st_size + 1)), 2)
    stride = 2 ** max(math.ceil(math.log2(len(files) / count)), 0)
    return [*files[:-1:stride], files[-1]]


@lru_cache(maxsize=MAX_FILES + 16)
def _read_samples(file: RolloutFile, _size: int, _modified: int) -> list[Sample]:
    samples = SampleBuffer() if file.step is None else SampleBuffer(limit=SAMPLES_PER_FILE)
    with suppress(InputError):  # The latest file may be half written.
        for _, record in read_rollouts(file):
            if record:
                samples.add(to_sample(record))
    return samples.kept()
