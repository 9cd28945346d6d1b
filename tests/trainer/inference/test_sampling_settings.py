"""Top-p, top-k and stop strings, from the local sampler to a whole run."""

from collections import Counter
from dataclasses import replace

import pytest
import tiny
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast, TopKLogitsWarper, TopPLogitsWarper
from vllm_trials import check_stop_strings, check_truncation, logged, multi_turn

import whyrl
from whyrl.errors import InputError
from whyrl.recipe.load import load_recipe
from whyrl.runs.folder import read_lines
from whyrl.trainer.evaluate import evaluate
from whyrl.trainer.generate import generate_episodes
from whyrl.trainer.inference.local import DecodeState, LocalSampler
from whyrl.trainer.inference.sampler import Request
from whyrl.trainer.inference.stop_strings import StopMatcher
from whyrl.trainer.models.logprobs import Chunk
from whyrl.trainer.models.truncation import Truncation, count_kept, kept_mass, truncate
from whyrl.trainer.preflight import consistency
from whyrl.trainer.setup import build_setup

STOPS = frozenset({tiny.END, tiny.EOS})
PROBS = torch.tensor([[0.1, 0.5, 0.05, 0.3, 0.05]])


@pytest.mark.parametrize("cut", [(0.5, 0), (0.95, 0), (1.0, 7), (0.8, 100), (1e-6, 0), (0.9, 9999)])
def test_the_truncated_distribution_is_that_of_transformers(cut):
    spreads = torch.tensor([0.3, 1.0, 3.0, 8.0], dtype=torch.float64)[:, None]
    logits = spreads * torch.randn(4, 3000, generator=torch.Generator().manual_seed(0))
    expected = TopPLogitsWarper(cut[0])(None, TopKLogitsWarper(cut[1] or 3000)(None, logits)).log_softmax(-1)
    logprobs = logits.log_softmax(-1)
    torch.testing.assert_close(truncate(logprobs, count_kept(logprobs, Truncation(*cut))), expected)


def test_only_the_kept_tokens_are_drawn_and_with_their_renormalised_probabilities():
    requests = [Request([0], seed, truncation=Truncation(0.75)) for seed in range(2000)]
    decoding = DecodeState(requests, 1, 1.0, STOPS)
    drawn = Counter(decoding.sample_tokens(PROBS.log(), [0] * 2000, list(range(2000))))
    assert set(drawn) == {1, 3} and drawn[1] / 2000 == pytest.approx(0.625, abs=0.03)
    assert {tuple(each.truncations) for each in decoding.completions} == {(Truncation(top_k=2),)}


def score(logits, targets, top_p, top_k):
    """Return the trainer's truncated log-probs of `targets`, which all follow the same prefix."""
    count, logprobs = len(targets), logits.log_softmax(-1)
    chunk = Chunk(logits, logprobs, torch.zeros(count).long(), torch.arange(count), torch.tensor(targets))
    return logprobs[0, targets] - kept_mass(torch.full([count], top_p), torch.full([count], top_k))(chunk)["log_mass"]


def test_the_expected_gradient_is_that_of_the_sampled_policys_reward():
    logits, rewards = PROBS.log().double().requires_grad_(), torch.tensor([2.0, 7.0, 3.0], dtype=torch.float64)
    logprobs = score(logits, [0, 1, 3], 0.85, 0)
    (estimated,) = torch.autograd.grad((logprobs.detach().exp() * rewards * logprobs).sum(), logits)

    def reward(logits):
        return TopPLogitsWarper(0.85)(None, logits).softmax(-1)[0, [0, 1, 3]] @ rewards

    differences = [(reward(logits + step) - reward(logits - step)).item() / 2e-6 for step in 1e-6 * torch.eye(5)]
    assert estimated[0].tolist() == pytest.approx(differences, abs=1e-6)


def test_a_token_that_is_no_longer_among_the_likeliest_keeps_a_probability_and_an_only_choice_has_no_gradient():
    assert score(PROBS.log(), [1, 3, 0], 1.0, 2).exp().tolist() == pytest.approx([5 / 8, 3 / 8, 1 / 6])
    logits = torch.tensor([[0.0, -200.0]], requires_grad=True)
    logprobs = score(logits, [0, 1], 1.0, 1)
    assert logprobs.tolist() == [0, 0] and not torch.autograd.grad(logprobs.sum(), logits)[0].any()


@pytest.mark.parametrize("architecture", ["llama", "lfm2"])
def test_both_ways_of_decoding_truncate_and_stop(tiny_model, architecture):
    learner, _ = tiny.learner_for(tiny_model(architecture))
    check_truncation(learner, LocalSampler(learner.policy, STOPS))
    check_stop_strings(LocalSampler(learner.policy, STOPS))


def tokens_until_stop(tokenizer, prompt, tokens, *strings):
    matcher = StopMatcher(tokenizer, tokenizer.convert_tokens_to_ids(prompt), strings)
    ids = tokenizer.convert_tokens_to_ids(tokens)
    return next((count for count, id in enumerate(ids, 1) if matcher.is_completed_by(id)), None)


def test_a_stop_string_may_begin_or_end_inside_a_token_or_a_character():
    words = ["a", "▁Q", ":▁", "></", "x", "<0xE3>", "<0x80>", "<0x82>", "<0xFF>"]
    backend = Tokenizer(models.BPE({word: id for id, word in enumerate(words)}, [], byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    tokenizer, full_stop = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<e>"), words[5:8]
    assert tokens_until_stop(tokenizer, ["a"], ["x", "▁Q", ":▁", "x"], "Q:") == 3
    assert tokens_until_stop(tokenizer, ["a"], ["▁Q", "x"], " Q") == 1
    assert tokens_until_stop(tokenizer, ["a"], ["x", *full_stop, "x"], "。") == 4
    assert tokens_until_stop(tokenizer, ["a"], [*full_stop, "<0xFF>", "x", "></", "a"], "</a") == 7
    assert tokens_until_stop(tokenizer, ["a"], ["x", "<e>"], "x<e>") == 2
    assert tokens_until_stop(tokenizer, ["a", "▁Q"], [":▁", "x"], "Q:") is None


def test_a_turn_that_a_stop_string_ends_is_closed_by_the_template_in_the_same_segment(tiny_model, tmp_path):
    changes = multi_turn(tmp_path) | {"rollout__stop": list("abcdefgh"), "rollout__top_p": 0.9}
    setup = build_setup(load_recipe(tiny.write_recipe(tmp_path, tiny_model(), **changes)))
    learner, _ = tiny.learner_for(tiny_model())
    episodes = generate_episodes(setup, LocalSampler(learner.policy, STOPS), {0: setup.problems[0]}, 6, 1.0, "train")
    continued = [each for each in episodes if len(each.turns) > 1 and not STOPS.intersection(each.written)]
    assert continued
    for episode in continued:
        (segment,) = episode.segments
        end = segment.mask.index(True) + episode.turns[0]
        assert (segment.ids[end], segment.mask[end]) == (tiny.END, False)
    assert not [*consistency.mask(setup, episodes), *consistency.forward_pass(setup, learner, episodes)]


def test_an_evaluation_has_its_own_truncation_and_records_it(tiny_model, tmp_path):
    setup = build_setup(load_recipe(tiny.write_recipe(tmp_path, tiny_model(), rollout__top_k=5)))
    sampler = LocalSampler(tiny.learner_for(tiny_model())[0].policy, STOPS)
    recipe = load_recipe(tmp_path / "recipe.toml", ["eval.temperature=1", "eval.top_k=1"])
    (greedy,), (cut,) = (evaluate(each, sampler, setup.problems[:1]) for each in (setup, replace(setup, recipe=recipe)))
    assert cut["completion"] == greedy["completion"]
    assert cut["method"] == greedy["method"] | {"temperature": 1.0, "top_k": 1}


def test_a_run_keeps_the_mismatch_at_its_floor_and_the_correction_at_1(tiny_model, tmp_path):
    changes = {"rollout__top_p": 0.8, "rollout__stop": ["a", "z"], "train__steps": 2, "task__eval": {}}
    changes |= {"algorithm__correction": "sequence-mask", "algorithm__kl_coef": 0.1, "algorithm__updates": 2}
    whyrl.train(tiny.write_recipe(tmp_path, tiny_model(), **changes), run := tmp_path / "run")
    rows = [row for row in read_lines(run / "metrics.jsonl") if "mismatch" in row]
    assert len(rows) == 2 and max(row["mismatch_max"] for row in rows) < 1e-4 and min(logged(run, "grad_norm")) > 0
    assert [row["correction/weight"] for row in rows] == pytest.approx([1, 1], abs=1e-4)
    assert rows[0]["kl"] == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("rollout.top_k=1", "must be 2 or more"),
        ('rollout.stop=[""]', "empty string"),
        ("rollout.stop=[a,b]", "valid list"),
        ("eval.top_p=0.9", "evaluation is greedy"),
        ("train.min_lr_ratio=0.1", "`train.schedule` is constant"),
        ("train.warmup_from_zero=true", "there is no warm-up"),
    ],
)
def test_a_setting_that_could_not_work_is_refused(tmp_path, override, message):
    with pytest.raises(InputError, match=message):
        load_recipe(tiny.write_recipe(tmp_path, "model"), [override])
