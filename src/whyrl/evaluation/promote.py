"""`whyrl promote` applies the gates that a run's recipe set before the run began. It needs no PyTorch."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from statistics import fmean, median
from typing import Any, Literal

from pydantic import ValidationError

from whyrl.doctor.diagnose import diagnose_run
from whyrl.doctor.logs import read
from whyrl.errors import InputError
from whyrl.formatting import interval
from whyrl.recipe.sections import PromoteConfig
from whyrl.runs.folder import RunFolder, read_lines
from whyrl.runs.gains import compare_models
from whyrl.runs.measurement import Measurement, changed_keys
from whyrl.runs.records import changed_settings, confounds, read_interventions, read_preflight, read_result
from whyrl.runs.scores import ScoreSelection, read_scores
from whyrl.stats.paired import Comparison, num_comparisons

MIN_LAST_STEPS = 10  # the fewest steps that a metric is judged on; a longer run uses its last tenth
DISPROVED_BY_FINISHING = ("disk-full", "out-of-memory")

# "off": the recipe skips the gate, or gives it nothing to judge. "unmeasured": it applies, and its data is missing.
Status = Literal["passed", "failed", "unmeasured", "off"]


@dataclass(frozen=True)
class GateResult:
    status: Status
    evidence: str
    value: float | None = None
    limit: float | None = None


@dataclass(frozen=True)
class Decision:
    verdict: Literal["promote", "reject"]
    failed: list[str]  # includes the unmeasured gates
    gates: dict[str, GateResult]


class Unmeasured(Exception):
    """The data that a gate needs is missing."""


@dataclass
class CandidateRun:
    """A run that is being judged, with its limits and access to its metrics and evaluations."""

    folder: RunFolder
    limits: PromoteConfig
    algorithm: dict[str, Any]
    target: str
    sets: list[str]

    @cached_property
    def metrics(self) -> list[dict[str, Any]]:
        return [row for row in read_lines(self.folder.metrics) if row.get("step")]

    def last_values(self, signal: str) -> list[float]:
        """Return a metric's values over the last steps that the exported model was trained for."""
        result = read_result(self.folder)
        rows = [row for row in self.metrics if not result or row["step"] <= result.model_step]
        rows = rows[-max(MIN_LAST_STEPS, len(rows) // 10) :]
        values = [float(row[signal]) for row in rows if signal in row]
        if not values or any(map(math.isnan, values)):
            raise Unmeasured(f"The last steps of metrics.jsonl have no usable `{signal}`.")
        return values

    def eval_file(self, when: str, name: str) -> Path:
        if name not in self.sets:
            raise Unmeasured("The run had no held-out set. Set `task.eval`, and train again.")
        if not (path := self.folder.evals(when) / f"{name}.jsonl").is_file():
            raise Unmeasured(f"{path} is missing.")
        return path

    def read_measurement(self, when: str, name: str) -> Measurement:
        return read_scores(self.eval_file(when, name), ScoreSelection(), [])[0]

    def compare_set(self, name: str) -> Comparison:
        """Compare a set before and after training. The sets share the 5% error rate, as in `train`'s summary."""
        before, after = self.read_measurement("before", name), self.read_measurement("after", name)
        if changed := changed_keys(before.method, after.method):
            raise Unmeasured(
                f"`{name}` was measured with another {' and '.join(changed)} after training than before. "
                "Measure both models alike with `whyrl eval --recipe RUN`, and use `whyrl compare`."
            )
        after.confounds, result = confounds(self.folder, name), read_result(self.folder)
        return compare_models(before, after, num_comparisons(len(self.sets)) * (result.candidates if result else 1))

    def fraction_of_samples(self, holds: Callable[[dict[str, Any]], bool]) -> float:
        """Return the fraction of the target set's final samples for which `holds` is true."""
        path = self.eval_file("after", self.target)
        try:
            return fmean(map(holds, read_lines(path)))
        except (KeyError, ValueError, TypeError):
            raise Unmeasured(f"{path} does not record it.") from None


def decide_promotion(path: Path) -> Decision:
    """Apply every gate to a run folder. If the run has not finished, no other gate is applied."""
    candidate = read_candidate(RunFolder(path))
    results = {"finished": check_finished(candidate)}
    if results["finished"].status == "passed":
        results |= {name: apply_gate(name, candidate) for name in GATES}
    failed = [name for name, result in results.items() if result.status in ("failed", "unmeasured")]
    return Decision("reject" if failed else "promote", failed, results)


def read_candidate(folder: RunFolder) -> CandidateRun:
    manifest = folder.read_manifest()
    try:
        limits = PromoteConfig.model_validate(manifest["promote"])
        return CandidateRun(folder, limits, manifest["algorithm"], manifest["target_set"], list(manifest["eval_items"]))
    except (KeyError, TypeError, ValidationError):
        raise InputError(
            f"{folder.manifest} holds no readable gates, and gates count only if they were fixed before the run. "
            "Use `whyrl compare` on this run instead."
        ) from None


def apply_gate(name: str, run: CandidateRun) -> GateResult:
    if name in run.limits.skip:
        return GateResult("off", "It is in `promote.skip`.")
    if run.algorithm["name"] == "sft" and name in ("variance", "kl"):
        return GateResult("off", "It does not apply to SFT.")
    try:
        return GATES[name](run)
    except (Unmeasured, InputError) as reason:
        return GateResult("unmeasured", str(reason))


def _gate_result(passes: bool, evidence: str, value: float | None = None, limit: float | None = None) -> GateResult:
    return GateResult("passed" if passes else "failed", evidence, value, limit)


def check_finished(run: CandidateRun) -> GateResult:
    step = run.metrics[-1]["step"] if run.metrics else 0
    if stops := [each for each in read_interventions(run.folder) if each.action == "stop"]:
        stop = stops[-1]
        return _gate_result(False, f"The guard stopped it at step {stop.step} for {stop.symptom}. See postmortem.md.")
    result = read_result(run.folder)
    if not run.folder.model.is_dir() or (result and result.step != step):
        return _gate_result(False, f"It has reached step {step}, and has not finished. Let it finish, or use --resume.")
    if result and result.model_step != step:
        return _gate_result(True, f"It ended at step {step}, and exported step {result.model_step}. {result.reason}")
    return _gate_result(True, f"It ended at step {step}, and exported its model.")


def check_preflight(run: CandidateRun) -> GateResult:
    if not run.folder.preflight.exists():
        return GateResult("off", "The run has no record of its start-up checks.")
    findings = [each for each in read_preflight(run.folder) if each.id not in DISPROVED_BY_FINISHING]
    critical = [f"{each.id}: {each.evidence}" for each in findings if each.severity == "critical"]
    return _gate_result(not critical, " ".join(critical) or "The checks before step 1 found nothing critical.")


def check_items(run: CandidateRun) -> GateResult:
    run.compare_set(run.target)
    before, after = (run.read_measurement(when, run.target).scores for when in ("before", "after"))
    count = sum(set(before[item]) != {None} != set(after[item]) for item in before)
    limit = run.limits.min_items
    return _gate_result(count >= limit, f"`{run.target}` has {count:,} scored items; it needs {limit:,}.", count, limit)


def check_gain(run: CandidateRun) -> GateResult:
    change, limit = run.compare_set(run.target), run.limits.min_gain
    needed = "an interval above 0" + (f", and {limit:+g}" if limit else "")
    evidence = f"{_describe_change(run.target, change)}; it needs {needed}."
    evidence = " ".join([evidence, *change.confounds])
    return _gate_result(change.verdict == "better" and change.delta >= limit, evidence, change.delta, limit)


def check_regression(run: CandidateRun) -> GateResult:
    changes = {name: run.compare_set(name) for name in run.sets if name != run.target}
    if not changes:
        return GateResult("off", "`task.eval` names no other set, so nothing was watched for forgetting.")
    fall, limit = max(0.0, *(-change.delta for change in changes.values())), run.limits.max_regression
    evidence = "; ".join(_describe_change(name, change) for name, change in changes.items())
    return _gate_result(fall <= limit, f"{evidence}; none may fall by more than {limit:g}.", fall, limit)


def check_variance(run: CandidateRun) -> GateResult:
    values, limit = run.last_values("zero_variance"), run.limits.max_zero_variance
    fraction = round(fmean(values), 12)
    evidence = f"{fraction:.1%} of groups have zero variance in the last {len(values)} steps; at most {limit:.1%}."
    return _gate_result(fraction <= limit, evidence, fraction, limit)


def check_kl(run: CandidateRun) -> GateResult:
    # The guard may have added a KL term that the manifest does not know of.
    if not run.algorithm["kl_coef"] and "algorithm.kl_coef" not in changed_settings(read_interventions(run.folder)):
        return GateResult("off", "With `algorithm.kl_coef` at 0 there is no reference, so drift was not measured.")
    values, limit = run.last_values("kl"), run.limits.max_kl
    level = median(values)  # single values in the thousands occur in healthy runs
    evidence = f"The median KL of the last {len(values)} steps is {level:.3g} nats per token; at most {limit:g}."
    return _gate_result(level <= limit, evidence, level, limit)


def check_format(run: CandidateRun) -> GateResult:
    fraction = run.fraction_of_samples(lambda record: record["score"] is None or bool(record["no_answer"]))
    limit, what = run.limits.max_format_errors, "are unscored or finish with no answer"
    if run.fraction_of_samples(lambda record: record["no_answer"] is None):
        what = "are unscored (your own grader does not say which lack an answer)"
    evidence = f"{fraction:.1%} of the final samples {what}; at most {limit:.1%}."
    return _gate_result(fraction <= limit, evidence, fraction, limit)


def check_truncation(run: CandidateRun) -> GateResult:
    fraction, limit = run.fraction_of_samples(lambda record: record["truncated"]), run.limits.max_truncated
    evidence = f"{fraction:.1%} of the final samples are truncated; at most {limit:.1%}."
    return _gate_result(fraction <= limit, evidence, fraction, limit)


def check_diagnosis(run: CandidateRun) -> GateResult:
    diagnosis = diagnose_run(read(run.folder.path)[0])
    return _gate_result(diagnosis.verdict != "broken", f"The verdict is {diagnosis.verdict}. {diagnosis.summary}")


def _describe_change(name: str, change: Comparison) -> str:
    before, after = change.means
    return f"`{name}` went from {before:.3f} to {after:.3f}: {change.delta:+.3f} ({interval(*change.ci, '+.3f')})"


GATES: dict[str, Callable[[CandidateRun], GateResult]] = {
    "preflight": check_preflight,
    "items": check_items,
    "gain": check_gain,
    "regression": check_regression,
    "variance": check_variance,
    "kl": check_kl,
    "format": check_format,
    "truncation": check_truncation,
    "doctor": check_diagnosis,
}
