"""Checks that exercise each hand-over between two parts of the trainer. A check yields findings only if it fails."""

import tempfile
import unicodedata
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import compress, groupby
from pathlib import Path

import torch
from safetensors import SafetensorError
from torch import Tensor

from whyrl.doctor.diagnosis import Finding, Severity
from whyrl.errors import InputError
from whyrl.formatting import counted
from whyrl.stats.intervals import Estimate, z_quantile
from whyrl.trainer.inference.sampler import Request, Sampler
from whyrl.trainer.learner.batch import Batch
from whyrl.trainer.learner.learner import Learner
from whyrl.trainer.learner.saving import merged_model, save_learner
from whyrl.trainer.models.loading import find_model, load_weights, short_error
from whyrl.trainer.models.policy import Policy
from whyrl.trainer.objectives.mismatch import MAX_MEAN_GAP, LogprobGap
from whyrl.trainer.preflight.findings import make_finding, question, spread
from whyrl.trainer.rollout.chat import Chat
from whyrl.trainer.rollout.episode import Episode
from whyrl.trainer.setup import RunSetup

EXAMPLES = 64
FORWARD_EPISODES = 8
MAX_PERTURBATIONS = 8
PERTURBATION = 0.1  # of a matrix's standard deviation: far above rounding, and the model still works


def template(setup: RunSetup, episodes: list[Episode]) -> Iterator[Finding]:
    """Check that the question reaches the model after one start token, and that a reply ends in a stop token."""
    chat, problem = setup.chat, episodes[0].problem
    if chat.template is None:
        return
    messages = chat.conversation(problem.prompt)
    if messages[-1]["role"] == "assistant":  # a prefilled reply
        messages = messages[:-1]
    rendered, ids = chat.render(messages, True), chat.prompt_ids(messages)
    mismatch = partial(make_finding, "chat-template-mismatch", examples=[rendered])
    if normalize_text(messages[-1]["content"]) not in normalize_text(rendered):
        yield mismatch("critical", "The rendered prompt lacks the question.")
    elif ids[:2] == [chat.tokenizer.bos_token_id] * 2:
        yield mismatch("warning", "The template writes the start token twice.")
    elif rendered == chat.render(messages, False) and ids[-1] in chat.stop_ids:
        yield mismatch("warning", "The template never opens the assistant's turn.")
    finished = chat.render([*messages, {"role": "assistant", "content": "<reply>"}], False)
    if not chat.stop_ids.intersection(chat.encode(finished.rpartition("<reply>")[2])):
        evidence = "The template ends a reply with no token that stops the sampler."
        yield make_finding("eos-mismatch", "warning", evidence, [finished])


def round_trip(setup: RunSetup, episodes: list[Episode]) -> Iterator[Finding]:
    """Check that questions and answers survive tokenizing. The model can never write an answer that does not."""
    problems = spread(setup.problems or [episode.problem for episode in episodes], EXAMPLES)
    lost = []
    for problem in problems:
        for text in (question(problem.prompt), problem.answer or ""):
            # In a conversation the text may follow a space, and some vocabularies hold a word only in that form.
            decoded = [setup.chat.tokenizer.decode(setup.chat.encode(start + text)) for start in ("", " ")]
            if normalize_text(text) not in map(normalize_text, decoded):
                lost.append(f"{problem.place}: {text} comes back as {decoded[0]}")
                break
    if lost:
        evidence = f"The tokenizer loses text in {len(lost)} of {counted(len(problems), 'row')}."
        fix = "Remove the characters that are lost, or choose a model whose tokenizer has them."
        severity: Severity = "critical" if 2 * len(lost) >= len(problems) else "warning"
        yield make_finding("retokenization", severity, evidence, lost, fix=fix)


def mask(setup: RunSetup, episodes: list[Episode]) -> Iterator[Finding]:
    """Check that the loss covers the whole reply and nothing else."""
    if wrong := [
        episode for episode in episodes if not has_correct_mask(setup.chat, episode, setup.recipe.rollout.stop)
    ]:
        evidence = f"In {len(wrong)} of {counted(len(episodes), 'episode')}, the tokens in the loss are not the reply."
        examples = [f"in the loss: {setup.chat.text(wrong[0].written)}", f"the reply: {wrong[0].completion}"]
        yield make_finding("chat-template-mismatch", "critical", evidence, examples)


def has_correct_mask(chat: Chat, episode: Episode, stop: Sequence[str] = ()) -> bool:
    if episode.messages:
        return mask_covers_only_turns(chat, episode, stop)
    last = episode.segments[-1]
    written = list(compress(last.ids, last.mask))
    if not written or last.mask[0]:
        return False
    if last.logprobs:
        return len(last.logprobs) == len(written) and episode.completion.endswith(chat.text(written))
    # A template may open a demonstration's reply with text of its own, such as an empty thought.
    return normalize_text(chat.text(chat.encode(episode.completion))) in normalize_text(chat.text(written))


def mask_covers_only_turns(chat: Chat, episode: Episode, stop: Sequence[str]) -> bool:
    """Return whether each trained span is one whole sampled turn, and all but the last end at a stop."""
    marked = (pair for segment in episode.segments for pair in zip(segment.ids, segment.mask, strict=True))
    turns = [[id for id, _ in run] for is_trained, run in groupby(marked, key=lambda pair: pair[1]) if is_trained]
    ended = (
        turn[-1] in chat.stop_ids or any(each.strip() in chat.decode(turn) for each in stop) for turn in turns[:-1]
    )
    return list(map(len, turns)) == episode.turns and (episode.agent_answer is not None or all(ended))


def forward_pass(setup: RunSetup, learner: Learner, episodes: list[Episode]) -> Iterator[Finding]:
    """Check that the trainer computes the log-probs that the sampler drew from."""
    batch = as_batch(setup, spread(episodes, FORWARD_EPISODES))
    logprobs = batch.measure(learner.policy, as_sampled=True)["logprobs"]
    if non_finite := int((~logprobs.isfinite()).sum()):
        evidence = f"{non_finite} of {len(logprobs)} log-probs are not finite, before any update."
        yield make_finding("non-finite", "critical", evidence)
    elif (gap := LogprobGap(logprobs, batch.tokens.rollout_logprobs).mean) > MAX_MEAN_GAP:  # NaN in SFT
        evidence = f"On the same weights, the sampler's and the trainer's log-probs differ by {gap:.3g} nats per token."
        yield make_finding("numerics-mismatch", "critical", evidence)
        yield make_finding("sampler-mismatch", "critical", f"Rounding explains about {MAX_MEAN_GAP} nats at most.")


def sync(learner: Learner, sampler: Sampler, prompt: list[int]) -> Iterator[Finding]:
    """Check that changed weights reach the sampler. This leaves the learner's weights perturbed."""
    before = sampler.sample([Request(prompt, 0)], 4, 1.0)
    learner.add_noise(PERTURBATION)
    sampler.sync(sampler.version + 1)
    if sampler.sample([Request(prompt, 0)], 4, 1.0) == before:
        evidence = "The weights were changed and synced, and the sampler gives exactly the same log-probs."
        yield make_finding("stale-weights", "critical", evidence)


def reload(setup: RunSetup, learner: Learner, episodes: list[Episode], scratch: Path | None) -> Iterator[Finding]:
    """Check that a checkpoint holds the current weights, not the initial ones. This leaves the weights perturbed."""
    batch = as_batch(setup, spread(episodes, FORWARD_EPISODES))
    old = new = batch.logprobs(learner.policy)
    # A merged adapter rounds differently in bf16, so the change has to be well above rounding to be detected.
    for _ in range(MAX_PERTURBATIONS):
        learner.add_noise(PERTURBATION)
        new = batch.logprobs(learner.policy)
        if LogprobGap(new, old).mean > 3 * MAX_MEAN_GAP:
            break
    try:
        with tempfile.TemporaryDirectory(prefix=".whyrl-check-", dir=scratch) as folder:
            save_learner(learner, Path(folder), setup.chat.stop_ids)
            source = find_model(folder, setup.source.revision)
            is_quantized = setup.recipe.learner.quantization != "none"
            model = merged_model(learner, Path(folder)) if is_quantized else load_weights(source, learner.dtype)
            # By the model's own forward pass, and on the CPU: the device may have no room for a second copy.
            loaded = batch.logprobs(Policy(model))
    except (OSError, SafetensorError) as error:
        yield make_finding("disk-full", "critical", f"A trial checkpoint could not be written: {short_error(error)}.")
    except InputError as error:
        yield make_finding("resume-state", "critical", f"A trial checkpoint does not load. {error}")
    else:
        from_new, from_old = LogprobGap(loaded, new).mean, LogprobGap(loaded, old).mean
        if not from_new < from_old:
            evidence = (
                f"After a change of weights, a reloaded checkpoint is {from_new:.3g} nats per token from "
                f"the model that was saved, and {from_old:.3g} from the model before the change."
            )
            yield make_finding("export-loses-adapter" if learner.adapter else "resume-state", "critical", evidence)


def as_batch(setup: RunSetup, episodes: list[Episode]) -> Batch:
    return Batch.of(episodes, setup.recipe.rollout.temperature, setup.recipe.train.micro_batch_tokens)


def by_episode(batch: Batch, values: Tensor) -> Estimate:  # [tokens]
    """Return the mean over tokens. Those of an episode are correlated, so the interval is over episodes."""
    sums = torch.stack([values[span.start : span.stop].sum() for span in batch.spans])
    lengths = torch.tensor([float(len(span)) for span in batch.spans])
    mean = sums.sum() / lengths.sum()
    half = z_quantile() * ((sums - mean * lengths) / lengths.mean()).std().nan_to_num() / len(sums) ** 0.5
    return Estimate(mean.item(), max(0.0, (mean - half).item()), (mean + half).item(), len(sums))


def normalize_text(text: str) -> str:
    """Remove spacing and Unicode variants, which templates and tokenizers may change without harm."""
    return "".join(unicodedata.normalize("NFKC", text).split())
