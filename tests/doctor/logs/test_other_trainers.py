"""The logs of SkyRL, NeMo-RL, ART and prime-rl are read with their own meanings, also from the console."""

import json
import pprint

from log_files import curve, keys_of, read_one, write

from whyrl.doctor.logs import read

CRASH = 'Traceback (most recent call last):\n  File "a.py", line 1, in f\nValueError: no\n'
SKYRL = {
    **{"reward/avg_raw_reward": 0.25, "reward/avg_pass_at_5": 0.75, "reward/mean_positive_reward": 0.3},
    **{"loss/avg_final_rewards": 0.2, "loss/avg_raw_advantages": 0.0, "generate/avg_num_tokens": 90.0},
    **{"policy/policy_entropy": 0.5, "policy/policy_kl": 0.01, "policy/policy_lr": 1e-6, "policy/grad_norm": 0.4},
    **{"policy/loss_metrics/clip_ratio": 0.02, "policy/policy_loss": 0.1, "policy/final_loss": 0.2, "timing/step": 9.0},
}
SKYRL_EVAL = {"eval/all/avg_score": 0.4, "eval/all/pass_at_1": 0.4, "eval/openai_gsm8k/avg_score": 0.4}
SKYRL_CONFIG = """\
trainer:
  policy:
    optimizer_config:
      lr: 1.0e-06
  critic:
    optimizer_config:
      lr: 5.0e-06
  algorithm:
    eps_clip_low: 0.2
    loss_reduction: token_mean
  train_batch_size: 64
generator:
  n_samples_per_prompt: 5
  eval_sampling_params:
    max_generate_length: 99
    temperature: 0.0
  sampling_params:
    max_generate_length: 1024
    temperature: 1.0
"""


def test_skyrls_reward_is_neither_its_pass_rate_nor_its_penalised_reward(tmp_path):
    run = read_one(tmp_path, [{"trainer/global_step": step} | SKYRL | SKYRL_EVAL for step in (1, 2, 3)])
    assert (run.framework, curve(run)) == ("skyrl", {1: 0.25, 2: 0.25, 3: 0.25})
    assert set(run.signals) == {
        *("reward", "entropy", "kl", "lr", "grad_norm", "clip_fraction", "loss", "response_length", "time/step"),
        "eval/openai_gsm8k",
    }


def test_skyrls_console_gives_its_dicts_and_settings_but_no_rounded_learning_rate(tmp_path):
    def printed(step, row):
        heading = f"2026-01-01 10:00:00.000 | INFO     | skyrl.train.utils.tracking:log:220 - Step {step}: "
        return f"\x1b[1m{heading}\n{pprint.pformat({key: f'{value:.4f}' for key, value in row.items()})}\x1b[0m\n"

    text = SKYRL_CONFIG + printed(0, SKYRL_EVAL) + "".join(printed(step, SKYRL) for step in (1, 2, 3)) + CRASH
    run = read_one(tmp_path, "".join(f"(skyrl_entrypoint pid=7) {line}\n" for line in text.splitlines()))
    assert (run.framework, curve(run), run.notes) == ("skyrl", {1: 0.25, 2: 0.25, 3: 0.25}, [])
    assert curve(run, "eval/openai_gsm8k") == {0: 0.4} and curve(run, "time/step")[3] == 9
    assert "lr" not in run.signals and run.crash.step == 3
    assert run.settings == {
        **{"train.lr": 1e-6, "algorithm.clip_low": 0.2, "algorithm.reduction": "token-mean", "rollout.prompts": 64},
        **{"rollout.group_size": 5, "rollout.max_tokens": 1024, "rollout.temperature": 1.0},
    }


def test_nemo_rls_kl_is_its_penalty_and_not_its_sampling_error(tmp_path):
    names = "reward filtered_reward total_reward/mean kl_penalty gen_kl_error policy_kl_error token_mult_prob_error"
    names += " approx_entropy mean_gen_tokens_per_sample mean_prompt_length truncation_rate grad_norm lr loss"
    row = {f"train/{name}": 0.5 for name in names.split()} | {"train/avg_turns_per_sample": 1}
    run = read_one(tmp_path, [{"step": step, "validation/accuracy": 0.3} | row for step in (1, 2, 3)])
    assert run.framework == "nemo-rl"
    assert {name: key.partition("/")[2] for name, key in keys_of(run).items()} == {
        **{"reward": "reward", "kl": "kl_penalty", "mismatch": "gen_kl_error", "entropy": "approx_entropy"},
        **{"response_length": "mean_gen_tokens_per_sample", "truncated": "truncation_rate", "eval/heldout": "accuracy"},
        **{name: name for name in ("grad_norm", "lr", "loss")},
    }


def test_nemo_rls_console_counts_steps_through_its_epochs(tmp_path):
    def heading(text):
        return f"\n{'=' * 25} {text} {'=' * 25}\n"

    def validation(step):
        return f"▶ Starting validation at step {step}...\n\n📊 Validation Results:\n    • Accuracy: 0.{step + 1}000\n"

    def step(number, reward):
        results = f"  • Loss: 0.0100\n  • Avg Filtered Reward: 0.5000\n  • Avg Total Reward: {reward}\n"
        return f"{heading(f'Step {number}/2')}📊 Training Results:\n{results}  • Mean Generation Length: 201.2\n"

    settings = {
        "policy": {"optimizer": {"kwargs": {"lr": 1e-6}}, "megatron_cfg": {"enabled": True, "optimizer": {"lr": 3e-6}}}
    }
    first = (
        pprint.pformat(settings, width=40) + "\n" + validation(0) + heading("Epoch 1/2") + step(1, 0.1) + step(2, 0.2)
    )
    second = heading("Epoch 2/2") + step(1, 0.3) + CRASH + heading("Epoch 2/2") + step(2, 0.4) + validation(4)
    run = read_one(tmp_path, first + second)
    assert (run.framework, curve(run), run.crash) == ("nemo-rl", {1: 0.1, 2: 0.2, 3: 0.3, 4: 0.4}, None)
    assert curve(run, "eval/heldout") == {0: 0.1, 4: 0.5} and run.settings == {"train.lr": 3e-6}


def test_arts_history_joins_the_rows_of_a_step_and_gives_zero_variance_groups(tmp_path):
    def rows(step):
        steps = {"training_step": step, "step": step, "recorded_at": f"2026-01-01T10:0{step}:00"}
        for split in ("train", "val"):
            yield {f"{split}/{name}": 0.1 * step for name in ("reward", "reward_std_dev", "exception_rate")} | steps
        groups = {"data/step_num_groups_submitted": 8, "data/step_num_groups_trainable": 6}
        yield {"loss/train": 0.3, "loss/entropy": 0.5, "loss/grad_norm": 1.0, "time/step_wall_s": 4} | groups | steps

    run = read_one(tmp_path, [row for step in (1, 2, 3) for row in rows(step)])
    assert (run.framework, curve(run), run.restarts) == ("art", {1: 0.1, 2: 0.2, 3: 0.3}, [])
    assert curve(run, "eval/heldout") == curve(run, "reward_std") == curve(run)
    assert [curve(run, name)[2] for name in ("zero_variance", "loss", "entropy")] == [0.25, 0.3, 0.5]


def prime_rl_console(step):
    return (
        f"10:00:0{step} SUCCESS Step {step} |   1m 5s | Reward 0.5000 | Trainable 96/96 (100.0%) | Turns 1.0 | "
        "Branches 1.0 | Max Off-Policy 1 | Error 0.0% | Cancelled 0.0% | Truncation 12.5%\n"
        "╰─ sums | Ratio 50.0% | Reward 0.9000 | Turns 1.0\n"
        f"10:00:0{step} SUCCESS Evaluated aime (Step {step}) | Policy v1 |    3.0s | Reward 0.2000 | Turns 1.0\n"
    )


def test_prime_rls_console_is_read_in_its_old_and_new_layouts(tmp_path):
    run = read_one(tmp_path, "".join(map(prime_rl_console, (1, 2, 3))))
    assert run.framework == "prime-rl" and "only the episodes that it trains on" in run.notes[0]
    assert {name: curve(run, name)[3] for name in run.signals} == {
        **{"reward": 0.5, "truncated": 0.125, "time/step": 65, "eval/aime": 0.2}
    }
    line = (
        "10:00:00 SUCCESS Step {} | Time: 7.50s | Reward: 0.7000 | Seq. Length: 104.9 tokens/sample | Async Level: 1\n"
    )
    old = read_one(tmp_path, "".join(map(line.format, (0, 1, 2))))
    assert (old.framework, curve(old)[2], curve(old, "time/step")[2], old.notes) == ("prime-rl", 0.7, 7.5, [])


def test_prime_rls_folder_is_one_run_with_the_reward_of_all_episodes(tmp_path):
    steps = range(1, 9)
    orchestrator = {"train/agg/all/agent/reward/mean": 0.2, "train/agg/all/num_turns/mean": 3}
    trainer = {"entropy/all/mean": 0.4, "loss/mean": 0.01, "optim/grad_norm": 0.3, "mismatch_kl/all/mean": 0.001}
    write(tmp_path / "metrics.jsonl", [{"step": step} | row for step in steps for row in (orchestrator, trainer)])
    write(tmp_path / "logs/attempt_1/orchestrator.log", "".join(map(prime_rl_console, steps)))
    line = "10:00:00 SUCCESS Step {} |  900ms | Loss 0.0100 | Entropy 0.4000 | Grad. Norm 0.3000 | LR 3.00e-06\n"
    write(tmp_path / "logs/attempt_1/trainer.log", "".join(map(line.format, steps)))
    settings = {
        "max_steps": 20,
        "orchestrator": {"group_size": 16, "train": {"sampling": {"max_completion_tokens": 128}}},
    }
    write(tmp_path / "configs/rl.json", json.dumps(settings, indent=2))
    (run,) = read(tmp_path)
    assert [curve(run, name)[8] for name in ("reward", "turns", "grad_norm", "lr")] == [0.2, 3, 0.3, 3e-6]
    assert run.settings == {"train.steps": 20, "rollout.group_size": 16, "rollout.max_tokens": 128}
    assert not run.notes
