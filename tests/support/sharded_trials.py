"""Functions that the tests run on every rank. The other ranks import this module by name."""

import os
import signal
import time
from contextlib import nullcontext
from types import SimpleNamespace
from unittest.mock import patch

import torch
from learner_trials import flat
from pretend_gpu import tensors
from runs_on_disk import run
from torch.utils._python_dispatch import TorchDispatchMode

from whyrl.trainer.fsdp import worker, world
from whyrl.trainer.learner.update import build_batch, compute_advantages, train_step, update_policy
from whyrl.trainer.vllm import ipc

CPU = torch.device("cpu")
SMALL = {"rollout__prompts": 2, "rollout__max_tokens": 4, "eval__limit": 1}


def whole(learner, shards):
    """Gather every rank's rows of the tensors into one flat tensor."""
    rows = learner.policy.all_gather_object({name: tensor.cpu() for name, tensor in shards.items()})
    return flat({name: torch.cat([each[name] for each in rows]) for name in shards})


def gradients(learner, recipe, episodes):
    """Train on one rollout, and return each minibatch's gradient, before clipping, and the metrics."""
    found, measure = [], learner.gradient_norm

    def watched():
        norm = measure()
        grads = {name: learner.gradients.get(name, torch.zeros_like(m)) for name, m in learner.masters.items()}
        found.append(whole(learner, grads))
        return norm

    learner.gradient_norm = watched
    batch = build_batch(learner, episodes, recipe)
    compute_advantages(batch, recipe)
    metrics = update_policy(learner, batch, recipe, 1, recipe.train.lr)
    del learner.gradient_norm
    return found, metrics


def state(learner):
    """Return the weights, the optimizer's moments and the reference, as one flat tensor."""
    kept = {key: value for key, value in learner.training_state().items() if value.ndim}
    local = {key: value.to_local() if hasattr(value, "to_local") else value for key, value in kept.items()}
    return whole(learner, learner.masters | local)


def optimizer_steps(learner):
    counts = [learner.optimizer.state[master]["step"].item() for master in learner.masters.values() if master.numel()]
    return {count for each in learner.policy.all_gather_object(counts) for count in each}


def local_fraction(learner):
    """Return the fraction of the decoder layers' weights that each rank holds."""
    weights = [weight for name, weight in learner.policy.model.named_parameters() if ".layers." in name]
    own = sum((weight.to_local() if hasattr(weight, "to_local") else weight).numel() for weight in weights)
    return learner.policy.all_gather_object(own / sum(weight.numel() for weight in weights))


def cached_turns(learner):
    """Return how many KV caches each rank holds, without the start of a block that would drop them."""
    with learner.ranks.together("inspect", count_caches):
        return count_caches(learner)


def count_caches(learner):
    return learner.ranks.gather(len(learner.kv_caches))


class Collectives(TorchDispatchMode):
    """This records each collective, with the shape and dtype of its tensors. Only a gather's root has outputs."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "c10d":
            given = tensors(args[1] if func is torch.ops.c10d.gather_.default else args)
            self.calls.append((str(func), [(each.shape, each.dtype) for each in given]))
        return func(*args, **kwargs or {})


def record_collectives(learner, recipe, episodes):
    """Train and export a layer by IPC. Return each rank's collectives, and each rank's handles."""
    rank, handles = learner.ranks.rank, []
    with patch.object(ipc, "share_tensor", lambda tensor: {f"gpu-{rank}": (tensor,)}), Collectives() as recorder:
        train_step(learner, [] if rank else episodes, recipe, 1)
        ipc.export_layer(learner, ["model.embed_tokens.weight"], [2, 3, 7], lambda _, each: handles.extend(each))
    return learner.gather_object(recorder.calls), handles


def fail_rank_1(learner, kind):
    """Make rank 1 fail while rank 0 waits for it in a collective."""
    if learner.ranks.rank == 1:
        if kind == "killed":
            os.kill(os.getpid(), signal.SIGKILL)
        if kind == "stuck":
            time.sleep(600)
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
    if kind != "stuck":
        learner.policy.all_gather_object(None)


def drive_until_killed(recipe, folder, pipe):
    """Run as rank 0 and die after step 1. Rank 1 is forked, and so holds the `pipe` too."""

    def child(*args):
        if not os.fork():
            worker.run_worker(*args)
        return nullcontext(SimpleNamespace(poll=lambda: None))

    def fault(trainer):
        trainer.console.step = lambda step, *_: step == 1 and os.kill(os.getpid(), signal.SIGKILL)

    world.child = child
    run(recipe, folder, "parallel.devices=2", fault=fault)
