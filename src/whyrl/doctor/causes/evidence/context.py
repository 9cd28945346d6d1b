"""`Context` is a run with its findings, and the summaries that several pieces of evidence share."""

import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from whyrl.doctor.diagnosis import Finding
from whyrl.doctor.grading import RewardChecks
from whyrl.doctor.signals import CLEAR, LIKELY, RunSignals
from whyrl.doctor.verdict import find_harm
from whyrl.formatting import counted, number
from whyrl.stats.series import Change, Floats, Series, running_mean

TOY_LENGTH = 40  # tokens
TINY_MODEL_LR = 1.2e-4  # A rate this high suggests a model of a few million weights, or an adapter.
HARM = ("reward-collapse", "eval-regression", "reward-hacking", "non-finite", "no-reward-variance")


class Context:
    """A missing number is NaN here, so that every comparison with it is false."""

    def __init__(self, signals: RunSignals, findings: Sequence[Finding]) -> None:
        self.findings = [finding for finding in findings if finding.severity != "info"]
        harm = find_harm(self.findings)
        self.ends_in_nan = bool(harm and harm.id == "non-finite" and harm.tag is None)
        if harm and self.ends_in_nan and (onset := harm.onset_step or 0) > signals.steps[0] + 1:
            # Whatever follows a lasting NaN is its effect, and would only mislead.
            signals = RunSignals(signals.run.until(onset))
            self.findings = [finding for finding in self.findings if (finding.onset_step or 0) <= onset]
        self.signals, self.run = signals, signals.run
        self.score_name = signals.correctness or "reward"

    def __getitem__(self, name: str) -> Series:
        return self.signals[name]

    def holds(self, need: str) -> bool:
        """Return whether the log has a signal, a setting, `rollouts`, or any member of a family such as `eval/`."""
        families = {"rollouts": self.run.samples, "eval/": self.signals.evals, "reward/": self.signals.components}
        return bool(families.get(need) or self[need] or need in self.run.settings)

    def setting(self, key: str) -> float:
        value = self.signals.setting(key)
        return math.nan if value is None else value

    def finding(self, symptom: str) -> Finding | None:
        return next((finding for finding in self.findings if finding.id == symptom), None)

    def found(self, symptom: str) -> str | None:
        """Return the first sentence of a serious finding, in a form that fits inside another sentence."""
        if (finding := self.finding(symptom)) is None:
            return None
        sentence = finding.evidence.partition(". ")[0].rstrip(".")
        return sentence if sentence[:2].isupper() else sentence[0].lower() + sentence[1:]

    def early(self, name: str) -> float:
        """Return a signal's mean over its first few points."""
        return _mean(self[name].values[: _few(self[name], 12)])

    def late(self, name: str) -> float:
        return _mean(self._last_values(name))

    def _last_values(self, name: str) -> Floats:
        """Return a signal's last few values, and none from before a break that came just now."""
        curve = self[name]
        broke = max((finding.onset_step or 0 for finding in self.findings if finding.severity == "critical"), default=0)
        return curve.values[-min(_few(curve, 6), 30, max(2, len(curve.between(broke)))) :]

    def describe_early(self, name: str) -> str:
        points = counted(_few(self[name], 12), "logged step")
        return f"{name} averages {number(self.early(name))} over the first {points}"

    def describe_late(self, name: str) -> str:
        points = counted(len(self._last_values(name)), "logged step")
        return f"{name} averages {number(self.late(name))} over the last {points}"

    def describe_course(self, name: str) -> str:
        first, last = number(self.early(name)), number(self.late(name))
        return f"{name} went from a mean of {first} at the start to {last} at the end"

    def growth(self, name: str) -> float:
        """Return the ratio of a positive signal's late level to its early one."""
        return self.late(name) / self.early(name) if len(self[name]) >= 6 and self.early(name) > 0 else math.nan

    def rose(self, name: str) -> bool:
        return self[name].gain.z >= CLEAR and self.late(name) > self.early(name)

    def fell(self, name: str) -> bool:
        """Return whether a signal ends clearly below its start, or below a level that it held on the way."""
        curve = self[name]
        if len(curve) < 2:
            return False
        fall = curve.fall(points=1 if name in self.signals.evals else 5)
        return curve.gain.z <= -CLEAR or bool(fall and fall.z >= CLEAR + 1)

    def as_rate(self, score: float) -> float:
        """Return a training score as a fraction of answers that are right, if its scale is a common one."""
        values = self[self.score_name].values
        low, high = (-1 if values.min(initial=0) < 0 else 0), (2 if values.max(initial=0) > 1 else 1)
        is_common = len(values) and values.min() >= low and values.max() <= high and high - low < 3
        return (score - low) / (high - low) if is_common else math.nan

    @cached_property
    def first_rate(self) -> float:
        return self.as_rate(self.early(self.score_name))

    @cached_property
    def last_rate(self) -> float:
        return self.as_rate(self.late(self.score_name))

    @cached_property
    def score_fell(self) -> bool:
        return self.fell(self.score_name) or self.finding("reward-collapse") is not None

    @cached_property
    def is_flat(self) -> bool:
        """Return whether a score that could have risen has done neither that nor fallen."""
        score = self[self.score_name]
        is_stuck = self.last_rate <= 0.02 or self.last_rate >= 0.9 or self.ends_in_nan
        return len(score) >= 15 and not (self.signals.gained(z=LIKELY) or self.score_fell or is_stuck)

    @cached_property
    def cliff(self) -> Change | None:
        """Return a fall of the score that was four fifths complete within two logged steps."""
        score = self[self.score_name]
        if len(score) < 8 or not self.score_fell:
            return None
        levels = running_mean(score.values, 3)
        index = 3 + int((levels[:-3] - levels[3:] - (levels[3:] - levels[-1]).clip(min=0)).argmax())
        earlier, rest = score.values[:index], score.values[index:]
        before, floor = float(earlier[:-1][-7:].mean()), float(np.median(score.values[-5:]))
        depth = before - floor
        is_sheer = rest[1:6].max() - floor <= 0.2 * depth and earlier[-2:].mean() - floor >= 0.65 * depth
        is_deep = depth >= 0.5 * (np.median(earlier) - floor) > 0
        return Change(int(score.steps[index]), before, floor, math.inf, len(rest)) if is_sheer and is_deep else None

    @cached_property
    def sharpened(self) -> bool:
        """Return whether training slowly took away most of the entropy, and with it the variance within groups.

        A sampler's setting does the same, but from the start or within one step.
        """
        entropy, zero_variance = self["entropy"].values, self["zero_variance"].values
        if not (self.growth("entropy") <= 0.35 and self.late("zero_variance") >= 0.85 and len(zero_variance) >= 20):
            return False
        highest_later = np.maximum.accumulate(entropy[:0:-1])[::-1]
        is_sudden = np.any(highest_later < 0.25 * entropy[:-1])
        mixed = zero_variance[zero_variance < 1]  # A shared seed leaves no such step after it begins.
        return bool(not is_sudden and len(mixed) >= 10 and mixed[:3].mean() <= 0.7 and mixed[-5:].mean() >= 0.8)

    @cached_property
    def harm_step(self) -> int | None:
        return min((f.onset_step for f in self.findings if f.id in HARM and f.onset_step is not None), default=None)

    @cached_property
    def is_unstable(self) -> bool:
        """Return whether results fell, or the policy or its updates went out of bounds."""
        signs = (
            "eval-regression",
            "kl-blowup",
            "entropy-explosion",
            "entropy-collapse",
            "gradient-spike",
            "non-finite",
        )
        return self.score_fell or any(map(self.finding, signs))

    @cached_property
    def is_like_benchmark(self) -> bool:
        """Return whether this seems to be a toy task or model, like those on which most weights were fitted."""
        if self["response_length"]:
            is_pretrained = self.peak_lr < TINY_MODEL_LR and self.run.framework != "whyrl"
            return self.signals.in_tokens(self.early("response_length")) <= TOY_LENGTH and not is_pretrained
        return self.peak_lr >= TINY_MODEL_LR

    @property
    def may_use_k3(self) -> bool:
        return self.run.settings.get("algorithm.kl_estimator") not in ("k1", "k2")

    @cached_property
    def peak_lr(self) -> float:
        """verl prints rates with three decimals, so a logged 0 defers to the setting."""
        return float(self["lr"].values.max(initial=0)) or self.setting("train.lr")

    def ratio_across(self, name: str, step: int) -> float:
        """Return a signal's mean over three points from `step`, divided by its mean over the five before."""
        before = _mean(self[name].between(last=step - 1).values[-5:])
        return _mean(self[name].between(step).values[:3]) / before if before > 0 else math.nan

    @property
    def graded(self) -> RewardChecks:
        return self.signals.reward_checks


def _few(curve: Series, parts: int) -> int:
    return min(len(curve), max(3, len(curve) // parts))


def _mean(values: Floats) -> float:
    return float(values.mean()) if len(values) else math.nan
