"""Keys get the right meaning, and misleading ones get none."""

import pytest
from log_files import curve, keys_of, read_one

from whyrl.errors import InputError


def steady(folder, row, mapping=None):
    return read_one(folder, [{"step": step} | row for step in (1, 2, 3)], mapping)


@pytest.mark.parametrize(
    ("signal", "key"),
    [
        *(("reward", key) for key in ("Reward", "avgReward", "train/mean_reward", "ep_rew_mean", "episode_return")),
        *(("reward", key) for key in ("reward/avg_raw_reward", "mean score", "train_acc", "success_rate", "mean_r")),
        ("reward", "group_reward_mean"),
        ("entropy", "policy/token_entropy"),
        ("kl", "kl_div"),
        ("grad_norm", "gradient_norm"),
        ("response_length", "avg_completion_tokens"),
        ("response_length", "gen_len"),
        ("truncated", "trunc_rate"),
        ("zero_variance", "frac_zero_adv_groups"),
        ("clip_fraction", "clipfrac"),
        ("lr", "learning_rate"),
        ("eval/heldout", "val_acc"),
        ("eval/heldout", "test_accuracy"),
        ("eval/gsm8k", "eval/gsm8k/pass@1"),
        ("eval/math500", "eval_math500_accuracy"),
    ],
)
def test_custom_keys_are_recognised_by_their_words(tmp_path, signal, key):
    assert keys_of(steady(tmp_path, {key: 0.5})) == {signal: key}


@pytest.mark.parametrize(
    "key",
    ["approx_kl", "kl_coef", "best_reward", "reward_max", "prompt_len", "entropy_coef", "tokens_per_sec", "val_loss"],
)
def test_look_alikes_stay_unmapped(tmp_path, key):
    run = steady(tmp_path, {"grad_norm": 1.0, key: 0.5})
    assert list(run.signals) == ["grad_norm"]
    assert run.unmapped == [key]


@pytest.mark.parametrize(
    ("best", "others"),
    [
        ("reward", ["reward_ema", "format_reward", "accuracy", "eval_reward", "score"]),
        ("total_reward", ["format_reward", "correctness_reward", "length_reward"]),
        ("reward/overall", ["reward/format", "reward/accuracy"]),
        ("answer_reward", ["format_reward"]),
        ("reward_avg", ["running_reward", "reward_std", "valid_json_rate"]),
    ],
)
def test_the_total_reward_wins_over_parts_and_copies(tmp_path, best, others):
    assert steady(tmp_path, dict.fromkeys([*others, best], 0.5)).signals["reward"].key == best


def test_parts_of_the_reward_become_components(tmp_path):
    run = steady(tmp_path, {"reward": 1.0, "mean_format_reward": 0.2, "reward/unit_test": 0.8})
    assert set(run.family("reward")) == {"reward/format", "reward/unit_test"}


def test_trl_length_clipping_is_not_the_ppo_clip(tmp_path):
    row = {"reward": 1, "completions/mean_length": 9, "completions/clipped_ratio": 0.5, "clip_ratio/low_mean": 0.1}
    run = steady(tmp_path, row | {"sampling/importance_sampling_ratio/max": 2})
    assert set(run.signals) == {"reward", "response_length", "truncated"}


@pytest.mark.parametrize(("spread", "unit"), [(0.0, ""), (0.4, "batch std")])
def test_trl_reward_std_is_per_batch_if_it_is_nonzero_when_every_group_has_zero_variance(tmp_path, spread, unit):
    run = steady(tmp_path, {"reward": 1, "reward_std": spread, "frac_reward_zero_std": 1.0})
    assert run.signals["reward_std"].unit == unit


def test_misleading_verl_keys_are_corrected(tmp_path):
    row = {"critic/rewards/mean": 0.3, "critic/score/mean": 0.4, "actor/ppo_kl": 0.1, "actor/lr(1e-4)": 0.01}
    row |= {"training/rollout_probs_diff_mean": 0.01, "val-core/sums/acc/mean@4": 0.2, "val-core/sums/acc/std@4": 0.1}
    row |= {"response_length/clip_ratio": 0.125}
    longest = {1: 301, 2: 512, 3: 512}
    run = read_one(tmp_path, [{"step": step, "data": row | {"response_length/max": longest[step]}} for step in longest])
    assert set(run.signals) == {"reward", "lr", "mismatch", "truncated", "eval/sums"}
    assert curve(run)[1] == 0.4
    assert curve(run, "lr")[1] == 1e-6
    assert curve(run, "truncated") == {1: 0, 2: 0.125, 3: 0.125}
    assert run.signals["mismatch"].unit == "probability"


def test_misleading_openrlhf_keys_are_corrected(tmp_path):
    row = {"reward": 1, "kl": 0, "ppo_kl": 0.1, "logprobs_diff": 0.1, "response_clip_ratio": 0.3, "ppo_clip_ratio": 0.2}
    run = steady(tmp_path, {f"train/{key}": value for key, value in row.items()} | {"eval/eval_sums_pass1": 0.5})
    assert run.framework == "openrlhf"
    assert keys_of(run) == {
        "reward": "train/reward",
        "clip_fraction": "train/ppo_clip_ratio",
        "eval/sums": "eval/eval_sums_pass1",
    }


def test_misleading_tinker_keys_are_corrected(tmp_path):
    row = {"env/all/reward/total": 0.5, "env/all/by_group/frac_mixed": 0.75, "env/all/stop/max_tokens": 1}
    run = steady(tmp_path, row | {"optim/kl_sample_train_v1": 0.01, "test/env/all/correct": 0.4})
    assert set(run.signals) == {"reward", "zero_variance", "mismatch", "eval/heldout"}
    assert curve(run, "zero_variance")[1] == 0.25


def test_misleading_prime_rl_keys_are_corrected(tmp_path):
    row = {"train/agg/effective/a/reward/mean": 0.5, "train/agg/all/a/reward/mean": 0.2, "ref_kl/mean": -0.3}
    run = steady(tmp_path, row | {"train/agg/all/a/solved_none": 0.5, "train/agg/all/a/solved_all": 0.25})
    assert run.framework == "prime-rl"
    assert [curve(run, name)[1] for name in ("reward", "teacher_kl", "zero_variance")] == [0.2, 0.3, 0.75]


@pytest.mark.parametrize(
    ("row", "method"),
    [
        ({"loss": 1.0, "entropy": 1.0, "mean_token_accuracy": 0.5, "learning_rate": 1e-5}, "sft"),
        ({"loss": 1.0, "accuracy": 0.5}, "sft"),
        ({"loss": 0.7, "rewards/chosen": 0.1, "rewards/margins": 0.2, "rewards/accuracies": 0.5}, "dpo"),
        ({"loss": 0.0, "teacher_kl": 0.3}, "distill"),
        ({"pg_loss": 0.1, "val_acc": 0.3}, "rl"),
    ],
)
def test_the_method_is_recognised(tmp_path, row, method):
    run = steady(tmp_path, row)
    assert run.method == method
    assert "reward" not in run.signals


def test_a_mapping_overrides_the_guess(tmp_path):
    rows = [{"tick": 10 * n, "reward": 0.0, "gain": n, "kl": 0.1} for n in (1, 2)]
    run = read_one(tmp_path, rows, {"gain": "reward", "tick": "step", "kl": "ignore"})
    assert keys_of(run) == {"reward": "gain"}
    assert curve(run) == {10: 1, 20: 2}


@pytest.mark.parametrize(
    ("mapping", "message"),
    [
        ({"gain": "rewad"}, "Did you mean `reward`"),
        ({"gian": "reward"}, "Did you mean `gain`"),
        ({"gain": "kl", "step": "kl"}, "Keep one"),
        ({}, "--map KEY=reward"),
    ],
)
def test_a_bad_or_missing_mapping_names_the_fix(tmp_path, mapping, message):
    with pytest.raises(InputError, match=message):
        steady(tmp_path, {"gain": 1}, mapping)


@pytest.mark.parametrize("marks", [{}, {"unscored": 0, "time/step": 1, "time/sample": 1}], ids=["home-made", "whyrl"])
def test_agent_teacher_and_router_signals_are_not_taken_for_rewards_or_evals(marks, tmp_path):
    names = ["teacher_kl", "turns", "out_of_turns", "verifier/score", "verifier/auc", "drift/kl", "router/entropy"]
    names += ["behaviour/test_score", "behaviour/success", *(f"layer/{index}/router/entropy" for index in range(48))]
    run = steady(tmp_path, dict.fromkeys(names, 0.5) | marks)
    assert {name: key for name, key in keys_of(run).items() if name not in marks} == {name: name for name in names}
    assert (run.method, run.framework) == ("distill", "whyrl" if marks else "custom")


def test_a_custom_log_may_name_its_eval_sets_as_whyrl_does(tmp_path):
    sets = {"eval/heldout", "Eval/GSM8K", "eval/unanswerable"}
    others = ["eval/loss", "eval/runtime", "eval/perplexity", "eval/error_rate", "eval/samples_per_second", "eval/lr"]
    rows = [{"step": step, "reward": step / 9, **dict.fromkeys([*sets, *others], 1 / step)} for step in range(1, 9)]
    assert {name for name in read_one(tmp_path, rows).signals if name.startswith("eval/")} == set(map(str.lower, sets))
