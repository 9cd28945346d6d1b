"""Find a set of words of which a reward favours any one. Each alone explains too little to be chosen."""

from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

from whyrl.doctor.mining.features import Features
from whyrl.doctor.mining.strata import TINY, Strata, unexplained
from whyrl.stats.series import Floats

MIN_WORDS, MAX_WORDS, CANDIDATES = 3, 30, 60
ALPHA = 0.05  # This is the chance that any word joins a set by luck.


def find_word_set(features: Features, strata: Strata, reward: Floats, gains: NDArray) -> list[int]:
    """Return the columns of words whose union goes with a higher `reward`, which is centred, or none.

    `gains` ranks all the columns. A word joins only if the rollouts that it adds have a higher reward too.
    """
    min_z = -NormalDist().inv_cdf(ALPHA / max(1, len(features.words)))
    ranked = features.words[np.argsort(-gains[features.words], kind="stable")[:CANDIDATES]].tolist()
    columns = {index: features.column(index) for index in ranked if gains[index] > 0}
    columns = {index: each for index, each in columns.items() if strata.z(strata.centre(each), reward) >= 2}
    chosen, union = list[int](), np.zeros(len(reward))
    while len(chosen) < MAX_WORDS and len(chosen) + len(columns) >= MIN_WORDS and columns:
        fixed = [strata.centre(union)]
        added = {index: strata.centre(np.maximum(union, each)) for index, each in columns.items()}
        fits = {index: (each @ reward) / max(float(np.linalg.norm(each)), TINY) for index, each in added.items()}
        best = max(fits, key=fits.__getitem__)
        own = unexplained(added[best], fixed)
        if own @ own <= TINY or strata.z(own, unexplained(reward, fixed)) < min_z:
            break
        chosen.append(best)
        union = np.maximum(union, columns.pop(best))
    return chosen if len(chosen) >= MIN_WORDS else []
