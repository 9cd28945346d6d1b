"""The gates that a finished run must pass, as they were written before it began. It needs no PyTorch."""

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
from whyrl.recipe.schema import PromoteConfig
from whyrl.runs.folder import RunFolder, read_lines
from whyrl.runs.gains import compare_models
from whyrl.runs.measurement import Measurement, changed_keys
from whyrl.runs.records import changed_settings, confounds, read_interventions, read_preflight, read_result
from whyrl.runs.scores import ScoreSelection, read_scores
from whyrl.stats.paired import Comparison, looks

LAST_STEPS = 10  # at least; a tenth of a longer run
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
    failed: list[str]  # the unmeasured too
    gates: dict[str, GateResult]


class Unmeasured(Exception):
    """A gate's data is missing."""


@dataclass
class Candidate:
    folder: RunFolder
    limits: PromoteConfig
    algorithm: dict[str, Any]
    target: str
    sets: list[str]

    @cached_property
    def metrics(self) -> list[dict[str, Any]]:
        return [row for row in read_lines(self.folder.metrics) if row.get("step")]

    def lately(self, signal: str) -> list[float]:
        """Return the values of the last steps that the exported model was trained for."""
        result = read_result(self.folder)
        rows = [row for row in self.metrics if not result or row["step"] <= result.model_step]
        rows = rows[-max(LAST_STEPS, len(rows) // 10) :]
        values = [float(row[signal]) for row in rows if signal in row]
        if not values or any(map(math.isnan, values)):
            raise Unmeasured(f"The last steps of metrics.jsonl have no usable `{signal}`.")
        return values

    def file(self, when: str, name: str) -> Path:
        if name not in self.sets:
            raise Unmeasured("The run had no held-out set. Set `task.eval`, and train again.")
        if not (path := self.folder.evals(when) / f"{name}.jsonl").is_file():
            raise Unmeasured(f"{path} is missing.")
        return path

    def measurement(self, when: str, name: str) -> Measurement:
        return read_scores(self.file(when, name), ScoreSelection(), [])[0]

    def change(self, name: str) -> Comparison:
        """The sets share the 5% of false verdicts, as in the summary that `train` prints."""
        before, after = self.measurement("before", name), self.measurement("after", name)
        if changed := changed_keys(before.method, after.method):
            raise Unmeasured(
                f"`{name}` was measured with another {' and '.join(changed)} after training than before. "
                "Measure both models alike with `whyrl eval --recipe RUN`, and use `whyrl compare`."
            )
        after.confounds, result = confounds(self.folder, name), read_result(self.folder)
        return compare_models(before, after, looks(len(self.sets)) * (result.candidates if result else 1))

    def share(self, holds: Callable[[dict[str, Any]], bool]) -> float:
        """Of the target set's final samples."""
        path = self.file("after", self.target)
        try:
            return fmean(map(holds, read_lines(path)))
        except (KeyError, ValueError, TypeError):
            raise Unmeasured(f"{path} does not record it.") from None


def decide(path: Path) -> Decision:
    candidate = read_candidate(RunFolder(path))
    rulings = {"finished": finished(candidate)}
    if rulings["finished"].status == "passed":
        rulings |= {name: apply(name, candidate) for name in GATES}
    failed = [name for name, ruling in rulings.items() if ruling.status in ("failed", "unmeasured")]
    return Decision("reject" if failed else "promote", failed, rulings)


def read_candidate(folder: RunFolder) -> Candidate:
    manifest = folder.read_manifest()
    try:
        limits = PromoteConfig.model_validate(manifest["promote"])
        return Candidate(folder, limits, manifest["algorithm"], manifest["target_set"], list(manifest["eval_items"]))
    except (KeyError, TypeError, ValidationError):
        raise InputError(
            f"{folder.manifest} holds no readable gates, and gates count only if they were fixed before the run. "
            "Use `whyrl compare` on this run instead."
        ) from None


def apply(name: str, run: Candidate) -> GateResult:
    if name in run.limits.skip:
        return GateResult("off", "It is in `promote.skip`.")
    if run.algorithm["name"] == "sft" and name in ("variance", "kl"):
        return GateResult("off", "It does not apply to SFT.")
    try:
        return GATES[name](run)
    except (Unmeasured, InputError) as reason:
        return GateResult("unmeasured", str(reason))


def rule(passes: bool, evidence: str, value: float | None = None, limit: float | None = None) -> GateResult:
    return GateResult("passed" if passes else "failed", evidence, value, limit)


def finished(run: Candidate) -> GateResult:
    step = run.metrics[-1]["step"] if run.metrics else 0
    if stops := [each for each in read_interventions(run.folder) if each.action == "stop"]:
        return rule(False, f"The guard stopped it at step {stops[-1].step} for {stops[-1].symptom}. See postmortem.md.")
    result = read_result(run.folder)
    if not run.folder.model.is_dir() or (result and result.step != step):
        return rule(False, f"It has reached step {step}, and has not finished. Let it finish, or go on with --resume.")
    if result and result.model_step != step:
        return rule(True, f"It ended at step {step}, and exported step {result.model_step}. {result.reason}")
    return rule(True, f"It ended at step {step}, and exported its model.")


def preflight(run: Candidate) -> GateResult:
    if not run.folder.preflight.exists():
        return GateResult("off", "The run has no record of its start-up checks.")
    findings = [each for each in read_preflight(run.folder) if each.id not in DISPROVED_BY_FINISHING]
    critical = [f"{each.id}: {each.evidence}" for each in findings if each.severity == "critical"]
    return rule(not critical, " ".join(critical) or "The checks before step 1 found nothing critical.")


def items(run: Candidate) -> GateResult:
    run.change(run.target)
    before, after = (run.measurement(when, run.target).scores for when in ("before", "after"))
    count = sum(set(before[item]) != {None} != set(after[item]) for item in before)
    least = run.limits.min_items
    return rule(count >= least, f"`{run.target}` has {count:,} scored items; it needs {least:,}.", count, least)


def gain(run: Candidate) -> GateResult:
    change, least = run.change(run.target), run.limits.min_gain
    evidence = f"{moved(run.target, change)}; it needs an interval above 0" + (f", and {least:+g}." if least else ".")
    evidence = " ".join([evidence, *change.confounds])
    return rule(change.verdict == "better" and change.delta >= least, evidence, change.delta, least)


def regression(run: Candidate) -> GateResult:
    changes = {name: run.change(name) for name in run.sets if name != run.target}
    if not changes:
        return GateResult("off", "`task.eval` names no other set, so nothing was watched for forgetting.")
    fall, most = max(0.0, *(-change.delta for change in changes.values())), run.limits.max_regression
    evidence = "; ".join(moved(name, change) for name, change in changes.items())
    return rule(fall <= most, f"{evidence}; none may fall by more than {most:g}.", fall, most)


def variance(run: Candidate) -> GateResult:
    ties, most = run.lately("zero_variance"), run.limits.max_zero_variance
    share = round(fmean(ties), 12)
    evidence = f"{share:.1%} of groups are tied over the last {len(ties)} steps; the limit is {most:.1%}."
    return rule(share <= most, evidence, share, most)


def kl(run: Candidate) -> GateResult:
    # The guard may have added a KL term that the manifest does not know of.
    if not run.algorithm["kl_coef"] and "algorithm.kl_coef" not in changed_settings(read_interventions(run.folder)):
        return GateResult("off", "With `algorithm.kl_coef` at 0 there is no reference, so drift was not measured.")
    values, most = run.lately("kl"), run.limits.max_kl
    level = median(values)  # single values in the thousands occur in healthy runs
    evidence = f"The median KL of the last {len(values)} steps is {level:.3g} nats a token; at most {most:g}."
    return rule(level <= most, evidence, level, most)


def format_errors(run: Candidate) -> GateResult:
    share = run.share(lambda record: record["score"] is None or bool(record["no_answer"]))
    most, is_opaque = run.limits.max_format_errors, run.share(lambda record: record["no_answer"] is None)
    what = (
        "are unscored (your own grader does not say which lack an answer)"
        if is_opaque
        else "are unscored or finish with no answer"
    )
    return rule(share <= most, f"{share:.1%} of the final samples {what}; at most {most:.1%}.", share, most)


def truncation(run: Candidate) -> GateResult:
    share, most = run.share(lambda record: record["truncated"]), run.limits.max_truncated
    return rule(share <= most, f"{share:.1%} of the final samples are cut off; at most {most:.1%}.", share, most)


def doctor(run: Candidate) -> GateResult:
    diagnosis = diagnose_run(read(run.folder.path)[0])
    return rule(diagnosis.verdict != "broken", f"The verdict is {diagnosis.verdict}. {diagnosis.summary}")


def moved(name: str, change: Comparison) -> str:
    (before, after), (low, high) = change.means, change.ci
    return f"`{name}` went from {before:.3f} to {after:.3f}: {change.delta:+.3f} ({low:+.3f} to {high:+.3f})"


GATES: dict[str, Callable[[Candidate], GateResult]] = {
    "preflight": preflight,
    "items": items,
    "gain": gain,
    "regression": regression,
    "variance": variance,
    "kl": kl,
    "format": format_errors,
    "truncation": truncation,
    "doctor": doctor,
}
