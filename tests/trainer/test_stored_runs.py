"""Runs in format version 1 must stay usable. scripts/stored_run.py made these, in another folder and on any CPU.

If one of these tests fails, fix the code. The stored runs are never edited or regenerated.
"""

import json
import shutil
import tomllib
from pathlib import Path

import pytest
import tomli_w
import torch
from peft import PeftModel
from runs_on_disk import lines, log, run
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer
from typer.testing import CliRunner

import whyrl
from whyrl.cli import app
from whyrl.doctor.logs import read
from whyrl.recipe.load import flatten, load_recipe
from whyrl.runs.folder import RunFolder
from whyrl.runs.records import read_interventions

STORED = Path(__file__).parents[1] / "fixtures/runs/v1"
BETA_2 = 0.999  # This is AdamW's decay rate for the second moment.


@pytest.fixture
def copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "copy"))
    return Path.cwd()


def command(*arguments):
    return json.loads(CliRunner().invoke(app, [*map(str, arguments), "--json"], catch_exceptions=False).stdout)


def assert_sampled_by(model, rollout):
    """Assert that the model gives the recorded log-probs. No other weights would, and these do on any CPU."""
    for episode in lines(rollout):
        (segment,) = episode["segments"]
        ids, generated = torch.tensor(segment["ids"]), torch.tensor(segment["mask"][1:]).bool()
        logprobs = model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[generated, 0]
        assert logprobs.tolist() == pytest.approx(segment["logprobs"], abs=1e-3)


def training_state(checkpoint):
    """Load a checkpoint's training state as docs/formats.md describes it."""
    ranks = [load_file(file) for file in sorted(checkpoint.rglob("*.state"))]
    return {key: torch.cat([rank[key] for rank in ranks]) if first.ndim else first for key, first in ranks[0].items()}


def assert_optimizer_resumed(earlier, later, steps):
    """Assert that Adam's state was restored.

    A fresh Adam would have counted from 0, and some of its second moments would lie below the decayed old ones.
    """
    before, after = training_state(earlier), training_state(later)
    assert before.keys() == after.keys()
    for key, value in before.items():
        if key.endswith("/step"):
            assert after[key] == value + steps > steps
        elif key.endswith("/exp_avg_sq"):
            assert value.any() and (after[key] >= 0.9999 * BETA_2**steps * value).all()
        elif key.endswith("/reference"):
            assert after[key].equal(value)
    assert {key.rpartition("/")[2] for key in before} == {"step", "exp_avg", "exp_avg_sq", "reference"}


def test_the_doctor_reads_both_runs_and_the_guards_interventions():
    killed, finished = (command("doctor", STORED / name)["runs"][0] for name in ("killed", "finished"))
    assert (killed["framework"], finished["framework"]) == ("whyrl", "whyrl")
    rewards = [row["reward"] for row in log(STORED / "killed")[1:]]
    assert killed["signals"]["reward"]["mean"] == pytest.approx(sum(rewards) / 3, abs=1e-3)
    assert {"kl", "drift/kl", "eval/heldout"} <= killed["signals"].keys()
    (guarded,) = read(STORED / "finished")
    assert [each.cause for each in guarded.interventions] == ["weak-kl-anchor", "length-cap"]
    assert (guarded.settings["rollout.max_tokens"], list(guarded.abandoned), guarded.notes) == (16, [1, 2], [])
    assert guarded.samples


def test_the_other_commands_read_the_finished_run(copy):
    before, after = (log(copy / "finished")[row]["eval/heldout"] for row in (0, -1))
    assert command("compare", "finished")["delta"] == pytest.approx(after - before)
    assert command("promote", "finished")["verdict"] == "reject"
    assert command("audit", "finished")["episodes"] == 4 * 8
    assert command("probe", "base", "finished", "--recipe", "finished.toml", "--parts", "weights")["weights"]
    again = command("eval", "finished", "--recipe", "finished.toml", "--out", "again.jsonl")
    assert again["items"] == 6
    assert (
        lines(copy / "again.jsonl")[0]["method"].items()
        >= (lines(copy / "finished/evals/after/heldout.jsonl")[0]["method"] | {"max_tokens": 8}).items()
    )


def test_transformers_and_peft_open_the_models():
    checkpoint = AutoModelForCausalLM.from_pretrained(STORED / "killed/checkpoints/step-000002")
    assert_sampled_by(checkpoint, STORED / "killed/rollouts/step-000003.jsonl")
    base, export = (AutoModelForCausalLM.from_pretrained(STORED / name) for name in ("base", "finished/model"))
    ids = AutoTokenizer.from_pretrained(STORED / "finished/model")("1+2=?", return_tensors="pt").input_ids
    untrained = base(ids).logits
    adapted = PeftModel.from_pretrained(base, STORED / "finished/checkpoints/step-000004")
    torch.testing.assert_close(export(ids).logits, adapted(ids).logits, atol=1e-4, rtol=1e-4)
    assert (export(ids).logits - untrained).abs().max() > 0.01


def test_the_killed_run_resumes_to_its_end(copy):
    result = command("train", "killed.toml", "--out", "killed", "--resume")
    assert (result["step"], result["evals"]["heldout"]["n"]) == (5, 6)
    rows, stored = log(copy / "killed"), STORED / "killed/checkpoints/step-000002"
    assert rows[:3] == log(STORED / "killed")[:3]
    assert [row["step"] for row in rows if "drift/kl" in row] == [1, 2, 3, 4, 5]
    assert_sampled_by(AutoModelForCausalLM.from_pretrained(stored), copy / "killed/rollouts/step-000003.jsonl")
    assert_optimizer_resumed(stored, copy / "killed/checkpoints/step-000005", steps=3)
    episodes = [episode for file in sorted((copy / "killed/rollouts").iterdir()) for episode in lines(file)]
    assert len({episode["prompt"] for episode in episodes}) == 10  # No prompt of the epoch is lost or repeated.


def test_the_two_rank_run_resumes_on_one_rank_with_the_guards_changes(copy):
    result = run("finished.toml", copy / "finished", "parallel.devices=1", "train.steps=5", resume=True)
    assert (result.step, result.rollbacks, set(result.evals)) == (5, 2, {"heldout"})
    export = AutoModelForCausalLM.from_pretrained(STORED / "finished/model")
    assert_sampled_by(export, copy / "finished/rollouts/step-000005.jsonl")
    assert_optimizer_resumed(
        STORED / "finished/checkpoints/step-000004", copy / "finished/checkpoints/step-000005", steps=1
    )
    assert log(copy / "finished")[-1]["kl"] > 0


@pytest.mark.parametrize("name", ["killed", "finished"])
def test_a_stored_recipe_loads_with_the_same_settings(name):
    """A stored recipe spells out its defaults. A changed default would turn one into a setting without effect."""
    stored = flatten(tomllib.loads((STORED / name / "recipe.toml").read_text()))
    assert load_recipe(STORED / name).flat().items() >= stored.items()
    assert load_recipe(STORED / name, ["algorithm.name=rloo"]).algorithm.baseline == "leave-one-out"


def test_a_guard_file_in_a_newer_format_is_refused(copy):
    record = copy / "finished/guard.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"format_version": 99}))
    with pytest.raises(whyrl.InputError, match=r"guard\.json .* from a newer whyrl"):
        read_interventions(RunFolder(record.parent))


def test_a_run_resumes_without_recipe_keys_hashes_and_method_fields_added_later(copy):
    recipe, manifest = tomllib.loads((copy / "killed/recipe.toml").read_text()), copy / "killed/manifest.json"
    del recipe["moe"], recipe["sampler"], recipe["train"]["weight_decay"], recipe["algorithm"]["reduction"]
    (copy / "killed/recipe.toml").write_text(tomli_w.dumps(recipe))
    manifest.write_text(manifest.read_text().replace('"sft":', '"forgotten":'))
    scores = copy / "killed/evals/before/heldout.jsonl"
    scores.write_text(scores.read_text().replace('"extract": "auto", ', ""))
    assert "extract" not in lines(scores)[0]["method"]
    assert run("killed.toml", copy / "killed", "train.steps=2", resume=True).evals["heldout"].n == 6


@pytest.mark.parametrize("file", ["base/model.safetensors", "train.jsonl"])
def test_a_moved_input_is_refused_if_its_content_changed(copy, file):
    content = (copy / file).read_bytes()
    (copy / file).write_bytes(content.replace(b"0+3", b"0+4") if file == "train.jsonl" else content[:-1] + b"\1")
    with pytest.raises(whyrl.InputError, match=r"content of (model|train)\b.* has changed"):
        run("killed.toml", copy / "killed", resume=True)


@pytest.mark.parametrize(
    "arguments",
    [
        "doctor finished",
        "compare finished",
        "promote finished",
        "audit finished",
        "probe finished",
        "eval finished --out again.jsonl",
        "train finished.toml --out finished --resume",
    ],
)
def test_every_command_refuses_a_run_in_a_newer_format(copy, arguments):
    manifest = copy / "finished/manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 99}))
    result = CliRunner().invoke(app, arguments.split())
    assert "from a newer whyrl" in f"{result.exception} {result.output}"
