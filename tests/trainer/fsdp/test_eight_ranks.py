"""NCCL hangs unless every rank makes the same collectives in the same order. Eight gloo ranks record theirs here."""

from collections import Counter
from unittest.mock import patch

import sharded_trials as trials
import tiny
from learner_trials import edge_case_rollout
from runs_on_disk import forked_rank, on_all_ranks

from whyrl.recipe.load import build_recipe
from whyrl.trainer.fsdp.learner import ShardedLearner
from whyrl.trainer.fsdp.world import start_driver
from whyrl.trainer.models.loading import find_model


def test_eight_ranks_make_the_same_collectives_and_each_serves_its_own_gpu(tiny_model):
    settings = {"model__device": "auto", "learner__offload": True, "algorithm__kl_coef": 0.1, "rollout__prompts": 9}
    recipe = build_recipe(tiny.tables(tiny_model("qwen3_moe"), train__micro_batch_tokens=1, **settings), "test")
    source, episodes = find_model(str(tiny_model("qwen3_moe"))), edge_case_rollout()[:14]
    with (
        patch("whyrl.trainer.fsdp.world.child", forked_rank),
        patch("whyrl.trainer.fsdp.world.pick_device", lambda _: trials.CPU),
        start_driver(recipe, 8) as ranks,
    ):
        learner = ShardedLearner.of(ranks, source, recipe, None)
        learner.set_reference()
        with learner.offloaded():
            assert not any(master.untyped_storage().nbytes() for master in learner.masters.values())
        recorded, handles = on_all_ranks(learner, trials.record_collectives, recipe, episodes)
        weights = dict(learner.trained_weights())

    assert len(recorded) == 8 and all(each == recorded[0] for each in recorded)
    # Ten episodes are trained on, one to a micro-batch. So there are two rounds, and six ranks idle in the second.
    names = Counter(name for name, _ in recorded[0])
    assert names["c10d._reduce_scatter_base_.default"] == 2 * 3  # for two layers and the rest
    assert [len(each) > 0 for each in handles] == [rank in (2, 3, 7) for rank in range(8)]
    for rank in (2, 3, 7):
        ((gpu, (tensor,)),) = handles[rank][0].items()
        assert gpu == f"gpu-{rank}" and tensor.equal(weights["model.embed_tokens.weight"])
