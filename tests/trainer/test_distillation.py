"""These tests cover on-policy distillation: its losses, its runs, and the checks on a teacher."""

import json
import shutil

import pytest
import scripted
import tiny
import torch
from safetensors.torch import load_file
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

import whyrl
from whyrl import InputError
from whyrl.recipe.load import build_recipe, load_recipe
from whyrl.runs.folder import read_lines
from whyrl.trainer.learner.learner import Learner
from whyrl.trainer.learner.update import build_batch, compute_advantages, update_policy
from whyrl.trainer.models import logprobs
from whyrl.trainer.models.loading import find_model
from whyrl.trainer.objectives.losses import full_kl, top_k_kl
from whyrl.trainer.preflight import full_check
from whyrl.trainer.rollout.episode import Episode, Segment
from whyrl.trainer.setup import build_setup

KINDS = ["sampled", "top-k", "full"]


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    """Save a teacher that is wider than the student, and whose vocabulary has more padding."""
    return tiny.save_model(tmp_path_factory.mktemp("teacher"), "qwen3", hidden_size=48, vocab_size=len(tiny.WORDS) + 3)


def episodes_with_tool_output():
    generator, episodes = torch.Generator().manual_seed(0), []
    for index, reward in enumerate([0.0, 1.0, 0.0, 1.0, 1.0, 1.0]):
        ids = [0, 5, 6 + index // 3, 9, *torch.randint(4, 40, (3 + index,), generator=generator).tolist()]
        mask = [position >= 3 and position != 5 for position in range(len(ids))]
        episodes.append(
            Episode(tiny.Problem("", "", None), index // 3, [Segment(ids, mask, [-3.0] * sum(mask))], reward=reward)
        )
    return episodes


def gradient_of_a_step(student, teacher, monkeypatch, **changes):
    recipe = build_recipe(tiny.tables(student, teacher__name=str(teacher), rollout__temperature=0.8, **changes), "test")
    learner = Learner(find_model(str(student)), recipe, find_model(str(teacher)))
    monkeypatch.setattr(learner, "step", lambda *settings: 0.0)
    batch = build_batch(learner, episodes_with_tool_output(), recipe)
    compute_advantages(batch, recipe)
    metrics = update_policy(learner, batch, recipe, 1, 0.0)
    return dict(learner.gradients), metrics


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("micro_batch", [1, 4096])
def test_the_gradient_matches_a_reference_at_any_micro_batch_size(tiny_model, teacher, monkeypatch, kind, micro_batch):
    monkeypatch.setattr(logprobs, "CHUNK_LOGITS", 4 * len(tiny.WORDS))
    settings = {"teacher__kl": kind, "teacher__top_k": 5 if kind == "top-k" else 32, "teacher__coef": 0.5}
    ours, metrics = gradient_of_a_step(
        tiny_model(), teacher, monkeypatch, algorithm__name="distill", train__micro_batch_tokens=micro_batch, **settings
    )

    student, reference_teacher = (AutoModelForCausalLM.from_pretrained(folder) for folder in (tiny_model(), teacher))
    losses, log_ratios, words = [], [], len(tiny.WORDS)
    for (segment,) in (episode.segments for episode in episodes_with_tool_output()):
        ids, generated = torch.tensor(segment.ids), torch.tensor(segment.mask[1:])
        p, q = (
            (model(ids[None]).logits[0, :-1][generated] / 0.8).log_softmax(-1)[:, :words]
            for model in (student, reference_teacher)
        )
        q, chosen = q.detach(), ids[1:][generated, None]
        log_ratios.append(-3.0 - q.gather(1, chosen)[:, 0])
        if kind == "sampled":
            losses.append(log_ratios[-1] * p.gather(1, chosen)[:, 0])
        elif kind == "full":
            losses.append((p.exp() * (p - q)).sum(-1))
        else:
            a, b = (x.gather(1, q.topk(5).indices).exp() for x in (p, q))
            losses.append((a * (a / b).log()).sum(-1) + (1 - a.sum(-1)) * ((1 - a.sum(-1)) / (1 - b.sum(-1))).log())
    (0.5 * torch.cat(losses).mean()).backward()
    assert_close(ours, {name: weight.grad for name, weight in student.named_parameters()}, atol=2e-5, rtol=1e-3)
    assert metrics["teacher_kl"] == pytest.approx(torch.cat(log_ratios).mean().item(), abs=1e-4)


@pytest.mark.parametrize("kind", KINDS)
def test_reward_and_teacher_gradients_add_and_zero_variance_groups_still_learn(tiny_model, teacher, monkeypatch, kind):
    def gradient(**changes):
        return gradient_of_a_step(
            tiny_model(), teacher, monkeypatch, teacher__kl=kind, algorithm__reduction="token-mean", **changes
        )[0]

    alone, both, doubled = gradient(algorithm__name="distill"), gradient(), gradient(teacher__coef=2.0)
    for name, teacher_gradient in alone.items():
        assert_close(doubled[name] - both[name], teacher_gradient, atol=2e-5, rtol=1e-3)
    assert not torch.allclose(both["lm_head.weight"], alone["lm_head.weight"], atol=1e-3)


def test_top_k_is_a_lower_bound_that_tightens_to_the_full_kl():
    generator = torch.Generator().manual_seed(0)
    student, teacher = (3 * torch.randn(2, 200, 50, generator=generator)).log_softmax(-1)
    tops = [teacher.topk(k).indices for k in (1, 5, 20, 50)]
    kls = torch.stack([top_k_kl(student.gather(1, ids), teacher.gather(1, ids)) for ids in tops])
    assert (kls >= -1e-5).all() and (kls.diff(dim=0) >= -1e-3).all()
    assert_close(kls[-1], full_kl(student, teacher), atol=1e-3, rtol=1e-3)


def write_distill_recipe(folder, student, teacher, **changes):
    settings = {
        "algorithm__name": "distill",
        "teacher__name": str(teacher),
        "rollout__group_size": 1,
        "rollout__prompts": 16,
    }
    return tiny.write_recipe(folder, student, **settings | changes)


@pytest.mark.parametrize("kind", KINDS)
def test_the_teacher_kl_falls_on_prompts_with_no_answers(tmp_path, tiny_model, teacher, kind):
    changes = {"teacher__kl": kind, "train__steps": 25, "train__lr": 5e-3, "reward__correctness": "math"}
    recipe = write_distill_recipe(tmp_path, tiny_model(), teacher, **changes)
    (tmp_path / "train.jsonl").write_text("".join(json.dumps({"prompt": f"{a}+3=?"}) + "\n" for a in range(10)))
    whyrl.train(recipe, tmp_path / "run")
    rows = read_lines(tmp_path / "run/metrics.jsonl")[1:]
    early, late = (sum(row["teacher_kl"] for row in part) for part in (rows[:4], rows[-4:]))
    assert late < 0.67 * early
    assert not any("reward" in row or row["unscored"] for row in rows)
    (segment,) = read_lines(tmp_path / "run/rollouts/step-000001.jsonl")[0]["segments"]
    assert len(segment["teacher"]) == len(segment["logprobs"])


def test_a_resumed_run_matches_an_uninterrupted_run(tmp_path, tiny_model, teacher):
    recipe = write_distill_recipe(tmp_path, tiny_model(), teacher, model__lora_rank=2, train__steps=4)
    whyrl.train(recipe, tmp_path / "whole")
    whyrl.train(recipe, tmp_path / "parts", overrides=["train.steps=2"])
    whyrl.train(recipe, tmp_path / "parts", resume=True)
    assert_close(
        *(load_file(tmp_path / name / "model/model.safetensors") for name in ("whole", "parts")), atol=0, rtol=0
    )


def test_the_kl_to_the_teacher_covers_the_groups_that_dynamic_sampling_drops(tmp_path, tiny_model, teacher):
    changes = {"teacher__name": str(teacher), "algorithm__name": "dapo", "rollout__group_size": 2, "train__steps": 1}
    recipe = tiny.write_recipe(tmp_path, tiny_model(), **changes)
    (tmp_path / "reward.py").write_text(  # Every other problem has zero variance.
        "def digits(completions, answer, **kwargs):\n    return [n % 2 * (int(a) % 2) for n, a in enumerate(answer)]\n"
    )
    whyrl.train(recipe, tmp_path / "run")
    episodes = read_lines(tmp_path / "run/rollouts/step-000001.jsonl")
    assert {episode["kept"] for episode in episodes} == {True, False}
    student_logprobs, teacher_logprobs = (
        [p for e in episodes for p in e["segments"][0][key]] for key in ("logprobs", "teacher")
    )
    logged = read_lines(tmp_path / "run/metrics.jsonl")[1]["teacher_kl"]
    assert logged == pytest.approx((sum(student_logprobs) - sum(teacher_logprobs)) / len(student_logprobs), abs=1e-4)


def edited_copy(teacher, folder, file, old, new):
    shutil.copytree(teacher, folder)
    (folder / file).write_text((folder / file).read_text().replace(old, new))
    return folder


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("tokenizer.json", '"z"', '"Z"', "another vocabulary .1 id differs: 39 is 'z' in one and 'Z'"),
        ("chat_template.jinja", "a:", "b:", "another chat template"),
        ("config.json", '"max_position_embeddings": 256', '"max_position_embeddings": 12', "reads at most 12 tokens"),
    ],
)
def test_a_teacher_with_another_vocabulary_or_template_or_a_short_context_is_refused(
    tmp_path, tiny_model, teacher, file, old, new, message
):
    recipe = write_distill_recipe(tmp_path, tiny_model(), edited_copy(teacher, tmp_path / "other", file, old, new))
    with pytest.raises(InputError, match=message):
        whyrl.train(recipe, tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_teacher_with_another_stop_token_is_refused(tmp_path, tiny_model):
    student, other = (shutil.copytree(tiny_model(), tmp_path / name) for name in ("student", "other"))
    for folder, stop in ((student, "<eos>"), (other, "<end>")):
        tokenizer = tiny.tokenizer()
        tokenizer.chat_template, tokenizer.eos_token = None, stop
        (folder / "chat_template.jinja").unlink()
        tokenizer.save_pretrained(folder)
    with pytest.raises(InputError, match="ends a reply with '<end>', and the student with '<eos>'"):
        build_setup(load_recipe(write_distill_recipe(tmp_path, student, other)))


def test_check_counts_the_tasks_that_only_the_teacher_solves(tmp_path, tiny_model, teacher, monkeypatch):
    """The teacher is right on every sum, and the student on those whose first number is under 4."""

    def attempt(setup, sampler, problems):
        is_teacher = sampler.policy.model.config.hidden_size == 48
        return [Episode(p, 0, [], reward=float(is_teacher or int(p.answer) < 7)) for p in problems.values()]

    monkeypatch.setattr("whyrl.trainer.preflight.teacher.attempt", attempt)
    recipe = load_recipe(write_distill_recipe(tmp_path, tiny_model(), teacher))
    result = full_check.check(recipe, teachable=tmp_path / "teachable.jsonl")
    contest = result.teacher.contest
    assert (result.verdict, contest.teacher_only.mean, contest.student, contest.teacher) == ("go", 0.6, 0.4, 1.0)
    assert sorted(int(row["answer"]) for row in read_lines(tmp_path / "teachable.jsonl")) == list(range(7, 13))
    assert 0 < result.teacher.kl.low < result.teacher.kl.mean < result.teacher.kl.high


def test_check_finds_that_a_model_has_nothing_to_teach_itself(tmp_path, tiny_model):
    result = full_check.check(
        load_recipe(write_distill_recipe(tmp_path, tiny_model(), tiny_model(), reward__correctness="math"))
    )
    assert result.teacher.kl.mean == pytest.approx(0, abs=1e-4) and result.teacher.contest.teacher_only.mean == 0
    assert {"weak-teacher", "length-cap"} & {finding.id for finding in result.findings}


@pytest.mark.parametrize(("bits", "passes"), [(10, True), (2, False)])
def test_check_compares_a_quantised_teacher_with_the_full_one(tmp_path, tiny_model, teacher, bits, passes):
    cheap = shutil.copytree(teacher, tmp_path / "cheap")
    model = AutoModelForCausalLM.from_pretrained(teacher)
    for weight in (weight.data for weight in model.parameters() if weight.ndim > 1):
        step = weight.abs().max() / 2 ** (bits - 1)
        weight.copy_((weight / step).round() * step)
    model.save_pretrained(cheap)
    result = full_check.check(
        load_recipe(write_distill_recipe(tmp_path, tiny_model(), cheap, teacher__stands_in_for=str(teacher)))
    )
    assert (result.teacher.stand_in_kl.mean < 0.05) == passes
    assert any(f.id == "teacher-drift" and f.severity == "critical" for f in result.findings) != passes


def test_in_an_environment_the_teacher_scores_only_the_students_tokens(tmp_path, byte_model):
    other = scripted.save_byte_model(tmp_path / "teacher", architecture="qwen3")
    (tmp_path / "env.py").write_text(
        "from whyrl.envs import Environment\n"
        "class Nag(Environment):\n"
        "    def respond(self, messages): return 'again'\n"
        "    def reward(self, messages): return None\n"
    )
    (tmp_path / "train.jsonl").write_text('{"prompt": "go"}\n')
    task = {"task__env": f"{tmp_path}/env.py:Nag", "task__train": str(tmp_path / "train.jsonl")}
    setup = scripted.setup_for(byte_model, algorithm__name="distill", teacher__name=str(other), **task)
    episodes, _ = scripted.act_out(setup, ["no"])
    learner = Learner(setup.source, setup.recipe, setup.teacher)
    batch = build_batch(learner, episodes, setup.recipe)
    compute_advantages(batch, setup.recipe)
    (segment,) = episodes[0].segments
    expected, _ = tiny.plain_logprobs(AutoModelForCausalLM.from_pretrained(other), segment)
    assert len(expected) == 4 * 3
    assert_close(torch.tensor(segment.teacher), expected.detach(), atol=1e-4, rtol=1e-4)
    assert update_policy(learner, batch, setup.recipe, 1, 1e-3)["grad_norm"] > 0
