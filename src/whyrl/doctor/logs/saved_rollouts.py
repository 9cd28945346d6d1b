"""Give a run the completions that its trainer saved beside its log, or make a run of saved rollouts alone."""

import math
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from itertools import accumulate
from pathlib import Path

from whyrl.doctor.logs.merge import FileRun
from whyrl.doctor.logs.raw_log import RawLog
from whyrl.doctor.logs.rollout_records import Record
from whyrl.doctor.logs.rollouts import RolloutFile, find_rollout_files, find_rollouts_beside, read_rollouts
from whyrl.doctor.logs.samples import MAX_GROUP_SIZE, MAX_SAMPLES, SampleBuffer, to_sample
from whyrl.doctor.logs.source import STDIN
from whyrl.errors import InputError
from whyrl.runs import Run, Sample

MAX_FILES, MAX_BYTES = 128, 2**27  # that are read for one run's samples
MAX_FILE_BYTES = 2**30


def add_saved_samples(entries: list[FileRun]) -> list[FileRun]:
    """Give samples to each run that has none. The runs that share one log cannot be told apart, and get none."""
    counts = Counter(entry.path for entry in entries)
    return [
        replace(entry, run=with_saved_samples(entry.run, entry.path))
        if counts[entry.path] == 1 and entry.path != STDIN
        else entry
        for entry in entries
    ]


def with_saved_samples(run: Run, log: Path) -> Run:
    if run.samples or not run.signals or not (files := find_rollouts_beside(log)):
        return run
    notes = list(run.notes)
    return replace(run, samples=read_samples(files, notes), notes=notes)


def read_samples(files: list[RolloutFile], notes: list[str]) -> list[Sample]:
    """Return whole groups from steps spread over a run, at a bounded cost. A file that is too large gets a note."""
    samples = SampleBuffer()
    with suppress(OSError):  # A trainer may delete its rollouts while we look.
        chosen = _spread(files) if files else []
        for file in chosen:
            status = file.path.stat()
            if status.st_size > MAX_FILE_BYTES:
                notes.append(f"Took no completions from {file.path.name}, which is over 1 GiB. `whyrl audit` reads it.")
                break
            quota = 2 ** math.ceil(math.log2(MAX_SAMPLES / len(chosen)))  # It seldom changes as a run grows.
            for sample in _read_once(file, (quota, status.st_size, status.st_mtime_ns)):
                samples.add(sample)
    return samples.kept()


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


def _read_once(file: RolloutFile, version: tuple[int, int, int]) -> list[Sample]:
    """Remember only the latest version of a file, which is its quota, size and modification time."""
    versions = _versions_of(file)
    if (samples := versions.get(version)) is None:
        versions.clear()
        samples = versions[version] = _read_file(file, version[0])
    return samples


@lru_cache(maxsize=2 * MAX_FILES)
def _versions_of(file: RolloutFile) -> dict[tuple[int, int, int], list[Sample]]:
    return {}


def _read_file(file: RolloutFile, quota: int) -> list[Sample]:
    """Return about `quota` samples. Of one step, these are the first groups, whose rows may be shuffled."""
    spread, groups = SampleBuffer(max(quota, 2 * MAX_GROUP_SIZE)), dict[str, list[Record]]()
    with suppress(InputError):  # The latest file may be half written.
        for _, record in read_rollouts(file):
            if record and file.step is None:
                spread.add(to_sample(record))
            elif record and (len(groups) < quota or str(record.get("group")) in groups):
                groups.setdefault(str(record.get("group")), []).append(record)
    starts = accumulate(map(len, groups.values()), initial=0)
    first = [group[:MAX_SAMPLES] for group, start in zip(groups.values(), starts, strict=False) if start < quota]
    return spread.kept() or [to_sample(record) for group in first for record in group]
