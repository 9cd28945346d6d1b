"""The state of a whyrl run, from its heartbeat and from what its folder holds. A watch asks for it every second."""

import socket
from contextlib import suppress

import numpy as np

from whyrl.errors import InputError
from whyrl.runs.activity import DEFAULT_SILENCE, Activity, Status, silence_limit
from whyrl.runs.folder import RunFolder
from whyrl.runs.heartbeat import INTERVAL, TIMEOUT, Beat, is_alive, is_locked, read_heartbeat
from whyrl.runs.result import read_result
from whyrl.runs.run import Run


def activity_of(run: Run, folder: RunFolder, now: float) -> Activity:
    """Return the activity at `now` of `run`, which was read from `folder`."""
    beat = read_heartbeat(folder)
    planned = run.settings.get("train.steps")
    planned = planned if isinstance(planned, int) else None
    alive = is_alive(folder, beat, now) if beat else is_locked(folder.path)
    if beat and not alive and (again := read_heartbeat(folder)) and again != beat:  # it exited or started meanwhile
        beat, alive = again, is_alive(folder, again, now)
    pause, silence = _longest_pause(run, beat), _silence(folder, beat, now)
    if status := _ending(run, folder, beat, planned, alive=alive):
        return Activity(status, planned, silence, pause)
    limit = silence_limit(pause)
    is_starting = beat is None or beat.progressed == beat.started or not run.last_step
    is_saving = any(folder.path.glob("checkpoints/.*.tmp")) or _has_reached(run, planned)
    if is_starting or is_saving:  # the steps so far do not show how long this takes
        limit = max(limit, DEFAULT_SILENCE)
    if silence <= limit:
        return Activity("running", planned, silence, pause)
    # A call that holds the GIL stops the beats too, and the last stack is then from before the hang.
    stack = beat.stack if beat and beat.time - beat.progressed > limit / 2 + INTERVAL else []
    return Activity("hung", planned, silence, pause, stack)


def _ending(run: Run, folder: RunFolder, beat: Beat | None, planned: int | None, *, alive: bool) -> Status | None:
    """Return how the run ended, or None if it has not. A process writes its report after its run has ended."""
    if _is_complete(run, folder, beat, planned, alive=alive):
        return "finished"
    with suppress(OSError):  # a resumed run deletes the earlier crash.txt only once it has loaded its weights
        if run.crash and not (alive and beat and folder.crash.stat().st_mtime < beat.started - INTERVAL):
            return "crashed"
    if run.interventions and run.interventions[-1].action == "stop":
        return "stopped"
    if alive:
        return None
    if planned is None and (beat is None or beat.exited):
        return "unknown"
    return "interrupted" if beat and beat.exited else "killed"


def _has_reached(run: Run, planned: int | None) -> bool:
    return planned is not None and (run.last_step or 0) >= planned


def _is_complete(run: Run, folder: RunFolder, beat: Beat | None, planned: int | None, *, alive: bool) -> bool:
    """Whether the last step was trained and exported. The user may since have moved the weights away."""
    exited = bool(beat and beat.exited)
    # A run that ended while it was being read has more steps than `run` shows.
    is_trained = _has_reached(run, planned)
    with suppress(InputError):
        if planned is not None and (result := read_result(folder)):
            is_trained = result.step >= planned and (is_trained or exited)
            if is_trained and exited and not run.crash:
                return True
    if not is_trained or folder.model.is_dir():  # `model/` is written last, and stays while a run is lengthened
        return is_trained
    return not (alive or beat or run.crash) and (
        (folder.path / "report.html").exists() or not folder.steps("checkpoints")
    )


def _longest_pause(run: Run, beat: Beat | None) -> float | None:
    times = run.signals["time/step"].values if "time/step" in run.signals else np.zeros(0)
    slowest = float(times[np.isfinite(times)].max(initial=0))
    return max(slowest, beat.longest_pause if beat else 0.0) or None


def _silence(folder: RunFolder, beat: Beat | None, now: float) -> float:
    """Return the seconds since the last step, on the trainer's clock as far as possible: ours may differ from it."""
    if beat is None:
        with suppress(OSError):
            return max(0.0, now - folder.metrics.stat().st_mtime)
        return 0.0
    age = max(0.0, now - beat.time)
    return beat.time - beat.progressed + (age if age > TIMEOUT or beat.host == socket.gethostname() else 0.0)
