"""Read one of whyrl's own run folders into a `Run`."""

import time
import tomllib
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from whyrl.doctor.logs.discovery import holds_weights, is_run_folder
from whyrl.doctor.logs.formats.console_context import EXCEPTION
from whyrl.doctor.logs.formats.json_logs import parse_jsonl
from whyrl.doctor.logs.normalize import normalize
from whyrl.doctor.logs.raw_log import RawLog, flatten_config
from whyrl.doctor.logs.rollouts.finding import list_whyrl_rollouts
from whyrl.doctor.logs.rotation import find_parts, load_parts
from whyrl.doctor.logs.saved_rollouts import read_samples
from whyrl.doctor.logs.source import to_utf8_source
from whyrl.errors import InputError
from whyrl.files.text import read_bytes, read_text, to_text
from whyrl.runs import Crash, Run, records
from whyrl.runs.folder import RunFolder
from whyrl.runs.heartbeat import activity_of
from whyrl.runs.lineage import read_lineage
from whyrl.runs.run import Activity


def read_run_folder(folder: Path, mapping: Mapping[str, str]) -> Run:
    """Read the steps that survived rollbacks, with the current settings and what the guard changed and abandoned."""
    run = _read_metrics(folder, mapping)
    interventions = _read_interventions(RunFolder(folder), run.notes)
    abandoned = {}
    for number, intervention in enumerate(interventions, start=1):
        if intervention.action == "rollback":
            try:
                abandoned[number] = _read_metrics(RunFolder(folder).abandoned(number).path, mapping)
            except (InputError, OSError):
                run.notes.append(f"abandoned/{number} is missing or damaged, so those steps are not shown.")
    changed = records.changed_settings([each for each in interventions if each.done])
    run = replace(run, settings=run.settings | changed, interventions=interventions, abandoned=abandoned)
    if folder.resolve().parent.name == "abandoned" and is_run_folder(folder.resolve().parents[1]):
        return replace(run, activity=Activity("stopped"))  # the guard rolled these steps back, and the run went on
    return _add_records(run, RunFolder(folder))


def _add_records(run: Run, folder: RunFolder) -> Run:
    """Add the start-up findings, the state of the process, and the weights that exist."""
    run = replace(run, preflight=_read_preflight_findings(folder), result=_read_result(folder, run))
    try:
        run = replace(run, lineage=read_lineage(folder))
    except InputError:
        run.notes.append("The lineage in manifest.json is damaged, so the run's parent is unknown.")
    activity = activity_of(run, folder, time.time())
    saved = {step: path for step in folder.steps("checkpoints") if holds_weights(path := folder.checkpoint(step))}
    return replace(run, activity=activity, checkpoints=saved)


def _read_preflight_findings(folder: RunFolder) -> list[records.PreflightFinding]:
    try:
        return records.read_preflight(folder)
    except InputError as error:  # a critical finding may be lost with it, so the run cannot be called healthy
        fix = "Restore the file, or run `whyrl check` on the run's recipe."
        return [records.PreflightFinding("unreadable-preflight", "critical", str(error), fix)]


def _read_result(folder: RunFolder, run: Run) -> records.RunResult | None:
    if not folder.model.is_dir():
        return None
    try:
        stored = records.read_result(folder)
    except InputError:
        run.notes.append("result.json is damaged, so the step whose weights are in model/ is unknown.")
        return None
    last = run.last_step
    is_complete = last == run.settings.get("train.steps")
    return stored or (records.RunResult(last, last) if last is not None and is_complete else None)


def _read_interventions(folder: RunFolder, notes: list[str]) -> list[records.Intervention]:
    if not folder.guard.exists():
        return []
    from pydantic import TypeAdapter

    try:
        stored = list(map(asdict, records.read_interventions(folder)))
        recorded = TypeAdapter(list[records.Intervention]).validate_python(stored)
        if all(each.before.keys() == each.after.keys() for each in recorded):
            return recorded
    except (InputError, OSError, ValueError, RecursionError):
        pass
    notes.append("guard.json is damaged, so what the guard changed is unknown. The settings are those of recipe.toml.")
    return []


def _read_metrics(folder: Path, mapping: Mapping[str, str]) -> Run:
    manifest, metrics = RunFolder(folder).read_manifest(), RunFolder(folder).metrics
    log, parts = RawLog(metrics), find_parts(metrics)
    if parts[-1].exists():
        source, notes = load_parts(metrics, parts)
        (log,) = parse_jsonl(to_utf8_source(source))
        log.notes += notes
    (run,) = normalize(replace(log, framework="whyrl", label_codes={}), mapping)
    settings = settings_in(folder, run.notes)
    algorithm = settings.get("algorithm.name")
    return replace(
        run,
        name=folder.resolve().name,
        folder=folder,
        method=algorithm if algorithm in ("sft", "distill") else "rl",
        settings=settings,
        config={},
        samples=read_samples(list_whyrl_rollouts(folder), run.notes),
        eval_items=_parse_eval_sizes(manifest.get("eval_items"), "eval/")
        | _parse_eval_sizes(manifest.get("source_eval_items"), ""),
        crash=_read_crash(RunFolder(folder).crash, run.last_step),
    )


def _parse_eval_sizes(sizes: Any, prefix: str) -> dict[str, int]:
    named = sizes.items() if isinstance(sizes, dict) else ()
    return {f"{prefix}{name}": size for name, size in named if isinstance(size, int) and 0 < size < 1e9}


def settings_in(folder: Path, notes: list[str]) -> dict[str, Any]:
    """Return the run's recipe under dotted keys. If it cannot be read, add a note and return no settings."""
    try:
        return dict(flatten_config(tomllib.loads(read_text(RunFolder(folder).recipe))))
    except (ValueError, RecursionError):
        notes.append("recipe.toml is missing or damaged, so the run's settings are unknown.")
        return {}


def _read_crash(path: Path, step: int | None) -> Crash | None:
    if not path.is_file() or not (traceback := to_text(read_bytes(path)).strip()):
        return None
    lines = traceback.splitlines()
    return Crash(step, next((line for line in reversed(lines) if EXCEPTION.match(line)), lines[-1]), traceback)
