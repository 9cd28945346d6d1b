"""A rollout's episodes as flat per-token tensors for the loss, and as micro-batches for the model."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from whyrl.trainer.models.logprobs import LogitStatistic, score_tokens
from whyrl.trainer.models.packing import shared_prefix
from whyrl.trainer.models.policy import DUMMY_SEQUENCE, Policy
from whyrl.trainer.models.routers import RoutingOverride
from whyrl.trainer.models.truncation import NO_TRUNCATION, kept_mass
from whyrl.trainer.objectives.losses import LossInputs, reduction_weights
from whyrl.trainer.objectives.mismatch import LogprobGap
from whyrl.trainer.rollout.episode import Episode, Segment


@dataclass
class Batch:
    """The episodes of one step, and a row of `tokens` for each token that the policy wrote.

    A subset is a list of indices into `episodes`. The fields of `tokens` are filled in this order:

    1. `Batch.of`: the episode indices, and the sampler's log-probs (NaN in SFT, where nothing was sampled).
    2. `build_batch`: `ref_logprobs` (NaN without a KL term), and all `old_logprobs` if the KL goes in the reward.
    3. `compute_advantages`: `advantage`.
    4. `update_policy`: `weight` (0 outside the trained minibatches), `old_logprobs` (NaN for the tokens that never
       go through the model) and `cov_selected` (False without Clip-Cov or KL-Cov).
    """

    episodes: list[Episode]
    tokens: LossInputs  # on the CPU
    spans: list[range]  # each episode's indices in `tokens`
    temperature: float
    micro_batch_tokens: int
    teacher_outputs: dict[str, Tensor] = field(default_factory=dict)  # per token; empty unless a teacher scored them
    all_episodes: list[Episode] = field(default_factory=list)  # `episodes` and those that dynamic sampling dropped
    routing_override: Callable[[list[Segment]], RoutingOverride] | None = None  # set while `StepRouting` is active
    # Each token's top-p and top-k. They are empty if nothing was truncated.
    top_p: Tensor = field(default_factory=lambda: torch.zeros(0))
    top_k: Tensor = field(default_factory=lambda: torch.zeros(0))

    @classmethod
    def of(cls, episodes: list[Episode], temperature: float, micro_batch_tokens: int) -> "Batch":
        lengths = [episode.length for episode in episodes]
        spans = [range(end - length, end) for end, length in zip(accumulate(lengths), lengths, strict=True)]
        sampled = [logprob for episode in episodes for segment in episode.segments for logprob in segment.logprobs]
        nan = torch.full((sum(lengths),), torch.nan)
        tokens = LossInputs(
            episode=torch.repeat_interleave(torch.tensor(lengths, dtype=torch.long)),
            advantage=torch.zeros_like(nan),
            loss_weight=torch.zeros_like(nan),
            rollout_logprobs=torch.tensor(sampled) if sampled else nan.clone(),
            old_logprobs=nan.clone(),
            ref_logprobs=nan.clone(),
            cov_selected=torch.zeros_like(nan, dtype=torch.bool),
            old_log_mass=torch.zeros_like(nan),
        )
        batch = cls(episodes, tokens, spans, temperature, micro_batch_tokens, all_episodes=episodes)
        segments = [segment for episode in episodes for segment in episode.segments]
        if any(segment.truncations for segment in segments):
            cuts = [cut for each in segments for cut in each.truncations or [NO_TRUNCATION] * sum(each.mask)]
            batch.top_p = torch.tensor([cut.top_p for cut in cuts], dtype=torch.float64)
            batch.top_k = torch.tensor([cut.top_k for cut in cuts])
        return batch

    @property
    def has_teacher(self) -> bool:
        return bool(self.teacher_outputs)

    def token_indices(self, subset: Sequence[int]) -> Tensor:  # -> [the subset's tokens]
        return torch.tensor([token for index in subset for token in self.spans[index]], dtype=torch.long)

    def record_advantages(self) -> None:
        """Give each episode the mean advantage of its tokens, for its line in `rollouts/`."""
        for episode, span in zip(self.episodes, self.spans, strict=True):
            episode.advantage = self.tokens.advantage[span.start : span.stop].mean().item() if span else 0.0

    def record_old(self, indices: Tensor, outputs: dict[str, Tensor]) -> None:
        """Store these tokens' log-probs from before the update. Later passes keep as many tokens as this one did."""
        self.tokens.old_logprobs[indices] = outputs["logprobs"].detach().cpu()
        if "kept" in outputs:
            self.tokens.old_log_mass[indices] = outputs["log_mass"].detach().cpu()
            self.top_p[indices], self.top_k[indices] = 1.0, outputs["kept"].cpu()

    def old_outputs(self, indices: Tensor) -> dict[str, Tensor]:
        """Return what `record_old` stored, for another rank to store."""
        outputs = {"logprobs": self.tokens.old_logprobs[indices]}
        if len(self.top_k):
            outputs |= {"log_mass": self.tokens.old_log_mass[indices], "kept": self.top_k[indices]}
        return outputs

    def set_loss_weights(self, minibatch: Sequence[int], reduction: str, max_tokens: int) -> None:
        indices = self.token_indices(minibatch)
        self.tokens.loss_weight[indices] = reduction_weights(self.tokens.episode[indices], reduction, max_tokens)

    def micro_batches(self, subset: Sequence[int], rank: int = 0, ranks: int = 1) -> list[list[int]]:
        """Return one rank's micro-batches. Empty ones pad the list, so that all ranks have equally many."""
        sizes, previous = [], list[int]()
        for index in subset:
            sequences = [segment.ids for segment in self.episodes[index].segments]
            sizes.append(TokenCount(sum(map(len, sequences)), shared_prefix(previous, sequences[0])))
            previous = sequences[0]
        return [[subset[n] for n in run] for run in balance_across_ranks(sizes, self.micro_batch_tokens, ranks)[rank]]

    def local_microbatches(self, policy: Policy, subset: Sequence[int]) -> Iterator[list[int]]:
        """Yield this rank's micro-batches. In place of an empty one, make a dummy pass to keep FSDP in step."""
        for microbatch in self.micro_batches(subset, *policy.rank_and_world_size()):
            if microbatch:
                yield microbatch
                continue
            logprobs = score_tokens(policy, [DUMMY_SEQUENCE], [[False, True, True]], 1.0)["logprobs"]
            if logprobs.requires_grad:
                (0 * logprobs.sum()).backward()

    def forward(
        self,
        policy: Policy,
        microbatch: Sequence[int],
        statistics: Sequence[LogitStatistic] = (),
        as_sampled: bool = False,
    ) -> dict[str, Tensor]:
        """Run one forward pass, and return the log-probs and the `statistics` of its trained tokens.

        With `as_sampled`, the log-probs are truncated as the sampler's were. Statistics always see every token.
        """
        segments = [segment for index in microbatch for segment in self.episodes[index].segments]
        ids, masks = [segment.ids for segment in segments], [segment.mask for segment in segments]
        override = self.routing_override(segments) if self.routing_override else None
        if not (as_sampled and len(self.top_k)):
            return score_tokens(policy, ids, masks, self.temperature, statistics, override)
        indices = self.token_indices(microbatch)
        statistics = [*statistics, kept_mass(self.top_p[indices], self.top_k[indices])]
        outputs = score_tokens(policy, ids, masks, self.temperature, statistics, override)
        return outputs | {"logprobs": outputs["logprobs"] - outputs["log_mass"]}

    @torch.no_grad()
    def measure(
        self,
        policy: Policy,
        subset: Sequence[int] | None = None,
        statistics: Sequence[LogitStatistic] = (),
        as_sampled: bool = False,
    ) -> dict[str, Tensor]:
        """Run `forward` without gradients over a subset (by default all), and gather the outputs on each rank's CPU."""
        subset = range(len(self.episodes)) if subset is None else subset
        position = {index: position for position, index in enumerate(subset) if self.spans[index]}
        local = {}
        for microbatch in self.local_microbatches(policy, list(position)):
            outputs = self.forward(policy, microbatch, statistics, as_sampled)
            local[position[microbatch[0]]] = {name: value.cpu() for name, value in outputs.items()}
        gathered = {start: piece for each in policy.all_gather_object(local) for start, piece in each.items()}
        pieces = [gathered[start] for start in sorted(gathered)] or [{"logprobs": torch.zeros(0)}]
        return {name: torch.cat([piece[name] for piece in pieces]) for name in pieces[0]}

    def logprobs(self, policy: Policy, subset: Sequence[int] | None = None) -> Tensor:  # -> [the subset's tokens]
        return self.measure(policy, subset)["logprobs"]

    def sampler_gap(self, policy: Policy, dtype: torch.dtype = torch.float32) -> LogprobGap:
        """Score every token with `policy`, and compare that with the sampler's log-probs."""
        logprobs = self.measure(policy, as_sampled=True)["logprobs"]
        return LogprobGap(logprobs.to(dtype), self.tokens.rollout_logprobs.to(dtype))


class TokenCount(NamedTuple):
    tokens: int
    shared: int  # the prefix in common with the previous episode, which is free if both are in one micro-batch


def balance_across_ranks(sizes: Sequence[TokenCount], budget: int, ranks: int) -> list[list[range]]:
    """Return each rank's micro-batches, as consecutive episodes, so that a group mostly shares its prompt.

    Ranks meet at every layer, so a round of passes takes as long as its largest. There are as few rounds as the budget
    allows, the largest run is as small as it can be, and runs of similar size go in the same round.
    """
    runs = pack_by_token_budget(sizes, budget)
    if ranks == 1:
        return [runs]
    slots = -(-len(runs) // ranks) * ranks
    smallest_budget = bisect_left(
        range(budget), True, key=lambda smaller: len(pack_by_token_budget(sizes, smaller)) <= slots
    )
    runs = sorted(pack_by_token_budget(sizes, smallest_budget), key=lambda run: -count_tokens(sizes, run))
    runs += [range(0)] * (-len(runs) % ranks)
    return [runs[rank::ranks] for rank in range(ranks)]


def pack_by_token_budget(sizes: Sequence[TokenCount], budget: int) -> list[range]:
    """Split into runs of whole episodes within the budget. An episode that exceeds it goes alone."""
    runs, start, used = [], 0, 0
    for index, (tokens, shared) in enumerate(sizes):
        if index > start and used + tokens - shared > budget:
            runs.append(range(start, index))
            start, used = index, 0
        used += tokens - shared if index > start else tokens
    return [*runs, range(start, len(sizes))] if sizes else []


def count_tokens(sizes: Sequence[TokenCount], run: range) -> int:
    return sum(sizes[index].tokens for index in run) - sum(sizes[index].shared for index in run[1:])
