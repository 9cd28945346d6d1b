"""QLoRA, 8-bit moments, offload and FP8: each learns, resumes exactly, and exports what it trained."""

import shutil
from functools import partial

import pytest
import sharded_trials as trials
import tiny
import torch
from devices import CUDA
from learner_trials import edge_case_rollout, flat, perturb_policy
from runs_on_disk import assert_same_run, log, on_all_ranks, run
from torch.utils._python_dispatch import TorchDispatchMode

from whyrl.errors import InputError
from whyrl.recipe.load import build_recipe
from whyrl.runs.folder import RunFolder
from whyrl.trainer.learner.batch import Batch
from whyrl.trainer.learner.quantization import compile_fp8_forward
from whyrl.trainer.learner.replica import Replica
from whyrl.trainer.learner.saving import export, save_learner
from whyrl.trainer.models.loading import find_model
from whyrl.trainer.models.policy import load_policy

QLORA = {"learner__quantization": "nf4", "model__lora_rank": 4}
EIGHT_BIT = {"learner__optimizer": "adamw-8bit"}
OPTIONS = {
    "offload": {"learner__offload": True, "model__precision": "bf16"},
    "fp8-and-8-bit": EIGHT_BIT | {"learner__fp8": True, "model__precision": "bf16"},
    "all-that-saves-memory": QLORA | EIGHT_BIT | {"learner__offload": True},
}


@pytest.fixture(params=["cpu", CUDA])
def device(request, monkeypatch):
    """As a recipe's setting. Offload is refused on a CPU that is asked for by name."""
    if request.param == "cuda":
        return "cuda"
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    return "auto"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Wide enough for 8-bit moments, which bitsandbytes keeps only for 4,096 weights or more."""
    return tiny.save_model(
        tmp_path_factory.mktemp("wide"), hidden_size=128, intermediate_size=64, initializer_range=0.05
    )


def logprobs(policy):
    return Batch.of(edge_case_rollout(), 1.0, 4096).logprobs(policy, range(12))


@pytest.mark.parametrize("option", OPTIONS)
def test_a_run_resumes_exactly(model, tmp_path, device, option):
    settings = trials.SMALL | {"algorithm__kl_coef": 0.1, "train__steps": 2, "train__checkpoint_every": 1}
    recipe = tiny.write_recipe(tmp_path, model, model__device=device, **settings | OPTIONS[option])
    run(recipe, tmp_path / "whole")
    parts = RunFolder(shutil.copytree(tmp_path / "whole", tmp_path / "parts"))
    for lost in (parts.checkpoint(2), parts.model):
        shutil.rmtree(lost)
    run(recipe, parts.path, resume=True)
    last = log(tmp_path / "parts")[-1]
    assert last["kl"] > 0 and last["mismatch"] < 0.1
    if device == "cuda":  # whose backward pass adds in a varying order
        assert last["kl"] == pytest.approx(log(tmp_path / "whole")[-1]["kl"], rel=0.5)
    else:
        assert_same_run(tmp_path / "parts", tmp_path / "whole")


def test_qlora_holds_4_bits_and_its_export_and_its_replica_are_the_policy_that_was_trained(model, tmp_path, device):
    learner, recipe = tiny.learner_for(model, model__device=device, **QLORA)
    layer = learner.hf_model.model.layers[0].mlp.up_proj.base_layer
    assert layer.weight.nbytes == layer.in_features * layer.out_features / 2
    on_all_ranks(learner, perturb_policy)
    save_learner(learner, tmp_path / "adapter", frozenset({2}))
    export(learner, tmp_path / "adapter", tmp_path / "model", frozenset({2}))
    replica = Replica.of(learner, recipe, frozenset({2}))
    replica.sync(1)
    exported, unrounded = (
        load_policy(find_model(str(tmp_path / name)), "cpu", "fp32") for name in ("model", "adapter")
    )
    trained = logprobs(learner.policy)
    assert torch.allclose(logprobs(exported), trained, atol=1e-3)
    assert torch.allclose(logprobs(replica.policy), trained, atol=1e-3)
    assert not torch.allclose(logprobs(unrounded), trained, atol=1e-2)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_qlora_checkpoint_opens_on_the_base_that_it_was_trained_on(model, tmp_path, precision):
    run(tiny.write_recipe(tmp_path, model, train__steps=1, model__precision=precision, **QLORA), tmp_path / "run")
    checkpoint = tmp_path / "run/checkpoints/step-000001"
    shutil.copytree(checkpoint, tmp_path / "copy")
    (checkpoint / "progress.json").write_text('{"format_version": 1, "step": 1, "drawn": 4}')
    exported, *opened = (
        logprobs(load_policy(find_model(str(each)), "cpu", "fp32"))
        for each in (tmp_path / "run", tmp_path / "copy", checkpoint)
    )
    assert all(torch.allclose(each, exported, atol=1e-4) for each in opened)


def moved(model, device, **settings):
    """Return the learner after three updates, and how they changed its weights."""
    learner, recipe = tiny.learner_for(model, model__device=device, algorithm__epochs=3, train__lr=1e-5, **settings)
    before = flat(learner.masters).cpu()
    on_all_ranks(learner, trials.gradients, recipe, edge_case_rollout())
    return learner, flat(learner.masters).cpu() - before


def test_8_bit_moments_take_a_byte_each_and_follow_adamw(model, device):
    (_, expected), (learner, found) = moved(model, device), moved(model, device, **EIGHT_BIT)
    state = learner.training_state()
    assert state["model.layers.0.mlp.up_proj.weight/state1"].dtype == torch.uint8
    assert state["model.embed_tokens.weight/state1"].dtype == torch.float32
    assert torch.cosine_similarity(found, expected, 0) > 0.98
    learner.reset_optimizer()
    assert not any(tensor.any() for tensor in learner.training_state().values())


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_offloading_changes_no_update_and_no_weight(model, device, lora_rank):
    settings = {"model__precision": "bf16", "model__lora_rank": lora_rank}
    (_, expected), (learner, found) = (moved(model, device, learner__offload=on, **settings) for on in (False, True))
    assert torch.cosine_similarity(found, expected, 0) > 0.99 if device == "cuda" else found.equal(expected)
    learner.set_reference()
    assert all(each.is_cpu for each in [*learner.masters.values(), *learner.training_state().values()] if each.ndim)
    before, weights = logprobs(learner.policy), flat(dict(learner.trained_weights())).cpu()
    with learner.offloaded():
        assert all(weight.is_cpu for weight in learner.policy.model.parameters())
        assert flat(dict(learner.trained_weights())).equal(weights)
    assert logprobs(learner.policy).equal(before)


def test_fp8_is_near_the_exact_gradient_and_does_not_depend_on_micro_batches(model, device):
    def gradient(**settings):
        precision = "bf16" if device == "cuda" else "fp32"
        learner, recipe = tiny.learner_for(model, model__device=device, model__precision=precision, **settings)
        return on_all_ranks(learner, trials.gradients, recipe, edge_case_rollout()[:14])[0][0]

    exact, whole = gradient(), gradient(learner__fp8=True)
    assert 0.98 < torch.cosine_similarity(whole, exact, 0) < 0.9999
    split = gradient(learner__fp8=True, train__micro_batch_tokens=1)
    assert torch.cosine_similarity(whole, split, 0) > torch.cosine_similarity(whole, exact, 0)


@pytest.mark.parametrize("settings", [{"learner__fp8": True}, {"model__lora_rank": 4, "model__precision": "bf16"}])
def test_a_replica_rounds_as_the_learner_does(model, settings):
    learner, recipe = tiny.learner_for(model, **settings)
    on_all_ranks(learner, perturb_policy)
    replica = Replica.of(learner, recipe, frozenset({2}))
    replica.sync(1)
    assert logprobs(replica.policy).equal(logprobs(learner.policy))


def test_sampling_does_not_use_up_the_compilations_that_training_needs(monkeypatch):
    graphs = []
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=lambda graph, _: graphs.append(1) or graph))
    with torch._dynamo.config.patch(recompile_limit=8):
        forward = compile_fp8_forward(lambda x: x + 1)
        for dimensions in range(10):
            forward(torch.zeros([1] * dimensions))
    assert len(graphs) == 10


def test_no_fp8_matmul_has_a_shape_that_the_hardware_would_refuse(model):
    """Emulation takes any shape. A GPU needs the second matrix's sides to be multiples of 16."""
    from torchao.float8.float8_training_tensor import Float8TrainingTensor

    shapes = []

    class Products(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if operator is torch.ops.aten.mm.default and Float8TrainingTensor in types:
                shapes.append((*args[0].shape, *args[1].shape))
            return operator(*args, **kwargs or {})

    learner, _ = tiny.learner_for(model, learner__fp8=True)
    with Products():
        learner.policy.logits([[0, 5, 6, 7, 8]]).sum().backward()
    assert len(shapes) == 2 * 14 and all(rows == 5 and not any(n % 16 for n in rest) for rows, *rest in shapes)


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"learner__quantization": "nf4"}, "needs an adapter"),
        (QLORA | {"learner__fp8": True}, "Choose one"),
        (QLORA | {"parallel__devices": 2}, "cannot be sharded"),
        ({"learner__offload": True}, "would have no effect"),
    ],
)
def test_impossible_memory_options_are_refused_when_the_recipe_loads(settings, reason):
    with pytest.raises(InputError, match=reason):
        build_recipe(tiny.tables("unread", **settings), "test")


@pytest.mark.parametrize("settings", [QLORA, {"learner__fp8": True}])
def test_a_model_with_no_linear_layers_is_refused(tiny_model, settings):
    with pytest.raises(InputError, match="would have no effect"):
        tiny.learner_for(tiny_model("gpt2"), **settings)
