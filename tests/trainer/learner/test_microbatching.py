"""How episodes and sampling requests are divided among ranks."""

import random
from itertools import combinations, pairwise

from whyrl.trainer.fsdp.sampler import KVCacheHandle, assign_requests
from whyrl.trainer.inference.sampler import Request
from whyrl.trainer.learner.batch import TokenCount, balance_across_ranks, count_tokens, pack_by_token_budget


def test_every_episode_is_assigned_once_and_the_largest_micro_batch_is_minimal():
    draw = random.Random(0)
    for _ in range(200):
        sizes = [TokenCount(draw.randint(6, 30), draw.choice([0, 5])) for _ in range(draw.randint(1, 9))]
        budget, ranks = draw.randint(10, 120), draw.randint(2, 4)
        by_rank = balance_across_ranks(sizes, budget, ranks)
        runs = [run for rank_runs in by_rank for run in rank_runs if run]
        assert sorted(index for run in runs for index in run) == list(range(len(sizes)))
        assert {len(rank_runs) for rank_runs in by_rank} == {-(-len(pack_by_token_budget(sizes, budget)) // ranks)}
        assert all(count_tokens(sizes, run) <= budget or len(run) == 1 for run in runs)
        cuts = combinations(range(1, len(sizes)), min(len(sizes), ranks * len(by_rank[0])) - 1)
        best = min(max(count_tokens(sizes, range(*ends)) for ends in pairwise([0, *at, len(sizes)])) for at in cuts)
        assert max(count_tokens(sizes, run) for run in runs) == best


def test_groups_with_long_prompts_are_not_split():
    group = [TokenCount(110, 0), *[TokenCount(110, 100)] * 3]
    assert balance_across_ranks(group * 4, 4096, 2) == [[range(8)], [range(8, 16)]]


def test_requests_follow_their_cache_and_the_rest_even_the_ranks_out():
    requests = [Request([0], seed, cache=KVCacheHandle(0, seed) if seed < 4 else None) for seed in range(9)]
    assert assign_requests(requests, 3) == [[0, 1, 2, 3], [4, 5, 6], [7, 8]]
