"""The examples of a TRL environment, an `openai` agent and a verifiers task set, each through whyrl's commands."""

import json
import shutil
import sys
from pathlib import Path

import pytest
from safetensors.torch import load_file
from torch.testing import assert_close
from typer.testing import CliRunner
from vllm_stand_in import StandIn

from whyrl.cli import app
from whyrl.runs.folder import read_lines

EXAMPLES = Path(__file__).parents[2] / "examples"
NAMES = ["trl-environment", "openai-agent", "verifiers"]
# A random model solves nothing, so this reward gives it a gradient.
LETTERS = "def letters(completion_ids, **kwargs): return [sum(ids) % 7 / 7 for ids in completion_ids]"


def whyrl(*arguments, exit_codes=(0,)):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code in exit_codes, result.output
    return result.stdout


@pytest.fixture
def example(request, byte_model, tmp_path, monkeypatch):
    """Work in a copy of the example, and return its recipe with the flags that make it tiny."""
    monkeypatch.chdir(shutil.copytree(EXAMPLES / request.param, tmp_path / "example"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("letters.py").write_text(LETTERS)
    small = [f"model.name={byte_model}", "model.precision=fp32", "train.steps=2", "train.lr=1e-2", "eval.limit=2"]
    small += ["rollout.group_size=2", 'reward.auxiliary=["letters.py:letters"]', "reward.combine=sum"]
    small += ["warm_start.steps=1"] * (request.param == "trl-environment")
    yield ["recipe.toml", *(f"--set={each}" for each in small)]
    sys.modules.pop("small_sums", None)


def assert_trained_exactly(run):
    rows = read_lines(Path(run, "metrics.jsonl"))[1:]
    assert len(rows) == 2 and all(row["grad_norm"] > 0 and row["unscored"] == 0 for row in rows)
    assert max(row["mismatch"] for row in rows) < 1e-4


@pytest.mark.parametrize("example", NAMES, indirect=True)
def test_an_example_trains_with_mismatch_at_its_floor_and_can_be_audited(example):
    whyrl("train", *example, "--out=run")
    assert_trained_exactly("run")
    shown = whyrl("audit", "run", "--show=2:1")
    assert any(text in shown for text in ("Make it", "Conversation 2 begins here", "What is "))


@pytest.mark.parametrize(
    "example", ["openai-agent", *(pytest.param(name, marks=pytest.mark.thorough) for name in NAMES[::2])], indirect=True
)
def test_a_resumed_run_is_exact(example):
    whyrl("train", *example, "--out=whole")
    whyrl("train", *example, "--out=parts", "--set=train.steps=1")
    whyrl("train", *example, "--out=parts", "--resume")
    assert_close(*(load_file(f"{run}/model/model.safetensors") for run in ("whole", "parts")), atol=0, rtol=0)


@pytest.mark.thorough
@pytest.mark.parametrize("example", NAMES, indirect=True)
def test_an_example_trains_through_a_server(example, byte_model):
    with StandIn(byte_model, context=8192) as server:
        whyrl("train", *example, "--out=run", "--set=sampler.engine=vllm", f'--set=vllm.urls=["{server.url}"]')
        server.shutdown()
    assert_trained_exactly("run")


@pytest.mark.thorough
@pytest.mark.parametrize("example", NAMES, indirect=True)
def test_check_eval_and_ablate_take_an_example(example):
    report = json.loads(whyrl("check", *example, "--limit=2", "--json", exit_codes=(0, 1)))
    assert all(report["seams"].values())
    whyrl("train", *example, "--out=run")
    whyrl("eval", "run", "--out=again.jsonl")
    again, stored = (read_lines(Path(name)) for name in ("again.jsonl", "run/evals/after/heldout.jsonl"))
    assert [row["messages"] for row in again[:2]] == [row["messages"] for row in stored]
    result = json.loads(whyrl("ablate", "run", "--out=why", "--try=train.lr=1e-3", "--json", exit_codes=(0, 1)))
    assert result["steps_spent"] > 0


@pytest.mark.parametrize("example", ["verifiers"], indirect=True)
def test_a_task_set_and_its_settings_are_code_that_needs_trust(example, tmp_path, monkeypatch):
    whyrl("train", *example, "--out=run", "--set=train.steps=1")
    recipe = Path("run/recipe.toml")
    plugged = '[task.env_config.taskset.task.rewards.own]\nfn = "letters.py:letters"\n'
    text = recipe.read_text().replace("host_tools = false", "host_tools = true")
    recipe.write_text(text.replace('eval = "verifiers:small_sums', 'eval = "verifiers:small_sums:largest=2') + plugged)
    own = str(CliRunner().invoke(app, ["eval", "run", "--out=a.jsonl"]).exception)
    assert "task.env_config" in own and "task.host_tools" in own and "task.env =" not in own
    assert "task.eval = verifiers:small_sums:largest=2" in own

    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "another-user"))
    shutil.copytree(".", tmp_path / "received")
    foreign = str(CliRunner().invoke(app, ["eval", str(tmp_path / "received/run"), "--out=b.jsonl"]).exception)
    assert "task.env = verifiers:" in foreign and "--trust-code" in foreign


@pytest.mark.thorough
@pytest.mark.parametrize("example", ["openai-agent"], indirect=True)
def test_all_three_train_together_as_sources(example, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    sources = [
        '{ data = "train.jsonl", name = "agent", weight = 1 }',
        f'{{ data = "resets:8", env = "{EXAMPLES}/trl-environment/env.py:Thermostat", name = "trl" }}',
        f'{{ env = "verifiers:{EXAMPLES}/verifiers/small_sums.py" }}',
    ]
    whyrl("train", *example, "--out=run", f"--set=task.train=[{', '.join(sources)}]", "--set=rollout.prompts=3")
    assert_trained_exactly("run")
    last = read_lines(Path("run/metrics.jsonl"))[-1]
    assert {f"source/{name}/reward" for name in ("agent", "trl", "small_sums")} <= last.keys()


@pytest.mark.thorough
@pytest.mark.parametrize("example", ["trl-environment"], indirect=True)
def test_ablate_finds_no_fault_in_a_reward_that_reads_the_instances(example):
    source = Path("env.py").read_text().replace("get_reward", "_score")
    Path("env.py").write_text(f"{source}\ndef score(environments, **kwargs): return [e._score() for e in environments]")
    whyrl("train", *example, "--out=run", "--set=reward.correctness=env.py:score")
    assert "missing-reward" not in whyrl("ablate", "run", "--out=why", "--try=train.lr=1e-3", "--budget=4")
