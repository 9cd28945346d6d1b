"""Routing for whole sequences, however a forward pass lays them out in rows."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from whyrl.models.routers import Routers, Tap, tapped

PRIME = 2**31 - 1

# (shares [tokens, layers, experts], routes [tokens, layers, k]) -> named tensors, each with an entry a token
Reader = Callable[[Tensor, Tensor], dict[str, Tensor]]


@dataclass
class Steering:
    """For one forward pass. What a token gets depends on its own sequence alone, never on the rest of the batch."""

    routers: Routers
    routes: Sequence[np.ndarray] | None = None  # to force: for each sequence, [tokens, layers, k]
    noise: Tensor | None = None  # [draws, width], factors for a router's input. A token's prefix picks its draw
    reader: Reader | None = None
    heard: list[tuple[Tensor, Tensor]] = field(default_factory=list)

    def marks(self) -> list[list[bytes]] | None:
        """Tokens that were routed differently are different computations, and cannot share a node of a prefix tree."""
        return None if self.routes is None else [[token.tobytes() for token in routes] for routes in self.routes]

    @contextmanager
    def over(self, sequences: Sequence[Sequence[int]], paths: list[list[int]], ids: Tensor) -> Iterator[None]:
        """The model is about to run on `ids`, where `paths` has the row of each token of `sequences`."""
        tap, rows = Tap(heard=self.heard if self.reader else None), [row for path in paths for row in path]
        if self.routes is not None:
            shape = (ids.numel(), len(self.routers.modules), 1)
            forced = np.tile(np.arange(self.routers.top_k, dtype=np.int16), shape)  # padding goes anywhere
            forced[rows] = np.concatenate(self.routes)
            tap.forced = torch.from_numpy(forced).to(ids.device)
        if (noise := self.noise) is not None:
            keys = np.zeros(ids.numel(), dtype=np.int64)
            keys[rows] = [key for sequence in sequences for key in prefix_keys(sequence)]
            draws = torch.from_numpy(keys).to(ids.device)
            tap.noise = lambda number: noise[draws * (number + 1) % PRIME % len(noise)]
        with tapped(tap):
            yield

    def read(self, rows: Tensor) -> dict[str, Tensor]:  # rows: [tokens]
        if not self.reader:
            return {}
        logits, routes = (torch.stack(each, dim=1).index_select(0, rows) for each in zip(*self.heard, strict=True))
        return self.reader(self.routers.gate.shares(logits.float()), routes)


def prefix_keys(sequence: Sequence[int]) -> list[int]:
    """For each token, a hash of the sequence up to and including it."""
    return list(accumulate(sequence, lambda key, token: (key + token + 1) * 48271 % PRIME, initial=0))[1:]
