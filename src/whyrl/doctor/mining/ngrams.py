"""Count the frequent n-grams of sequences of tokens. A mark at each end of a sequence counts as a token."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import count

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

START, END = "\0start", "\0end"
MAX_ORDER = 4  # A longer phrase is found through its parts, and `extend` restores it.
MAX_PER_ORDER = 10_000  # The most widespread n-grams of each order are kept.
MIN_SEQUENCES = 8  # An n-gram must occur in this many sequences.
MAX_EXTENDED = 12  # tokens
SAME_CONTEXT = 0.95  # A neighbouring token belongs to an n-gram if it is there this often.


class Ngrams:
    def __init__(self, sequences: Iterable[Sequence[str]]) -> None:
        vocabulary = defaultdict[str, int](count().__next__)
        rows = [np.fromiter(map(vocabulary.__getitem__, (START, *each, END)), np.int32) for each in sequences]
        self.vocabulary = list(vocabulary)
        self.tokens = np.concatenate(rows)
        self.lengths = np.array([len(row) - 2 for row in rows])
        self._end = vocabulary[END]
        self._owners = np.repeat(np.arange(len(rows), dtype=np.int32), self.lengths + 2)
        self._spans: list[tuple[int, int]] = []  # This gives a place and the order of each n-gram.

        blocks, places, ids = [], np.arange(len(self.tokens), dtype=np.int32), self.tokens.astype(np.int64)
        for order in range(1, MAX_ORDER + 1):
            places, ids, block = self._keep_frequent(places, ids, order)
            blocks.append(block)
            goes_on = self.tokens[places + order - 1] != self._end  # Only a frequent n-gram can begin a frequent one.
            places = places[goes_on]
            ids = ids[goes_on] * len(vocabulary) + self.tokens[places + order]
        self.counts: sparse.csc_array = sparse.hstack(blocks, format="csc")  # [sequences, n-grams]

    def _keep_frequent(self, places: NDArray, ids: NDArray, order: int) -> tuple[NDArray, NDArray, sparse.csc_array]:
        """Return the places of the frequent n-grams among `ids`, their new ids, and their counts by sequence."""
        distinct, ids = np.unique(ids, return_inverse=True)
        shape = (len(self.lengths), len(distinct))
        counts = sparse.csc_array((np.ones(len(ids), np.float32), (self._owners[places], ids)), shape)
        spread = np.diff(counts.indptr)
        kept = np.argsort(-spread, kind="stable")[: min(MAX_PER_ORDER, (spread >= MIN_SEQUENCES).sum())]
        some_place, renumbered = np.zeros(len(distinct), np.int64), np.full(len(distinct), -1)
        some_place[ids], renumbered[kept] = places, np.arange(len(kept))
        self._spans += [(place, order) for place in some_place[kept].tolist()]
        ids = renumbered[ids]
        return places[ids >= 0], ids[ids >= 0], counts[:, kept]

    def __getitem__(self, index: int) -> list[str]:
        place, order = self._spans[index]
        return [self.vocabulary[token] for token in self.tokens[place : place + order]]

    def unigrams(self) -> list[str]:
        """Return the single tokens, which are the first n-grams."""
        return [self.vocabulary[self.tokens[place]] for place, order in self._spans if order == 1]

    def extend(self, index: int) -> list[str]:
        """Return the n-gram with the tokens that almost always surround it. No start or end mark is added."""
        place, order = self._spans[index]
        gram = self.tokens[place : place + order].tolist()
        places = np.flatnonzero(self.tokens[: len(self.tokens) - order + 1] == gram[0])
        for offset, token in enumerate(gram):
            places = places[self.tokens[places + offset] == token]
        needed, marks = SAME_CONTEXT * len(places), (0, self._end)
        for is_left in (False, True):
            while len(gram) < MAX_EXTENDED and gram[0 if is_left else -1] not in marks:
                neighbours = self.tokens[places - 1 if is_left else places + len(gram)]
                usual = int(np.bincount(neighbours).argmax())
                if usual in marks or (neighbours == usual).sum() < needed:
                    break
                places = places[neighbours == usual] - is_left
                gram = [usual, *gram] if is_left else [*gram, usual]
        return [self.vocabulary[token] for token in gram]
