"""`CommandRunner` trains each arm with the user's own command, watches its log, and stops it at the right step."""

import math
import os
import shlex
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from queue import SimpleQueue
from statistics import fmean
from threading import Event
from typing import Any

import numpy as np

from whyrl.ablation.commands.dialects import CONSOLE, Dialect, Schedule, Trl
from whyrl.ablation.commands.held_out import read_held_out, read_one_run
from whyrl.ablation.commands.hf_checkpoint import edited_checkpoint
from whyrl.ablation.commands.template import Template
from whyrl.doctor.diagnose import diagnose_run
from whyrl.doctor.experiment.arms import Arm, Look, arm_folder
from whyrl.doctor.experiment.candidates import Changes
from whyrl.doctor.experiment.scores import HeldOutScore, LoggedScore, has_fallen
from whyrl.doctor.logs.discovery import WEIGHTS, find_checkpoints, read_config_beside
from whyrl.doctor.verdict import reason_to_stop
from whyrl.errors import InputError
from whyrl.files.atomic import remove_folder
from whyrl.files.masking import mask
from whyrl.formatting import number
from whyrl.runs import Run
from whyrl.runs.folder import read_document, step_name, validate, write_document
from whyrl.trainer.vllm import watchdog

POLL_SECONDS, TAIL_BYTES, TAIL_LINES = 0.05, 4000, 6
FULL_DISK = ("No space left on device", "Disk quota exceeded")
SCRIPT_NEEDS = "The script must evaluate on a held-out set, and must let the flags of {overrides} override its own."


@dataclass(frozen=True)
class Trial:
    """This is the result of one seed of one arm. Its steps are counted as the run's are."""

    step: int
    scores: dict[int, LoggedScore] = field(default_factory=dict)
    is_broken: bool = False
    error: str = ""


@dataclass
class CommandRunner:
    template: Template
    dialect: Dialect
    run: Run  # the one that failed
    config: Mapping[str, Any]  # its settings under the trainer's own names
    out: Path
    every: int  # steps between evaluations
    seeds: int
    gpus: list[str | None]  # for each arm that may run at once
    say: Callable[[str, str], None]
    stopping: Event = field(default_factory=Event)

    def accepts(self, changes: Changes) -> bool:
        return all(key in self.dialect.names or key not in self.run.settings for key in changes)

    def folder(self, arm: Arm, seed: int = 0) -> Path:
        return arm_folder(self.out / "arms", arm, seed, self.seeds)

    def discard(self, arm: Arm) -> None:
        """Delete the weights, and keep the log and the settings that lie beside them."""
        for seed in range(self.seeds):
            for checkpoint in find_checkpoints(self.folder(arm, seed)).values():
                for file in checkpoint.rglob("*"):
                    if file.suffix in WEIGHTS and file.stem != "training_args":
                        file.unlink()

    def train(self, arms: Sequence[Arm], until: int) -> list[Look]:
        free: SimpleQueue[str | None] = SimpleQueue()
        for each in self.gpus:
            free.put(each)

        def on_free_gpus(arm: Arm, seed: int) -> Trial:
            gpus = free.get()
            try:
                return self.stored_trial(arm, seed, until, gpus)
            finally:
                free.put(gpus)

        with ThreadPoolExecutor(len(self.gpus)) as pool:
            try:
                started = []
                for arm in arms:
                    started.append([pool.submit(on_free_gpus, arm, seed) for seed in range(self.seeds)])
                    if not arm.candidate.changes:  # The other arms' logs are compared with the control's.
                        wait(started[-1])
                return [join_seeds([each.result() for each in seeds]) for seeds in started]
            except BaseException:
                self.stopping.set()
                pool.shutdown(cancel_futures=True)
                raise

    def stored_trial(self, arm: Arm, seed: int, until: int, gpus: str | None) -> Trial:
        file = arm_folder(self.out / "scores", arm, seed, self.seeds) / f"{step_name(until)}.json"
        if not file.exists():
            try:
                trial = self.run_trial(arm, seed, until, gpus)
            except InputError as error:
                trial = Trial(arm.fork_step, error=str(error))
            if trial.error:
                return trial
            file.parent.mkdir(parents=True, exist_ok=True)
            write_document(file, asdict(trial))
        return validate(file, read_document(file), Trial)

    def run_trial(self, arm: Arm, seed: int, until: int, gpus: str | None) -> Trial:
        folder, changes = self.folder(arm, seed).absolute(), arm.candidate.changes
        remove_folder(folder)
        folder.mkdir(parents=True)
        checkpoint = (self.run.checkpoints or {})[arm.fork_step].absolute() if arm.fork_step else None
        start = folder.with_name(f".{folder.name}-start")
        if checkpoint and isinstance(self.dialect, Trl):
            checkpoint = edited_checkpoint(checkpoint, start / checkpoint.name, changes, self.every)
        reseeded = {"seed": self.run.settings.get("seed", 0) + seed} if seed else {}
        settings = (
            self.dialect.controls(Schedule(folder, self.every, bool(checkpoint)), self.config) | reseeded | changes
        )
        command = self.template.fill(folder, self.dialect.arguments(settings), checkpoint)
        self.say(f"  {arm.name}: {shlex.join(command)}", "dim")
        with (folder / CONSOLE).open("wb") as output:
            process = subprocess.Popen(
                [sys.executable, "-I", watchdog.__file__, str(os.getpid()), *command],
                env=os.environ | {"PYTHONUNBUFFERED": "1"} | ({} if gpus is None else {"CUDA_VISIBLE_DEVICES": gpus}),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        try:
            trial = self.watch(process, arm, seed, until)
        finally:
            process.terminate()
            process.wait()
            remove_folder(start)
        return trial if trial.error else replace(trial, error=self.find_lost_change(arm, seed))

    def watch(self, process: "subprocess.Popen[bytes]", arm: Arm, seed: int, until: int) -> Trial:
        """Read the log whenever it grows, until it shows the step `until` or a collapse, or the command ends."""
        folder, seen, trial = self.folder(arm, seed).absolute(), None, Trial(arm.fork_step)
        while not self.stopping.is_set():
            has_ended, started = process.poll() is not None, time.monotonic()
            with suppress(InputError, OSError):  # The trainer may be writing the file, or deleting it.
                if (file := self.dialect.log_file(folder)) and (state := (file, file.stat().st_size)) != seen:
                    latest, seen = self.read_trial(file, arm.fork_step, until), state
                    if latest.step > trial.step and latest.step in latest.scores:
                        self.say(
                            f"  {arm.name}: held-out {number(latest.scores[latest.step].mean)} at step {latest.step}",
                            "dim",
                        )
                    is_first_look, trial = len(trial.scores) < 2 <= len(latest.scores), latest
                    if is_first_look and (error := self.find_lost_change(arm, seed, is_complete=False)):
                        return replace(trial, error=error)
            if trial.scores and (until in trial.scores or (self.seeds == 1 and has_fallen(trial.scores))):
                lacks_start = arm.fork_step not in trial.scores
                return replace(
                    trial, error=f"It logged no held-out score at its start. {SCRIPT_NEEDS}" if lacks_start else ""
                )
            if has_ended or trial.step > until:
                return replace(trial, error=self.explain_end(folder, trial, until))
            time.sleep(POLL_SECONDS + 2 * (time.monotonic() - started))
        raise KeyboardInterrupt

    def read_trial(self, file: Path, fork: int, until: int) -> Trial:
        run = read_one_run(file)
        held_out = read_held_out(file, run, self.dialect.samples_per_item(run, self.config))
        offset = _step_offset(run, fork)
        scores = {step + offset: each for step, each in held_out.scores.items() if fork <= step + offset <= until}
        step = until if until in scores else (run.last_step or 0) + offset
        return Trial(step, scores, bool(reason_to_stop(diagnose_run(run.until(step - offset)))))

    def explain_end(self, folder: Path, trial: Trial, until: int) -> str:
        if trial.step >= until:
            return f"It logged no held-out score at step {until}. {SCRIPT_NEEDS}"
        with (folder / CONSOLE).open("rb") as output:
            output.seek(max(0, (folder / CONSOLE).stat().st_size - TAIL_BYTES))
            lines = [line for line in output.read().decode(errors="replace").splitlines() if line.strip()]
        tail = mask("\n".join(f"  {line[:300]}" for line in lines[-TAIL_LINES:]))
        if full := next((message for message in FULL_DISK if message in tail), None):
            raise OSError(full)
        hint = f" {SCRIPT_NEEDS}" if "eval_dataset" in tail or "Traceback" not in "".join(lines) else ""
        return f"The command ended before it had logged and saved step {until}.{hint} {folder / CONSOLE} ends:\n{tail}"

    def find_lost_change(self, arm: Arm, seed: int, is_complete: bool = True) -> str:
        """Return an error if the arm's own log shows that one of its changes did not take effect."""
        if not (changes := arm.candidate.changes):
            return ""
        folders = self.folder(arm, seed), self.folder(replace(arm, name="control"), seed)
        log, control = (read_one_run(self.dialect.log_file(folder) or folder) for folder in folders)
        saved = read_config_beside(folders[0] / CONSOLE)
        for key, value in changes.items():
            logged, name = log.settings.get(key, saved.get(key)), self.dialect.names.get(key, key)
            if isinstance(value, int | float) and isinstance(logged, int | float):
                if not math.isclose(value, logged):
                    return (
                        f"Its log shows `{name}` at {logged}, not at {value}. Put {{overrides}} last, "
                        "and do not set it in the script."
                    )
            elif is_complete and {_ratio(log, control, "reward"), _ratio(log, control, "loss") or 1} == {1}:
                return f"Its log is the same as the control's, so `{name}` had no effect."
        wanted, ratio = (
            changes.get("train.lr", 0) / self.run.settings.get("train.lr", math.inf),
            _ratio(log, control, "lr"),
        )
        if wanted and ratio and abs(math.log(ratio)) < abs(math.log(wanted)) / 2:
            return "Its logged learning rate is the control's, so the checkpoint or the script restored the old one."
        return ""

    def read_log(self, folder: Path, fork: int) -> Run:
        """Return an arm's log for the page, with its steps counted as the run's are."""
        run = read_one_run(self.dialect.log_file(folder) or folder)
        offset = _step_offset(run, fork)
        return replace(
            run, signals={name: replace(each, steps=each.steps + offset) for name, each in run.signals.items()}
        )


def _step_offset(run: Run, fork: int) -> int:
    """Return what to add to an arm's steps. A command that takes only the checkpoint's weights counts from 0."""
    trained = run.signals.get("reward")
    return fork if trained and trained.steps[0] <= fork else 0


def _ratio(log: Run, control: Run, name: str) -> float | None:
    """Return the size of a signal relative to the control's, over the steps that both have logged."""
    if name not in log.signals or name not in control.signals:
        return None
    one, other = log.signals[name], control.signals[name]
    _, ours, theirs = np.intersect1d(one.steps, other.steps, return_indices=True)
    sizes = np.abs(one.values[ours]).sum(), np.abs(other.values[theirs]).sum()
    return float(sizes[0] / sizes[1]) if sizes[1] else None


def join_seeds(trials: list[Trial]) -> Look:
    step = max(trial.step for trial in trials)
    if error := next((trial.error for trial in trials if trial.error), ""):
        return Look(step, error=error)
    scores: dict[int, HeldOutScore] = {}
    for shared in sorted(set.intersection(*(set(trial.scores) for trial in trials))):
        seeds = [trial.scores[shared] for trial in trials]
        scores[shared] = replace(
            seeds[0], seeds=[each.mean for each in seeds], variance=fmean(each.variance for each in seeds)
        )
    return Look(step, scores, 2 * sum(trial.is_broken for trial in trials) > len(trials))
