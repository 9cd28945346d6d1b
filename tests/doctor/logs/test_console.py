"""Frameworks' console output, and crashes."""

import pytest
from log_files import curve, read_one

RAY = "\x1b[36m(TaskRunner pid=7)\x1b[0m "
OOM = 'Traceback (most recent call last):\n  File "a.py", line 1\ntorch.OutOfMemoryError: CUDA out of memory.\n'
GRADER = 'Traceback (most recent call last):\n  File "grade.py", line 1\nZeroDivisionError: division by zero\n'


def verl(*steps):
    row = "step:{0} - training/global_step:{0} - critic/score/mean:np.float64(0.{0}) - actor/entropy:0.5\n"
    return "".join(RAY + row.format(step) for step in steps)


def bar(step, total=40):
    return f"\r {100 * step // total}%|██  | {step}/{total} [00:01<00:01, 1.0s/it]"


def trl(reward):
    return f"{{'loss': 0.1, 'learning_rate': 1e-06, 'reward': {reward}, 'frac_reward_zero_std': 0.5, 'epoch': 0.1}}\n"


def test_verl_rows_and_printed_config_are_read(tmp_path):
    config = [
        "{'actor_rollout_ref': {'actor': {'kl_loss_coef': 0.01,",
        "                                 'optim': {'lr': 2e-06},",
        "WARNING: another process speaks",
        "                                 'use_kl_loss': False},",
        "                       'rollout': {'n': 6,",
        "                                   'val_kwargs': {'temperature': 0}}},",
        " 'algorithm': {'use_kl_in_reward': False},",
        " 'critic': {'optim': {'lr': 1e-05}}}",
    ]
    run = read_one(tmp_path, "".join(f"{RAY}{line}\n" for line in config) + verl(1, 2) + "step:3 - critic/score/mean:0")
    assert (run.framework, curve(run)) == ("verl", {1: 0.1, 2: 0.2})
    assert run.settings == {"train.lr": 2e-6, "rollout.group_size": 6, "algorithm.kl_coef": 0}


def test_trl_rows_take_their_steps_from_the_bar(tmp_path):
    text = bar(10) + trl(1) + bar(1, 2) + bar(2, 2) + "{'eval_loss': 0.1, 'eval_reward': 0.5}\n" + bar(20) + trl(2)
    run = read_one(tmp_path, text)
    assert (curve(run), curve(run, "eval/heldout")) == ({10: 1, 20: 2}, {10: 0.5})


def test_buffered_rows_after_a_traceback_do_not_hide_the_crash(tmp_path):
    run = read_one(tmp_path, "".join(map(bar, range(33))) + "\n" + OOM + trl(1) + trl(2) + trl(3))
    assert curve(run) == {10: 1, 20: 2, 30: 3}
    assert run.crash.step == 30


def test_sft_before_rl_is_left_out(tmp_path):
    sft = bar(90, 90) + "{'loss': 2.0, 'learning_rate': 0.1, 'epoch': 1}\n{'train_runtime': 9, 'train_loss': 2.0}\n"
    assert curve(read_one(tmp_path, sft + bar(5) + trl(1) + bar(10) + trl(2)), "loss") == {5: 0.1, 10: 0.1}


def test_slime_counts_updates_as_rollouts(tmp_path):
    text = "  rollout_batch_size ........ 4\n  n_samples_per_prompt ...... 8\n"
    for n in range(3):
        text += f"perf {n}: {{'rollout/response_len/mean': 50.0, 'rollout/zero_std/count_1': {n + 1}}}\n"
        text += f"rollout {n}: {{'rollout/rewards': 0.0, 'rollout/raw_reward': 0.5}}\n"
        for update in (2 * n, 2 * n + 1):
            text += f"step {update}: {{'train/loss': 0.1, 'train/grad_norm': {n}, 'train/ppo_kl': 0.1}}\n"
    run = read_one(tmp_path, text)
    assert (run.framework, curve(run), "kl" in run.signals) == ("slime", {0: 0.5, 1: 0.5, 2: 0.5}, False)
    assert curve(run, "grad_norm") == {0: 0, 1: 1, 2: 2}
    assert curve(run, "zero_variance") == {0: 0.25, 1: 0.5, 2: 0.75}


def test_areal_tables_are_read(tmp_path):
    table = "│ ppo_actor/task_reward/avg │ 5.0e-01 │ ppo_actor/seq_len/avg │ 90 │\n├──┼──┤\n"
    table += "│ ppo_actor/prompt_len/avg │ 30 │ ppo_actor/approx_kl/avg │ 0.1 │\n"
    run = read_one(tmp_path, "".join(f"INFO: Epoch 2/2 Step 1/9 Train step {n}/18 done.\n{table}" for n in (10, 11)))
    assert (run.framework, set(run.signals)) == ("areal", {"reward", "response_length"})
    assert curve(run, "response_length") == {10: 60, 11: 60}


def test_custom_eval_lines_are_kept_apart_from_training_lines(tmp_path):
    run = read_one(tmp_path, "step 1 reward: 0.25\nstep 2 reward: 0.5\n[EVAL] reward: 0.1 | accuracy: 3/4\n")
    assert (curve(run), curve(run, "eval/heldout")) == ({1: 0.25, 2: 0.5}, {2: 0.75})


def test_printed_completions_are_not_read_as_metrics_or_errors(tmp_path):
    printed = f"[prompt] Debug this.\n[response] step:9 - critic/score/mean:9\n{OOM}[ground_truth] 4\n[score] 0.0\n"
    run = read_one(tmp_path, verl(1) + printed)
    assert (curve(run), run.crash) == ({1: 0.1}, None)
    assert [(sample.prompt, sample.answer, sample.reward) for sample in run.samples] == [("Debug this.", "4", 0)]


@pytest.mark.parametrize(
    ("text", "step", "error"),
    [
        (OOM, None, "out of memory"),
        (verl(1, 2) + OOM + "wandb: Synced 3 files\n", 2, "out of memory"),
        (verl(1) + OOM.replace("torch.OutOfMemoryError", "ChildFailedError") + GRADER, 1, "ZeroDivisionError"),
        (verl(1) + OOM + verl(1) + OOM, 1, "out of memory"),
        (verl(1) + "[rank3]:[E ProcessGroupNCCL.cpp:1] Watchdog caught collective operation timeout\n", 1, "Watchdog"),
        (verl(1) + "run.sh: line 4:  991 Killed   python train.py\n", 1, "Killed"),
        (verl(1) + "slurmstepd: error: Detected 1 oom_kill event in StepId=3.0\n", 1, "oom_kill"),
    ],
)
def test_a_crash_has_its_last_step_and_its_root_error(tmp_path, text, step, error):
    crash = read_one(tmp_path, text).crash
    assert crash.step == step
    assert error in crash.error


@pytest.mark.parametrize(
    "text",
    [
        verl(1, 2) + OOM + verl(1),
        verl(1) + GRADER + verl(2) + GRADER,
        verl(1) + "Exception ignored in: <function close>\n" + GRADER,
        verl(1) + "Traceback (most recent call last):\nKeyboardInterrupt\n",
        verl(1) + "WARNING CUDA out of memory, retrying with a smaller batch\n",
        bar(40) + trl(1) + "{'train_runtime': 9.0, 'train_loss': 0.1}\n" + GRADER,
    ],
)
def test_an_error_that_did_not_end_training_is_not_a_crash(tmp_path, text):
    assert read_one(tmp_path, text).crash is None


def test_settings_and_prose_before_the_first_step_are_not_metrics(tmp_path):
    text = "Reward weights: accuracy=0.9, format=0.1\nOn the test set the reward is 3\n" * 3
    run = read_one(tmp_path, text + "loss=0.1 reward=0.25\nloss=0.1 reward=0.5\n")
    assert (set(run.signals), curve(run)) == ({"loss", "reward"}, {1: 0.25, 2: 0.5})


@pytest.mark.parametrize(("planned", "crashed"), [(6, False), (9, True)])
def test_a_traceback_under_a_notebook_table_is_not_a_crash_if_its_bar_is_full(tmp_path, planned, crashed):
    cells = "".join(f"<tr><td>{step}</td><td>0.1</td><td>0.{step}</td></tr>\n" for step in range(1, 7))
    heading = "<tr><th>Step</th><th>Training Loss</th><th>reward</th></tr>\n"
    table = f"<progress value='6' max='{planned}'></progress>\n<table>\n{heading}{cells}</table>\n"
    run = read_one(tmp_path, f"{table}Traceback (most recent call last):\nValueError: the judge is away\n")
    assert (run.crash is not None) == crashed


def test_a_crash_after_an_evaluation_numbered_minus_one_has_no_step(tmp_path):
    row = "step:-1 - val-core/sums/acc/mean@1:0.5"
    assert read_one(tmp_path, f"Starting\n{row}\nTraceback (most recent call last):\nKeyError: 3\n").crash.step is None
