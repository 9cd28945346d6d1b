"""`RunSignals` holds a run's curves, and the facts about its progress that the detectors share."""

import re
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from whyrl.doctor.grading import RewardChecks
from whyrl.formatting import number
from whyrl.runs import Run
from whyrl.runs.signals import SOURCE
from whyrl.stats.series import Change, Floats, Series, trailing_run_length

ASSUMED_ITEMS = 200  # The size of an eval set that logs none, until its scores show their own scatter.
CHARACTERS_PER_TOKEN = 4
SMALL_SET = 50  # items

CLEAR = 3.0  # A gain of this many standard errors is clear.
LIKELY = 2.5  # A gain of this many is likely. The best of several fits to noise exceeds 2 too often.
FEWEST_POINTS = 8  # A training curve needs this many points to tell its trend from its noise.
LUCKY_RATE = 0.01  # A success rate this low is mere luck.
POINTS_AFTER_REGRESSION = 5  # The cause of a regression should still show for this many points after it.
NEGLIGIBLE_KL = 0.005  # Below this many nats per token, a policy has barely moved.

_CORRECTNESS = re.compile(r"correct|accura|math|solved|success|outcome|exact|(?<![a-z])(acc|em|f1|pass)(?![a-z])")
_STYLE = re.compile(r"format|length|tag|xml|style|penalty|tool")
_FAILURE = re.compile(r"incorrect|inaccura|unsolved|wrong|fail|error")
_HARD_SET = re.compile(r"aime|amc|hmmt|olympiad|putnam|frontier|gpqa|(?<![a-z])(hle|imo)(?![a-z])|hard")
_ACTIVITY = re.compile(r"call|tool|search|step|edit|turn")
_EMPTY = Series(np.zeros(0, np.int64), np.zeros(0))


@dataclass(frozen=True)
class Gain:
    """A gain is the progress on one signal. `change.z` is positive for an improvement, even if lower is better."""

    signal: str
    change: Change


class RunSignals:
    """This wraps a run for the detectors. Indexing it by a signal's name gives that signal's curve."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self._curves: dict[str, Series] = {}
        for name, signal in run.signals.items():
            if (finite := np.isfinite(signal.values)).any():
                # Squares of the clipped values still fit in a float.
                curve = Series(signal.steps[finite], np.clip(signal.values[finite], -1e100, 1e100))
                items = run.eval_items.get(name)
                is_eval = name.startswith("eval/") or bool((part := SOURCE.fullmatch(name)) and part["set"])
                self._curves[name] = _with_standard_error(curve, items) if is_eval else curve
        self.evals = {name: self[name] for name in self._curves if name.startswith("eval/")}
        self.components = {name: self[name] for name in self._curves if name.startswith("reward/")}

    def __getitem__(self, name: str) -> Series:
        """Return a signal's finite points. The series is empty, and so false, if the log lacks the signal."""
        return self._curves.get(name, _EMPTY)

    def setting(self, key: str) -> float | None:
        """Return a numeric setting, or None if the log does not hold it."""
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

    @property
    def length_unit(self) -> str:
        """Return what `response_length` counts. Rollouts that do not count their tokens give characters."""
        signal = self.run.signals.get("response_length")
        return signal.unit if signal and signal.unit.startswith("characters") else "tokens"

    def in_tokens(self, length: float) -> float:
        return length / CHARACTERS_PER_TOKEN if self.length_unit == "characters" else length

    def in_usual_unit(self, name: str) -> bool:
        return name in self.run.signals and not self.run.signals[name].unit

    @cached_property
    def ordinary_evals(self) -> dict[str, Series]:
        """Return the eval sets on which a score of 0 would be odd, which leaves out small and famously hard ones."""
        is_large = {name: self.run.eval_items.get(name, np.inf) >= SMALL_SET for name in self.evals}
        return {name: self[name] for name in self.evals if is_large[name] and not _HARD_SET.search(name.lower())}

    @cached_property
    def steps(self) -> list[int]:
        """List every step at which something was logged."""
        logged = [signal.steps for signal in self.run.signals.values()]
        return np.unique(np.concatenate(logged)).tolist() if logged else []

    @cached_property
    def correctness(self) -> str | None:
        """Return the name of the reward component that scores the right answer."""
        named = "reward/" + str(self.run.settings.get("reward.correctness", "")).rpartition(":")[2]
        return named if named in self.components else next(filter(is_correctness, self.components), None)

    @cached_property
    def auxiliary_rewards(self) -> dict[str, Series]:
        """Return the reward components other than correctness and penalties."""
        return {name: self[name] for name in self.components if name != self.correctness and self._is_rewarded(name)}

    def weight(self, component: str) -> float | None:
        """Return the weight of a reward component, if the settings give one."""
        name, weights = component.removeprefix("reward/"), self.run.settings.get("reward.weights")
        weight = weights.get(name) if isinstance(weights, dict) else self.setting(f"reward.weights.{name}")
        return weight if isinstance(weight, int | float) else None

    def _is_rewarded(self, component: str) -> bool:
        name = component.removeprefix("reward/")
        if (weight := self.weight(component)) is not None:
            return weight > 0
        # A behaviour is logged before its weight, so only the total shows whether it is rewarded.
        return not self[f"behaviour/{name}"] or self["reward"].gain.z * self[component].gain.z > 0

    @cached_property
    def target(self) -> str:
        """Return the name of the training curve that the run is meant to improve."""
        rewards = self["reward"].values
        if self["teacher_kl"] and len(rewards) and (np.ptp(rewards) == 0 or np.abs(rewards).mean() <= LUCKY_RATE):
            return "teacher_kl"
        return next((name for name in ("reward", self.correctness, "teacher_kl") if name and self[name]), "reward")

    def gain(self, first: float = -np.inf, last: float = np.inf) -> Gain | None:
        """Return the clearest progress on any measure between two steps, or None if every curve is too short."""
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
        """Return whether there is a likely gain, or a hint of a large one, which a noisy run is credited with."""
        curve = self[self.target].between(first)
        if (gained := self.gained(first)) or len(curve) < FEWEST_POINTS:
            return gained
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
    def still_improving(self) -> bool:
        """Return whether the run gains in the later half of its log, or has nothing left to gain."""
        return self.at_ceiling or (self.learned and self.gained((self.steps[0] + self.steps[-1]) / 2))

    @cached_property
    def fraction_of_max_reward(self) -> float | None:
        """Return the latest score as a fraction of the maximum, or None if the scale is unknown."""
        return self._latest_score[0] / self._latest_score[1] if self._latest_score else None

    @property
    def score_in_words(self) -> str:
        """Describe the latest score in its own unit. With rewards of ±1, a mean of 0.4 is not 40%."""
        return "a mean of {} out of {}".format(*map(number, self._latest_score)) if self._latest_score else ""

    @cached_property
    def _latest_score(self) -> tuple[float, float] | None:
        """Return the latest mean score, and the maximum on its scale."""
        for name in (self.correctness, "reward"):
            if name and (curve := self[name]) and (maximum := _max_reward(curve)):
                return float(curve.values[-max(5, len(curve) // 10) :].mean()), maximum
        scores = [(curve.end, maximum) for curve in self.evals.values() if (maximum := max_score(curve.values))]
        return max(scores, key=lambda score: score[0] / score[1], default=None)

    @property
    def at_ceiling(self) -> bool:
        return self.fraction_of_max_reward is not None and self.fraction_of_max_reward >= 0.85

    def scores_below(self, fraction: float) -> bool:
        return self.fraction_of_max_reward is not None and self.fraction_of_max_reward < fraction

    @cached_property
    def true_score_improved(self) -> bool:
        """Return whether correctness or a held-out score, which style cannot game, has clearly risen."""
        return any(self[name].gain.z >= CLEAR for name in [self.correctness or "", *self.evals])

    @property
    def has_teacher(self) -> bool:
        return self.run.method == "distill" or bool(self["teacher_kl"])

    @property
    def distilled_without_gain(self) -> bool:
        """Return whether the student got closer to its teacher and had room to improve, but did not."""
        scored = [scores for scores in self.evals.values() if len(scores) >= 2]
        stuck = bool(scored) and not self.at_ceiling and all(scores.gain.z < 1 for scores in scored)
        return stuck and self["teacher_kl"].gain.z <= -CLEAR and self["reward"].gain.z < LIKELY

    @cached_property
    def mismatch_when_stale(self) -> Series:
        """Return the sampler-trainer gap at the steps where the sampler lagged, if no other step shows a gap."""
        gap, lag = self["mismatch"], self["staleness"]
        stale = np.isin(gap.steps, lag.steps[lag.values > 0])
        if not stale.any() or np.abs(gap.values[~stale]).max(initial=0) >= 0.05:
            return _EMPTY
        return Series(gap.steps[stale], np.abs(gap.values[stale]))

    @property
    def is_agent(self) -> bool:
        """whyrl logs turns only with an environment, but other trainers also log one turn for a plain answer."""
        turns = self["turns"]
        return bool(turns and self.in_usual_unit("turns") and (turns.values.max() > 1 or self["out_of_turns"]))

    @cached_property
    def agent_never_succeeds(self) -> bool:
        """Return whether an agent has had only flukes in ten steps. Its steps cost too much to wait for a hundred."""
        solved = self[self.correctness or "reward"].values
        if not self.is_agent or self.has_teacher or len(solved) < 10 or solved.min() < 0:
            return False
        return bool(np.mean(solved > 0) <= 0.1 and solved.mean() <= LUCKY_RATE and not self.true_score_improved)

    @cached_property
    def zero_variance_source(self) -> str:
        """Name the signal that best shows zero-variance groups. With a teacher, they still have a gradient."""
        usable = () if self.has_teacher else ("zero_variance", "reward_std", "reward")
        return next((name for name in usable if self[name]), "grad_norm")

    @cached_property
    def zero_variance_fraction(self) -> Series:
        """Return the fraction of zero-variance groups at each step. If it is not logged, infer it as 0 or 1."""
        curve = self[source := self.zero_variance_source]
        values = curve.values
        if source == "zero_variance":
            return curve
        if source == "reward_std":
            is_zero = values <= 1e-4 * values.max()
        elif source == "reward":  # The mean of rewards that vary does not repeat exactly.
            repeats = np.mean(values[-10:] == np.median(values[-10:])) >= 0.5
            is_zero = np.isclose(values, curve.end, rtol=5e-3, atol=2e-3 * np.ptp(values)) & repeats
        else:
            is_zero = values == 0
        return Series(curve.steps, is_zero.astype(float))

    @cached_property
    def zero_gradient_despite_variance(self) -> Series:
        """Return the last stretch of gradient norms of exactly 0, among the steps with reward variance."""
        norms, source = self["grad_norm"], self.zero_variance_source
        if source != "zero_variance" and not (source == "reward_std" and self.in_usual_unit(source)):
            return _EMPTY
        zero_variance = self.zero_variance_fraction
        mixed = np.isin(norms.steps, zero_variance.steps[zero_variance.values < 1])
        return trailing_run(Series(norms.steps[mixed], norms.values[mixed]), norms.values[mixed] == 0)

    @cached_property
    def reward_checks(self) -> RewardChecks:
        names = {name for sample in self.run.samples[:100] for name in sample.components}
        logged = (self.correctness or "").removeprefix("reward/")
        return RewardChecks(
            self.run.samples, logged if logged in names else next(filter(is_correctness, sorted(names)), "")
        )

    @cached_property
    def length_cap(self) -> float | None:
        return self.setting("rollout.max_tokens") or _guess_length_cap(self["response_length"].values)


def _guess_length_cap(mean_lengths: Floats) -> float | None:
    """Return the largest mean length if it looks like a token limit: a round number that is hit again and again."""
    longest = float(mean_lengths.max(initial=0))
    is_round = longest >= 32 and (longest % 16 == 0 or longest % 50 == 0)
    is_hit_often = np.sum(mean_lengths == longest) >= 5
    return longest if is_round and is_hit_often else None


def trailing_run(curve: Series, holds: np.ndarray) -> Series:
    """Return the final stretch of a curve over which a condition mostly holds. It is empty if it fails now."""
    first = len(curve) - trailing_run_length(np.where(holds, 1.0, -1.0))
    return Series(curve.steps[first:], curve.values[first:])


def _max_reward(curve: Series) -> float | None:
    """Return 1 for a reward that looks like a rate, and otherwise a positive maximum that it keeps reaching."""
    top = float(curve.values.max())
    if curve.values.min() >= -1 and top <= 1:
        return 1.0 if top > 0 or curve.values.min() == 0 else None
    return top if top > 0 and np.isclose(curve.values, top, rtol=1e-3).sum() >= 3 else None


def is_correctness(name: str) -> bool:
    """Return whether a reward component's name says that it scores the right answer."""
    return bool(_CORRECTNESS.search(name.lower())) and not (is_style(name) or _FAILURE.search(name.lower()))


def is_style(name: str) -> bool:
    """Return whether a reward component's name says that it scores the answer's form."""
    return bool(_STYLE.search(name.lower()))


def is_activity(name: str) -> bool:
    """Return whether a reward component's name says that it scores what an agent does, and not its result."""
    return bool(_ACTIVITY.search(name.lower()))


def max_score(scores: Floats) -> float | None:
    """Return 1 for fractions, 100 for percentages, and None for any other scale."""
    if scores.min() < 0 or scores.max() > 100:
        return None
    if scores.max() <= 1:
        return 1.0
    return 100.0 if scores.max() > 10 else None


def _infer_set_size(fractions: Floats) -> int | None:
    """Return the size of a small eval set if each score is a whole number of items, as 0.233 and 0.267 are of 30."""
    distinct = np.unique(fractions[(fractions > 0) & (fractions < 1)])
    if np.allclose(distinct, distinct.round(2), atol=1e-6):  # that may be mere rounding
        return None
    # One score alone fits many sizes, so it must fit exactly, and the tiniest sets are not believed.
    min_points, tolerance = (5, 5.1e-4) if len(distinct) > 1 else (25, 1e-6)
    sizes = np.arange(min_points, 65)[:, None]
    fits = (np.abs(distinct - (distinct * sizes).round() / sizes) < tolerance).all(axis=1)
    return int(sizes[fits.argmax(), 0]) if fits.any() else None


def _with_standard_error(scores: Series, items: int | None) -> Series:
    """Attach the standard error of one evaluation, from the set's size, the scores' scatter, or both."""
    values = scores.values
    maximum = max_score(values)
    # The typical move between evaluations is about one error, once they are too many for real moves to be typical.
    scatter = 1.05 * float(np.median(np.abs(np.diff(values)))) if len(values) >= (12 if items else 8) else 0.0
    if maximum is None and items and np.abs(values).max() <= 1:  # the mean of scores such as ±1
        variance = max(1 - float(values.mean()) ** 2, 1 / items)
        return Series(scores.steps, values, max(scatter, float(np.sqrt(variance / items))))
    if maximum is None:
        # With no bounds to go by, an item's score is taken to vary by as much as the mean is large.
        guess = float(np.abs(values).max()) * (0.01 if scatter else max(0.07, (items or np.inf) ** -0.5))
        return Series(scores.steps, values, max(scatter, guess, 1e-9))
    items = items or _infer_set_size(values / maximum)

    def error(size: int) -> float:
        fraction = np.clip(values.mean() / maximum, 1 / (size + 2), 1 - 1 / (size + 2))
        return maximum * float(np.sqrt(fraction * (1 - fraction) / size))

    # Scatter beyond what even a small set would show is the model swinging, not the measurement.
    scatter = min(scatter, error(min(items or SMALL_SET, SMALL_SET)))
    return Series(scores.steps, values, max(scatter, error(items or ASSUMED_ITEMS * (10 if scatter else 1))))
