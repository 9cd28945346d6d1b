"""Every fast path gives what transformers' own forward pass gives, one sequence at a time."""

import random
from unittest.mock import patch

import pytest
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM

from whyrl.trainer.inference.sampler import Request
from whyrl.trainer.models import logprobs as logprobs_module
from whyrl.trainer.models import packing
from whyrl.trainer.models.logprobs import entropy, score_tokens
from whyrl.trainer.models.packing import pack
from whyrl.trainer.models.policy import Policy
from whyrl.trainer.rollout.episode import Segment

CPU = torch.device("cpu")
FALLS_BACK = {"gemma2": "soft-capping", "lfm2": "conv layers", "phimoe": "sliding window"}


def hf_model(folder):
    return AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager").eval()


def uneven_segments():
    """A shared system prompt, uneven prompts, replies that open alike, a repeat, and stop tokens inside a prompt."""
    rng, segments = random.Random(0), []

    def words(count):
        return [rng.randrange(4, len(tiny.WORDS)) for _ in range(count)]

    for prompt_length, longest in ((2, 30), (9, 4), (25, 7)):
        prompt, opening = [tiny.START, 7, tiny.EOS, 9, *words(prompt_length)], words(2)
        replies = [opening + words(rng.randrange(longest)) + [tiny.EOS] for _ in range(3)] + [words(1), opening]
        segments += [Segment.of(prompt, reply, []) for reply in [*replies, replies[0]]]
    return segments


@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
@pytest.mark.parametrize(("checkpointing", "short"), [(False, 512), (True, 0)], ids=["short", "long-recomputed"])
def test_fast_paths_match_the_plain_values_and_gradients(tiny_model, monkeypatch, architecture, checkpointing, short):
    monkeypatch.setattr(packing, "MAX_PLAIN_KEYS", short)  # 0: the kernels that long sequences and GPUs take
    monkeypatch.setattr(logprobs_module, "CHUNK_LOGITS", 7 * len(tiny.WORDS) + 3)
    learner, _ = tiny.learner_for(tiny_model(architecture), model__gradient_checkpointing=checkpointing)
    segments, hf = uneven_segments(), hf_model(tiny_model(architecture))

    fast = score_tokens(learner.policy, [s.ids for s in segments], [s.mask for s in segments], 0.6, [entropy])
    fast = fast["logprobs"], fast["entropy"]
    plain = [torch.cat(parts) for parts in zip(*(tiny.plain_logprobs(hf, s, 0.6) for s in segments), strict=True)]
    weights = torch.randn(2, len(plain[0]), generator=torch.Generator().manual_seed(0)) / len(plain[0])
    for scores in (fast, plain):
        (torch.stack(list(scores)) * weights).sum().backward()

    torch.testing.assert_close(list(fast), plain, atol=1e-4, rtol=1e-4)
    for name, parameter in hf.named_parameters():
        torch.testing.assert_close(learner.gradients[name], parameter.grad, atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_fallback_is_taken_only_when_needed_and_is_announced(tiny_model, architecture, precision):
    policy = tiny.learner_for(tiny_model(architecture), model__precision=precision)[0].policy
    assert policy.separate_head
    assert policy.packs == (architecture not in FALLS_BACK)
    notes = [note for note in policy.notes if not note.startswith("Routing")]
    assert [FALLS_BACK[architecture] in note for note in notes] == ([] if policy.packs else [True])


def test_a_head_that_we_do_not_know_is_noticed(tiny_model):
    model = hf_model(tiny_model())

    def halve(module, inputs, output):
        output.logits = output.logits / 2

    model.register_forward_hook(halve)
    segment = uneven_segments()[0]
    expected = tiny.plain_logprobs(model, segment)[0]
    policy = Policy.of(model, tiny.tokenizer())
    assert not policy.separate_head
    assert "chunks" in policy.notes[0]
    torch.testing.assert_close(score_tokens(policy, [segment.ids], [segment.mask], 1.0)["logprobs"], expected)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(
    st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=12), min_size=1, max_size=8),
    st.sampled_from([None, 1, 3]),
    st.sampled_from([0, 6]),
)
def test_attention_over_any_tree_is_each_sequences_own(sequences, window, short):
    tree = pack(sequences, CPU)
    assert len(tree.ids) == len({tuple(s[: end + 1]) for s in sequences for end in range(len(s))})
    states = torch.randn(3, 1, 2, len(tree.ids), 4, generator=torch.Generator().manual_seed(0))
    with patch.object(packing, "MAX_PLAIN_KEYS", short):
        packed = tree.attend(0, *states, None, window)
    for sequence, path in zip(sequences, tree.paths, strict=True):
        assert tree.ids[path].tolist() == sequence
        assert tree.positions[path].tolist() == list(range(len(path)))
        visible = torch.ones(len(path), len(path)).tril().triu(1 - (window or 99)).bool()
        alone = torch.nn.functional.scaled_dot_product_attention(*states[:, :, :, path], visible)
        torch.testing.assert_close(packed[:, path], alone.transpose(1, 2))


def test_attention_cost_is_linear_in_group_size():
    def cost(group_size):
        tree = pack([[0] * 50 + [1 + member] * 500 for member in range(group_size)], CPU)
        return sum(bucket.queries.numel() * bucket.keys.shape[1] for bucket in tree.buckets)

    assert cost(32) <= 8.01 * cost(4)


def test_a_masks_rows_are_aligned_so_that_cuda_does_not_copy_it_for_every_layer():
    (bucket,) = pack([list(range(11))], CPU).buckets
    mask = bucket.mask(3, torch.bfloat16)
    assert mask.shape == (1, 1, 11, 11) and not any(stride % 8 for stride in mask.stride()[:-1])


def test_no_tensor_holds_more_than_a_chunk_of_logits(tmp_path, monkeypatch):
    vocabulary, sizes, kept = 1000, [], []
    monkeypatch.setattr(logprobs_module, "CHUNK_LOGITS", 40 * vocabulary)
    learner, _ = tiny.learner_for(tiny.save_model(tmp_path, vocab_size=vocabulary))
    segments = [Segment.of([0, 5], [4 + member] * 60, []) for member in range(8)]

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if isinstance(result, torch.Tensor) and result.shape[-1:] == (vocabulary,):
                sizes.append(result.numel())
            return result

    def keep(tensor):
        kept.append(tensor.numel() * (tensor.shape[-1:] == (vocabulary,) and tensor.shape[0] != 32))
        return tensor

    with Watch(), torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        scores = score_tokens(learner.policy, [s.ids for s in segments], [s.mask for s in segments], 1.0)
        scores["logprobs"].sum().backward()
    assert max(sizes) == 40 * vocabulary
    assert sum(kept) <= 40 * vocabulary


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_onednn_gives_pytorchs_own_gradient_and_samples(tmp_path, monkeypatch, lora_rank):
    model, found = tiny.save_model(tmp_path, "qwen2"), []  # It has biases.
    for smallest in (2**40, 1):
        monkeypatch.setattr("whyrl.trainer.models.onednn.MIN_WEIGHTS", smallest)
        learner, _ = tiny.learner_for(model, model__lora_rank=lora_rank)
        (completion,) = learner.sampler(frozenset(), 1).sample([Request([0, 5, 6], 0)], 8, 1.0)
        score_tokens(learner.policy, [[0, 5, 6, *completion.ids]], [[True] * 11], 1.0)["logprobs"].sum().backward()
        found.append({"logprobs": torch.tensor(completion.logprobs), **learner.gradients})
    torch.testing.assert_close(*found, atol=1e-4, rtol=1e-4)
