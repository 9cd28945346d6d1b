import json

import pytest
import tiny
from typer.testing import CliRunner

import whyrl
from whyrl.cli import app
from whyrl.errors import InputError
from whyrl.evaluation.request import read_effective_recipe
from whyrl.evaluation.standalone import estimate_pass_at_k
from whyrl.recipe.evaluation import eval_recipe
from whyrl.recipe.load import build_recipe
from whyrl.runs.folder import RunFolder, read_lines
from whyrl.runs.records import Intervention, write_interventions


def call(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture(scope="module", params=[0, 2], ids=["full", "lora"])
def run(tmp_path_factory, tiny_model, request):
    folder = tmp_path_factory.mktemp("eval")
    method = {"task__system_prompt": "add", "eval__samples": 2, "eval__temperature": 0.7, "eval__limit": 5, "seed": 3}
    whyrl.train(tiny.write_recipe(folder, tiny_model(), model__lora_rank=request.param, **method), folder / "run")
    return folder / "run"


def outcomes(path):
    return [(row["id"], row["completion"], row["score"], row["method"]) for row in read_lines(path)]


@pytest.mark.parametrize("part", ["", "model", "checkpoints/step-000003"])
def test_a_run_is_measured_as_it_measured_itself(run, tmp_path, part):
    result = call("eval", run / part, "--data", run.parent / "heldout.jsonl", "--out", tmp_path / "a.jsonl")
    assert outcomes(tmp_path / "a.jsonl") == outcomes(run / "evals/after/heldout.jsonl")
    assert f"Settings from {run}" in result.stderr
    assert f"--recipe {run}" in result.stderr


def test_the_base_model_under_a_runs_recipe_matches_its_first_evaluation(run, tiny_model, tmp_path):
    call("eval", tiny_model(), "--recipe", run, "--out", tmp_path / "base.jsonl")
    assert outcomes(tmp_path / "base.jsonl") == outcomes(run / "evals/before/heldout.jsonl")


def test_the_defaults_measure_a_base_and_an_export_alike(run, tiny_model, tmp_path):
    flags = ["--data", run.parent / "heldout.jsonl", "--max-tokens", 4, "--recipe", "none"]
    call("eval", tiny_model(), *flags, "--out", tmp_path / "a.jsonl")
    call("eval", run / "model", *flags, "--out", tmp_path / "b.jsonl")
    assert json.loads(call("compare", tmp_path / "a.jsonl", tmp_path / "b.jsonl", "--json").stdout)["n"] == 6


def test_flags_set_the_method_and_the_summary_matches_the_samples(tiny_model, tmp_path):
    out = tmp_path / "deep" / "a.jsonl"
    flags = ["--data", "builtin:sums", "--limit", 7, "--samples", 6, "--max-tokens", 5, "--extract", "boxed"]
    summary = json.loads(call("eval", tiny_model(), *flags, "--out", out, "--json").stdout)
    rows = read_lines(out)
    assert (len(rows), summary["items"], summary["settings_from"]) == (42, 7, None)
    assert summary["method"]["temperature"] == 1.0  # greedy samples would all be alike
    assert list(summary["pass_at_k"]) == ["1", "2", "4", "6"]
    assert summary["score"]["mean"] == 0 < summary["score"]["high"]
    assert summary["truncated"] == pytest.approx(sum(row["truncated"] for row in rows) / 42)
    assert summary["no_answer"] == pytest.approx(1 - summary["truncated"])
    assert "pass@6" in call("eval", tiny_model(), *flags, "--out", out).stdout


def test_pass_at_k_is_unbiased_and_only_for_pass_or_fail():
    rates = estimate_pass_at_k([[1, 0, 0, 0], [0, 0, 0, 0]])
    assert [rate.mean for rate in rates.values()] == pytest.approx([0.125, 0.25, 0.5])
    assert estimate_pass_at_k([[0.5, 1]]) == {}


@pytest.mark.parametrize(
    ("out", "message"),
    [
        ("d.jsonl", "being read"),
        ("link.jsonl", "being read"),
        (".", "a folder"),
        ("d.jsonl/a.jsonl", "Cannot write"),
        ("a.csv", ".jsonl"),
    ],
)
def test_the_output_is_checked_before_the_model_is_opened(tmp_path, out, message):
    (data := tmp_path / "d.jsonl").write_text(text := '{"prompt": "1+1", "answer": "2"}\n')
    (tmp_path / "link.jsonl").symlink_to(data)
    with pytest.raises(InputError, match=message):
        call("eval", tmp_path / "no-model", "--data", data, "--out", tmp_path / out)
    assert data.read_text() == text


def test_overwriting_a_record_missing_data_and_unused_keys_are_refused(run, tiny_model, tmp_path):
    with pytest.raises(InputError, match="run's record"):
        call("eval", run, "--out", run / "evals/before/heldout.jsonl")
    with pytest.raises(InputError, match="--data"):
        call("eval", tiny_model(), "--out", tmp_path / "a.jsonl")
    with pytest.raises(InputError, match="no effect"):
        call("eval", run, "--out", tmp_path / "a.jsonl", "--set", "train.lr=1")


def test_a_runs_chat_template_kwargs_are_kept_and_can_be_set():
    source = build_recipe(tiny.tables("m", model__chat_template_kwargs={"enable_thinking": False}), "test")
    assert eval_recipe("m", "builtin:sums", source, {}).model.chat_template_kwargs == {"enable_thinking": False}
    changed = eval_recipe("m", "builtin:sums", source, {"model.chat_template_kwargs.enable_thinking": True})
    assert changed.model.chat_template_kwargs == {"enable_thinking": True}


def test_a_cap_that_the_guard_raised_is_the_runs_cap(tmp_path):
    tiny.write_recipe(tmp_path, "m")
    change = ({"rollout.max_tokens": 8}, {"rollout.max_tokens": 16})
    write_interventions(RunFolder(tmp_path), [Intervention("rollback", 9, "truncation", "", "length-cap", 0, *change)])
    assert read_effective_recipe(str(tmp_path)).rollout.max_tokens == 16
