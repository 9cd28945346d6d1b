"""A run's chart: its curves, and the facts about its progress that every detector leans on.

How far a held-out score can be trusted.
"""

import re
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from whyrl.formatting import number
from whyrl.runs import Run
from whyrl.stats.series import Change, Floats, Series, standing

ASSUMED_ITEMS = 200  # of a set whose size is not logged, until its scores show their own scatter
SMALL_SET = 50

CLEAR = 3.0  # standard errors that make a gain clear
LIKELY = 2.5  # and likely; the best of several fits to noise passes 2 too often
FEWEST_POINTS = 8  # of a training curve, to tell its trend from its noise
RARE = 0.01  # a rate of success that is mere luck
AFTERMATH = 5  # points after a regression began in which its cause should still show
STILL_KL = 0.005  # nats a token, under which a policy has barely moved

_CORRECTNESS = re.compile(r"correct|accura|math|solved|success|outcome|exact|(?<![a-z])(acc|em|f1|pass)(?![a-z])")
_STYLE = re.compile(r"format|length|tag|xml|style|penalty|tool")
_EMPTY = Series(np.zeros(0, np.int64), np.zeros(0))


def max_score(scores: Floats) -> float | None:
    """1 for fractions, 100 for percentages, None for any other scale."""
    if scores.min() < 0 or scores.max() > 100:
        return None
    if scores.max() <= 1:
        return 1.0
    return 100.0 if scores.max() > 10 else None


def visible_items(shares: Floats) -> int | None:
    """The size of a small set, where every score is a whole number of items, as 0.233 and 0.267 are of 30."""
    distinct = np.unique(shares[(shares > 0) & (shares < 1)])
    if np.allclose(distinct, distinct.round(2), atol=1e-6):  # that may be mere rounding
        return None
    # One score alone fits many sizes, so it must fit exactly, and the tiniest sets are not believed.
    fewest, tolerance = (5, 5.1e-4) if len(distinct) > 1 else (25, 1e-6)
    sizes = np.arange(fewest, 65)[:, None]
    fits = (np.abs(distinct - (distinct * sizes).round() / sizes) < tolerance).all(axis=1)
    return int(sizes[fits.argmax(), 0]) if fits.any() else None


def with_error(scores: Series, items: int | None) -> Series:
    """The scores with the standard error of one evaluation: from the set's size, their own scatter, or both."""
    values = scores.values
    marks = max_score(values)
    # The typical move between evaluations is about one error, once they are too many for real moves to be typical.
    scatter = 1.05 * float(np.median(np.abs(np.diff(values)))) if len(values) >= (12 if items else 8) else 0.0
    if marks is None and items and np.abs(values).max() <= 1:  # the mean of scores such as ±1
        variance = max(1 - float(values.mean()) ** 2, 1 / items)
        return Series(scores.steps, values, max(scatter, float(np.sqrt(variance / items))))
    if marks is None:
        guess = float(np.abs(values).max()) * (0.01 if scatter else 0.07)
        return Series(scores.steps, values, max(scatter, guess, 1e-9))
    items = items or visible_items(values / marks)

    def error(size: int) -> float:
        share = np.clip(values.mean() / marks, 1 / (size + 2), 1 - 1 / (size + 2))
        return marks * float(np.sqrt(share * (1 - share) / size))

    # Scatter beyond what even a small set would show is the model swinging, not the measurement.
    scatter = min(scatter, error(min(items or SMALL_SET, SMALL_SET)))
    return Series(scores.steps, values, max(scatter, error(items or ASSUMED_ITEMS * (10 if scatter else 1))))


@dataclass(frozen=True)
class Gain:
    """Progress on one signal. `change.z` is positive for the better, also where lower is better."""

    signal: str
    change: Change


def is_correctness(name: str) -> bool:
    """Whether a reward component's name says that it pays for the right answer."""
    return bool(_CORRECTNESS.search(name.lower())) and not is_style(name)


def is_style(name: str) -> bool:
    """Whether it says that it pays for the answer's form."""
    return bool(_STYLE.search(name.lower()))


class RunSignals:
    def __init__(self, run: Run) -> None:
        self.run = run
        self._curves: dict[str, Series] = {}
        for name, signal in run.signals.items():
            if (finite := np.isfinite(signal.values)).any():
                # Squares of the clipped values still fit in a float.
                curve = Series(signal.steps[finite], np.clip(signal.values[finite], -1e100, 1e100))
                self._curves[name] = with_error(curve, run.eval_items.get(name)) if name.startswith("eval/") else curve
        self.evals = self._family("eval")
        self.components = self._family("reward")

    def __getitem__(self, name: str) -> Series:
        """The signal's finite points; empty, and so false, if the log lacks it."""
        return self._curves.get(name, _EMPTY)

    def _family(self, family: str) -> dict[str, Series]:
        return {name: curve for name, curve in self._curves.items() if name.startswith(f"{family}/")}

    def setting(self, key: str) -> float | None:
        """A numeric setting, if the log holds it."""
        value = self.run.settings.get(key)
        return float(value) if isinstance(value, int | float) and np.isfinite(value) else None

    def has(self, need: str) -> bool:
        """Return whether the log has enough of a signal to judge it. `need` is a signal's name or a key below."""
        special = {
            "eval": any(len(scores) >= 2 for scores in self.evals.values()),
            "reward/<component>": any(len(curve) >= FEWEST_POINTS for curve in self.components.values()),
            "reward/<correctness>": len(self[self.correctness or ""]) >= FEWEST_POINTS,
            "rollouts": bool(self.run.samples),
        }
        return len(self[need]) >= FEWEST_POINTS or special.get(need, False)

    def in_usual_unit(self, name: str) -> bool:
        return name in self.run.signals and not self.run.signals[name].unit

    @cached_property
    def steps(self) -> list[int]:
        """Every step at which something was logged."""
        logged = [signal.steps for signal in self.run.signals.values()]
        return np.unique(np.concatenate(logged)).tolist() if logged else []

    @cached_property
    def correctness(self) -> str | None:
        """The reward component that pays for the right answer."""
        named = "reward/" + str(self.run.settings.get("reward.correctness", "")).rpartition(":")[2]
        return named if named in self.components else next(filter(is_correctness, self.components), None)

    @cached_property
    def bonuses(self) -> dict[str, Series]:
        """The components besides correctness, less those that are charged for."""
        return {name: curve for name, curve in self.components.items() if name != self.correctness and self._pays(name)}

    def _pays(self, component: str) -> bool:
        name, weights = component.removeprefix("reward/"), self.run.settings.get("reward.weights")
        weight = weights.get(name) if isinstance(weights, dict) else self.setting(f"reward.weights.{name}")
        if isinstance(weight, int | float):
            return weight > 0
        # A behaviour is logged before its weight, so only the total shows whether more of it earns more.
        return not self[f"behaviour/{name}"] or self["reward"].gain.z * self[component].gain.z > 0

    @cached_property
    def target(self) -> str:
        """The training curve that the run is there to move."""
        paid = self["reward"].values
        if self["teacher_kl"] and len(paid) and (np.ptp(paid) == 0 or np.abs(paid).mean() <= RARE):
            return "teacher_kl"
        return next((name for name in ("reward", self.correctness, "teacher_kl") if name and self[name]), "reward")

    def gain(self, first: float = -np.inf, last: float = np.inf) -> Gain | None:
        """The clearest progress between two steps, on any measure of it. None if no curve is long enough to tell."""
        gains = []
        for name in dict.fromkeys(["reward", self.correctness or "reward", "teacher_kl", *self.evals]):
            curve = self[name].between(first, last)
            if len(curve) < (2 if name in self.evals else FEWEST_POINTS):
                continue
            change = curve.gain
            z = -change.z if name == "teacher_kl" else change.z
            if name in self.evals:
                z -= np.log(len(self.evals)) / 2  # the best of many sets has had many chances
            if change.size < 0.02 * max(abs(change.before), abs(change.after)) and z < 2 * CLEAR:
                z = min(z, 0.0)  # too small to have been worth a run
            gains.append(Gain(name, replace(change, z=float(z))))
        return max(gains, key=lambda gain: gain.change.z, default=None)

    def gained(self, first: float = -np.inf, last: float = np.inf, z: float = LIKELY) -> bool:
        gain = self.gain(first, last)
        return gain is not None and gain.change.z >= z

    def may_have_gained(self, first: float = -np.inf) -> bool:
        """A likely gain, or the hint of one that would matter: the benefit of the doubt for a noisy run."""
        curve = self[self.target].between(first)
        if self.gained(first):
            return True
        if len(curve) < FEWEST_POINTS:
            return False
        early, late = (half.mean() for half in np.array_split(curve.tamed, 2))
        rise = early - late if self.target == "teacher_kl" else late - early
        return bool(rise > max(0.05 * abs(early), 2 * curve.noise / np.sqrt(len(curve))))

    @cached_property
    def progress(self) -> Gain | None:
        return self.gain()

    @property
    def learned(self) -> bool:
        return self.progress is not None and self.progress.change.z >= CLEAR

    @cached_property
    def thriving(self) -> bool:
        """Still gaining in the later half of the log, or with nothing left to gain."""
        return self.at_ceiling or (self.learned and self.gained((self.steps[0] + self.steps[-1]) / 2))

    @cached_property
    def attainment(self) -> float | None:
        """The share of full marks that the run now earns, where the scale shows."""
        return self._standing[0] / self._standing[1] if self._standing else None

    @property
    def earnings(self) -> str:
        """The same in the reward's own unit. A mean of 0.4 may come from rewards of ±1, so it is no percentage."""
        return f"a mean of {number(self._standing[0])} out of {number(self._standing[1])}" if self._standing else ""

    @cached_property
    def _standing(self) -> tuple[float, float] | None:
        """The latest mean score, and full marks on its scale."""
        for name in (self.correctness, "reward"):
            if name and (curve := self[name]) and (marks := _top_score(curve)):
                return float(curve.values[-max(5, len(curve) // 10) :].mean()), marks
        scores = [(curve.end, marks) for curve in self.evals.values() if (marks := max_score(curve.values))]
        return max(scores, key=lambda score: score[0] / score[1], default=None)

    @property
    def at_ceiling(self) -> bool:
        return self.attainment is not None and self.attainment >= 0.85

    @cached_property
    def vouched_for(self) -> bool:
        """Whether a measure that style cannot game, correctness or a held-out set, has clearly risen."""
        return any(self[name].gain.z >= CLEAR for name in [self.correctness or "", *self.evals])

    @property
    def distils(self) -> bool:
        return self.run.method == "distill" or bool(self["teacher_kl"])

    @property
    def taught_nothing(self) -> bool:
        """The student has moved closer to its teacher and had room to improve, but scores no better."""
        scored = [scores for scores in self.evals.values() if len(scores) >= 2]
        stuck = bool(scored) and not self.at_ceiling and all(scores.gain.z < 1 for scores in scored)
        return stuck and self["teacher_kl"].gain.z <= -CLEAR and self["reward"].gain.z < LIKELY

    @cached_property
    def stale_gap(self) -> Series:
        """The gap between sampler and trainer on the steps at which the sampler lagged, if it shows on no others."""
        gap, lag = self["mismatch"], self["staleness"]
        stale = np.isin(gap.steps, lag.steps[lag.values > 0])
        if not stale.any() or np.abs(gap.values[~stale]).max(initial=0) >= 0.05:
            return _EMPTY
        return Series(gap.steps[stale], np.abs(gap.values[stale]))

    @property
    def is_agent(self) -> bool:
        """whyrl logs turns only where there is an environment; others also log the one turn of a plain answer."""
        turns = self["turns"]
        return bool(turns and self.in_usual_unit("turns") and (turns.values.max() > 1 or self["out_of_turns"]))

    @cached_property
    def never_succeeds(self) -> bool:
        """An agent has gone ten steps with no more than a fluke. Its steps are dear, so it is not owed a hundred."""
        solved = self[self.correctness or "reward"].values
        if not self.is_agent or self.distils or len(solved) < 10 or solved.min() < 0:
            return False
        return bool(np.mean(solved > 0) <= 0.1 and solved.mean() <= RARE and not self.vouched_for)

    @cached_property
    def ties(self) -> tuple[str, Series]:
        """The share of tied groups at each step, and the signal that tells it. Without one it is 0 or 1."""
        gradient = self["grad_norm"]
        idle = "grad_norm", Series(gradient.steps, (gradient.values == 0).astype(float))
        if self.distils:  # the teacher gives a tied group its gradient
            return idle
        if self["zero_variance"]:
            return "zero_variance", self["zero_variance"]
        reward = self["reward"]
        if spread := self["reward_std"]:
            return "reward_std", Series(spread.steps, (spread.values <= 1e-4 * spread.values.max()).astype(float))
        if reward:  # a mean of samples that disagree does not repeat exactly
            repeats = np.mean(reward.values[-10:] == np.median(reward.values[-10:])) >= 0.5
            same = np.isclose(reward.values, reward.end, rtol=5e-3, atol=2e-3 * np.ptp(reward.values))
            return "reward", Series(reward.steps, (same & repeats).astype(float))
        return idle

    @cached_property
    def length_cap(self) -> float | None:
        """The token limit: from the settings, or a round number that the mean length keeps hitting."""
        lengths = self["response_length"].values
        cap = self.setting("rollout.max_tokens")
        if cap or not len(lengths):
            return cap
        top = float(lengths.max())
        return top if top >= 32 and (top % 16 == 0 or top % 50 == 0) and np.sum(lengths == top) >= 5 else None


def held(curve: Series, holds: np.ndarray) -> Series:
    """The last stretch of the curve over which a condition has mostly held; empty if it does not hold now."""
    first = len(curve) - standing(np.where(holds, 1.0, -1.0))
    return Series(curve.steps[first:], curve.values[first:])


def _top_score(curve: Series) -> float | None:
    """Full marks for a reward: 1 if it looks like a rate, else a positive maximum that it keeps touching."""
    top = float(curve.values.max())
    if curve.values.min() >= -1 and top <= 1:
        return 1.0 if top > 0 or curve.values.min() == 0 else None
    return top if top > 0 and np.isclose(curve.values, top, rtol=1e-3).sum() >= 3 else None
