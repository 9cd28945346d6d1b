"""The loop of every rank but the first. It makes the calls that rank 0 makes, on its own shard, in the same order."""

import os
import signal
import sys
import time
import traceback
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from whyrl.files.masking import mask
from whyrl.trainer.fsdp.failures import GRACE_SECONDS, describe_death, describe_failure, is_communication_error
from whyrl.trainer.fsdp.learner import ShardedLearner
from whyrl.trainer.fsdp.ranks import Ranks
from whyrl.trainer.fsdp.sampler import sample_on_all_ranks
from whyrl.trainer.fsdp.world import join_as_worker, share_folder
from whyrl.trainer.interrupts import SIGNALS
from whyrl.trainer.learner.update import train_step
from whyrl.trainer.vllm.ipc import export_layer


def run_worker(file: str = "", rank: int = 0, size: int = 0) -> NoReturn:
    """Work until rank 0 is done, and exit. With no arguments, this is one of torchrun's ranks."""
    ranks = join_as_worker(file, rank, size)
    for number in SIGNALS:
        signal.signal(number, signal.SIG_IGN)  # Rank 0 gets them too, and needs this rank in order to save.
    learner: Any = None
    try:
        while command := ranks.broadcast():
            match command:
                case "share_folder", folder:
                    share_folder(ranks, folder)
                case "build", source, recipe, teacher:
                    learner = ShardedLearner.of(ranks, source, recipe, teacher)
                case _:
                    run_command(learner, command)
    except BaseException as error:
        with suppress(Exception):  # The store may have gone with rank 0's node.
            report_failure(ranks, error)
        os._exit(1)
    os._exit(0)


def run_command(learner: ShardedLearner, command: tuple[Any, ...]) -> None:
    match command:
        # These make up a training step.
        case "sample", *arguments:
            sample_on_all_ranks(learner, *arguments)
        case "train_step", recipe, step:
            train_step(learner, [], recipe, step)
        case "forward", is_teacher:
            learner.forward_for_rank_0(is_teacher)
        case "gather_weights", names, dtype:
            learner.gather_weights(names, dtype)
        case "export_layer", names, receivers:
            export_layer(learner, names, receivers)
        case ("free_memory",):
            learner.free_memory()
        case ("offload",):
            learner.offload()
        # These serve checkpoints, the guard and the preflight checks.
        case "save_state", folder:
            learner.save_state(folder)
        case "load_state", folder:
            learner.load_state(folder)
        case "load_weight", name:
            learner.load_weight(name)
        case "set_teacher", teacher:
            learner.set_teacher(teacher)
        case "add_noise", scale:
            learner.add_noise(scale)
        case ("set_reference",):
            learner.set_reference()
        case ("reset_optimizer",):
            learner.reset_optimizer()
        case ("zero_grad",):
            learner.zero_grad()
        case ("barrier",):
            learner.barrier()
        case _:
            raise ValueError(f"Rank 0 sent the unknown command {command[0]!r}.")


def report_failure(ranks: Ranks, error: BaseException) -> None:
    """Tell rank 0 why this rank exits. Also write crash.txt, since rank 0 may be dead or stuck in a collective."""
    if ranks.store.check(["ended"]):
        return
    if not is_communication_error(error):
        details = traceback.format_exc().strip().encode(errors="replace").decode()
        ranks.failures.report(ranks.rank, details)
        write_crash(ranks, describe_failure(ranks.rank, ranks.size, details))
        return
    ranks.failures.report(ranks.rank)
    time.sleep(GRACE_SECONDS / 10)  # The connections of a dying process do not all close at once.
    if ranks.rank == 1 and ranks.failures.has_ended(0) and not ranks.store.check(["ended"]):
        reason = describe_death(0, ranks.size)
        if folder := write_crash(ranks, reason):
            print(f"whyrl: {reason} See `whyrl doctor {folder}`.", file=sys.stderr, flush=True)


def write_crash(ranks: Ranks, reason: str) -> Path | None:
    """Write crash.txt unless another rank has, and return its folder."""
    if ranks.crash_file:
        with suppress(OSError), ranks.crash_file.open("x", encoding="utf-8") as file:
            file.write(mask(f"RankLostError: {reason}\n"))
            return ranks.crash_file.parent
    return None
