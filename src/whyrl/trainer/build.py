"""The learner, the sampler and the other components of a `Trainer` are built here, from a run's setup."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from whyrl.runs.folder import RunFolder
from whyrl.trainer.checkpoint import CheckpointManager
from whyrl.trainer.console import ConsoleLogger
from whyrl.trainer.drift_corpus import neutral_tokens
from whyrl.trainer.evaluate import Evaluator
from whyrl.trainer.fsdp.world import count_ranks, share_folder, start_driver
from whyrl.trainer.guard.guard import Guard
from whyrl.trainer.inference.sampler import Sampler
from whyrl.trainer.learner.learner import Learner
from whyrl.trainer.learner.replica import Replica
from whyrl.trainer.models.hardware import keep_freed_memory
from whyrl.trainer.output_dir import SCRATCH
from whyrl.trainer.rollout_queue import RolloutQueue
from whyrl.trainer.setup import RunSetup
from whyrl.trainer.step_logger import StepLogger
from whyrl.trainer.trainer import Trainer
from whyrl.trainer.versions import check_versions
from whyrl.trainer.vllm.sampler import open_vllm

PROBE_TEXTS, PROBE_TOKENS = 4, 64  # A weight sync to a server is verified on this much text.


def build_trainer(setup: RunSetup, folder: RunFolder, console: ConsoleLogger, resources: ExitStack) -> Trainer:
    """Load the weights. Worker processes and servers last until `resources` is closed."""
    learner = open_learner(setup, folder, resources)
    setup.loaded_graders.load()
    if learner.policy.device.type == "cpu":
        keep_freed_memory()
    sampler = resources.enter_context(open_sampler(setup, learner, folder.path / SCRATCH))
    rollouts = RolloutQueue(sampler)
    resources.callback(rollouts.cancel)
    return Trainer(
        setup=setup,
        folder=folder,
        learner=learner,
        rollouts=rollouts,
        evaluator=Evaluator(folder, learner, sampler, console),
        checkpoints=CheckpointManager(folder, learner, setup.chat.stop_ids, console),
        guard=Guard(folder, console, max_completion_tokens(setup, sampler)),
        logger=StepLogger(folder, console),
        console=console,
    )


def open_learner(setup: RunSetup, folder: RunFolder, resources: ExitStack) -> Learner:
    check_versions(setup.recipe)
    if (world_size := count_ranks(setup.recipe)) == 1:
        return Learner(setup.source, setup.recipe, setup.teacher)
    from whyrl.trainer.fsdp.learner import ShardedLearner

    ranks = resources.enter_context(start_driver(setup.recipe, world_size))
    share_folder(ranks, folder)
    learner = ShardedLearner.of(ranks, setup.source, setup.recipe, setup.teacher)
    learner.policy.notes.append(f"Sharded over {world_size} ranks.")
    return learner


@contextmanager
def open_sampler(setup: RunSetup, learner: Learner, scratch: Path) -> Iterator[Sampler]:
    """Yield a sampler that has the learner's weights, and connect the learner to a teacher that runs on a server.

    `scratch` is a folder for the weights that are being synced and for the servers' logs.
    """
    recipe = setup.recipe
    if setup.served_teacher:
        learner.set_teacher(setup.served_teacher)
    if recipe.sampler.engine == "vllm":
        longest = setup.longest_after(setup.longest_prompt)
        inputs = sync_check_inputs(setup, longest)
        with open_vllm(recipe, learner, setup.chat.stop_ids, inputs, longest, scratch) as sampler:
            yield sampler
    elif recipe.sampler.has_own_weights:
        yield Replica.of(learner, recipe, setup.chat.stop_ids)
    else:
        yield learner.sampler(setup.chat.stop_ids, recipe.rollout.concurrency)


def sync_check_inputs(setup: RunSetup, longest: int) -> list[list[int]]:
    """Return token sequences of ordinary text. A chat template's tokens would not do, as every model agrees on them."""
    texts = neutral_tokens("", setup.source.tokenizer, PROBE_TEXTS * PROBE_TOKENS, None)
    tokens, length = [id for text in texts for id in text], max(2, min(PROBE_TOKENS, (longest or PROBE_TOKENS) - 1))
    return [tokens[start : start + length] for start in range(0, len(tokens) - length + 1, length)][:16]


def max_completion_tokens(setup: RunSetup, sampler: Sampler) -> int | None:
    """Return what the shortest context leaves after the longest prompt: the model's, its teacher's or a server's."""
    contexts = [source.context_length for source in (setup.source, setup.teacher) if source and source.context_length]
    contexts += [server.context for server in (setup.served_teacher, *getattr(sampler, "servers", ())) if server]
    return min(contexts) - setup.longest_prompt if contexts else None
