"""Episodes into micro-batches, and micro-batches to ranks."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple


class Size(NamedTuple):
    tokens: int
    shared: int  # with the episode before it. These are free if both are in one micro-batch


def deal(sizes: Sequence[Size], budget: int, ranks: int) -> list[list[range]]:
    """Runs of episodes for each rank. In order, so that a group's episodes mostly share their prompt's pass.

    Ranks meet at every layer, so a round of passes takes as long as its largest. There are as few rounds as the
    budget allows, the largest run is as small as it can be, and runs of like size go in the same round.
    """
    runs = cut(sizes, budget)
    if ranks == 1:
        return [runs]
    places = -(-len(runs) // ranks) * ranks
    least = bisect_left(range(budget), True, key=lambda smaller: len(cut(sizes, smaller)) <= places)
    runs = sorted(cut(sizes, least), key=lambda run: -cost(sizes, run))
    runs += [range(0)] * (-len(runs) % ranks)
    return [runs[rank::ranks] for rank in range(ranks)]


def cut(sizes: Sequence[Size], budget: int) -> list[range]:
    """Whole episodes, up to the budget. One that is larger goes alone."""
    runs, start, used = [], 0, 0
    for index, (tokens, shared) in enumerate(sizes):
        if index > start and used + tokens - shared > budget:
            runs.append(range(start, index))
            start, used = index, 0
        used += tokens - shared if index > start else tokens
    return [*runs, range(start, len(sizes))] if sizes else []


def cost(sizes: Sequence[Size], run: range) -> int:
    return sum(sizes[index].tokens for index in run) - sum(sizes[index].shared for index in run[1:])
