import copy
import json
import threading
from pathlib import Path

import pytest
import tiny
from typer.testing import CliRunner

import whyrl
from whyrl.cli import app
from whyrl.envs.problems import load_problems
from whyrl.errors import InputError
from whyrl.lab import sums
from whyrl.recipe.load import load_recipe
from whyrl.runs.folder import read_lines, write_lines
from whyrl.trainer.generate import compute_rewards
from whyrl.trainer.inference.local import LocalSampler
from whyrl.trainer.inference.sampler import Completion
from whyrl.trainer.learner import saving
from whyrl.trainer.models.tiny_models import new_model, new_tokenizer
from whyrl.trainer.preflight import consistency, full_check, initial_rollouts
from whyrl.trainer.rollout.episode import Episode, Segment
from whyrl.trainer.setup import build_setup

TOKENIZER = tiny.tokenizer()


@pytest.fixture
def recipe(tmp_path, tiny_model):
    def recipe(**changes):
        return tiny.write_recipe(tmp_path, tiny_model(), **{"reward__correctness": "math"} | changes)

    return recipe


def run_check(*arguments):
    return CliRunner().invoke(app, ["check", *map(str, arguments)], catch_exceptions=False)


def critical(result):
    return [finding.id for finding in result.findings if finding.severity == "critical"]


@pytest.fixture
def check_speaker(recipe, monkeypatch):
    """Checks a model that says `speak(a, right, chance)` to the sum `a+3`, where chance is uniform in 0 to 99."""

    def check_speaker(speak, teachable=None, prompts=None, **changes):
        class Speaker(LocalSampler):
            def sample(self, requests, max_tokens, temperature):
                return [self.reply(request, max_tokens) for request in requests]

            def reply(self, request, max_tokens):
                a = int(TOKENIZER.decode(request.prompt).partition("u:")[2].partition("+")[0])
                text = speak(a, a + 3, request.seed % 100)
                ids = [*TOKENIZER.encode(text, add_special_tokens=False), tiny.END][:max_tokens]
                return Completion(ids, [-1.0] * len(ids), stopped=ids[-1] == tiny.END)

        monkeypatch.setattr("whyrl.trainer.learner.learner.LocalSampler", Speaker)
        monkeypatch.setattr(full_check, "run_consistency_checks", lambda *_: [])
        path = recipe(**{"rollout__group_size": 8, "rollout__max_tokens": 24} | changes)
        return full_check.check(load_recipe(path), teachable=teachable, prompts=prompts)

    return check_speaker


def rambler(a, right, chance):
    """Right one time in ten, and cut off at 24 tokens two times in three."""
    return f"it is {right}" if chance < 10 else f"it is {right + chance}" + " and so on" * (3 if chance > 33 else 0)


def test_a_weak_model_that_is_often_truncated_passes(check_speaker):
    result = check_speaker(rambler)
    assert result.verdict == "go"
    assert result.sampled.score.low < 0.1 < result.sampled.score.high
    assert 0.55 < result.sampled.truncated < 0.75


def test_a_length_limit_is_distinguished_from_a_hard_task(check_speaker):
    assert critical(check_speaker(rambler, rollout__max_tokens=3)) == ["length-cap", "no-reward-variance"]
    hopeless = check_speaker(lambda a, right, chance: rambler(a, right + 1, chance))
    assert critical(hopeless) == ["task-too-hard", "no-reward-variance"]
    assert "length-cap" not in [finding.id for finding in hopeless.findings]


def test_a_length_limit_is_critical_despite_a_few_lucky_groups(check_speaker):
    result = check_speaker(lambda a, right, c: f"{right}" if c < 6 else rambler(a, right, c - 6), rollout__max_tokens=3)
    assert result.sampled.teaching.mean > 0.2
    assert critical(result) == ["length-cap"]


@pytest.mark.parametrize(
    ("speak", "changes", "cause"),
    [
        (lambda a, right, chance: f"{chance} no {right}", {}, "task-too-easy"),
        (lambda a, right, chance: f"{chance} no {right + a % 2}", {}, "binary-reward"),
        (lambda a, right, chance: "99", {}, "sampling-override"),
        (rambler, {"task__extract": "boxed"}, "extraction-failure"),
        (rambler, {"reward__correctness": "text"}, "reward-false-negative"),
    ],
)
def test_zero_variance_groups_get_their_cause(check_speaker, speak, changes, cause):
    assert critical(check_speaker(speak, **changes)) == [cause, "no-reward-variance"]


def test_a_borderline_fraction_doubles_the_sample(check_speaker):
    result = check_speaker(lambda a, right, chance: f"{right + (chance if a else chance % 2) + (a > 0)}")
    assert result.sampled.groups == 64


@pytest.mark.parametrize(
    ("with_variance", "prompts", "verdict"),
    [
        (10, 2, "too-few-to-tell"),
        (3, 10, "too-few-to-tell"),
        (2, None, "too-few-to-tell"),
        (9, 10, "go"),
        (3, None, "go"),
    ],
)
def test_go_needs_a_sample_that_shows_it(check_speaker, with_variance, prompts, verdict):
    changes = {"prompts": prompts, "rollout__group_size": 16}
    result = check_speaker(lambda a, right, c: f"{c} no {right + (c % 2 if a < with_variance else a % 2)}", **changes)
    assert (result.verdict, bool(result.doubt)) == (verdict, verdict != "go")


def test_progress_goes_to_standard_error_batch_by_batch(recipe, monkeypatch):
    monkeypatch.setattr(full_check, "run_consistency_checks", lambda *_: [])
    result = run_check(recipe(rollout__concurrency=8), "--limit", 3)
    assert "prompts 1 to 2 of 3" in result.stderr and "prompts 3 to 3 of 3" in result.stderr
    assert result.stdout.startswith("TOO FEW TO TELL") and "Sampling" not in result.stdout and result.exit_code == 0


def test_the_progress_line_of_a_long_stage_is_repeated(monkeypatch):
    monkeypatch.setattr(initial_rollouts, "INTERVAL", 0.01)
    repeated = threading.Event()
    with initial_rollouts.repeating(lambda line: line.startswith("Sampling (") and repeated.set()) as tell:
        tell("Sampling")
        assert repeated.wait(60)


def test_the_labs_tokenizer_keeps_the_labs_data(tmp_path):
    tokenizer = new_tokenizer(sums.BASE)
    for part in (tokenizer, new_model(sums.BASE, tokenizer)):
        part.save_pretrained(tmp_path / "model")
    path = tiny.write_recipe(tmp_path, tmp_path / "model")
    write_lines(tmp_path / "train.jsonl", sums.rows(sums.ASK)[0][:5])
    assert not list(consistency.round_trip(build_setup(load_recipe(path)), []))


def test_masking_most_of_the_batch_is_critical(check_speaker):
    result = check_speaker(
        lambda a, right, c: f"answer: {right + c % 2}\n" + " so" * 20, algorithm__mask_truncated=True
    )
    assert critical(result) == ["masked-truncation"]


def test_teachable_prompts_are_written_as_training_data(check_speaker, tmp_path):
    path = tmp_path / "new" / "teachable.jsonl"
    result = check_speaker(
        lambda a, right, c: f"{right + (c % 2 if a < 4 else 1)}", path, 10**6, rollout__group_size=16
    )
    assert (result.sampled.groups, result.teachable) == (10, 4)
    written, original = load_problems(str(path)), load_problems(str(tmp_path / "train.jsonl"))[:4]
    assert {(p.id, p.prompt, p.answer) for p in written} == {(p.id, p.prompt, p.answer) for p in original}
    with pytest.raises(InputError, match="being read"):
        check_speaker(rambler, tmp_path / "train.jsonl")


@pytest.mark.parametrize("changes", [{"model__lora_rank": 2}, {"model__precision": "bf16"}])
def test_every_consistency_check_passes_on_a_real_model(recipe, tmp_path, changes):
    result = run_check(recipe(**changes), "--json", "--limit", 4, "--out", tmp_path / "run")
    document = json.loads(result.stdout)
    assert document["seams"] == dict.fromkeys(
        ["template", "round_trip", "mask", "forward_pass", "sync", "checkpoint"], True
    )
    assert result.exit_code == (document["verdict"] == "fix-first")
    files = sorted(path.name for path in tmp_path.iterdir())
    assert files == ["heldout.jsonl", "recipe.toml", "reward.py", "train.jsonl"]


def test_fix_first_exits_1_and_shows_the_numbers(recipe):
    result = run_check(recipe(reward__correctness="reward.py:digits"), "--limit", "0")
    assert result.exit_code == 1
    for text in ("FIX-FIRST", "40 completions in 10 groups", "critical reward-false-positive"):
        assert text in result.stdout


def test_the_verdict_is_on_the_model_after_its_warm_start(recipe):
    warm = {"warm_start__data": "train.jsonl", "warm_start__steps": 30}
    warm |= {"warm_start__lr": 1e-2, "warm_start__batch_size": 10}
    assert full_check.check(load_recipe(recipe()), prompts=10).sampled.score.mean < 0.2
    assert full_check.check(load_recipe(recipe(**warm)), prompts=10).sampled.score.mean > 0.3


def test_sft_gets_only_the_checks_that_apply(recipe):
    result = full_check.check(load_recipe(recipe(algorithm__name="sft")))
    assert (result.verdict, result.sampled) == ("go", None)
    assert result.seams == dict.fromkeys(["template", "round_trip", "mask", "forward_pass", "checkpoint"], True)


def failed_checks(path):
    result = full_check.check(load_recipe(path), prompts=2)
    return [name for name, held in result.seams.items() if not held], result.findings[0].id


def test_a_template_that_drops_the_question_is_caught(recipe, tmp_path):
    (tmp_path / "chat.jinja").write_text(tiny.TEMPLATE.replace("message.content", "message.text"))
    assert failed_checks(recipe(model__chat_template="chat.jinja")) == (["template"], "chat-template-mismatch")


def test_text_that_the_tokenizer_loses_is_caught(recipe, tmp_path):
    (tmp_path / "greek.jsonl").write_text(json.dumps({"prompt": "2×3=?", "answer": "6"}))
    assert failed_checks(recipe(task__train="greek.jsonl")) == (["round_trip"], "retokenization")


def test_a_mask_that_is_one_token_off_is_caught(recipe, monkeypatch):
    of = Segment.of
    monkeypatch.setattr(Segment, "of", lambda prompt, reply, *rest: of(prompt[:-1], prompt[-1:] + reply, *rest))
    assert failed_checks(recipe()) == (["mask"], "chat-template-mismatch")


def test_a_sampler_at_another_temperature_is_caught(recipe, monkeypatch):
    class Cold(LocalSampler):
        def sample(self, requests, max_tokens, temperature):
            return super().sample(requests, max_tokens, temperature / 2)

    monkeypatch.setattr("whyrl.trainer.learner.learner.LocalSampler", Cold)
    assert failed_checks(recipe()) == (["forward_pass"], "numerics-mismatch")


def test_a_sampler_that_keeps_its_own_weights_is_caught(recipe, monkeypatch):
    monkeypatch.setattr(
        "whyrl.trainer.learner.learner.LocalSampler", lambda policy, *rest: LocalSampler(copy.deepcopy(policy), *rest)
    )
    assert failed_checks(recipe()) == (["sync"], "stale-weights")


@pytest.mark.parametrize(("rank", "id"), [(0, "resume-state"), (2, "export-loses-adapter")])
def test_a_checkpoint_that_holds_the_starting_model_is_caught(recipe, monkeypatch, rank, id):
    def save_start(learner, folder, stop_ids):
        saving.save_learner(tiny.learner_for(learner.source.name)[0], folder, stop_ids)

    monkeypatch.setattr(consistency, "save_learner", save_start)
    assert failed_checks(recipe(model__lora_rank=rank)) == (["checkpoint"], id)


def test_the_example_of_an_own_reward_runs(byte_model, tmp_path):
    example = Path(__file__).parents[3] / "examples" / "own-reward"
    sizes = ["train.steps=2", "rollout.prompts=2", "rollout.group_size=4", "rollout.max_tokens=4", "eval.limit=4"]
    overrides = [f"model.name={byte_model}", *sizes]
    recipe = load_recipe(example / "recipe.toml", overrides)
    assert not [each for each in full_check.check(recipe, prompts=2).findings if "reward-false" in each.id]
    whyrl.train(example / "recipe.toml", tmp_path / "run", overrides=overrides)
    assert [row["score"] for row in read_lines(tmp_path / "run" / "evals" / "after" / "heldout.jsonl")] == [0] * 4

    setup = build_setup(recipe)
    problem = setup.problems[0]
    shop, word = problem.columns["Shop"], problem.columns["Keyword"]
    texts = [f"Our {shop} is {word}", f"Every day is {word} here", "Every day is good here", word, problem.prompt]
    episodes = [Episode(problem, 0, [], text) for text in texts]
    compute_rewards(setup, episodes, auxiliary=False)
    assert [episode.reward for episode in episodes] == [1, 0.5, 0, 0, 0]
