"""Rank the causes of a whole run, give each finding its part of that ranking, and say what would settle a doubt."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from whyrl.doctor import catalogue
from whyrl.doctor.causes.crashes import match_crash
from whyrl.doctor.causes.evidence import WITHOUT_CAUSES, all_evidence, collect_evidence, usual_causes
from whyrl.doctor.causes.evidence.context import Context
from whyrl.doctor.causes.evidence.registry import LOW_LR, NO_FAULT
from whyrl.doctor.causes.model import CauseModel, is_identified, shipped_model
from whyrl.doctor.diagnosis import NO_EVIDENCE, STATED, Cause, Finding, RankedCause, Tag
from whyrl.doctor.signals import RunSignals
from whyrl.runs import Run

MAX_CAUSES, MAX_REASONS = 5, 3
MIN_PROBABILITY = 0.02  # A run's ranking leaves out the causes that are less likely than this.
LIKELY_CAUSE = 0.25  # A cause this likely is offered for every finding, whatever the catalogue lists under it.
CRASH_PROBABILITY = {True: 0.9, False: 0.5}  # This depends on whether the error message proves its cause.

RUN_CHECKS = "To tell, run the check of the likeliest cause."
CONFIRM_PATTERN = "To tell, score the episodes again without the pattern: `whyrl audit RUN --confirm`, or `--reward`."
EXTRA_INPUTS = {
    "settings": "pass the run's folder or console output, which holds its settings",
    "rollouts": "log the completions with their rewards and references",
    "eval/": "log a held-out score from an independent grader",
    "reward/": "log each reward component",
    "mismatch": "log the gap between the sampler's and the trainer's log-probs",
    "truncated": "log the fraction of truncated completions",
    "zero_variance": "log the fraction of zero-variance groups",
    "grad_norm": "log the gradient norm",
    "entropy": "log the entropy",
    "kl": "log the KL to the reference",
}


@dataclass(frozen=True)
class Ranking:
    """This ranks the causes of what went wrong in training. A crash has causes of its own."""

    log: Context
    shown: Mapping[str, str]  # This gives the clause for each name of evidence that the log shows.
    probabilities: Mapping[str, float]  # by hypothesis, likeliest first
    model: CauseModel

    @classmethod
    def of(cls, signals: RunSignals, findings: Sequence[Finding]) -> "Ranking":
        log, model = Context(signals, findings), shipped_model()
        shown = collect_evidence(log)
        probabilities = model.probabilities(shown, is_real=not log.is_like_benchmark)
        del probabilities[NO_FAULT]
        # The two directions of the learning rate have opposite fixes, so only the likelier is kept.
        del probabilities[min(("learning-rate", LOW_LR), key=probabilities.__getitem__)]
        ranked = sorted(probabilities.items(), key=lambda item: -item[1])
        return cls(log, shown, {name: probability for name, probability in ranked if probability > 0}, model)

    def causes(self) -> list[RankedCause]:
        likeliest = [item for item in self.probabilities.items() if item[1] >= MIN_PROBABILITY][:MAX_CAUSES]
        # Rounding down keeps the sum within 1, and never claims certainty.
        return [
            RankedCause(
                **vars(self._describe(name)), probability=min(int(100 * p), 99) / 100, direction=_direction(name)
            )
            for name, p in likeliest
        ]

    def is_first_identified(self, *, by_curves: bool) -> bool:
        """Return whether evidence singles out the likeliest cause. Without `by_curves`, settings or rollouts must."""
        needs = {name: all_evidence()[name].needs for name in self.shown}
        names = [name for name in needs if by_curves or any(need == "rollouts" or "." in need for need in needs[name])]
        return any(is_identified(first, names) for first in list(self.probabilities)[:1])

    def causes_of(self, finding: Finding) -> list[Cause]:
        """Return the causes that the catalogue lists for a finding, and any likely one, in the order of the run's."""
        usual = usual_causes(finding.id)
        if finding.id in WITHOUT_CAUSES:
            return [describe_guess(cause, self.log.run.framework) for cause in usual[: MAX_CAUSES - 1]]
        fitting = [
            name for name, probability in self.probabilities.items() if name in usual or probability >= LIKELY_CAUSE
        ]
        return [self._describe(name) for name in fitting[: MAX_CAUSES - 1]]

    def _describe(self, hypothesis: str) -> Cause:
        """Quote the evidence that adds most to the hypothesis. The symptoms are left out, as they are shown anyway."""
        facts = (name for name in self.shown if all_evidence()[name].relation(hypothesis) in ("identifies", "suggests"))
        weights = {name: weight for name in facts if (weight := self.model.weight(name, hypothesis)) > 0}
        strongest = sorted(weights, key=lambda name: -weights[name])
        reasons = list(dict.fromkeys(self.shown[name] for name in strongest))[:MAX_REASONS]
        entry = catalogue.entry(hypothesis.partition("/")[0]).when(_direction(hypothesis))
        why = f"Here {'; '.join(reasons)}." if reasons else NO_EVIDENCE
        is_guess = self.probabilities[hypothesis] < STATED
        return Cause(entry.id, why, entry.check, entry.fix_for(self.log.run.framework), is_guess)

    def describe_next_check(self) -> str:
        """Name what the log lacks that would best tell the likeliest causes apart, or else point to their checks."""
        if {finding.id for finding in self.log.findings} == {"rewarded-pattern"}:
            return CONFIRM_PATTERN
        rivals, separation = list(self.probabilities)[:3], defaultdict[str, float](float)
        for name, evidence in all_evidence().items():
            missing = {"settings" if "." in need else need for need in evidence.needs if not self.log.holds(need)}
            linked = [rival for rival in rivals if evidence.relation(rival)]
            if len(missing) == 1 and len({evidence.relation(rival) for rival in rivals}) > 1:
                weights = (self.probabilities[rival] * min(abs(self.model.weight(name, rival)), 3) for rival in linked)
                separation[missing.pop()] += sum(weights)
        if "train.lr" in self.log.run.settings:  # The settings are known, and this trainer has no such key.
            separation.pop("settings", None)
        if any(len(sample.components) > 1 for sample in self.log.run.samples):  # The rollouts hold the components.
            separation.pop("reward/", None)
        best = max(separation.keys() & EXTRA_INPUTS.keys(), key=lambda need: (separation[need], need), default=None)
        return f"To tell, run the checks, or {EXTRA_INPUTS[best]}." if best else RUN_CHECKS


def _direction(hypothesis: str) -> catalogue.Direction:
    return "low" if hypothesis == LOW_LR else "high"


def describe_guess(cause: str, framework: str) -> Cause:
    entry = catalogue.entry(cause)
    return Cause(cause, NO_EVIDENCE, entry.check, entry.fix_for(framework), is_guess=True)


def rank_crash_causes(run: Run) -> list[RankedCause]:
    """Return the causes that the error points to. Each takes its probability from what the earlier ones left."""
    ranked: dict[str, RankedCause] = {}
    for match in match_crash(run.crash, run.framework) if run.crash else ():
        left = 1 - sum(cause.probability for cause in ranked.values())
        probability = round(left * CRASH_PROBABILITY[match.is_proof], 2)
        if match.cause not in ranked and probability >= MIN_PROBABILITY:
            cause = Cause(match.cause, match.why, match.check, match.fix, is_guess=probability < STATED)
            ranked[match.cause] = RankedCause(**vars(cause), probability=probability)
    return sorted(ranked.values(), key=lambda cause: -cause.probability)


def with_causes(finding: Finding, run: Run, ranking: Ranking) -> Finding:
    """Return a finding with its causes. A harmless one needs none, but a noisy eval still has a fix."""
    if finding.tag is Tag.ALREADY_PENALISED or (finding.severity == "info" and finding.id != "noisy-eval"):
        return finding
    if finding.id == "crash":
        return replace(finding, causes=[Cause(c.id, c.why, c.check, c.fix, c.is_guess) for c in rank_crash_causes(run)])
    return replace(finding, causes=ranking.causes_of(finding))
