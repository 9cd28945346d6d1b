import shutil

import pytest
import tiny
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from whyrl.evaluation.probes import weights
from whyrl.evaluation.probes.weights import compare_weights, paired_tensors
from whyrl.trainer.models.loading import find_model


def between(base, trained):
    return compare_weights(paired_tensors(find_model(str(base)), find_model(str(trained))))


def saved(model, folder, **options):
    model.save_pretrained(folder, **options)
    tiny.tokenizer().save_pretrained(folder)
    return folder


def test_weight_movement_matches_its_definition(monkeypatch):
    monkeypatch.setattr(weights, "BLOCK", 7)
    torch.manual_seed(0)
    base = {"model.layers.0.mlp.up.weight": torch.randn(9, 9) + 3, "model.layers.10.mlp.up.weight": torch.randn(50) * 9}
    change = {name: torch.randn_like(each) * 0.03 * (torch.rand_like(each) < 0.5) for name, each in base.items()}
    found = compare_weights((name, base[name], base[name] + change[name]) for name in base)
    whole, moves = (torch.cat([each.flatten() for each in side.values()]) for side in (base, change))
    assert found.total.relative_l2 == pytest.approx((moves.norm() / whole.norm()).item(), rel=1e-4)
    assert found.total.moved == sum((change[name].abs() > 0.01 * base[name].std()).sum().item() for name in base) / 131
    assert found.total.changed == moves.count_nonzero().item() / 131
    assert list(found.layers["mlp"]) == [0, 10]


@pytest.mark.parametrize("fused", [False, True], ids=["files", "loaded"])
@pytest.mark.parametrize("architecture", ["qwen3_moe", "mixtral", "olmoe", "granitemoe"])
def test_routers_and_experts_are_groups_of_their_own(tmp_path, architecture, fused):
    experts = {"olmoe": {"num_experts": 4, "num_experts_per_tok": 2}}.get(architecture, {})
    base = tiny.save_model(tmp_path / "base", architecture, **experts)
    model = AutoModelForCausalLM.from_pretrained(base)
    (router,) = (each for each in model.model.layers[1].modules() if "Router" in type(each).__name__)
    router.weight.data *= 1.5
    found = between(base, saved(model, tmp_path / "trained", save_original_format=not fused))
    assert list(found.groups) == ["embedding", "attention", "router", "experts", "norm", "head"]
    assert [name for name, group in found.groups.items() if group.changed] == ["router"]
    assert [each.relative_l2 for each in found.layers["router"].values()] == pytest.approx([0, 0.5])
    assert found.groups["router"].parameters == 2 * router.weight.numel()
    assert found.total.parameters == model.num_parameters()


def test_shards_and_a_tied_head_stored_twice_load_no_model(tiny_model, tmp_path, monkeypatch):
    base = shutil.copytree(tiny_model("qwen3"), tmp_path / "base")
    model = AutoModelForCausalLM.from_pretrained(base)
    state = load_file(base / "model.safetensors")
    save_file(state | {"lm_head.weight": state["model.embed_tokens.weight"].clone()}, base / "model.safetensors")
    monkeypatch.delattr(weights, "load_weights")
    found = between(base, saved(model.to(torch.bfloat16), tmp_path / "trained", max_shard_size="20KB"))
    assert len(list((tmp_path / "trained").glob("*.safetensors"))) > 1
    assert found.total.parameters == model.num_parameters()
    assert found.rounded
    assert 1e-4 < found.total.relative_l2 < 2**-8


def test_a_pickle_without_the_usual_prefix_is_the_same_model(tiny_model, tmp_path):
    old = shutil.copytree(tiny_model("gpt2"), tmp_path / "old")
    state = {name.removeprefix("transformer."): each for name, each in load_file(old / "model.safetensors").items()}
    torch.save(state, old / "pytorch_model.bin")
    (old / "model.safetensors").unlink()
    found = between(old, tiny_model("gpt2"))
    assert found.total.changed == 0
    assert list(found.groups) == ["embedding", "attention", "mlp", "norm"]
