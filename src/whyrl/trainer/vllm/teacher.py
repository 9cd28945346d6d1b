"""A teacher on a vLLM server. It reads each episode as a prompt, and returns that prompt's log-probs."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import count, islice
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from whyrl.errors import InputError
from whyrl.recipe.schema import Recipe
from whyrl.trainer.learner.batch import Batch
from whyrl.trainer.learner.teacher import Teacher
from whyrl.trainer.models.loading import ModelSource
from whyrl.trainer.rollout.episode import Segment
from whyrl.trainer.vllm.server import Server, ServerError, private_url, thread_map
from whyrl.trainer.vllm.server_checks import handshake

TIMEOUT = 1800.0  # seconds, for one episode
Note = tuple[float, list[int], list[float]]  # of a token: its log-prob, and the likeliest tokens with theirs


class ServedTeacher(Teacher):
    """It has no `policy`, which only the KL over the whole vocabulary needs."""

    def __init__(self, source: ModelSource, recipe: Recipe, longest: int) -> None:
        """`longest` is the most tokens that an episode can have."""
        settings, self.words = recipe.teacher, len(source.tokenizer)
        self.kl, self.top_k = settings.kl, min(settings.top_k, self.words) if settings.kl == "top-k" else 0
        self.server = Server(private_url("teacher.url", settings.url), TIMEOUT)
        self.concurrency = recipe.rollout.concurrency
        try:
            handshake(
                self.server, source.tokenizer, longest + 1, settings.name
            )  # it writes a token after what it reads
            self.rehearse(source.tokenizer.encode("what is the sum of two and five?")[: max(2, longest)])
        except ServerError as fault:
            raise InputError(f"`teacher.url`: {self.server.url} {str(fault).rstrip('.')}.") from None

    @property
    def context(self) -> int:
        """The longest episode that it can read."""
        return self.server.context - 1

    def rehearse(self, ids: list[int]) -> None:
        try:
            places = self.server.read(self.server.base, ids, max(1, self.top_k))
        except ServerError as fault:
            if fault.status == 400 and self.top_k:
                raise ServerError(
                    f"{fault} Start it with --max-logprobs {self.top_k}, or lower `teacher.top_k`"
                ) from None
            raise
        if any(max(place.values()) > 1e-3 or sum(map(math.exp, place.values())) > 1.01 for place in places):
            raise ServerError("gives logits for log-probs. Start it without --logprobs-mode")

    def read(self, batch: Batch) -> None:
        segments = [segment for episode in batch.episodes for segment in episode.segments]
        read = self.read_all(segments, *((dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)))
        notes = [note for segment in read for note in segment]
        batch.lesson = {"logprobs": torch.tensor([note[0] for note in notes])}
        if self.top_k:
            batch.lesson["top_ids"] = torch.tensor([note[1] for note in notes], dtype=torch.long).view(-1, self.top_k)
            batch.lesson["top_logprobs"] = torch.tensor([note[2] for note in notes]).view(-1, self.top_k)
        logprobs = ([note[0] for note in segment] for segment in read)
        for episode in batch.episodes:
            episode.segments = [replace(segment, teacher=next(logprobs)) for segment in episode.segments]

    def logprobs(self, batch: Batch) -> Tensor:  # -> [tokens]
        """On this rank alone."""
        segments = [segment for episode in batch.episodes for segment in episode.segments]
        return torch.tensor([note[0] for segment in self.read_all(segments, 0, 1) for note in segment])

    def read_all(self, segments: Sequence[Segment], rank: int, size: int) -> list[list[Note]]:
        """When sharded, every rank is here with the same episodes, and asks about its share of them."""
        shares: list[Any] = [thread_map(self.read_one, segments[rank::size], -(-self.concurrency // size))] * size
        if size > 1:
            dist.all_gather_object(shares, shares[rank])
        if fault := next((each for share in shares for each in share if isinstance(each, str)), ""):
            raise InputError(f"The teacher at {self.server.url} {fault}. Once it is back, add --resume.")
        return [shares[index % size][index // size] for index in range(len(segments))]

    def read_one(self, segment: Segment) -> list[Note] | str:
        """Or why not."""
        if not any(segment.mask):
            return []
        try:
            places = self.server.read(self.server.base, segment.ids, self.top_k)
        except ServerError as fault:
            self.server.lose(str(fault))  # the others need not try as long
            return self.server.lost
        tokens = zip(segment.ids[1:], segment.mask[1:], places, strict=True)
        return [(place[id], *self.likeliest(place)) for id, is_own, place in tokens if is_own]

    def likeliest(self, place: dict[int, float]) -> tuple[list[int], list[float]]:
        """Ids past the tokenizer's are padding, which the student may lack. Others stand in, as likely as the last."""
        if not self.top_k:
            return [], []
        ranked = sorted(place, key=place.__getitem__, reverse=True)[: self.top_k]
        ids = [id for id in ranked if id < self.words]
        ids += islice((id for id in count() if id not in ranked), self.top_k - len(ids))
        return ids, [place.get(id, place[ranked[-1]]) for id in ids]
