"""A step's episodes travel from rank 0 to the others as flat tensors, without their text or what users' code added."""

from itertools import islice
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from whyrl.envs import Problem
from whyrl.trainer.fsdp.ranks import Ranks
from whyrl.trainer.models.truncation import Truncation
from whyrl.trainer.rollout.episode import Episode, Segment

TOKEN_FIELDS = {"ids": torch.int32, "mask": torch.bool, "logprobs": torch.float64}
EPISODE_FIELDS = ("group", "stop", "reward", "rewards", "kept", "turns", "turn_rewards", "withheld")


def broadcast_episodes(ranks: Ranks, episodes: list[Episode]) -> list[Episode]:
    """Return rank 0's episodes."""
    layout = ranks.broadcast([describe(episode) for episode in episodes])
    segments, sizes = [each for e in episodes for each in e.segments], [each for _, s in layout for each in s]
    columns = {}
    for name, dtype in TOKEN_FIELDS.items():
        values = torch.tensor([value for segment in segments for value in getattr(segment, name)], dtype=dtype)
        columns[name] = broadcast_values(ranks, values, sum(size[name] for size in sizes))
    recorded = [segment.routes.astype(np.int16).ravel() for segment in segments if segment.routes is not None]
    counts = [int(np.prod(size["routes"] or 0)) for size in sizes]
    routes = torch.from_numpy(np.concatenate([np.zeros(0, np.int16), *recorded]))
    routes = broadcast_values(ranks, routes, sum(counts))
    pairs = torch.tensor(
        [value for each in segments for pair in each.truncations for value in pair], dtype=torch.float64
    )
    pairs = broadcast_values(ranks, pairs, 2 * sum(size["truncations"] for size in sizes))
    if ranks.rank == 0:
        return episodes

    truncations = (Truncation(top_p, int(top_k)) for top_p, top_k in pairs.view(-1, 2).tolist())
    tokens, pieces = {name: iter(column.tolist()) for name, column in columns.items()}, iter(routes.split(counts))

    def next_segment(size: dict[str, Any]) -> Segment:
        fields: dict[str, Any] = {name: list(islice(tokens[name], size[name])) for name in TOKEN_FIELDS}
        fields["truncations"], piece = list(islice(truncations, size["truncations"])), next(pieces)
        return Segment(**fields, routes=piece.view(size["routes"]).numpy() if size["routes"] else None)

    return [Episode(Problem("", "", None), segments=list(map(next_segment, s)), **fields) for fields, s in layout]


def describe(episode: Episode) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """Return the fields that the loss reads, and the size of each segment."""
    sizes = [
        {name: len(getattr(segment, name)) for name in (*TOKEN_FIELDS, "truncations")}
        | {"routes": None if segment.routes is None else segment.routes.shape}
        for segment in episode.segments
    ]
    return {name: getattr(episode, name) for name in EPISODE_FIELDS}, sizes


def broadcast_values(ranks: Ranks, values: torch.Tensor, count: int) -> torch.Tensor:
    values = values if ranks.rank == 0 else values.new_empty(count)
    if count:
        dist.broadcast(values.view(torch.uint8), 0)  # As bytes, since gloo has no 16-bit integers.
    return values
