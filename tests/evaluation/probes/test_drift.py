"""Drift on neutral text: the measure itself, and its watch over a run."""

import shutil

import pytest
import tiny
import torch
from runs_on_disk import assert_same_run, killed_at, log, run, scripted_doctor
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

from whyrl.errors import InputError
from whyrl.trainer import drift
from whyrl.trainer.drift_corpus import neutral_tokens, read_texts
from whyrl.trainer.guard.guard import Guard
from whyrl.trainer.models.loading import find_model
from whyrl.trainer.models.policy import load_policy

TEXTS = [[0, 20, 21, 22, 23, 24, 25, 26, 27], [0, 20, 30, 31], [0, 9, 8, 7, 6, 5]]


def policy_of(folder):
    return load_policy(find_model(str(folder)), "cpu", "fp32")


@pytest.mark.parametrize("architecture", ["llama", "gemma3_text", "qwen3_moe", "gpt2", "lfm2"])
@torch.no_grad()
def test_drift_is_what_transformers_own_forward_pass_gives(tiny_model, architecture, monkeypatch):
    monkeypatch.setattr("whyrl.trainer.models.logprobs.CHUNK_LOGITS", 5 * len(tiny.WORDS))
    policy = policy_of(tiny_model(architecture))
    start = drift.record_outputs(policy, TEXTS)
    assert not any(values.any() for values in vars(drift.measure_drift(policy, start)).values())

    models = [AutoModelForCausalLM.from_pretrained(tiny_model(architecture)) for _ in range(2)]
    for weight in policy.model.parameters():
        weight += 0.02 * torch.randn_like(weight)
    models[1].load_state_dict(policy.model.state_dict())
    found = drift.measure_drift(policy, start)
    assert found.signed.shape == (3, 2)
    for index, ids in enumerate(TEXTS):
        before, after = (model(torch.tensor([ids[:-1]]), output_hidden_states=True) for model in models)
        p, q = (torch.distributions.Categorical(logits=each.logits) for each in (before, after))
        h, g = before.hidden_states[1][0], after.hidden_states[1][0]
        size = h.norm(dim=-1)
        expected = [torch.distributions.kl_divergence(p, q)[0], ((g - h) * h).sum(-1) / size**2]
        expected += [g.norm(dim=-1) / size - 1, (g - h).norm(dim=-1) / size]
        ours = [found.kl[index], found.signed[index, 0], found.norm[index, 0], found.distance[index, 0]]
        assert_close(torch.stack(ours).float(), torch.stack(expected).mean(1), atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize("scale", [0.9, 1.1])
def test_a_longer_residual_is_outward_and_a_shorter_one_inward(tiny_model, scale):
    policy = policy_of(tiny_model())
    start = drift.record_outputs(policy, TEXTS)
    policy.model.model.layers[1].register_forward_hook(lambda layer, inputs, output: output * scale)
    assert drift.measure_drift(policy, start).signed.mean(0).tolist() == pytest.approx([0, scale - 1], abs=1e-6)


def recipe_for(folder, model, **changes):
    settings = {"train__steps": 4, "train__checkpoint_every": 2, "drift__every": 1}
    return tiny.write_recipe(folder, model, **settings | changes)


@pytest.mark.parametrize("rank", [0, 2])
def test_the_log_measures_from_the_end_of_the_warm_start_and_training_is_untouched(tiny_model, tmp_path, rank):
    settings = {"warm_start__data": "train.jsonl", "warm_start__steps": 2, "warm_start__lr": 0.01, "drift__every": 2}
    recipe = recipe_for(tmp_path, tiny_model(), model__lora_rank=rank, train__keep_checkpoints=1, **settings)
    run(recipe, tmp_path / "on")
    run(recipe, tmp_path / "off", "drift.every=0")
    rows = log(tmp_path / "on")
    assert [row["step"] for row in rows if "drift/kl" in row] == [2, 4]
    assert [{k: v for k, v in row.items() if not k.startswith("drift/")} for row in rows] == log(tmp_path / "off")

    texts = neutral_tokens("", tiny.tokenizer(), 64, 256)
    start = drift.record_outputs(policy_of(tmp_path / "on/checkpoints/step-000000"), texts)
    moved = drift.measure_drift(policy_of(tmp_path / "on/model"), start)
    assert rows[-1]["drift/kl"] == pytest.approx(moved.kl.mean().item(), rel=0.01)
    assert rows[-1]["drift/residual"] == pytest.approx(moved.signed.mean().item(), rel=0.01)


@pytest.mark.parametrize("rank", [0, 2])
def test_kills_and_rollbacks_leave_the_same_drift(tiny_model, tmp_path, rank, monkeypatch):
    monkeypatch.setattr(Guard, "diagnose", Guard.diagnose)  # the scripted doctor replaces it
    recipe = recipe_for(tmp_path, tiny_model(), model__lora_rank=rank, guard__mode="recover")
    assert run(recipe, tmp_path / "whole", fault=scripted_doctor).rollbacks == 2
    for flushes in (5 + rank, 45):  # while the start is being recorded, or just after; then past a checkpoint
        assert killed_at(recipe, tmp_path / "killed", flushes, scripted_doctor)
    assert len(log(tmp_path / "killed")) > 2
    run(recipe, tmp_path / "killed", resume=True, fault=scripted_doctor)
    assert_same_run(tmp_path / "killed", tmp_path / "whole")

    start = drift.record_outputs(policy_of(tiny_model()), neutral_tokens("", tiny.tokenizer(), 64, 256))
    expected = drift.measure_drift(policy_of(tmp_path / "whole/model"), start).kl.mean().item()
    assert log(tmp_path / "killed")[-1]["drift/kl"] == pytest.approx(expected, rel=0.01)


def test_a_run_resumes_without_drift_if_its_baseline_is_deleted(tiny_model, tmp_path):
    recipe = recipe_for(tmp_path, tiny_model())
    run(recipe, tmp_path / "run", "train.steps=2")
    shutil.rmtree(tmp_path / "run/drift")
    run(recipe, tmp_path / "run", resume=True)
    assert ["drift/kl" in row for row in log(tmp_path / "run")] == [False, True, True, False, False]


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"drift__data": "absent.txt"}, "absent.txt"), ({"drift__every": 0, "drift__tokens": 32}, "no effect")],
)
def test_a_bad_table_is_refused_before_anything_is_written(tiny_model, tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        run(recipe_for(tmp_path, tiny_model(), **changes), tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("lines.txt", b"one two\nthree\n"),
        ("paragraphs.md", "\r\none two\r\n \r\n\r\nthree".encode("utf-16")),
        ("rows.jsonl", b'{"id": 1}\n{"text": "one two"}\n{"text": null}\n{"text": "three"}'),
        ("sheet.csv", b"id;Text\n1;one two\n2;three\n"),
    ],
)
def test_neutral_text_is_read_from_common_formats(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert read_texts(tmp_path / name) == ["one two", "three"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b" \n", "no text"),
        ("a.jsonl", b'{"body": "x"}', "no `text` column"),
        ("a.bin", b"\0\0\0\0\1\2", "a binary file"),
    ],
)
def test_a_file_without_text_is_refused(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_texts(tmp_path / name)


@pytest.mark.parametrize(("budget", "context"), [(16, None), (100, None), (4096, 40)])
def test_neutral_text_keeps_to_the_budget_and_the_context(budget, context):
    texts = neutral_tokens("", tiny.tokenizer(), budget, context)
    assert 0 < sum(len(ids) - 1 for ids in texts) <= budget
    assert max(map(len, texts)) <= (context or 256)
