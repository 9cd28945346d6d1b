"""From `[sampler]` to a sampler that has the learner's weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from whyrl.trainer.drift_corpus import neutral_tokens
from whyrl.trainer.inference.sampler import Sampler
from whyrl.trainer.learner.learner import Learner
from whyrl.trainer.learner.replica import Replica
from whyrl.trainer.learner.teacher import Teacher
from whyrl.trainer.setup import RunSetup
from whyrl.trainer.vllm.sampler import open_vllm

PROBE_TEXTS, PROBE_TOKENS = 4, 64  # on which a sync to a server is verified


@contextmanager
def open_sampler(setup: RunSetup, learner: Learner, scratch: Path) -> Iterator[Sampler]:
    """`scratch` is a folder for weights in transit and servers' logs. A served teacher joins the learner here too."""
    recipe = setup.recipe
    if setup.served_teacher:
        learner.run_on_all_ranks(set_teacher, setup.served_teacher)
    if recipe.sampler.engine == "vllm":
        longest = setup.longest_after(setup.longest_prompt)
        with open_vllm(
            recipe, learner, setup.chat.stop_ids, sync_check_inputs(setup, longest), longest, scratch
        ) as sampler:
            setup.served_contexts += [server.context for server in sampler.servers]
            yield sampler
    elif recipe.sampler.has_own_weights:
        yield Replica.of(learner, recipe, setup.chat.stop_ids)
    else:
        yield learner.sampler(setup.chat.stop_ids, recipe.rollout.concurrency)


def set_teacher(learner: Learner, teacher: Teacher) -> None:
    learner.teacher = teacher


def sync_check_inputs(setup: RunSetup, longest: int) -> list[list[int]]:
    """Ordinary text: on a chat template's tokens, every model agrees."""
    texts = neutral_tokens("", setup.source.tokenizer, PROBE_TEXTS * PROBE_TOKENS, None)
    tokens, length = [id for text in texts for id in text], max(2, min(PROBE_TOKENS, (longest or PROBE_TOKENS) - 1))
    return [tokens[start : start + length] for start in range(0, len(tokens) - length + 1, length)][:16]
