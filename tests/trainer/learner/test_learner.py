"""Precision, LoRA, the optimizer and its schedule."""

import math

import pytest
import tiny
import torch
from learner_trials import assert_same_gradient, edge_case_rollout, flat, perturb_policy, train, weights_of
from torch.testing import assert_close

from whyrl.recipe.sections import TrainConfig
from whyrl.trainer.learner.batch import Batch
from whyrl.trainer.learner.offload import HostMemory
from whyrl.trainer.learner.optimizer import learning_rate
from whyrl.trainer.models.logprobs import score_tokens

PAIR = [tiny.episode([0, 5, 6], [7, 8], reward=1.0), tiny.episode([0, 5, 6], [9, 10, 11], reward=0.0)]


@pytest.mark.parametrize("built_with_other_recipe", [False, True])  # as it is after a rollback
def test_steps_are_adamws_on_the_clipped_gradient_with_decay_on_matrices_only(tiny_model, built_with_other_recipe):
    settings = {"weight_decay": 0.5, "max_grad_norm": 0.1}
    learner, recipe = tiny.learner_for(tiny_model(), train=settings, algorithm__epochs=3, algorithm__clip="none")
    if built_with_other_recipe:
        learner, _ = tiny.learner_for(tiny_model())
    weights = weights_of(learner)
    optimizer = torch.optim.AdamW([{"params": w, "weight_decay": 0.5 * (w.ndim > 1)} for w in weights.values()], 1e-3)
    steps, metrics = train(learner, recipe, PAIR)
    for step in steps:
        parts = (step.gradient * 0.1 / step.gradient.norm()).split([weight.numel() for weight in weights.values()])
        for weight, part in zip(weights.values(), parts, strict=True):
            weight.grad = part.view_as(weight)
        optimizer.step()
    assert len(steps) == 3 and metrics["grad_norm"] > 0.1
    assert_close(learner.masters, weights, atol=1e-6, rtol=0)


@pytest.mark.parametrize("poison", [math.nan, math.inf])
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_an_update_that_is_not_finite_is_reported_and_leaves_no_trace(tiny_model, precision, poison):
    (spared, recipe), (hit, _) = (tiny.learner_for(tiny_model(), model__precision=precision) for _ in range(2))
    train(hit, recipe, PAIR)
    hook = hit.weights["model.norm.weight"].register_hook(lambda gradient: gradient + poison)
    assert not math.isfinite(train(hit, recipe, PAIR)[1]["grad_norm"])
    hook.remove()
    for learner in (hit, spared, spared):
        train(learner, recipe, PAIR)
    assert torch.equal(flat(hit.masters), flat(spared.masters))


def test_a_nan_from_the_sampler_costs_only_the_update_that_holds_it(tiny_model):
    learner, recipe = tiny.learner_for(tiny_model(), algorithm={"correction": "token-truncate", "updates": 2})
    broken = [tiny.episode([0, 4], [5], 1, 1.0, [math.nan]), tiny.episode([0, 4], [6], 1, 0.0)]
    (first, second), metrics = train(learner, recipe, broken + PAIR)
    assert math.isnan(metrics["loss"]) and math.isnan(metrics["mismatch"])
    assert torch.equal(flat(first.weights), flat(second.weights))
    assert 0 < (flat(learner.masters) - flat(second.weights)).norm() < math.inf


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_at_a_rate_too_small_for_bf16_the_weights_move_as_in_fp32(tiny_model, lora_rank):
    moves = {}
    for precision in ("fp32", "bf16"):
        settings = {"model__precision": precision, "model__lora_rank": lora_rank}
        learner, recipe = tiny.learner_for(tiny_model(), train__lr=1e-6, **settings)
        start = flat(learner.masters)
        for _ in range(10):
            train(learner, recipe, PAIR)
        moves[precision] = flat(learner.masters) - start

    assert moves["bf16"].norm() / moves["fp32"].norm() == pytest.approx(1, abs=0.02)
    assert torch.cosine_similarity(moves["bf16"], moves["fp32"], dim=0) > 0.95
    assert torch.equal(flat(learner.weights), flat(learner.masters).bfloat16())
    assert {value.dtype for state in learner.optimizer.state.values() for value in state.values()} == {torch.float32}


def test_the_heads_gradient_is_summed_over_chunks_in_fp32(tiny_model, monkeypatch):
    sequences = torch.randint(4, len(tiny.WORDS), (4, 200), generator=torch.Generator().manual_seed(0)).tolist()
    found = []
    for rows in (10**6, 4):
        monkeypatch.setattr("whyrl.trainer.models.logprobs.CHUNK_LOGITS", rows * len(tiny.WORDS))
        learner, _ = tiny.learner_for(tiny_model(), model__precision="bf16")
        score_tokens(learner.policy, sequences, [[True] * 200] * 4, 1.0)["logprobs"].sum().backward()
        found.append(learner.gradients["lm_head.weight"])
    assert (found[1] - found[0]).norm() < 0.004 * found[0].norm()  # Added in bf16, 200 chunks would be 1.5% off.


def test_pinned_tensors_are_cut_from_a_few_blocks_and_do_not_overlap(monkeypatch):
    empty, blocks = torch.empty, []
    monkeypatch.setattr(torch, "empty", lambda size, dtype, pin_memory: blocks.append(size) or empty(size, dtype=dtype))
    memory, originals = HostMemory(torch.device("cuda")), [torch.full((33, 65), float(n)) for n in range(200)]
    copies = [memory.copy(each, torch.bfloat16 if n % 2 else None) for n, each in enumerate(originals)]
    assert all(copy.float().equal(each) for copy, each in zip(copies, originals, strict=True))
    assert len({copy.untyped_storage().data_ptr() for copy in copies}) == 200
    assert len(blocks) < 10 and all(size.bit_count() == 1 for size in blocks)


def test_gradients_of_micro_batches_are_summed_in_fp32(tiny_model):
    learner, _ = tiny.learner_for(tiny_model(), model__precision="bf16")
    for size in (256, 1, 1, 1):  # bf16 would round 257 back to 256
        (size * learner.weights["model.norm.weight"]).sum().backward()
    assert (learner.gradients["model.norm.weight"] == 259).all()


def test_lora_training_leaves_the_bf16_base_bit_for_bit(tiny_model):
    settings = {"model__lora_rank": 4, "model__precision": "bf16", "algorithm__kl_coef": 0.1}
    learner, recipe = tiny.learner_for(tiny_model(), train__weight_decay=0.1, **settings)
    learner.set_reference()
    base = {name: weight for name, weight in learner.policy.model.named_parameters() if "lora" not in name}
    before = flat(base)
    kls = [train(learner, recipe, PAIR)[1]["kl"] for _ in range(5)]
    assert kls[0] == 0 < kls[-1]
    assert torch.equal(flat(base), before)


def test_the_reference_is_the_policy_as_rl_starts_with_its_adapter(tiny_model):
    learner, recipe = tiny.learner_for(tiny_model(), model__lora_rank=4, algorithm__kl_coef=0.1)
    batch = Batch.of(PAIR, 1.0, 4096)
    base = batch.logprobs(learner.policy, [0, 1])
    perturb_policy(learner)
    learner.set_reference()
    assert (batch.logprobs(learner.policy, [0, 1]) - base).abs().mean() > 0.05
    assert train(learner, recipe, PAIR)[1]["kl"] == pytest.approx(0, abs=1e-7)


@pytest.mark.parametrize("checkpointing", [False, True])
def test_dropout_in_the_models_config_stays_off(tiny_model, checkpointing):
    algorithm = {"kl_coef": 0.1, "updates": 2}
    settings = {"model__gradient_checkpointing": checkpointing, "train__lr": 1e-12, "algorithm": algorithm}
    learner, recipe = tiny.learner_for(tiny_model("gpt2"), **settings)
    assert learner.policy.model.config.resid_pdrop > 0
    learner.set_reference()
    _, metrics = train(learner, recipe, edge_case_rollout())
    assert (metrics["kl"], metrics["ratio_max"], metrics["clip_fraction"]) == pytest.approx((0, 1, 0), abs=1e-5)


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_gradient_checkpointing_and_micro_batches_change_no_gradient(tiny_model, lora_rank):
    gradients = []
    for options in ({}, {"model__gradient_checkpointing": True, "train__micro_batch_tokens": 30}):
        learner, recipe = tiny.learner_for(tiny_model(), model__lora_rank=lora_rank, algorithm__kl_coef=0.5, **options)
        learner.set_reference()
        perturb_policy(learner)
        gradients.append(train(learner, recipe, edge_case_rollout())[0][0].gradient)
    assert_same_gradient(*gradients)


@pytest.mark.parametrize(
    ("settings", "rates"),
    [
        ({}, [1, 1, 1]),
        ({"warmup_steps": 4}, [0.25, 0.5, 0.75, 1, 1]),
        ({"schedule": "cosine"}, [1]),
        ({"schedule": "cosine", "warmup_steps": 2}, [0.5, 1, 1, 0.75, 0.25]),
        ({"schedule": "cosine", "warmup_steps": 2}, [0.5, 1]),
    ],
)
def test_the_schedule_warms_up_then_holds_or_decays_and_is_never_zero(settings, rates):
    schedule = TrainConfig(steps=len(rates), lr=1.0, **settings)
    assert [learning_rate(schedule, step) for step in range(1, len(rates) + 1)] == pytest.approx(rates)
