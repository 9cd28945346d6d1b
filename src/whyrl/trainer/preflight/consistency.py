"""The places where one part hands over to the next, each tried for real. A check yields findings only if it fails."""

import tempfile
import unicodedata
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path

import torch
from safetensors import SafetensorError
from torch import Tensor

from whyrl.doctor.diagnosis import Finding
from whyrl.errors import InputError
from whyrl.formatting import counted
from whyrl.stats.intervals import Estimate, z_quantile
from whyrl.trainer.inference.sampler import Request, Sampler
from whyrl.trainer.learner.batch import Batch
from whyrl.trainer.learner.learner import Learner
from whyrl.trainer.learner.saving import merged, save_learner
from whyrl.trainer.models.loading import find_model, load_weights, short_error
from whyrl.trainer.models.policy import Policy
from whyrl.trainer.preflight.findings import make_finding, question, spread
from whyrl.trainer.rollout.chat import Chat
from whyrl.trainer.rollout.episode import Episode
from whyrl.trainer.setup import RunSetup

EXAMPLES = 64
FORWARD_EPISODES = 8
MISMATCH = 0.1  # nats a token; bf16 rounding alone gives about 0.01
MAX_NUDGES = 8
NUDGE = 0.1  # of a matrix's standard deviation: far above rounding, and the model still works


def template(setup: RunSetup, episodes: list[Episode]) -> Iterator[Finding]:
    """The question reaches the model, after one start token, and a reply ends where the sampler stops."""
    chat, problem = setup.chat, episodes[0].problem
    if chat.template is None:
        return
    messages = chat.conversation(problem.prompt)
    if messages[-1]["role"] == "assistant":  # a begun reply
        messages = messages[:-1]
    rendered, ids = chat.render(messages, True), chat.prompt_ids(messages)
    if squeezed(messages[-1]["content"]) not in squeezed(rendered):
        yield make_finding("chat-template-mismatch", "critical", "The rendered prompt lacks the question.", [rendered])
    elif ids[:2] == [chat.tokenizer.bos_token_id] * 2:
        yield make_finding(
            "chat-template-mismatch", "warning", "The template writes the start token twice.", [rendered]
        )
    elif rendered == chat.render(messages, False) and ids[-1] in chat.stop_ids:
        yield make_finding(
            "chat-template-mismatch", "warning", "The template never opens the assistant's turn.", [rendered]
        )
    finished = chat.render([*messages, {"role": "assistant", "content": "<reply>"}], False)
    if not chat.stop_ids.intersection(chat.encode(finished.rpartition("<reply>")[2])):
        evidence = "The template ends a reply with no token that stops the sampler."
        yield make_finding("eos-mismatch", "warning", evidence, [finished])


def round_trip(setup: RunSetup, episodes: list[Episode]) -> Iterator[Finding]:
    """Questions and answers survive tokenising. An answer that does not can never be written."""
    problems = spread(setup.problems or [episode.problem for episode in episodes], EXAMPLES)
    lost = []
    for problem in problems:
        for text in (question(problem.prompt), problem.answer or ""):
            # In a conversation the text may follow a space, and some vocabularies hold a word only in that form.
            back = [setup.chat.tokenizer.decode(setup.chat.encode(start + text)) for start in ("", " ")]
            if squeezed(text) not in map(squeezed, back):
                lost.append(f"{problem.place}: {text} comes back as {back[0]}")
                break
    if lost:
        evidence = f"The tokenizer loses text in {len(lost)} of {counted(len(problems), 'row')}."
        fix = "Remove the characters that are lost, or choose a model whose tokenizer has them."
        yield make_finding(
            "retokenization", "critical" if 2 * len(lost) >= len(problems) else "warning", evidence, lost, fix=fix
        )


def mask(setup: RunSetup, episodes: list[Episode]) -> Iterator[Finding]:
    """The loss sees the reply, all of it, and nothing else."""
    if wrong := [episode for episode in episodes if not is_masked_well(setup.chat, episode)]:
        evidence = f"In {len(wrong)} of {counted(len(episodes), 'episode')}, the tokens in the loss are not the reply."
        examples = [f"in the loss: {setup.chat.text(wrong[0].written)}", f"the reply: {wrong[0].completion}"]
        yield make_finding("chat-template-mismatch", "critical", evidence, examples)


def is_masked_well(chat: Chat, episode: Episode) -> bool:
    if episode.messages:
        return holds_only_replies(chat, episode)
    last = episode.segments[-1]
    written = [id for id, own in zip(last.ids, last.mask, strict=True) if own]
    if not written or last.mask[0]:
        return False
    if last.logprobs:
        return len(last.logprobs) == len(written) and episode.completion.endswith(chat.text(written))
    # A template may open a demonstration's reply with text of its own, such as an empty thought.
    return squeezed(chat.text(chat.encode(episode.completion))) in squeezed(chat.text(written))


def holds_only_replies(chat: Chat, episode: Episode) -> bool:
    """Each stretch of the loss is one turn, as long as it was sampled, and only the last may lack a stop token."""
    marked = (pair for segment in episode.segments for pair in zip(segment.ids, segment.mask, strict=True))
    turns = [[id for id, _ in run] for own, run in groupby(marked, key=lambda pair: pair[1]) if own]
    return list(map(len, turns)) == episode.turns and all(turn[-1] in chat.stop_ids for turn in turns[:-1])


def forward_pass(setup: RunSetup, learner: Learner, episodes: list[Episode]) -> Iterator[Finding]:
    """The trainer finds the log-probs that the sampler drew from."""
    batch = as_batch(setup, spread(episodes, FORWARD_EPISODES))
    logprobs = all_logprobs(batch, learner.policy)
    if not logprobs.isfinite().all():
        evidence = (
            f"{int((~logprobs.isfinite()).sum())} of {len(logprobs)} log-probs are not finite, before any update."
        )
        yield make_finding("non-finite", "critical", evidence)
    elif (gap := distance(logprobs, batch.tokens.sampler)) > MISMATCH:  # NaN in SFT, where nothing was sampled
        evidence = f"On the same weights, the sampler's and the trainer's log-probs differ by {gap:.3g} nats a token."
        yield make_finding("numerics-mismatch", "critical", evidence)
        yield make_finding("sampler-mismatch", "critical", f"Rounding explains up to about {MISMATCH} nats a token.")


def sync(learner: Learner, sampler: Sampler, prompt: list[int]) -> Iterator[Finding]:
    """Changed weights reach the sampler. This spoils the learner."""
    before = sampler.sample([Request(prompt, 0)], 4, 1.0)
    learner.run_on_all_ranks(perturb_weights)
    sampler.sync(sampler.version + 1)
    if sampler.sample([Request(prompt, 0)], 4, 1.0) == before:
        evidence = "The weights were changed and synced, and the sampler gives the very same log-probs."
        yield make_finding("stale-weights", "critical", evidence)


def reload(setup: RunSetup, learner: Learner, episodes: list[Episode], scratch: Path | None) -> Iterator[Finding]:
    """A checkpoint holds what was learnt, and not the model that it began as. This spoils the learner."""
    batch = as_batch(setup, spread(episodes, FORWARD_EPISODES))
    old = new = all_logprobs(batch, learner.policy)
    # A merged adapter rounds differently in bf16, so the change has to be well above rounding to be told from it.
    for _ in range(MAX_NUDGES):
        learner.run_on_all_ranks(perturb_weights)
        new = all_logprobs(batch, learner.policy)
        if distance(new, old) > 3 * MISMATCH:
            break
    try:
        with tempfile.TemporaryDirectory(prefix=".whyrl-check-", dir=scratch) as folder:
            save_learner(learner, Path(folder), setup.chat.stop_ids)
            source = find_model(folder, setup.source.revision)
            is_rounded = setup.recipe.learner.quantization != "none"
            model = merged(learner, Path(folder)) if is_rounded else load_weights(source, learner.dtype)
            # By the stock forward pass, and on the CPU: the device may have no room for a second copy.
            loaded = all_logprobs(batch, Policy(model))
    except (OSError, SafetensorError) as error:
        yield make_finding("disk-full", "critical", f"A trial checkpoint could not be written: {short_error(error)}.")
    except InputError as error:
        yield make_finding("resume-state", "critical", f"A trial checkpoint does not load. {error}")
    else:
        if not distance(loaded, new) < distance(loaded, old):
            evidence = (
                f"After a change of weights, a reloaded checkpoint is {distance(loaded, new):.3g} nats a token from "
                f"the model that was saved, and {distance(loaded, old):.3g} from the model before the change."
            )
            yield make_finding("export-loses-adapter" if learner.adapter else "resume-state", "critical", evidence)


def perturb_weights(learner: Learner) -> None:
    """Stands in for an update, which at a real learning rate would be lost in rounding."""
    generator = torch.Generator(next(iter(learner.masters.values())).device).manual_seed(0)
    for master in learner.masters.values():
        if master.ndim > 1 and master.numel() > 1:  # a rank may have no rows of it
            scale = master.std().item() or 0.2  # half of a new adapter is zeros
            master.add_(torch.empty_like(master).uniform_(-1, 1, generator=generator), alpha=NUDGE * scale)
    learner.copy_master_to_model()


def as_batch(setup: RunSetup, episodes: list[Episode]) -> Batch:
    return Batch.of(episodes, setup.recipe.rollout.temperature, setup.recipe.train.micro_batch_tokens)


def all_logprobs(batch: Batch, policy: Policy) -> Tensor:  # -> [tokens]
    return batch.logprobs(policy, range(len(batch.episodes)))


def by_episode(batch: Batch, values: Tensor) -> Estimate:  # [tokens]
    """The mean over tokens. Those of an episode go together, so the interval is a ratio's, over episodes."""
    sums = torch.stack([values[span.start : span.stop].sum() for span in batch.spans])
    lengths = torch.tensor([float(len(span)) for span in batch.spans])
    mean = sums.sum() / lengths.sum()
    half = z_quantile() * ((sums - mean * lengths) / lengths.mean()).std().nan_to_num() / len(sums) ** 0.5
    return Estimate(mean.item(), max(0.0, (mean - half).item()), (mean + half).item(), len(sums))


def distance(a: Tensor, b: Tensor) -> float:
    return (a - b).abs().mean().item()


def squeezed(text: str) -> str:
    """Templates and tokenizers may change spacing and Unicode forms without harm."""
    return "".join(unicodedata.normalize("NFKC", text).split())
