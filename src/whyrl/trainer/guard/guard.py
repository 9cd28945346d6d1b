"""The guard runs the doctor during training. It warns, or asks the loop to stop, or to roll back and change a setting.

A review depends only on the log, the stored rollouts and `guard.json`, never on timings or on memory, so a run that is
killed and resumed decides as an uninterrupted one would.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from whyrl.doctor.audit.episodes import EpisodeReader
from whyrl.doctor.audit.learned import find_patterns_so_far, is_mining_due
from whyrl.doctor.diagnose import diagnose_run
from whyrl.doctor.diagnosis import Diagnosis, Finding
from whyrl.doctor.report.alerts import Alerts
from whyrl.doctor.verdict import is_review_due, reason_to_stop
from whyrl.recipe.schema import Recipe
from whyrl.runs import Run
from whyrl.runs.checkpoint import find_damage
from whyrl.runs.folder import RunFolder, read_lines
from whyrl.runs.records import Intervention, read_interventions, write_interventions
from whyrl.trainer.checkpoint import is_guard_checkpoint, is_guarded, is_scheduled_checkpoint
from whyrl.trainer.console import ConsoleLogger
from whyrl.trainer.eval_items import count_items
from whyrl.trainer.guard.remedies import Remedy, choose_remedy
from whyrl.trainer.guard.retention import checkpoints_to_keep
from whyrl.trainer.setup import RunSetup


@dataclass
class Guard:
    folder: RunFolder
    console: ConsoleLogger
    max_completion_tokens: int | None  # No remedy may raise the length cap above this.
    # This takes the log, its diagnosis and the last good checkpoint, and finds a remedy by experiment.
    ablate: Callable[[Run, Diagnosis, int], Remedy] | None = None
    alerts: Alerts = field(default_factory=Alerts)
    needed_checkpoints: set[int | None] = field(init=False)

    def __post_init__(self) -> None:
        self.needed_checkpoints = set(self.folder.steps("checkpoints"))  # Any may be needed until the first review.

    def is_due(self, recipe: Recipe, step: int) -> bool:
        is_saved = is_scheduled_checkpoint(recipe, step) or is_guard_checkpoint(recipe, step)
        is_regular = is_review_due(step) or is_mining_due(step)
        return not is_guarded(recipe) or is_regular or is_saved or step == recipe.train.steps

    def review(self, setup: RunSetup, step: int) -> Intervention | None:
        """Diagnose the run up to `step`, and return the stop or the rollback that it calls for, if any."""
        if not is_guarded(setup.recipe):
            self.needed_checkpoints = set()
            return None
        diagnosis = self.update_needed_checkpoints(setup)
        finding = reason_to_stop(diagnosis) if setup.recipe.guard.mode != "warn" else None
        if not finding:
            return None
        intervention = self.plan_intervention(setup, step, diagnosis, finding)
        return None if intervention.action == "stop" and step == setup.recipe.train.steps else intervention

    def update_needed_checkpoints(self, setup: RunSetup) -> Diagnosis:
        """Note which checkpoints hold weights from before any trouble, and return the diagnosis that shows it."""
        recipe, run = setup.recipe, self.read_run(setup)
        diagnosis = self.diagnose(run)
        planned, saved = self.planned_checkpoints(), self.folder.steps("checkpoints")
        needed = checkpoints_to_keep(run, diagnosis, planned)
        if saved != planned:  # An interruption or an earlier end may have left better weights to export.
            needed |= checkpoints_to_keep(run, diagnosis, saved)
        if recipe.guard.mode == "recover":
            needed |= {0, *self.folder.checkpoints_marked("scheduled")[-recipe.train.keep_checkpoints :]}
        self.needed_checkpoints = needed
        return diagnosis

    def read_run(self, setup: RunSetup) -> Run:
        run = Run.of_rows(self.folder.path.name, "whyrl", read_lines(self.folder.metrics)).without_timings()
        sizes = {f"eval/{name}": count for name, count in count_items(setup).items()}
        return replace(run, settings=setup.recipe.flat(), eval_items=sizes)

    def diagnose(self, run: Run) -> Diagnosis:
        """Diagnose the run, and print the findings that are new.

        A pattern in the rollouts is printed but left out of the diagnosis, so that it bears on no decision.
        """
        diagnosis, step = diagnose_run(run), run.last_step or 0
        patterns = find_patterns_so_far(EpisodeReader.at(self.folder.path), step) if is_mining_due(step) else []
        for alert in self.alerts.new(run, replace(diagnosis, findings=[*diagnosis.findings, *patterns])):
            self.console.finding(alert.finding)
        return diagnosis

    def plan_intervention(self, setup: RunSetup, step: int, diagnosis: Diagnosis, finding: Finding) -> Intervention:
        """Return a rollback if the guard may recover and a setting addresses the cause, and otherwise a stop."""
        recipe, history, good = setup.recipe, read_interventions(self.folder), self.last_good_checkpoint(diagnosis)
        remedy = choose_remedy(diagnosis, recipe, self.max_completion_tokens)
        refusal = self.why_not_recover(recipe, len(history), good)
        if not (refusal or diagnosis.stated_cause) and self.ablate:
            tested = self.ablate(self.read_run(setup), diagnosis, good or 0)
            remedy = tested if tested.change else replace(remedy, refusal=f"{remedy.refusal} {tested.refusal}")
        stop = Intervention("stop", step, finding.id, finding.evidence, remedy.cause, good)
        if reason := refusal or remedy.refusal:
            return replace(stop, reason=reason)
        before = {key: recipe.flat()[key] for key in remedy.change}
        rollback = replace(stop, action="rollback", before=before, after=remedy.change, reason=remedy.proof, done=False)
        return rollback if remedy.back_to is None else replace(rollback, back_to=remedy.back_to)

    def why_not_recover(self, recipe: Recipe, recoveries: int, good: int | None) -> str:
        if recipe.guard.mode == "stop":
            return "`guard.mode` is stop."
        if recoveries >= recipe.guard.max_recoveries:
            return f"It has used its {recipe.guard.max_recoveries} recoveries (`guard.max_recoveries`)."
        if good is None or not self.folder.checkpoint(0).exists():
            return "The checkpoints that a recovery needs are kept only if `guard.mode` is recover from the start."
        return ""

    def record(self, intervention: Intervention) -> None:
        """Add the intervention to `guard.json`, and print it."""
        write_interventions(self.folder, [*read_interventions(self.folder), intervention])
        self.console.intervened(intervention)

    def last_good_checkpoint(self, diagnosis: Diagnosis) -> int | None:
        good = [step for step in self.planned_checkpoints() if step <= (diagnosis.last_good_step or 0)]
        return next((step for step in reversed(good) if not find_damage(self.folder.checkpoint(step))), None)

    def planned_checkpoints(self) -> list[int]:
        """Return the checkpoints that an uninterrupted run would have too, which leaves out those from a Ctrl-C."""
        return self.folder.checkpoints_marked("scheduled", "guard")
