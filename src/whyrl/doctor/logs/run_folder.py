"""whyrl's own run folder."""

import json
import time
import tomllib
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from whyrl.doctor.logs.activity import holds_weights
from whyrl.doctor.logs.formats import jsonl
from whyrl.doctor.logs.formats.crashes import EXCEPTION
from whyrl.doctor.logs.normalize import normalize
from whyrl.doctor.logs.raw_log import RawLog, dotted
from whyrl.doctor.logs.samples import Samples
from whyrl.doctor.logs.source import as_text, load
from whyrl.errors import InputError
from whyrl.files.text import read_bytes, read_text, to_text
from whyrl.runs import Crash, Run, Sample
from whyrl.runs.activity import Activity
from whyrl.runs.folder import RunFolder
from whyrl.runs.heartbeat import activity_of
from whyrl.runs.records import (
    Intervention,
    PreflightFinding,
    RunResult,
    changed_settings,
    read_interventions,
    read_preflight,
    read_result,
)

MAX_ROLLOUT_FILES = 100


def is_run_folder(folder: Path) -> bool:
    path = RunFolder(folder).manifest
    try:
        manifest = json.loads(read_text(path)) if path.is_file() else None
    except (OSError, ValueError, RecursionError):
        return False
    return isinstance(manifest, dict) and manifest.get("framework") == "whyrl"


def read(folder: Path, mapping: Mapping[str, str]) -> Run:
    """The path that survives, under the settings now in force. It carries what the guard did and abandoned."""
    run = _read_log(folder, mapping)
    interventions = _interventions(RunFolder(folder), run.notes)
    abandoned = {}
    for number, intervention in enumerate(interventions, start=1):
        if intervention.action == "rollback":
            try:
                abandoned[number] = _read_log(RunFolder(folder).abandoned(number).path, mapping)
            except (InputError, OSError):
                run.notes.append(f"abandoned/{number} is missing or damaged, so that stretch is not shown.")
    changed = changed_settings([each for each in interventions if each.done])
    run = replace(run, settings=run.settings | changed, interventions=interventions, abandoned=abandoned)
    if folder.resolve().parent.name == "abandoned" and is_run_folder(folder.resolve().parents[1]):
        return replace(run, activity=Activity("stopped"))  # the guard left this stretch, and the run went on
    return _with_records(run, RunFolder(folder))


def _with_records(run: Run, folder: RunFolder) -> Run:
    """Add the start-up findings, the state of the process, and the weights that exist."""
    run = replace(run, preflight=_preflight(folder), result=_result(folder, run))
    activity = activity_of(run, folder, time.time())
    saved = {step: path for step in folder.steps("checkpoints") if holds_weights(path := folder.checkpoint(step))}
    return replace(run, activity=activity, checkpoints=saved)


def _preflight(folder: RunFolder) -> list[PreflightFinding]:
    try:
        return read_preflight(folder)
    except InputError as error:  # a critical finding may be lost with it, so the run cannot be called healthy
        fix = "Restore the file, or run `whyrl check` on the run's recipe."
        return [PreflightFinding("unreadable-preflight", "critical", str(error), fix)]


def _result(folder: RunFolder, run: Run) -> RunResult | None:
    if not folder.model.is_dir():
        return None
    try:
        stored = read_result(folder)
    except InputError:
        run.notes.append("result.json is damaged, so the step whose weights are in model/ is unknown.")
        return None
    last = run.last_step
    return stored or (RunResult(last, last) if last is not None and last == run.settings.get("train.steps") else None)


def _interventions(folder: RunFolder, notes: list[str]) -> list[Intervention]:
    if not folder.guard.exists():
        return []
    from pydantic import TypeAdapter

    try:
        recorded = TypeAdapter(list[Intervention]).validate_python(list(map(asdict, read_interventions(folder))))
        if all(each.before.keys() == each.after.keys() for each in recorded):
            return recorded
    except (InputError, OSError, ValueError, RecursionError):
        pass
    notes.append("guard.json is damaged, so what the guard changed is unknown. The settings are those of recipe.toml.")
    return []


def _read_log(folder: Path, mapping: Mapping[str, str]) -> Run:
    manifest = RunFolder(folder).read_manifest()
    metrics = RunFolder(folder).metrics
    (log,) = jsonl.read(as_text(load(metrics))) if metrics.exists() else [RawLog(metrics)]
    (run,) = normalize(replace(log, framework="whyrl", codes={}), mapping)
    settings = settings_in(folder, run.notes)
    algorithm = settings.get("algorithm.name")
    return replace(
        run,
        name=folder.resolve().name,
        folder=folder,
        method=algorithm if algorithm in ("sft", "distill") else "rl",
        settings=settings,
        eval_items=_eval_items(manifest.get("eval_items")),
        samples=_samples(folder / "rollouts"),
        crash=_crash(RunFolder(folder).crash, run.last_step),
    )


def _eval_items(sizes: Any) -> dict[str, int]:
    named = sizes.items() if isinstance(sizes, dict) else ()
    return {f"eval/{name}": size for name, size in named if isinstance(size, int) and 0 < size < 1e9}


def settings_in(folder: Path, notes: list[str]) -> dict[str, Any]:
    """The run's recipe, under dotted keys."""
    try:
        return dict(dotted(tomllib.loads(read_text(RunFolder(folder).recipe))))
    except (ValueError, RecursionError):
        notes.append("recipe.toml is missing or damaged, so the run's settings are unknown.")
        return {}


def _samples(folder: Path) -> list[Sample]:
    """From steps spread evenly over the run, the last included."""
    paths = sorted(folder.glob("step-*.jsonl"))
    stride = len(paths) // MAX_ROLLOUT_FILES + 1
    samples = Samples()
    for path in paths[::-stride][::-1]:
        for sample in jsonl.read(as_text(load(path)))[0].samples.kept():
            samples.add(sample)
    return samples.kept()


def _crash(path: Path, step: int | None) -> Crash | None:
    if not path.is_file() or not (traceback := to_text(read_bytes(path)).strip()):
        return None
    lines = traceback.splitlines()
    return Crash(step, next((line for line in reversed(lines) if EXCEPTION.match(line)), lines[-1]), traceback)
