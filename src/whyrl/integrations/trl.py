"""The doctor runs inside TRL as a callback: `GRPOTrainer(..., callbacks=[DoctorCallback()])`."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import torch
from rich.console import Console, RenderableType
from rich.text import Text
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from whyrl.doctor.audit.episodes import EpisodeReader
from whyrl.doctor.audit.learned import find_patterns_so_far, is_mining_due
from whyrl.doctor.diagnose import diagnose_run
from whyrl.doctor.diagnosis import Diagnosis, Finding
from whyrl.doctor.logs import read_history
from whyrl.doctor.logs.rollouts import find_rollout_files
from whyrl.doctor.logs.saved_rollouts import with_saved_samples
from whyrl.doctor.report import summary
from whyrl.doctor.report.alerts import Alerts
from whyrl.doctor.report.files import report_path, write_reports
from whyrl.doctor.report.findings import render_findings
from whyrl.doctor.report.rich_text import line
from whyrl.doctor.verdict import is_review_due, reason_to_stop
from whyrl.errors import InputError
from whyrl.integrations.checkpoints import TrainerCheckpoints
from whyrl.runs import Run
from whyrl.runs.records import Intervention

__all__ = ["DoctorCallback"]


class DoctorCallback(TrainerCallback):
    """Prints each finding once, and writes report.html and postmortem.md into `output_dir`.

    With `mode="stop"` it also saves and stops a run that has broken. An error of its own never ends the training.
    """

    def __init__(self, mode: Literal["warn", "stop"] = "warn") -> None:
        if mode not in ("warn", "stop"):
            raise InputError(f'DoctorCallback: `mode` is {mode!r}. Use "warn" or "stop".')
        self.mode = mode
        self._monitor: _RunMonitor | None = None  # on the main process only

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, model: Any = None, **_: Any
    ) -> None:
        self._monitor = None
        if state.is_world_process_zero:
            with _catch_errors(set()):
                self._monitor = _RunMonitor(args, state, model, may_stop=self.mode == "stop")

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        """Review the run. Every rank comes here once per step, whereas `on_log` may be called on one rank alone."""
        if monitor := self._monitor:
            with _catch_errors(monitor.warnings):
                monitor.review(state)
        if self.mode == "stop" and _on_any_rank(bool(monitor and monitor.stop), args.device):
            control.should_log = control.should_save = control.should_training_stop = True

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if self._monitor:
            self._monitor.checkpoints.saved.add(state.global_step)

    def on_train_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if monitor := self._monitor:
            with _catch_errors(monitor.warnings):
                monitor.finish(state)


class _RunMonitor:
    """Diagnoses the run during one call of `train`, and protects its last good checkpoint."""

    def __init__(self, args: TrainingArguments, state: TrainerState, model: Any, *, may_stop: bool) -> None:
        self.folder = Path(args.output_dir)
        self.config = _collect_config(args, state, model)
        self.may_stop = may_stop
        self.rotates = bool(args.save_total_limit)
        self.checkpoints = TrainerCheckpoints.resumed(self.folder, state.global_step)
        self.alerts = Alerts()
        self.warnings: set[str] = set()
        self.rows_seen = 0
        self.mined_at = state.global_step
        self.stop: Intervention | None = None

    def review(self, state: TrainerState) -> None:
        step = state.global_step
        may_rotate = step % max(state.save_steps, 1) == 0  # the last chance to keep a checkpoint
        if len(state.log_history) == self.rows_seen or not (is_review_due(step) or may_rotate):
            return
        self.rows_seen = len(state.log_history)
        run, diagnosis = self.diagnose(state)
        if self.may_stop and step < state.max_steps and (finding := reason_to_stop(diagnosis)):
            self.stop = self.build_stop(finding, diagnosis, step)
        self.keep_last_good(diagnosis)
        announced = self.announce(run, replace(diagnosis, findings=[*diagnosis.findings, *self.find_patterns(run)]))
        # Write the reports now, and not only at the end, which a broken run may never reach.
        if any(finding.severity == "critical" for finding in announced) and not self.stop:
            _print(line(f"whyrl: {self.describe_last_good(diagnosis)}"))
            write_reports(self.folder, run, diagnosis)

    def find_patterns(self, run: Run) -> list[Finding]:
        """Mine the completions that TRL has saved, if that has fallen due. The result bears on no decision."""
        step = run.last_step or 0
        if not (self.config.get("log_completions") and any(map(is_mining_due, range(self.mined_at + 1, step + 1)))):
            return []
        self.mined_at = step
        return find_patterns_so_far(
            EpisodeReader.of(self.folder, find_rollout_files(self.folder / "completions")), step
        )

    def finish(self, state: TrainerState) -> None:
        run, diagnosis = self.diagnose(state, with_completions=True)
        write_reports(self.folder, run, diagnosis)
        self.announce(run, diagnosis)
        lines = [f"{diagnosis.verdict}. {diagnosis.summary}"]
        if self.stop:
            lines.append(f"Stopped at step {self.stop.step} for {self.stop.symptom}. {self.stop.reason}")
        if self.stop or diagnosis.verdict == "broken":
            lines += [self.describe_last_good(diagnosis), f"Postmortem: {self.folder / 'postmortem.md'}"]
        _print(*(line(f"whyrl: {text}") for text in [*lines, f"Report: {report_path(self.folder)}"]))

    def diagnose(self, state: TrainerState, *, with_completions: bool = False) -> tuple[Run, Diagnosis]:
        run = read_history(state.log_history, "trl", self.config)
        if with_completions and self.config.get("log_completions"):
            samples = with_saved_samples(run, self.folder / "trainer_state.json").samples
            run = replace(run, samples=[each for each in samples if (each.step or 0) <= state.global_step])
        saved = {step: path for step in self.checkpoints.saved if (path := self.checkpoints.path(step))}
        stops = [self.stop] if self.stop else []
        run = replace(run, name=self.folder.resolve().name, interventions=stops, checkpoints=saved)
        return run, diagnose_run(run)

    def announce(self, run: Run, diagnosis: Diagnosis) -> list[Finding]:
        """Print the findings that have not been printed before, and return them."""
        findings = [alert.finding for alert in self.alerts.new(run, diagnosis)]
        if findings:
            _print(line(f"whyrl, at step {summary.last_step(run)}:", "bold"), render_findings(findings, causes=1))
        return findings

    def build_stop(self, finding: Finding, diagnosis: Diagnosis, step: int) -> Intervention:
        cause = diagnosis.stated_cause.id if diagnosis.stated_cause else None
        reason = 'The mode of `DoctorCallback` is "stop". To overrule it, resume with "warn".'
        good = self.checkpoints.last_good(diagnosis)
        return Intervention("stop", step, finding.id, finding.evidence, cause, good, reason=reason)

    def keep_last_good(self, diagnosis: Diagnosis) -> None:
        if self.rotates and (good := self.checkpoints.last_good(diagnosis)) is not None:
            try:
                self.checkpoints.keep(good)
            except OSError:
                risk = f"{self.checkpoints.path(good)} could not be kept from `save_total_limit`. Copy it elsewhere."
                _print_once(risk, self.warnings)

    def describe_last_good(self, diagnosis: Diagnosis) -> str:
        good = self.stop.back_to if self.stop else self.checkpoints.last_good(diagnosis)
        if good is not None and (path := self.checkpoints.path(good)):
            return f"Last good checkpoint: {path}"
        if any(step <= (diagnosis.last_good_step or 0) for step in self.checkpoints.saved):
            return "`save_total_limit` has deleted every checkpoint from before the trouble. Raise it."
        return "No checkpoint was saved before the trouble began."


def _collect_config(args: TrainingArguments, state: TrainerState, model: Any) -> dict[str, Any]:
    """Return the settings under TRL's names, with those that only the trainer and the model know."""
    adapter = next(iter(getattr(model, "peft_config", {}).values()), None)
    known = {"model_name": getattr(model, "name_or_path", None), "lora_rank": getattr(adapter, "r", None)}
    return args.to_dict() | known | {"max_steps": state.max_steps, "save_steps": state.save_steps}


def _on_any_rank(flag: bool, device: torch.device) -> bool:
    """Return whether the flag is set on any rank. A rank that stopped alone would leave the others waiting."""
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return flag
    votes = torch.tensor(int(flag), device=device)
    torch.distributed.all_reduce(votes)
    return bool(votes)


@contextmanager
def _catch_errors(printed: set[str]) -> Iterator[None]:
    """Turn an exception into a warning, printed once, so that the doctor never ends the training."""
    try:
        yield
    except Exception as error:
        _print_once(f"the doctor failed, and training goes on. {type(error).__name__}: {error}", printed)


def _print_once(text: str, printed: set[str]) -> None:
    if text not in printed:
        printed.add(text)
        _print(line(f"whyrl: {text}", "yellow"))


def _print(*parts: RenderableType) -> None:
    with suppress(OSError, ValueError, SystemExit):  # Rich exits on a broken pipe
        console = Console(stderr=True, markup=False, emoji=False, highlight=False)
        console.print()  # leave the progress bar's line
        for part in parts:
            console.print(part, soft_wrap=isinstance(part, Text))  # a path must stay in one piece
