"""Sampling in the trainer's own process, from the learner's own weights."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import groupby, islice
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import GenerationConfig

from whyrl.trainer.inference.kv_cache import Decoder, KVPrefix
from whyrl.trainer.inference.sampler import Completion, Request
from whyrl.trainer.inference.stop_strings import StopMatcher
from whyrl.trainer.models.logprobs import log_softmax
from whyrl.trainer.models.onednn import prepacked
from whyrl.trainer.models.policy import Policy
from whyrl.trainer.models.routers import RouterHookState, router_hooks
from whyrl.trainer.models.truncation import NO_TRUNCATION, Truncation, count_kept, truncate


class DecodeRow(NamedTuple):
    """Completions that are identical so far, and so share one row of the batch."""

    parent: int
    token: int
    members: list[int]


class DecodeState:
    """A batch of completions as they grow. Its requests have the same truncation."""

    def __init__(
        self,
        requests: Sequence[Request],
        max_tokens: int,
        temperature: float,
        stop_ids: frozenset[int],
        tokenizer: Any = None,
    ) -> None:
        self.temperature, self.stop_ids = temperature, stop_ids
        self.truncation = requests[0].truncation if temperature else NO_TRUNCATION
        self.matchers = [StopMatcher(tokenizer, each.prompt, each.stop) if each.stop else None for each in requests]
        self.completions = [Completion() for _ in requests]
        self.limits = [min(max_tokens, request.max_tokens or max_tokens) for request in requests]
        generators = (torch.Generator().manual_seed(request.seed) for request in requests)
        self.uniforms = torch.stack([torch.rand(max_tokens, generator=generator) for generator in generators])

    def is_unfinished(self, member: int) -> bool:
        completion = self.completions[member]
        return not completion.stopped and len(completion.ids) < self.limits[member]

    def sample_tokens(
        self, logits: Tensor, rows: list[int], members: list[int]
    ) -> list[int]:  # logits: [rows, vocabulary]
        """Append one token to each completion `members[i]`, sampled from `logits[rows[i]]`."""
        logprobs = log_softmax(logits, self.temperature or 1.0)
        if self.truncation.is_active:
            logprobs = truncate(logprobs, counts := count_kept(logprobs, self.truncation))
            kept = [Truncation(top_k=count) for count in counts.tolist()]
            for index, member in zip(rows, members, strict=True):
                self.completions[member].truncations.append(kept[index])
        probs, row = logprobs.exp(), torch.tensor(rows, device=logits.device)
        if self.temperature == 0:
            tokens = logprobs.argmax(-1)[row]
        else:
            # Inverse CDF: one random number per token, where torch.multinomial draws one per vocabulary entry.
            # CUDA's parallel scan in fp32 is not monotone, so the search could land on a token of no probability.
            cdf = probs.cumsum(-1, dtype=torch.float64 if probs.is_cuda else None).float().index_select(0, row)
            uniform = self.uniforms[members, len(self.completions[members[0]].ids), None].to(logits.device)
            tokens = torch.searchsorted(cdf, uniform * cdf[:, -1:], right=True)[:, 0].clamp(max=cdf.shape[1] - 1)
        entropies = -probs.mul_(logprobs).nansum(-1)  # 0 * -inf is 0 here
        ids, chosen = tokens.tolist(), logprobs[row, tokens].tolist()
        for member, id, logprob, entropy in zip(members, ids, chosen, entropies[row].tolist(), strict=True):
            completion = self.completions[member]
            completion.ids.append(id)
            completion.logprobs.append(logprob)
            completion.entropy += entropy
            matcher = self.matchers[member]
            completion.stopped = id in self.stop_ids or bool(matcher and matcher.is_completed_by(id))
        return ids


@dataclass
class LocalSampler:
    policy: Policy
    stop_ids: frozenset[int]
    concurrency: int = 128
    version: int = 0

    def sync(self, version: int) -> None:
        self.version = version  # the weights are the learner's, so there is nothing to copy

    @torch.inference_mode()
    def sample(self, requests: Sequence[Request], max_tokens: int, temperature: float) -> list[Completion]:
        decode = self.decode_tree if self.policy.packs else self.decode_with_generate
        completions = []
        with prepacked(self.policy.model, min(len(requests), self.concurrency)):
            for _, alike in groupby(requests, attrgetter("truncation")):
                while batch := list(islice(alike, self.concurrency)):
                    decoding = DecodeState(batch, max_tokens, temperature, self.stop_ids, self.policy.tokenizer)
                    decode(batch, decoding, max_tokens)
                    completions += decoding.completions
        return completions

    def decode_tree(self, requests: Sequence[Request], decoding: DecodeState, max_tokens: int) -> None:
        """Decode with our KV cache. A group starts as one row, which forks where its completions differ."""
        prefixes = {tuple(request.prompt): request.cache for request in requests}
        row_of, prompts = {prompt: row for row, prompt in enumerate(prefixes)}, list(map(list, prefixes))
        rows, members = [row_of[tuple(request.prompt)] for request in requests], list(range(len(requests)))
        decoder = Decoder(self.policy, len(requests), max_tokens)
        caches = list(prefixes.values())
        logits = decoder.prefill_from_cache(prompts, caches) if any(caches) else decoder.prefill(prompts)
        while True:
            forks: dict[tuple[int, int], list[int]] = {}
            saved: dict[int, KVPrefix] = {}  # by row
            for row, member, token in zip(rows, members, decoding.sample_tokens(logits, rows, members), strict=True):
                request, completion = requests[member], decoding.completions[member]
                if decoding.is_unfinished(member):
                    forks.setdefault((row, token), []).append(member)
                    continue
                completion.routes = decoder.routes_of(row)
                if completion.stopped and request.keep_cache:
                    ids = request.prompt + completion.ids[:-1]
                    completion.cache = saved[row] = saved.get(row) or decoder.copy_prefix(row, ids)
            if not forks:
                return
            live = assign_cache_slots([DecodeRow(parent, token, sharing) for (parent, token), sharing in forks.items()])
            rows = [slot for slot, row in enumerate(live) for _ in row.members]
            members = [member for row in live for member in row.members]
            logits = decoder.step([row.parent for row in live], [row.token for row in live])

    def decode_with_generate(self, requests: Sequence[Request], decoding: DecodeState, max_tokens: int) -> None:
        """Decode any architecture: `generate` runs the model and its cache, and is forced to take our tokens."""
        prompts = [request.prompt for request in requests]
        model, width, stop_ids = self.policy.model, max(map(len, prompts)), sorted(self.stop_ids)
        padded = [[stop_ids[0]] * (width - len(prompt)) + prompt for prompt in prompts]
        ids = torch.tensor(padded, device=self.policy.device)
        mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts], device=ids.device)

        state, routes = RouterHookState(), list[Tensor]()  # of each forward pass: [rows, columns, layers, k]

        def choose(_: Tensor, logits: Tensor) -> Tensor:
            if self.policy.routers:
                routes.append(state.pop_routes().unflatten(0, (len(prompts), -1)))
            forced = torch.full_like(logits, -torch.inf)
            forced[:, stop_ids[0]] = -1  # what a row that has reached its limit ends with
            if live := [row for row in range(len(prompts)) if decoding.is_unfinished(row)]:
                forced[live, decoding.sample_tokens(logits, live, live)] = 0
            return forced

        # The checkpoint's own settings, such as a repetition penalty, must not touch the logits.
        original = model.generation_config
        model.generation_config = GenerationConfig(
            max_new_tokens=max_tokens, do_sample=False, eos_token_id=stop_ids, pad_token_id=stop_ids[0], use_cache=True
        )
        try:
            with router_hooks(state) if self.policy.routers else nullcontext():
                model.generate(input_ids=ids, attention_mask=mask, logits_processor=[choose])
        finally:
            model.generation_config = original
        if routes:
            rows = torch.cat(routes, dim=1).cpu().numpy()
            for row, prompt, completion in zip(rows, prompts, decoding.completions, strict=True):
                completion.routes = row[width - len(prompt) : width + len(completion.ids) - 1].copy()


def assign_cache_slots(rows: list[DecodeRow]) -> list[DecodeRow]:
    """Order the rows so that as many as possible stay in their parent's slot: only the others are copied."""
    staying = {row.parent: row for row in rows if row.parent < len(rows)}
    moving = (row for row in rows if staying.get(row.parent) is not row)
    return [staying.get(slot) or next(moving) for slot in range(len(rows))]
