"""These tests train tiny models from end to end."""

import json
from statistics import fmean, stdev

import pytest
import tiny
import torch
from runs_on_disk import lines, log, run
from transformers import AutoModelForCausalLM, AutoTokenizer

from whyrl.errors import InputError
from whyrl.recipe.load import load_recipe
from whyrl.recipe.presets import PRESETS
from whyrl.runs.folder import RunFolder
from whyrl.trainer.inference.sampler import Completion
from whyrl.trainer.learner import learner as learner_module


@pytest.fixture
def recipe(tiny_model, tmp_path):
    return tiny.write_recipe(tmp_path, tiny_model())


def rollouts(folder, step=1):
    return lines(RunFolder(folder).rollouts(step))


def scripted(reply):
    """Return a fault that replaces the sampler with `reply(prompt text, index of the request)`."""

    def fault(trainer):
        chat = trainer.setup.chat

        def sample(requests, max_tokens, temperature):
            texts = [reply(chat.tokenizer.decode(request.prompt), n) for n, request in enumerate(requests)]
            replies = [[*chat.encode(text), tiny.END] for text in texts]
            return [Completion(ids, [-1.0] * len(ids), 1.0, True) for ids in replies]

        trainer.rollouts.sampler.sample = sample

    return fault


def solve(prompt):
    return str(sum(map(int, prompt.partition("u:")[2].partition("=")[0].split("+"))))


@pytest.mark.parametrize("name", [name for name in PRESETS if name not in ("sft", "distill")])
def test_every_algorithm_learns(recipe, tmp_path, name):
    run(recipe, tmp_path / "run", f"algorithm.name={name}", "train.steps=12", "train.lr=5e-3", "rollout.group_size=8")
    rows = log(tmp_path / "run")[1:]
    assert fmean(row["reward/correct"] for row in rows[-2:]) > fmean(row["reward/correct"] for row in rows[:2]) + 0.1
    assert max(row["mismatch"] for row in rows) < 1e-4


def test_the_run_folder_has_consistent_metrics_rollouts_and_evaluations(recipe, tmp_path):
    out = tmp_path / "run"
    result = run(recipe, out, "train.checkpoint_every=1", "rollout.temperature=0.7")
    assert json.loads((out / "manifest.json").read_text())["format_version"] == 1
    assert load_recipe(out / "recipe.toml") == load_recipe(
        recipe, ["train.checkpoint_every=1", "rollout.temperature=0.7"]
    )
    assert RunFolder(out).steps("checkpoints") == [2, 3]

    rows = lines(out / "metrics.jsonl")
    assert [row["step"] for row in rows] == [0, 1, 2, 3]
    for row, when in ((rows[0], "before"), (rows[-1], "after")):
        scores = [record["score"] for record in lines(out / "evals" / when / "heldout.jsonl")]
        assert row["eval/heldout"] == pytest.approx(fmean(scores))
        assert getattr(result.evals["heldout"], when) == pytest.approx(fmean(scores))
    for row in rows[1:]:
        episodes = rollouts(out, row["step"])
        groups = [[episode["reward"] for episode in episodes[start : start + 4]] for start in range(0, 16, 4)]
        assert row["reward"] == pytest.approx(fmean(map(fmean, groups)))
        assert row["reward_std"] == pytest.approx(fmean(map(stdev, groups)))
        assert row["zero_variance"] == fmean(len(set(group)) == 1 for group in groups)
        assert row["response_length"] == fmean(sum(episode["segments"][0]["mask"]) for episode in episodes)
        assert row["truncated"] == fmean(episode["stop"] == "length" for episode in episodes)
        assert {episode["segments"][0]["version"] for episode in episodes} == {row["step"] - 1}
        assert row["mismatch"] < 1e-4 < row["time/step"]


def test_different_seeds_give_different_completions(recipe, tmp_path):
    (tmp_path / "train.jsonl").write_text('{"prompt": "1+1=?", "answer": 2}\n')
    for seed in (0, 1):
        run(recipe, tmp_path / str(seed), f"seed={seed}", "train.steps=1")
    completions = [episode["completion"] for seed in "01" for episode in rollouts(tmp_path / seed)]
    assert len(set(completions)) > 25


def test_each_completion_is_graded_against_its_own_problem(recipe, tmp_path):
    fault = scripted(lambda prompt, number: solve(prompt) if number % 4 == 0 else "")
    run(recipe, tmp_path / "run", "reward.correctness=math", fault=fault)
    assert [episode["reward"] for episode in rollouts(tmp_path / "run")] == [1, 0, 0, 0] * 4


def test_a_step_of_zero_variance_groups_changes_no_weight_and_still_logs_mismatch(recipe, tmp_path, tiny_model):
    for name in ("grpo", "dapo"):
        run(recipe, tmp_path / name, f"algorithm.name={name}", fault=scripted(lambda *_: "no"))
        assert all(
            (row["zero_variance"], row["grad_norm"]) == (1, 0) < (row["mismatch"],) for row in log(tmp_path / name)[1:]
        )
        start, end = (AutoModelForCausalLM.from_pretrained(path) for path in (tiny_model(), tmp_path / name / "model"))
        assert all(map(torch.equal, start.parameters(), end.parameters()))


def test_dynamic_sampling_refills_the_batch_and_metrics_include_dropped_groups(recipe, tmp_path):
    fault = scripted(lambda prompt, number: solve(prompt) if number in (0, 4, 8) else "no")
    run(recipe, tmp_path / "run", "algorithm.name=dapo", "reward.correctness=math", fault=fault)
    first = rollouts(tmp_path / "run")
    assert {episode["group"] for episode in first if episode["kept"]} == {0, 1, 2, 4}
    assert log(tmp_path / "run")[1]["reward"] == 6 / 32
    assert log(tmp_path / "run")[1]["zero_variance"] == 2 / 8
    assert rollouts(tmp_path / "run", 2)[0]["group"] == 8


def test_the_overlong_penalty_is_a_reward_component(recipe, tmp_path):
    fault = scripted(lambda prompt, number: "x" * (4 + number % 4))
    run(recipe, tmp_path / "run", "algorithm.overlong_buffer=2", fault=fault)
    assert [(e["reward"], e["rewards"]["overlong"]) for e in rollouts(tmp_path / "run")[:4]] == [
        (p, p) for p in (0, 0, -0.5, -1)
    ]


def test_a_custom_reward_gets_its_columns_and_its_errors_leave_episodes_unscored(recipe, tmp_path):
    (tmp_path / "train.jsonl").write_text('{"question": "a", "level": 2}\n{"question": "b", "level": 0}\n')
    (tmp_path / "reward.py").write_text(
        "def digits(completions, level, **kwargs):\n    return [1 / n for n in level]\n"
    )
    run(recipe, tmp_path / "run", "task.eval={}", "guard.mode=off")
    assert {(e["prompt"], e["reward"], bool(e["error"])) for e in rollouts(tmp_path / "run")} == {
        ("a", 0.5, False),
        ("b", None, True),
    }
    assert {(row["reward"], row["unscored"]) for row in log(tmp_path / "run")[1:]} == {(0.5, 0.5)}


@pytest.mark.parametrize(("architecture", "lora_rank"), [("llama", 0), ("qwen3", 0), ("qwen3", 4)])
def test_the_export_and_the_checkpoint_are_the_trained_model(tiny_model, tmp_path, architecture, lora_rank):
    recipe = tiny.write_recipe(tmp_path, tiny_model(architecture), model__lora_rank=lora_rank, train__lr=1e-2)
    trainers, ids = [], [0, 5, 6, 7, 8]
    run(recipe, tmp_path / "run", fault=trainers.append)
    trained = trainers[0].learner.policy.logits([ids])

    exported = AutoModelForCausalLM.from_pretrained(tmp_path / "run/model")
    torch.testing.assert_close(exported(torch.tensor([ids])).logits[0], trained, atol=1e-4, rtol=1e-4)
    assert (tiny.learner_for(tiny_model(architecture))[0].policy.logits([ids]) - trained).abs().max() > 0.1
    assert exported.generation_config.eos_token_id == [tiny.END, tiny.EOS]
    assert AutoTokenizer.from_pretrained(tmp_path / "run/model").chat_template == tiny.TEMPLATE
    for start in ("run", "run/checkpoints/step-000003"):
        again = tiny.learner_for(tmp_path / start, model__lora_rank=2)[0]
        torch.testing.assert_close(again.policy.logits([ids]), trained, atol=1e-4, rtol=1e-4)


def test_step_0_and_the_reference_come_after_the_warm_start(recipe, tmp_path):
    warm = ["warm_start.data=" + str(tmp_path / "heldout.jsonl"), "warm_start.steps=40", "warm_start.lr=1e-2"]
    run(recipe, tmp_path / "run", *warm, "reward.correctness=math", "algorithm.kl_coef=0.1")
    assert log(tmp_path / "run")[0]["eval/heldout"] == 1
    assert log(tmp_path / "run")[1]["kl"] < 1e-8
    assert len(lines(tmp_path / "run/warm_start.jsonl")) == 40


def test_the_best_checkpoint_is_kept_and_measured_on_items_not_used_to_select_it(recipe, tmp_path):
    rows = [{"prompt": f"{a}+1=?", "answer": a + 1} for a in range(60)]
    (tmp_path / "heldout.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))

    def fault(trainer):
        scripted(lambda prompt, _: solve(prompt) if trainer.rollouts.sampler.version == 2 else "no")(trainer)

    settings = [
        "reward.correctness=math",
        "eval.every=1",
        "train.steps=5",
        "train.keep_checkpoints=1",
        "guard.mode=off",
    ]
    result = run(recipe, tmp_path / "run", *settings, f"task.eval.other={tmp_path / 'train.jsonl'}", fault=fault)
    assert RunFolder(tmp_path / "run").steps("checkpoints") == [2, 5]
    assert (result.best.step, result.best.gain.delta) == (2, 1)
    assert 15 < result.best.gain.n < 45
    assert set(result.evals) == {"heldout", "other"}


@pytest.mark.parametrize(
    ("override", "rows", "complaint"),
    [
        ("model.name=./nowhere", None, "no such model folder"),
        ("model.name=not a name!", None, "Cannot open the model"),
        ("task.eval=absent.jsonl", None, "absent.jsonl"),
        ("reward.correctness=absent.py:f", None, "absent.py"),
        ("reward.correctness=math", [{"prompt": "1+1", "answer": 2}, {"prompt": "2+2"}], "train.jsonl, line 2"),
        ("seed=0", [{"prompt": "1+1", "answer": 2}, {"prompt": "1" * 250, "answer": 1}], "line 2: .* do not fit"),
    ],
)
def test_input_errors_are_reported_before_any_weights_load(recipe, tmp_path, monkeypatch, override, rows, complaint):
    monkeypatch.setattr(learner_module, "load_weights", lambda *_: pytest.fail("the weights were loaded"))
    if rows:
        (tmp_path / "train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    with pytest.raises(InputError, match=complaint):
        run(recipe, tmp_path / "run", override)
    assert not (tmp_path / "run").exists()


def test_trackers_get_the_metrics(recipe, tmp_path, monkeypatch):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    from whyrl.doctor.logs import read

    for name, value in {"MODE": "offline", "ERROR_REPORTING": "false", "CONSOLE": "off", "SILENT": "true"}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    run(recipe, tmp_path / "run", "train.log_to=tensorboard,wandb")
    rewards = pytest.approx([row["reward"] for row in log(tmp_path / "run")[1:]])
    assert [
        event.value for event in EventAccumulator(str(tmp_path / "run/tensorboard")).Reload().Scalars("reward")
    ] == rewards
    assert list(read(next((tmp_path / "run/wandb").glob("offline-*/*.wandb")))[0].signals["reward"].values) == rewards
