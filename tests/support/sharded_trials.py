"""What the tests have every rank do. The other ranks import this module by name."""

import os
import signal
import time
from contextlib import nullcontext
from types import SimpleNamespace

import torch
from learner_trials import flat
from runs_on_disk import run

from whyrl.trainer.fsdp import world
from whyrl.trainer.learner.optimizer import own_rows
from whyrl.trainer.learner.update import assign_credit, update

SMALL = {"rollout__prompts": 2, "rollout__max_tokens": 4, "eval__limit": 1}


def whole(learner, tensors):
    """Flat, from every rank's rows of them."""
    rows = learner.policy.all_gather_object({name: tensor.cpu() for name, tensor in tensors.items()})
    return flat({name: torch.cat([each[name] for each in rows]) for name in tensors})


@torch.no_grad()
def wander(learner):
    """Move the policy, by the same amounts however it is sharded."""
    generator = torch.Generator().manual_seed(1)
    for name, master in learner.masters.items():
        move = 0.02 * torch.randn(learner.weights[name].shape, generator=generator)
        master += own_rows([move], *learner.policy.place()).to(master)
    learner.copy_master_to_model()


def gradients(learner, recipe, episodes):
    """One rollout through the real calls. Returns each update's gradient, before clipping, and the metrics."""
    found, measure = [], learner.gradient_norm

    def watched():
        norm = measure()
        grads = {name: torch.zeros_like(m) if m.grad is None else m.grad for name, m in learner.masters.items()}
        found.append(whole(learner, grads))
        return norm

    learner.gradient_norm = watched
    metrics = update(learner, assign_credit(learner, episodes, recipe), recipe, 1, recipe.train.lr)
    del learner.gradient_norm
    return found, metrics


def state(learner):
    """Weights, moments and reference."""
    tensors = {key: value for key, value in learner.training_state().items() if value.ndim}
    local = {key: value.to_local() if hasattr(value, "to_local") else value for key, value in tensors.items()}
    return whole(learner, learner.masters | local)


def steps_counted(learner):
    counts = [learner.optimizer.state[master]["step"].item() for master in learner.masters.values() if master.numel()]
    return {count for each in learner.policy.all_gather_object(counts) for count in each}


def held(learner):
    """The share of the decoder layers' weights that each rank holds."""
    weights = [weight for name, weight in learner.policy.model.named_parameters() if ".layers." in name]
    own = sum((weight.to_local() if hasattr(weight, "to_local") else weight).numel() for weight in weights)
    return learner.policy.all_gather_object(own / sum(weight.numel() for weight in weights))


def cached_turns(ranks):
    return len(ranks.learner.pasts)


def mishap(learner, kind):
    """Rank 1 comes to grief while rank 0 waits for it in a collective."""
    if learner.ranks.rank == 1:
        if kind == "killed":
            os.kill(os.getpid(), signal.SIGKILL)
        if kind == "stuck":
            time.sleep(600)
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
    if kind != "stuck":
        learner.policy.all_gather_object(None)


def lead_until_killed(recipe, folder, pipe):
    """Rank 1 is forked, and so holds the `pipe` too."""

    def child(*args):
        if not os.fork():
            world.run_worker(*args)
        return nullcontext(SimpleNamespace(poll=lambda: None))

    def fault(trainer):
        trainer.console.step = lambda step, *_: step == 1 and os.kill(os.getpid(), signal.SIGKILL)

    world.child = child
    run(recipe, folder, "parallel.devices=2", fault=fault)
