"""Two gloo ranks against one process, on the same rollouts. This process is rank 0 of one pair for all the tests."""

import signal
from dataclasses import replace

import moe_trials
import pytest
import sharded_trials as trials
import tiny
import torch
from devices import CUDA
from learner_trials import assert_same_gradient, edge_case_rollout, perturb_policy
from runs_on_disk import forked_rank, let_ranks_share_a_gpu, on_all_ranks
from safetensors.torch import load_file

from whyrl.recipe.load import build_recipe
from whyrl.trainer import drift
from whyrl.trainer.fsdp.learner import ShardedLearner
from whyrl.trainer.fsdp.world import start_driver
from whyrl.trainer.inference.local import LocalSampler
from whyrl.trainer.inference.sampler import Request
from whyrl.trainer.learner.batch import Batch
from whyrl.trainer.learner.learner import Learner
from whyrl.trainer.learner.replica import Replica
from whyrl.trainer.learner.saving import restore, save_learner
from whyrl.trainer.models.loading import find_model

STOPS = moe_trials.STOPS
TERMS = {  # every preset but GRPO, which the other tests use, each with some other term
    "dr-grpo": {"kl_coef": 0.2, "kl_estimator": "k1", "kl_in": "reward"},
    "rloo": {"updates": 7},  # some of them with zero variance
    "dapo": {"kl_coef": 0.5, "updates": 2},
    "gspo": {"correction": "sequence-mask", "correction_floor": 0.2, "updates": 2},
    "cispo": {"correction": "token-truncate", "updates": 2, "epochs": 2},
    "clip-cov": {"cov_fraction": 0.1, "cov_low": 0.1, "updates": 2},
    "kl-cov": {"cov_fraction": 0.3, "updates": 2},
    "sft": {},
}
EVERYTHING = {"algorithm__kl_coef": 0.5, "algorithm__entropy_coef": 0.1, "algorithm__updates": 2}


@pytest.fixture(scope="module", params=["cpu", CUDA])
def ranks(request):
    recipe = build_recipe(tiny.tables("unused", model__device=request.param), "test")
    with pytest.MonkeyPatch.context() as patches:
        patches.setattr("whyrl.trainer.fsdp.world.child", forked_rank)
        let_ranks_share_a_gpu(patches.setattr)
        with start_driver(recipe, 2) as ranks:
            yield ranks


def learners(ranks, model, **changes):
    """Return a single-process learner and a sharded one, both some way from their reference, and their recipe."""
    settings = {"rollout__prompts": 9, "rollout__temperature": 0.7, "train__micro_batch_tokens": 40, "train__lr": 1e-4}
    device = "auto" if changes.get("learner__offload") and not torch.cuda.is_available() else ranks.device.type
    recipe = build_recipe(tiny.tables(model, model__device=device, **settings | changes), "test")
    source, teacher = find_model(str(model)), find_model(recipe.teacher.name) if recipe.teacher.name else None
    both = Learner(source, recipe, teacher), ShardedLearner.of(ranks, source, recipe, teacher)
    for learner in both:
        learner.set_reference()
        on_all_ranks(learner, perturb_policy)
    return *both, recipe


def compare(one, sharded, recipe, episodes):
    (expected, logged), (found, metrics) = (
        on_all_ranks(each, trials.gradients, recipe, episodes) for each in (one, sharded)
    )
    for gradient, reference in zip(found, expected, strict=True):
        assert_same_gradient(gradient, reference)
    assert metrics == pytest.approx(logged, rel=1e-3, abs=1e-5)
    return found, metrics


@pytest.mark.parametrize("case", TERMS)
def test_every_objective_gives_the_single_process_gradient(ranks, tiny_model, case):
    terms = {f"algorithm__{key}": value for key, value in TERMS[case].items()}
    assert compare(*learners(ranks, tiny_model(), algorithm__name=case, **terms), edge_case_rollout())[0]


def test_top_p_gives_the_single_process_gradient(ranks, tiny_model):
    settings = {"algorithm__epochs": 2, "rollout__top_p": 0.7, "algorithm__kl_coef": 0.5}
    assert compare(*learners(ranks, tiny_model(), **settings), tiny.truncated(edge_case_rollout(), 0.7, 30))[0]


@pytest.mark.parametrize(("name", "kl"), [("distill", "full"), ("distill", "sampled"), ("grpo", "top-k")])
def test_a_sharded_teacher_gives_the_single_process_gradient(ranks, tiny_model, name, kl):
    teacher = {"algorithm__name": name, "teacher__name": str(tiny_model("qwen3")), "teacher__kl": kl}
    assert compare(*learners(ranks, tiny_model(), **teacher), edge_case_rollout()[:14])[1]["teacher_kl"]


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        ("qwen3", {"model__gradient_checkpointing": True}),  # its head is its embedding
        ("llama", {"model__lora_rank": 1, "model__gradient_checkpointing": True}),  # rank 1 has no row of an A
        ("gemma2", {}),  # the parity check of our attention raises in mid-pass
        ("lfm2", {"learner__offload": True}),
    ],
)
def test_other_architectures_give_the_single_process_gradient(ranks, tiny_model, architecture, settings):
    one, sharded, recipe = learners(ranks, tiny_model(architecture), **EVERYTHING | settings)
    assert (sharded.policy.packs, sharded.policy.separate_head) == (one.policy.packs, one.policy.separate_head)
    assert compare(one, sharded, recipe, edge_case_rollout()[:14])[0]
    assert not any(weight.numel() for weight in sharded.hf_model.parameters())  # rank 0 keeps no second copy
    assert on_all_ranks(sharded, trials.local_fraction) == pytest.approx([0.5, 0.5], abs=0.02)
    requests = [Request([0, 5, 6 + seed // 2], seed) for seed in range(3)]  # one rank samples twice, the other once
    ours, theirs = (each.sampler(STOPS, 1).sample(requests, 4, 1.0) for each in (sharded, one))
    assert [each.ids for each in ours] == [each.ids for each in theirs]


@pytest.mark.parametrize(
    "settings",
    [
        {"moe__balance_coef": 0.5, "moe__jitter": 0.1, "model__gradient_checkpointing": True},
        {"moe__replay": True, "moe__freeze_router": True, "algorithm__updates": 2},
    ],
)
def test_a_mixture_of_experts_gives_the_single_process_gradient(ranks, tiny_model, settings):
    one, sharded, recipe = learners(ranks, tiny_model("qwen3_moe"), **settings)
    episodes = moe_trials.rollout(one)
    if recipe.moe.replay:  # no token of the last group, and so none of one rank's, goes to experts 2 and 3
        for segment in (episode.segments[0] for episode in episodes[6:]):
            segment.routes[:] = [0, 1]
    assert "router/flips" in compare(one, sharded, recipe, episodes)[1]


def test_ranks_stay_in_step_when_one_has_nothing_to_do_or_neither_has(ranks, tiny_model):
    one, sharded, recipe = learners(ranks, tiny_model(), algorithm__mask_truncated=True)
    zero_variance = [replace(episode, reward=1.0) for episode in edge_case_rollout()]
    lone = [tiny.episode([0, 5], [6, 7], 99, 1.0), tiny.episode([0, 5], [8], 99, 0.0, stop="length")]
    assert not compare(one, sharded, recipe, zero_variance)[0]
    assert compare(one, sharded, recipe, zero_variance + lone)[0]


@pytest.mark.parametrize("settings", [{"model__precision": "bf16"}, {"model__precision": "bf16", "learner__fp8": True}])
def test_bf16_and_fp8_gradients_match_a_single_process(ranks, tiny_model, settings):
    *both, recipe = learners(ranks, tiny_model(), train__micro_batch_tokens=1, **settings)
    (expected,), (found,) = (on_all_ranks(each, trials.gradients, recipe, edge_case_rollout()[:14])[0] for each in both)
    assert found.dtype == torch.float32 and (found - expected).norm() < 0.01 * expected.norm()


@pytest.mark.parametrize(("architecture", "lora_rank"), [("qwen3", 0), ("qwen3_moe", 0), ("llama", 1)])
def test_a_checkpoint_passes_between_one_process_and_two(ranks, tiny_model, tmp_path, architecture, lora_rank):
    one, sharded, recipe = learners(ranks, tiny_model(architecture), model__lora_rank=lora_rank, algorithm__kl_coef=0.5)

    def save(learner, name):
        (tmp_path / name).mkdir()
        on_all_ranks(learner, trials.gradients, recipe, edge_case_rollout()[:14])
        save_learner(learner, tmp_path / name, STOPS)
        learner.save_state(tmp_path / name)
        return on_all_ranks(learner, trials.state), on_all_ranks(learner, trials.optimizer_steps)

    for writer, name in ((sharded, "two"), (one, "one")):
        saved, steps = save(writer, name)
        for reader in (one, sharded):
            on_all_ranks(reader, perturb_policy)
            reader.reset_optimizer()
            reader.set_reference()
            restore(reader, tmp_path / name)
            assert on_all_ranks(reader, trials.state).equal(saved)
            assert on_all_ranks(reader, trials.optimizer_steps) == steps
    assert compare(one, sharded, recipe, edge_case_rollout()[:14])[0]
    names = [{file.name for file in (tmp_path / name).iterdir()} for name in ("one", "two")]
    assert names[0] ^ names[1] == {"training.state", "training.shards"}
    (weights,) = (name for name in names[0] if name.endswith(".safetensors"))
    assert load_file(tmp_path / "one" / weights).keys() == load_file(tmp_path / "two" / weights).keys()
    if not lora_rank:
        assert (tmp_path / "one/config.json").read_text() == (tmp_path / "two/config.json").read_text()


def test_later_turns_go_to_the_rank_that_has_their_cache(ranks, tiny_model):
    one, sharded, _ = learners(ranks, tiny_model())
    played = []
    for learner in (one, sharded):
        sampler = learner.sampler(frozenset(range(20)), 8)
        requests = [Request([0, 5, 6 + seed // 3], seed, keep_cache=True) for seed in range(7)]
        first = sampler.sample(requests, 30, 1.0)
        turns = [Request([*r.prompt, *c.ids, 9], r.seed, cache=c.cache) for r, c in zip(requests, first, strict=True)]
        played.append(first + sampler.sample(turns[::-1], 30, 1.0))
    assert trials.cached_turns(sharded) == [4, 3]
    for expected, found in zip(*played, strict=True):
        assert found.ids == expected.ids and found.logprobs == pytest.approx(expected.logprobs, abs=1e-4)
    del played, first, turns, found
    sampler.sample(requests[:1], 1, 1.0)
    assert trials.cached_turns(sharded)[1] == 0


def test_a_signal_cuts_sampling_short_and_leaves_the_ranks_in_step(ranks, tiny_model, request):
    # A suite that a shell started in the background ignores SIGINT, and would sample again for ever.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous))
    one, sharded, recipe = learners(ranks, tiny_model())
    passes = []

    def interrupt(*_):
        passes.append(None)
        signal.raise_signal(signal.SIGINT)

    with sharded.policy.model.get_input_embeddings().register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
        sharded.sampler(frozenset(), 8).sample([Request([0, 5], seed) for seed in range(4)], 200, 1.0)
    assert len(passes) == 1
    assert compare(one, sharded, recipe, edge_case_rollout()[:14])[0]


@pytest.mark.parametrize("architecture", ["qwen3", "lfm2"])
def test_rank_0_can_sample_from_the_teacher_by_itself(ranks, tiny_model, architecture):
    *both, _ = learners(ranks, tiny_model(), teacher__name=str(tiny_model(architecture)))
    theirs, ours = (LocalSampler(each.teacher.policy, STOPS).sample([Request([0, 5], 1)], 4, 1.0) for each in both)
    assert ours[0].ids == theirs[0].ids


def test_rank_0_can_use_the_model_by_itself(ranks, tiny_model):
    one, sharded, recipe = learners(ranks, tiny_model())
    batch, texts = Batch.of(edge_case_rollout(), 1.0, 100), [[0, 5, 6, 7], [0, 9, 8]]
    assert torch.allclose(*(batch.logprobs(each.policy, range(12)) for each in (one, sharded)), atol=1e-4)
    moved = drift.measure_drift(sharded.policy, drift.record_outputs(one.policy, texts))
    assert moved.distance.shape == (2, 2) and moved.distance.max() < 1e-5 and moved.kl.max() < 1e-5
    replica = Replica.of(sharded, recipe, STOPS)
    with sharded.offloaded():
        replica.sync(1)
    assert all(replica.policy.model.get_parameter(name).equal(weight) for name, weight in one.trained_weights())
