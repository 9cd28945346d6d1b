"""The score files of the two arms of a comparison are found here, and grouped into eval sets and seeds."""

import glob
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from whyrl.errors import InputError
from whyrl.runs.folder import RunFolder
from whyrl.runs.measurement import Measurement
from whyrl.runs.records import confounds, read_preflight, read_result
from whyrl.runs.scores import ScoreSelection, read_scores

Arm = dict[str, list[Measurement]]  # set name -> one measurement per seed
FilesAre = Literal["auto", "seeds", "sets"]

SCORE_FILE = re.compile(r"\.(jsonl|ndjson|json|csv|tsv|parquet)(\.gz)?$", re.IGNORECASE)
LM_EVAL_FILE = re.compile(r"samples_(.+)_\d{4}-\d\d-\d\dT[\d.-]+")
LM_EVAL_SUMMARY = re.compile(r"results_\d{4}-\d\d-\d\dT")
SEED_IN_NAME = re.compile(r"[-_.]?(seed|(?<![a-z])(run|rep|trial|s))[-_= ]?\d+|^\d+$", re.IGNORECASE)
CHECKPOINT = re.compile(r"(?<![a-z])(step|checkpoint|ckpt)[-_]?\d+", re.IGNORECASE)


def find_files(arm: str, stage: str = "after") -> list[Path]:
    """Return the score files of an arm, which is a file, a folder, a pattern, or several joined by commas.

    A run folder stands for the scores of its `stage`.
    """
    try:
        paths = [Path(arm)] if arm and Path(arm).exists() else [p for part in arm.split(",") for p in _glob(part)]
        files = [file for path in paths for file in _files_in(path, stage)]
    except OSError as error:
        raise InputError(f"{arm[:200]}: {error.strerror}. Check the path.") from None
    return list({file.resolve(): file for file in files}.values())


def read_arms(
    a: list[Path], b: list[Path], selection: ScoreSelection, files_are: FilesAre, notes: list[str]
) -> tuple[Arm, Arm]:
    """Read both arms. Files of one name are seeds of one set, as are files whose names the other arm lacks."""
    arm_a, arm_b = _read_arm(a, selection, files_are, notes), _read_arm(b, selection, files_are, notes)
    if files_are == "auto" and not all(map(_is_named_after_set, [*a, *b])):
        files_are = _guess_seeds_or_sets(arm_a, arm_b)
    if files_are == "seeds" or len(arm_a) == len(arm_b) == 1:
        name = next(iter(arm_a)) if len(arm_a) == 1 and list(arm_a) == list(arm_b) else "scores"
        arm_a, arm_b = ({name: [seed for seeds in arm.values() for seed in seeds]} for arm in (arm_a, arm_b))
    return arm_a, arm_b


def checkpoints_beside(files: list[Path]) -> int:
    """Return the number of evaluated checkpoints from which the one with these scores could have been picked."""
    folder = files[0].resolve().parent
    if folder.name == "after" and (run := _run_of(files[0])) and (result := read_result(run)):
        return result.candidates
    if folder.parent.name != "evals" or not CHECKPOINT.fullmatch(folder.name):
        return 1
    return sum(bool(CHECKPOINT.fullmatch(other.name)) for other in folder.parent.iterdir())


def _glob(pattern: str) -> list[Path]:
    pattern = pattern.strip()
    found = sorted(glob.glob(str(Path(pattern).expanduser()), recursive=True)) if pattern else []  # noqa: PTH207
    if not found:
        raise InputError(f"{pattern or 'An empty path'}: no such file or folder. Check the path.")
    return [Path(name) for name in found]


def _files_in(path: Path, stage: str) -> list[Path]:
    if _is_run(path):
        if (run := RunFolder(path)).manifest.is_file() and run.recipe.is_file():
            run.read_manifest()  # this refuses a newer format
        if files := _score_files(path / "evals" / stage):
            return files
        raise InputError(f"{path}: nothing in evals/{stage}. The run has no `task.eval`, or has not finished.")
    if stage != "after":
        raise InputError(f"{path}: not a run folder. Give one, or two arms: whyrl compare A B.")
    if not path.is_dir():
        return [path]
    # The subfolders may be runs, seeds, or lm-evaluation-harness's folder for the model.
    folders = [child for child in sorted(path.iterdir()) if child.is_dir()]
    files = _score_files(path) or [
        file for child in folders for file in (_files_in(child, stage) if _is_run(child) else _score_files(child))
    ]
    if not files or {"before", "after"} <= {file.parent.name for file in files}:
        raise InputError(f"{path}: not a folder of one arm's scores. Give a run folder, or JSONL or CSV files.")
    return files


def _is_run(folder: Path) -> bool:
    return (folder / "evals").is_dir() or (folder / "recipe.toml").is_file()


def _score_files(folder: Path) -> list[Path]:
    files = [path for path in sorted(folder.glob("[!.]*")) if path.is_file() and SCORE_FILE.search(path.name)]
    return [path for path in files if not LM_EVAL_SUMMARY.match(path.name)]


def _read_arm(files: list[Path], selection: ScoreSelection, files_are: FilesAre, notes: list[str]) -> Arm:
    _refuse_checkpoints_as_seeds(files, files_are)
    arm: Arm = {}
    for path in files:
        name = SCORE_FILE.sub("", path.name)
        if task := LM_EVAL_FILE.fullmatch(name):
            name = task[1]
        elif files_are != "sets" and not _is_named_after_set(path):
            name = SEED_IN_NAME.sub("", name).strip("-_.") or "scores"
        measurements = read_scores(path, selection, notes)
        if (run := _run_of(path)) and path.resolve().parent.name != "before":
            notes.extend(_run_notes(run, path))
            for measurement in measurements:
                measurement.confounds = confounds(run, path.stem)
        arm.setdefault(name, []).extend(measurements)
    return arm


def _run_of(file: Path) -> RunFolder | None:
    evals = file.resolve().parent.parent
    return RunFolder(evals.parent) if evals.name == "evals" else None


def _run_notes(run: RunFolder, file: Path) -> Iterator[str]:
    result = read_result(run)
    if file.resolve().parent.name == "after" and result and result.model_step != result.step:
        yield f"{run.path.name}: the scores are those of step {result.model_step} of {result.step}. {result.reason}"
    for finding in read_preflight(run):
        if finding.severity == "critical" and not finding.invalid_sets:
            yield f"{run.path.name} began with the critical finding {finding.id}. {finding.evidence}"


def _refuse_checkpoints_as_seeds(files: list[Path], files_are: FilesAre) -> None:
    """Refuse checkpoints of one run as seeds. They share its noise, so their agreement is no evidence."""
    runs = [CHECKPOINT.sub("", str(path)) for path in files]
    if files_are == "auto" and len(set(runs)) < len(runs):
        raise InputError(
            f"{files[0]} and the files with it are checkpoints of one run, not seeds. "
            f"Compare one of them, with --comparisons set to the number that you chose from."
        )


def _is_named_after_set(path: Path) -> bool:
    return path.resolve().parent.parent.name == "evals" or bool(LM_EVAL_FILE.match(path.name))


def _guess_seeds_or_sets(a: Arm, b: Arm) -> FilesAre:
    if not a.keys() & b.keys():
        return "seeds"
    first, *others = [seeds[0] for arm in (a, b) for seeds in arm.values()]
    numbered_alike = len({re.sub(r"\d+", "", name) for name in (*a, *b)}) == 1
    same_items = all((other.content, other.method) == (first.content, first.method) for other in others)
    if len(a.keys() | b.keys()) == 1 or not (numbered_alike and same_items):
        return "sets"
    if any(first.content.values()):  # the prompts agree, not just the ids
        return "seeds"
    raise InputError(
        f"{first.source} and the files with it hold the same ids, and could be seeds of one set or different sets. "
        "Say which, with --files seeds or --files sets."
    )
