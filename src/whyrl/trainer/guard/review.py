"""The doctor, inside training: it warns, stops, or rolls back and changes one thing.

A review depends only on the log and on `guard.json`, never on timings or on memory, so a run that is killed and
resumed decides as the unbroken one would.
"""

from dataclasses import dataclass, field, replace

from whyrl.doctor.diagnose import diagnose_run
from whyrl.doctor.diagnosis import Diagnosis, Finding
from whyrl.doctor.report.alerts import Alerts
from whyrl.doctor.stopping import is_review_due, last_good_weights, reason_to_stop
from whyrl.runs import Run
from whyrl.runs.checkpoint import find_damage
from whyrl.runs.folder import read_lines
from whyrl.runs.records import Intervention, read_interventions, write_interventions
from whyrl.trainer.evaluate import count_items
from whyrl.trainer.guard.remedies import Remedy, choose_remedy
from whyrl.trainer.guard.retention import is_guard_checkpoint, is_guarded, worth_keeping
from whyrl.trainer.guard.rollback import archive_abandoned_steps, roll_back
from whyrl.trainer.job import Job


@dataclass
class Guard:
    job: Job
    alerts: Alerts = field(default_factory=Alerts)

    def review(self) -> bool:
        """Whether the run may go on, perhaps from an earlier step. Old checkpoints are cleared only after this."""
        job, recipe = self.job, self.job.setup.recipe
        if not is_guarded(recipe):
            job.protected = set()
            job.prune()
            return True
        is_saved = job.is_scheduled(job.step) or is_guard_checkpoint(recipe, job.step)
        if not (is_review_due(job.step) or is_saved or job.step == recipe.train.steps):
            return True
        diagnosis = self.diagnose()
        job.protected = self.worth_protecting(diagnosis)
        finding = reason_to_stop(diagnosis) if recipe.guard.mode != "warn" else None
        if finding and not self.intervene(diagnosis, finding):
            return False
        job.prune()
        return True

    def logged_run(self) -> Run:
        setup, rows = self.job.setup, read_lines(self.job.folder.metrics)
        run = Run.of_rows(self.job.folder.path.name, "whyrl", rows)
        for timing in ("time/step", "time/clock"):
            run.signals.pop(timing, None)
        sizes = {f"eval/{name}": count for name, count in count_items(setup).items()}
        return replace(run, settings=setup.recipe.flat(), eval_items=sizes)

    def diagnose(self) -> Diagnosis:
        diagnosis = diagnose_run(run := self.logged_run())
        for alert in self.alerts.new(run, diagnosis):
            self.job.progress.finding(alert.finding)
        return diagnosis

    def intervene(self, diagnosis: Diagnosis, finding: Finding) -> bool:
        job, recipe = self.job, self.job.setup.recipe
        history, good = read_interventions(job.folder), self.last_good_checkpoint(diagnosis)
        remedy = choose_remedy(diagnosis, recipe, [past.cause for past in history], job.setup.longest_reply)
        if refusal := self.refusal(len(history), good):
            remedy = Remedy(remedy.cause, {}, refusal)
        record = Intervention("stop", job.step, finding.id, finding.evidence, remedy.cause, good, reason=remedy.refusal)
        if remedy.change:
            before = {key: recipe.flat()[key] for key in remedy.change}
            record = replace(record, action="rollback", before=before, after=remedy.change, done=False)
            archive_abandoned_steps(job, job.folder.abandoned(len(history) + 1), good or 0)
        elif job.step == recipe.train.steps:
            return True  # there is nothing left to stop
        else:
            job.save()
        write_interventions(job.folder, [*history, record])
        job.progress.intervened(record)
        if remedy.change:
            roll_back(job)
            job.protected = self.worth_protecting(self.diagnose())
        return bool(remedy.change)

    def refusal(self, recoveries: int, good: int | None) -> str:
        guard = self.job.setup.recipe.guard
        if guard.mode == "stop":
            return "`guard.mode` is stop."
        if recoveries >= guard.max_recoveries:
            return f"It has used its {guard.max_recoveries} recoveries (`guard.max_recoveries`)."
        if good is None or not self.job.folder.checkpoint(0).exists():
            return "The checkpoints that a recovery needs are kept only if `guard.mode` is recover from the start."
        return ""

    def worth_protecting(self, diagnosis: Diagnosis) -> set[int | None]:
        recipe, planned = self.job.setup.recipe, self.planned_checkpoints()
        run, saved = self.logged_run(), self.job.folder.steps("checkpoints")
        protected = worth_keeping(run, diagnosis, planned)
        if saved != planned:  # An interruption or an earlier end may have left better weights to export.
            protected |= worth_keeping(run, diagnosis, saved)
        if recipe.guard.mode == "recover":
            protected |= {0, *self.job.folder.checkpoints_marked("scheduled")[-recipe.train.keep_checkpoints :]}
        return protected

    def last_good_checkpoint(self, diagnosis: Diagnosis) -> int | None:
        good = [step for step in self.planned_checkpoints() if step <= (last_good_weights(diagnosis) or 0)]
        return next((step for step in reversed(good) if not find_damage(self.job.folder.checkpoint(step))), None)

    def planned_checkpoints(self) -> list[int]:
        """Those that a Ctrl-C left do not count: an unbroken run would not have them to go back to."""
        return self.job.folder.checkpoints_marked("scheduled", "guard")
