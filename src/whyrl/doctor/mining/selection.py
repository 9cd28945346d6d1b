"""Explain a reward by a few features, chosen by forward stepwise regression within strata.

Each feature is judged beside the others that were chosen. So overlapping n-grams give one pattern, and a word that
only accompanies the rewarded one gives none. Features compete whether or not they grow more common.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from whyrl.doctor.mining.features import Features
from whyrl.doctor.mining.strata import TINY, Strata, unexplained
from whyrl.doctor.mining.targets import Target
from whyrl.doctor.mining.word_sets import find_word_set
from whyrl.stats.series import Floats

MAX_FEATURES = 6
BLOCKS = 8  # Features are screened from the start of each of this many stretches, in case a reward began in mid-run.
SHORTLIST = 40  # This many are then fitted exactly.
SET_ROUNDS = 2  # Sets of words are sought until this many features are chosen.
TIE = 0.99  # A fit this close to the best is as good.
MIN_GAIN = 0.01  # The search ends when a feature adds less than this fraction of the variance.
LATE_START = 10.0  # A late start must improve the fit by this many times the variance of one episode.


@dataclass(frozen=True)
class Effect:
    """This is what one feature does to a reward, with the other chosen features held fixed."""

    index: int
    first_row: int  # The reward acts on the feature from this episode on.
    centred: Floats  # This is the feature less its stratum's mean, and 0 before `first_row`.
    slope: float
    z: float
    explained: float  # This is a fraction of the reward's variance in the strata where the feature varies.
    explained_of_rest: float  # This is a fraction of what the other features leave of that.
    strata: int  # The feature and the reward both vary in this many.


def explain(features: Features, target: Target, steps: NDArray, min_z: float) -> list[Effect]:
    """Return the effects of the features that explain the target. The rows must be in order of step."""
    strata = target.strata
    controls = list(map(strata.centre, target.controls))
    reward = unexplained(strata.centre(target.values), controls)
    screen = _Screen(features.matrix, strata, steps)
    chosen: dict[int, tuple[int, Floats]] = {}
    columns_of: dict[int, list[Floats]] = {}
    sets: list[int] = []

    def held_fixed(but: int | None = None) -> list[Floats]:
        return [*controls, *(column for index in chosen if index != but for column in columns_of[index])]

    while len(chosen) < MAX_FEATURES:
        fixed = held_fixed()
        rest = unexplained(reward, fixed)
        if rest @ rest <= MIN_GAIN * (reward @ reward):
            break
        screened = screen.gains(rest)
        best_screened = np.argsort(-screened, kind="stable")[:SHORTLIST].tolist()
        if len(chosen) < SET_ROUNDS:
            found = (find_word_set(features, strata, sign * rest, screened) for sign in (1, -1))
            sets += [features.add_set(words) for words in found if words]
        shortlist = [index for index in best_screened if screened[index] > 0 and index not in chosen]
        shortlist += [index for index in sets if index not in chosen]
        fits = {index: _from_best_start(strata.centre(features.column(index)), rest, steps) for index in shortlist}
        if not fits:
            break
        columns = np.column_stack([centred for _, centred in fits.values()])
        own = unexplained(columns, fixed)
        products, spreads = rest @ own, (own * own).sum(axis=0)
        gains = np.where(spreads > 1e-6 * (columns * columns).sum(axis=0), products**2 / np.maximum(spreads, TINY), 0)
        tied = np.flatnonzero(gains >= TIE * gains.max())
        best = max(tied, key=lambda i: (products[i] > 0, features.preference(shortlist[i]), gains[i]))
        if gains[best] < MIN_GAIN * (reward @ reward) or abs(strata.z(own[:, best], rest)) < 0.7 * min_z:
            break
        index = shortlist[best]
        first_row, centred = chosen[index] = fits[index]
        is_active = np.arange(len(steps)) >= first_row
        columns_of[index] = [centred, *(strata.centre(curve) * is_active for curve in features.curves(index))]
    effects = (_measure(index, *chosen[index], reward, held_fixed(but=index), strata) for index in chosen)
    return [effect for effect in effects if abs(effect.z) >= min_z]


class _Screen:
    """This scores every feature against a reward at once, with sparse products."""

    def __init__(self, matrix: sparse.csc_array, strata: Strata, steps: NDArray) -> None:
        rows, self.matrix = np.arange(len(steps)), matrix
        self.blocks = np.searchsorted(steps, steps) * BLOCKS // len(steps)
        compared = (strata.sizes[strata.labels] > 1).astype(float)
        members = sparse.csr_array((compared, (strata.labels, rows)), (len(strata.sizes), len(rows)))
        block_of = np.zeros(len(strata.sizes), int)
        block_of[strata.labels] = self.blocks
        squares = self._from_each_block(compared, self.blocks, matrix.power(2))
        self.spreads = squares - self._from_each_block(1 / strata.sizes, block_of, (members @ matrix).power(2))
        self.spreads[self.spreads <= 1e-7 * squares] = np.inf

    @staticmethod
    def _from_each_block(weights: Floats, blocks: NDArray, matrix: sparse.csc_array) -> Floats:
        """Return the weighted sums of the rows from each block to the end, as [blocks, features]."""
        summer = np.zeros((len(weights), BLOCKS))
        summer[np.arange(len(weights)), blocks] = weights
        return (matrix.T @ summer).T[::-1].cumsum(axis=0)[::-1]

    def gains(self, reward: Floats) -> Floats:
        """Return how much of the reward's sum of squares each feature explains, from its best block on."""
        return (self._from_each_block(reward, self.blocks, self.matrix) ** 2 / self.spreads).max(axis=0)


def _from_best_start(centred: Floats, reward: Floats, steps: NDArray) -> tuple[int, Floats]:
    """Return the row from which the feature best explains the reward, and the feature with zeros before it."""
    starts = np.flatnonzero(np.diff(steps, prepend=steps[0] - 1))
    products, spreads = (each[::-1].cumsum()[::-1][starts] for each in (centred * reward, centred * centred))
    gains = products**2 / np.maximum(spreads, TINY)
    best, noise = int(gains.argmax()), float(reward @ reward - gains.max()) / max(1, int((reward != 0).sum()))
    if gains[best] - gains[0] <= max(LATE_START * noise, (1 - TIE) * gains[best]):
        return 0, centred
    return int(starts[best]), np.where(np.arange(len(centred)) >= starts[best], centred, 0.0)


def _measure(
    index: int, first_row: int, centred: Floats, reward: Floats, fixed: list[Floats], strata: Strata
) -> Effect:
    own, rest = unexplained(centred, fixed), unexplained(reward, fixed)
    varies = strata.sums(centred * centred) > 0
    slope = float(own @ rest) / max(float(own @ own), TINY)
    gain, squares = slope * float(own @ rest), strata.sums(reward * reward)
    whole, left = (max(float(each[varies].sum()), gain, TINY) for each in (squares, strata.sums(rest * rest)))
    both = int((varies & (strata.sums(np.abs(centred * reward)) > TINY)).sum())
    return Effect(index, first_row, centred, slope, strata.z(own, rest), gain / whole, gain / left, both)
