"""This teacher runs on a vLLM server, which reads each episode as a prompt and returns its log-probs."""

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
from whyrl.trainer.vllm.server import ServerError, VllmServer, private_url, thread_map
from whyrl.trainer.vllm.server_checks import handshake

TIMEOUT = 1800.0  # Reading one episode may take this many seconds.
TokenLogprobs = tuple[float, list[int], list[float]]  # A token has its log-prob, and the top ids with theirs.


class ServedTeacher(Teacher):
    """A served teacher has no `policy`, which only the KL over the whole vocabulary needs."""

    def __init__(self, source: ModelSource, recipe: Recipe, longest: int) -> None:
        """Connect to the server and check it. `longest` is the most tokens that an episode can have."""
        settings, self.vocab_size = recipe.teacher, len(source.tokenizer)
        self.kl, self.top_k = settings.kl, min(settings.top_k, self.vocab_size) if settings.kl == "top-k" else 0
        self.server = VllmServer(private_url("teacher.url", settings.url), TIMEOUT)
        self.concurrency = recipe.rollout.concurrency
        try:
            handshake(self.server, source.tokenizer, longest + 1, settings.name)  # It always generates one token.
            self.check_logprobs(source.tokenizer.encode("what is the sum of two and five?")[: max(2, longest)])
        except ServerError as error:
            raise InputError(f"`teacher.url`: {self.server.url} {str(error).rstrip('.')}.") from None

    @property
    def context(self) -> int:
        """Return the most tokens of an episode that the server can read."""
        return self.server.context - 1

    def check_logprobs(self, ids: list[int]) -> None:
        try:
            positions = self.server.prompt_logprobs(self.server.model_name, ids, max(1, self.top_k))
        except ServerError as error:
            if error.status == 400 and self.top_k:
                raise ServerError(
                    f"{error} Start it with --max-logprobs {self.top_k}, or lower `teacher.top_k`"
                ) from None
            raise
        if any(max(position.values()) > 1e-3 or sum(map(math.exp, position.values())) > 1.01 for position in positions):
            raise ServerError("gives logits for log-probs. Start it without --logprobs-mode")

    def score(self, batch: Batch) -> None:
        segments = [segment for episode in batch.episodes for segment in episode.segments]
        rank, world_size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        by_segment = self.read_segments(segments, rank, world_size)
        tokens = [token for segment in by_segment for token in segment]
        batch.teacher_outputs = {"logprobs": torch.tensor([token[0] for token in tokens])}
        if self.top_k:
            batch.teacher_outputs["top_ids"] = torch.tensor([ids for _, ids, _ in tokens], dtype=torch.long).view(
                -1, self.top_k
            )
            batch.teacher_outputs["top_logprobs"] = torch.tensor([top for _, _, top in tokens]).view(-1, self.top_k)
        logprobs = ([token[0] for token in segment] for segment in by_segment)
        for episode in batch.episodes:
            episode.segments = [replace(segment, teacher=next(logprobs)) for segment in episode.segments]

    def logprobs(self, batch: Batch) -> Tensor:  # -> [tokens]
        """Return the teacher's log-probs for the whole batch, without the other ranks."""
        segments = [segment for episode in batch.episodes for segment in episode.segments]
        return torch.tensor([token[0] for segment in self.read_segments(segments, 0, 1) for token in segment])

    def read_segments(self, segments: Sequence[Segment], rank: int, world_size: int) -> list[list[TokenLogprobs]]:
        """Read the segments. With FSDP every rank calls this with the same ones, and requests only its own shard."""
        concurrency = math.ceil(self.concurrency / world_size)
        shards: list[Any] = [thread_map(self.read_segment, segments[rank::world_size], concurrency)] * world_size
        if world_size > 1:
            dist.all_gather_object(shards, shards[rank])
        if error := next((each for shard in shards for each in shard if isinstance(each, str)), ""):
            raise InputError(f"The teacher at {self.server.url} {error}. Once it is back, add --resume.")
        return [shards[index % world_size][index // world_size] for index in range(len(segments))]

    def read_segment(self, segment: Segment) -> list[TokenLogprobs] | str:
        """Return the teacher's log-probs for a segment's generated tokens, or the reason why the server failed."""
        if not any(segment.mask):
            return []
        try:
            positions = self.server.prompt_logprobs(self.server.model_name, segment.ids, self.top_k)
        except ServerError as error:
            self.server.mark_dead(str(error))  # The other requests then fail at once.
            return self.server.dead_reason
        tokens = zip(segment.ids[1:], segment.mask[1:], positions, strict=True)
        return [(position[id], *self.top_tokens(position)) for id, is_generated, position in tokens if is_generated]

    def top_tokens(self, position: dict[int, float]) -> tuple[list[int], list[float]]:
        """Return the top ids and log-probs.

        Ids past the tokenizer's are padding, which the student may lack. Others replace them, as likely as the last.
        """
        if not self.top_k:
            return [], []
        ranked = sorted(position, key=position.__getitem__, reverse=True)[: self.top_k]
        ids = [id for id in ranked if id < self.vocab_size]
        ids += islice((id for id in count() if id not in ranked), self.top_k - len(ids))
        return ids, [position.get(id, position[ranked[-1]]) for id in ids]
