"""Freeze, jitter, the balance loss and replay, and the routing metrics, through real updates."""

from dataclasses import replace

import pytest
import tiny
import torch
from learner_trials import assert_same_gradient, edge_case_rollout, flat, train, weights_of
from moe_trials import hf_model, hf_routing, rollout, with_other_experts

from whyrl import InputError
from whyrl.trainer.learner import routing
from whyrl.trainer.learner.learner import Learner
from whyrl.trainer.models.loading import find_model

FAMILIES = ["qwen3_moe", "mixtral", "olmoe", "granitemoe"]
NAMES = ["entropy", "load", "dead", "flips", "overlap", "sampler_flips", "sampler_overlap"]
EVERYTHING = {"jitter": 0.5, "balance_coef": 0.3, "replay": True}
TUNINGS = pytest.mark.parametrize(("architecture", "rank"), [*((name, 0) for name in FAMILIES), ("qwen3_moe", 2)])


def run_step(folder, change=lambda episodes: episodes, step=1, zero_variance=False, **settings):
    learner, recipe = tiny.learner_for(folder, **settings)
    steps, metrics = train(learner, recipe, change(rollout(learner, zero_variance)), step)
    return learner, [each.gradient for each in steps], metrics


def reroute_all(episodes):
    return list(map(with_other_experts, episodes))


def differs(a, b):
    return (a - b).norm() > 0.01 * b.norm()


def routers_of(learner):
    return {name: master for name, master in learner.masters.items() if name.endswith(("gate.weight", "router.weight"))}


def trained_routing(model, episodes):
    """Return the router logits and routes at the positions that predict the policy's tokens."""
    parts = [
        [each[segment.mask[1:]] for each in hf_routing(model, segment)]
        for episode in episodes
        for segment in episode.segments
    ]
    return [torch.cat(each) for each in zip(*parts, strict=True)]


@pytest.mark.parametrize("architecture", FAMILIES)
@pytest.mark.parametrize("freeze", [False, True])
def test_freeze_holds_the_routers_and_nothing_else(tiny_model, architecture, freeze):
    settings = {"moe__freeze_router": freeze, "train__weight_decay": 0.1, "model__precision": "bf16"}
    learner, recipe = tiny.learner_for(tiny_model(architecture), algorithm__name="gspo", **settings)
    before = weights_of(learner)
    train(learner, recipe, rollout(learner))
    still = {name for name, master in learner.masters.items() if torch.equal(master, before[name])}
    assert len(routers_of(learner)) == 2
    assert still == (set(routers_of(learner)) if freeze else set())


@TUNINGS
def test_jitter_changes_the_gradient_and_follows_the_step(tiny_model, architecture, rank):
    def gradient(step, jitter):
        return run_step(tiny_model(architecture), step=step, moe__jitter=jitter, model__lora_rank=rank)[1][0]

    first = gradient(1, 0.5)
    assert differs(first, gradient(1, 0.0))
    assert differs(first, gradient(2, 0.5))
    assert torch.equal(first, gradient(1, 0.5))


@pytest.mark.parametrize("architecture", FAMILIES)
def test_jitter_changes_routes_but_neither_the_ratio_nor_the_mismatch(tiny_model, architecture):
    learner, recipe = tiny.learner_for(
        tiny_model(architecture), moe__jitter=0.8, algorithm__updates=2, algorithm__epochs=2, train__lr=1e-12
    )
    episodes, used = rollout(learner), []
    experts = learner.policy.model.model.layers[0].get_submodule(
        "block_sparse_moe.experts" if architecture == "granitemoe" else "mlp.experts"
    )
    experts.register_forward_pre_hook(lambda module, inputs: used.append((inputs[0], inputs[1])))
    metrics = train(learner, recipe, episodes)[1]
    router = learner.policy.routers.modules[0]
    chosen = [next(each for each in router(states) if not each.is_floating_point()) for states, _ in used]
    changed = [bool((experts != routes).any()) for experts, (_, routes) in zip(chosen, used, strict=True)]
    assert changed == [False, *[True] * (len(used) - 2), False]  # the first and last pass are for the router metrics
    assert metrics["ratio_max"] == pytest.approx(1, abs=1e-4)
    assert metrics["mismatch_max"] < 1e-4
    assert metrics["router/flips"] == metrics["router/sampler_flips"] == 0


@pytest.mark.parametrize("architecture", FAMILIES)
def test_the_balance_loss_is_the_switch_loss_over_the_whole_update(tiny_model, architecture):
    learner, recipe = tiny.learner_for(tiny_model(architecture), moe__balance_coef=0.3, train__micro_batch_tokens=12)
    episodes, hf = rollout(learner, zero_variance=True), hf_model(tiny_model(architecture))
    (step,), metrics = train(learner, recipe, episodes)

    logits, routes = trained_routing(hf, episodes)
    load = torch.nn.functional.one_hot(routes, 4).float().mean((0, 2))
    expected = 0.3 * 4 * (load * logits.softmax(-1).mean(0)).sum(-1).mean()
    expected.backward()
    gradients = {
        name: torch.zeros_like(each) if each.grad is None else each.grad for name, each in hf.named_parameters()
    }
    assert metrics["loss"] == pytest.approx(expected.item())
    assert_same_gradient(step.gradient, flat(gradients))
    assert all(gradients[name].norm() > 0 for name in routers_of(learner))


@pytest.mark.parametrize("architecture", FAMILIES)
def test_the_balance_loss_falls_under_lora_too(tiny_model, architecture):
    learner, recipe = tiny.learner_for(tiny_model(architecture), moe__balance_coef=1.0, model__lora_rank=2)
    episodes = rollout(learner, zero_variance=True)
    losses = [train(learner, recipe, episodes, step)[1]["loss"] for step in range(1, 4)]
    assert losses[-1] < losses[0]


@TUNINGS
def test_replay_forces_the_samplers_experts(tiny_model, architecture, rank):
    folder = tiny_model(architecture)
    _, (plain,), unforced = run_step(folder, reroute_all, model__lora_rank=rank)
    _, (same,), _ = run_step(folder, moe__replay=True, model__lora_rank=rank)
    _, (other,), forced = run_step(folder, reroute_all, moe__replay=True, model__lora_rank=rank)
    assert_same_gradient(same, plain)  # the gate's part included
    assert differs(other, plain)
    assert unforced["mismatch"] < 1e-4 < 0.01 < forced["mismatch"]
    assert forced["router/sampler_flips"] == unforced["router/sampler_flips"] == 1


@pytest.mark.parametrize("architecture", FAMILIES)
def test_replay_holds_the_routes_through_later_updates(tiny_model, architecture):
    settings = {"algorithm__updates": 3, "train__lr": 1e-2}
    _, plain, _ = run_step(tiny_model(architecture), **settings)
    _, replayed, metrics = run_step(tiny_model(architecture), moe__replay=True, **settings)
    assert_same_gradient(replayed[0], plain[0])
    assert differs(replayed[1], plain[1])
    assert metrics["router/flips"] > 0


def test_replay_without_routes_is_refused(tiny_model):
    learner, recipe = tiny.learner_for(tiny_model("mixtral"), moe__replay=True)
    with pytest.raises(InputError, match="this sampler gave none"):
        train(learner, recipe, edge_case_rollout())


@pytest.mark.parametrize("architecture", [*FAMILIES, "gpt_oss", "deepseek_v3"])
def test_neither_splitting_nor_recomputing_changes_anything(tiny_model, architecture):
    def reroute_some(episodes):  # so that one prompt was routed in two ways
        return [with_other_experts(episode) if number % 2 else episode for number, episode in enumerate(episodes)]

    settings = {"moe": EVERYTHING, "algorithm__name": "gspo", "algorithm__updates": 2, "train__lr": 1e-7}
    _, whole, expected = run_step(tiny_model(architecture), reroute_some, **settings)
    for variant in ({"train__micro_batch_tokens": 1}, {"model__gradient_checkpointing": True}):
        _, gradients, metrics = run_step(tiny_model(architecture), reroute_some, **settings | variant)
        assert_same_gradient(torch.cat(gradients), torch.cat(whole))
        assert metrics == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("architecture", [*FAMILIES, "gpt_oss"])
def test_router_metrics_match_the_hugging_face_model(tiny_model, architecture):
    learner, recipe = tiny.learner_for(tiny_model(architecture), train__lr=1e-2, moe__replay=True)
    episodes, hf = rollout(learner), hf_model(tiny_model(architecture))
    episodes[0] = with_other_experts(episodes[0])
    for episode in episodes[3:6]:
        episode.kept = False  # measured all the same
    logits, before = trained_routing(hf, episodes)
    metrics = train(learner, recipe, episodes)[1]
    hf.load_state_dict(learner.policy.model.state_dict())
    after = trained_routing(hf, episodes)[1]
    sampled = torch.cat([torch.tensor(e.segments[0].routes)[e.segments[0].mask[1:]] for e in episodes])

    for layer in (0, 1):
        counts = sampled[:, layer].flatten().bincount(minlength=4).float()
        expected = {
            "entropy": torch.distributions.Categorical(logits=logits[:, layer]).entropy().mean().item(),
            "load": (4 * counts.max() / counts.sum()).item(),
            "dead": (counts == 0).float().mean().item(),
        }
        for prefix, other in (("", after), ("sampler_", sampled)):
            pairs = list(zip(before[:, layer].tolist(), other[:, layer].tolist(), strict=True))
            expected[f"{prefix}flips"] = sum(a[0] != b[0] for a, b in pairs) / len(pairs)
            expected[f"{prefix}overlap"] = sum(len({*a} & {*b}) / 2 for a, b in pairs) / len(pairs)
        assert {name: metrics[f"layer/{layer}/router/{name}"] for name in NAMES} == pytest.approx(expected, abs=1e-5)
    assert 0 < metrics["router/flips"] < 1
    for name in NAMES:
        mean = sum(metrics[f"layer/{layer}/router/{name}"] for layer in (0, 1)) / 2
        assert metrics[f"router/{name}"] == pytest.approx(mean, abs=1e-5)


def test_a_collapsed_router_shows_in_load_and_dead_experts(tiny_model):
    learner, recipe = tiny.learner_for(tiny_model("gpt_oss"))
    learner.policy.routers.modules[1].bias.data[:2] = 50
    metrics = train(learner, recipe, rollout(learner))[1]
    assert (metrics["layer/1/router/load"], metrics["layer/1/router/dead"]) == (2, 0.5)
    assert metrics["layer/0/router/dead"] == 0


def test_a_zero_variance_step_logs_every_metric_under_the_layers_own_index(tiny_model):
    _, gradients, metrics = run_step(tiny_model("glm4_moe"), zero_variance=True)  # its first layer is dense
    assert not gradients
    assert {key for key in metrics if "router" in key} == {f"{at}router/{n}" for at in ("", "layer/1/") for n in NAMES}
    assert (metrics["router/flips"], metrics["router/overlap"]) == (0, 1)


def test_a_rollout_with_no_tokens_has_nothing_to_measure(tiny_model):
    def fail(episodes):
        return [replace(episode, segments=[], stop="fault", reward=None) for episode in episodes]

    assert run_step(tiny_model("mixtral"), fail, moe=EVERYTHING)[2].keys() == {"lr", "loss", "grad_norm"}


def test_the_router_metrics_sample_is_bounded_and_spread_over_groups():
    short = [tiny.episode([0], [5], group) for group in range(8) for _ in range(8)]
    assert [episode.group for episode in routing.select_episodes(short)] == [*range(8), *range(8)]
    assert len(routing.select_episodes([tiny.episode([0] * 1000, [5] * 300, group) for group in range(8)])) == 3
    assert len(routing.select_episodes([tiny.episode([0], [5] * 9000, group) for group in range(8)])) == 1


def test_the_teacher_and_the_reference_route_by_themselves(tiny_model):
    folder = tiny_model("mixtral")
    _, recipe = tiny.learner_for(folder, moe=EVERYTHING, teacher__name=str(folder), algorithm__kl_coef=0.1)
    learner = Learner(find_model(str(folder)), recipe, find_model(str(folder)))
    learner.set_reference()
    metrics = train(learner, recipe, reroute_all(rollout(learner)))[1]
    assert abs(metrics["teacher_kl"]) < 1e-5  # the teacher is the sampler
    assert metrics["kl"] > 1e-3  # and the reference is not the diverted policy
    assert learner.teacher.policy.routers is None
