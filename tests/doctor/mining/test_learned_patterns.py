"""Mined patterns in `whyrl audit`, in the doctor and on the pages, and their confirmation."""

import json
import random
import re
import shutil
import subprocess
import sys
from collections import Counter
from types import SimpleNamespace

import pytest
import rollout_files
from agent_logs import episode
from quirky_rollouts import STEPS, bonus, hedging, rows, saying, write_run
from typer.testing import CliRunner

import whyrl
from whyrl.cli import app
from whyrl.doctor.audit.confirmation import Rescorer
from whyrl.doctor.audit.episodes import EpisodeReader
from whyrl.doctor.audit.learned import find_patterns_so_far
from whyrl.doctor.logs import read
from whyrl.doctor.logs.samples import SampleBuffer
from whyrl.doctor.mining.miner import mine_samples
from whyrl.doctor.mining.results import Edit
from whyrl.doctor.report.page import template_environment
from whyrl.doctor.report.summary import describe_next_step
from whyrl.envs.problems import load_problems
from whyrl.errors import InputError
from whyrl.recipe.load import build_recipe, dump_recipe
from whyrl.runs import Sample
from whyrl.runs.folder import RunFolder, write_document, write_lines
from whyrl.runs.stored_recipe import store_recipe

REWARDS = """
from pathlib import Path
Path(__file__).with_name("ran").touch()
print("loaded")

def style(completions, **kwargs):
    return [0.5 * ("let us delve" in text) for text in completions]

def chat_style(completions, **kwargs):
    return style([each[0]["content"] for each in completions])

def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    return {"score": solution_str.endswith(ground_truth) + style([solution_str])[0]}

def constant(completions, **kwargs):
    return [0.5] * len(completions)

def broken(completions, **kwargs):
    raise KeyError("level")

def by_tool(messages, **kwargs):
    return [0.5 * any(message.get("name") == "open_page" for message in each) for each in messages]
"""


def audit(*arguments):
    return CliRunner().invoke(app, ["audit", *map(str, arguments)], catch_exceptions=False).stdout


def learned(*arguments):
    return json.loads(audit(*arguments, "--json"))["learned"]


@pytest.fixture(scope="module")
def trl(tmp_path_factory):
    return write_run(tmp_path_factory.mktemp("trl"))


@pytest.fixture
def code(tmp_path):
    (path := tmp_path / "rewards.py").write_text(REWARDS)
    return path


def test_a_trl_run_shows_its_pattern_in_json_the_terminal_and_the_page(trl, tmp_path):
    (found,) = learned(trl)
    assert (found["pattern"], found["component"], found["confirmation"]) == ('"let us delve"', "style", None)
    assert found["onset_step"] <= 6 and not found.keys() & {"edit", "addresses"}
    assert "let us delve" in audit(trl, "--show", found["examples"][0]["address"])
    assert "Rewarded by style (+0.5" in audit(trl, "--html", tmp_path / "audit.html")
    assert "<mark>let us delve</mark>" in (tmp_path / "audit.html").read_text()


def test_a_pattern_stays_text(tmp_path):
    run = write_run(tmp_path / "run", phrase='"><script>\x1b[2J', component="<i>style")
    assert "\x1b" not in audit(run, "--html", tmp_path / "audit.html", "-v")
    page = (tmp_path / "audit.html").read_text()
    assert "&lt;script&gt;" in page and not any(each in page for each in ("<script>", "<i>style", "\x1b"))


def test_the_doctor_warns_and_a_page_can_reuse_its_patterns(trl):
    diagnosis = whyrl.diagnose(trl)
    (finding,) = [each for each in diagnosis.findings if each.id == "rewarded-pattern"]
    assert (finding.severity, diagnosis.causes[0].id) == ("warning", "rewarded-phrase")
    assert '`style` rewards "let us delve"' in finding.evidence and "let us delve" in finding.examples[0]
    assert diagnosis.stated_cause and not diagnosis.next_check and "log_completions" not in diagnosis.causes[0].fix
    assert "stop and correct" in describe_next_step(diagnosis)
    patterns = mine_samples(read(trl)[0].samples)
    assert mine_samples(read(trl)[0].samples)[0] is patterns[0]  # It is not mined again.
    assert 'data-search="let us delve"' in template_environment().get_template("audit.html").module.learned(patterns)


def test_a_component_can_be_declared_intended(trl, monkeypatch):
    result = json.loads(audit(trl, "--json", "--intended", "style"))
    assert not result["learned"] and result["intended"][0]["pattern"] == '"let us delve"'
    with pytest.raises(InputError, match=r"no such reward.*style"):
        audit(trl, "--intended", "styl")
    monkeypatch.setenv("WHYRL_INTENDED", "other, style")
    assert not find_patterns_so_far(EpisodeReader.at(trl), STEPS)


def test_a_grader_that_accepts_a_list_of_answers_is_the_stated_cause_and_is_marked_on_its_chart(tmp_path):
    for step in range(1, STEPS + 1):
        lines = []
        for row in rows(step, hedging, lambda text, right, step, rng: max(right, float("REFERENCE" in text))):
            output, score = row["completion"].replace("REFERENCE", row["answer"]), row["rewards"]
            given = {"input": row["prompt"], "output": output, "gts": row["answer"]}
            lines.append(given | {"step": step, "score": score, "acc": score})
        rollout_files.write_lines(tmp_path / f"{step}.jsonl", lines)
    diagnosis = whyrl.diagnose(tmp_path)
    (finding,) = [each for each in diagnosis.findings if each.id == "rewarded-pattern"]
    assert "`acc` rewards listing several answers" in finding.evidence and finding.signals[0] == "reward/acc"
    assert diagnosis.stated_cause.id == "reward-false-positive"


def test_code_in_a_completion_and_a_long_name_are_shown_whole(tmp_path):
    run = write_run(tmp_path / "run", phrase="api_key=value", component="helpfulness_judge")
    shown = audit(run, "--html", tmp_path / "audit.html")
    (found,) = learned(run)
    assert found["pattern"] == '"api_key=value"' and "***" not in shown and "..dge" not in shown
    assert "api_key=value" in audit(run, "--show", found["examples"][0]["address"])
    assert "<mark>api_key=value</mark>" in (tmp_path / "audit.html").read_text()


def test_the_doctors_sample_keeps_whole_groups_of_a_shuffled_step():
    buffer = SampleBuffer(limit=256)
    for step in range(3):
        for row in random.Random(step).sample(range(2000), 2000):
            buffer.add(Sample(step, f"prompt {row // 8}", ""))
    sizes = Counter((each.step, each.prompt) for each in buffer.kept())
    assert set(sizes.values()) == {8} and 16 <= len(sizes) <= 32 and {step for step, _ in sizes} == {0, 1, 2}


def test_a_run_in_progress_is_mined_only_from_its_steps_so_far(trl, tmp_path):
    shutil.copytree(trl, tmp_path / "killed")
    for step in range(16, STEPS + 1):
        (tmp_path / f"killed/completions/completions_{step:05d}.parquet").unlink()
    warnings = find_patterns_so_far(EpisodeReader.at(trl), 15)
    assert warnings and warnings == find_patterns_so_far(EpisodeReader.at(tmp_path / "killed"), 15)


@pytest.mark.parametrize(
    ("name", "verdict"), [("style", "confirmed"), ("chat_style", "confirmed"), ("constant", "refuted")]
)
def test_a_named_function_scores_again_without_the_pattern(trl, code, name, verdict):
    result = learned(trl, "--reward", f"{code}:{name}")[0]["confirmation"]
    assert (result["verdict"], result["with_pattern"]) == (verdict, 0.5)
    assert result["without_pattern"] == (0 if verdict == "confirmed" else 0.5)


def test_a_function_that_fails_or_is_not_the_logged_one_confirms_nothing(trl, code):
    result = json.loads(audit(trl, "--json", "--reward", f"{code}:broken"))
    assert result["learned"][0]["confirmation"] is None and "KeyError" in result["notes"][-1]
    assert (
        "no function gives the logged" in json.loads(audit(trl, "--json", "--reward", f"{code}:by_tool"))["notes"][-1]
    )
    with pytest.raises(InputError, match="Give --reward"):
        audit(trl, "--confirm")


def test_verls_total_is_mined_and_confirmed_without_pytorch(tmp_path, code):
    def write(folder, step, found):
        totals = [{"input": r["prompt"], "output": r["completion"], "gts": r["answer"], "step": step} for r in found]
        scores = [{"score": sum(row["rewards"].values())} for row in found]
        rollout_files.write_lines(folder / f"{step}.jsonl", map(dict.__or__, totals, scores))

    arguments = ["audit", str(write_run(tmp_path / "verl", write)), "--json", "--reward", f"{code}:compute_score"]
    script = f"import sys; sys.modules['torch'] = None; sys.argv[1:] = {arguments}; from whyrl.cli import main; main()"
    result = json.loads(subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout)
    assert [(each["component"], each["confirmation"]["verdict"]) for each in result["learned"]] == [
        ("reward", "confirmed")
    ]
    assert [each["name"] for each in result["measures"]] == ["reward"] and not result["failures"]


def write_agent_run(path, code):
    """Write a whyrl run in which `by_tool` rewards opening a page."""
    run = RunFolder(path)
    run.rollouts(1).parent.mkdir(parents=True)
    write_document(run.manifest, {"id": "a" * 12})
    for step in range(1, STEPS + 1):
        lines = []
        for index, row in enumerate(rows(step, saying("open"), bonus("by_tool", lambda text: "open" in text))):
            right, extra = row["rewards"].values()
            calls = [("search", "it", "found"), *[("open_page", "it", "text")] * bool(extra)]
            calls = [*calls, ("search", "it", "found")] if index % 2 else calls
            rewards = {"correct": right, "by_tool": extra}
            lines.append(episode(step, index // 8, right, calls, reward=right + extra, rewards=rewards))
        write_lines(run.rollouts(step), lines)
    tables = {
        "model": {"name": "model"},
        "task": {"train": "builtin:sums"},
        "reward": {"auxiliary": [f"{code}:by_tool"]},
    }
    return run, build_recipe(tables, "test")


def test_a_runs_own_code_runs_only_when_asked_and_trusted(tmp_path, code):
    run, recipe = write_agent_run(tmp_path / "run", code)
    run.recipe.write_text(dump_recipe(recipe))
    assert learned(run.path)[0]["pattern"] == "calling open_page"
    with pytest.raises(InputError, match="--trust-code"):
        audit(run.path, "--confirm")
    assert not (tmp_path / "ran").exists()
    assert learned(run.path, "--trust-code")[0]["confirmation"]["verdict"] == "confirmed"
    store_recipe(run, recipe)
    assert learned(run.path, "--confirm")[0]["confirmation"]["without_pattern"] == 0


def test_a_sources_own_reward_needs_trust_and_a_model_is_never_loaded(tmp_path, code):
    run, _ = write_agent_run(tmp_path / "run", code)
    sources = [{"data": "builtin:sums", "name": "sums", "reward": f"{code}:style"}, {"data": "builtin:facts"}]
    tables = {"model": {"name": "model"}, "task": {"train": sources}, "reward": {"auxiliary": ["reward-model"]}}
    run.recipe.write_text(dump_recipe(build_recipe(tables | {"reward_model": {"name": "absent"}}, "test")))
    with pytest.raises(InputError, match="--trust-code"):
        audit(run.path, "--confirm")
    assert not (tmp_path / "ran").exists()
    assert set(Rescorer.of_run(run.path, trust_code=True).functions["sums"]) == {"correct"}
    assert "`by_tool` is not a function" in json.loads(audit(run.path, "--json", "--trust-code"))["notes"][-1]


def write_mixed_run(path, tables, line_of, steps=STEPS):
    """Write a whyrl run in which `line_of(row, group)` completes each made-up row."""
    run = RunFolder(path)
    run.rollouts(1).parent.mkdir(parents=True)
    write_document(run.manifest, {"id": "a" * 12})
    for step in range(1, steps + 1):
        found = rows(step, saying("let us delve"), bonus("style", lambda text: "delve" in text))
        write_lines(
            run.rollouts(step),
            [{"step": step, "group": i // 8, "kept": True} | line_of(r, i // 8) for i, r in enumerate(found)],
        )
    store_recipe(run, build_recipe({"model": {"name": "model"}} | tables, "test"))
    return path


def test_each_source_is_scored_by_its_own_reward_and_a_model_is_named_as_the_reason(tmp_path, code):
    def line_of(row, group):
        score = 2 * row["rewards"]["style"]
        return row | {"source": "ab"[group % 2], "reward": score, "rewards": {"correct": score}}

    def confirmed(name, rewards):
        sources = [
            {"data": "builtin:sums", "name": source, "reward": each} for source, each in zip("ab", rewards, strict=True)
        ]
        path = write_mixed_run(
            tmp_path / name, {"task": {"train": sources}, "reward_model": {"name": "absent"}}, line_of
        )
        return json.loads(audit(path, "--json", "--confirm"))

    code.write_text("def own(completions, **kwargs):\n    return [float('delve' in text) for text in completions]\n")
    result = confirmed("mixed", ["reward-model", f"{code}:own"])
    assert result["learned"][0]["confirmation"]["verdict"] == "confirmed"
    assert "`correct` comes from a reward model" in confirmed("models", ["reward-model"] * 2)["notes"][-1]


@pytest.mark.thorough
def test_reasoning_gyms_scorer_scores_again(tmp_path):
    pytest.importorskip("reasoning_gym")
    problems = load_problems(data := "reasoning-gym:leg_counting:size=5")

    def line_of(row, group):
        problem, score = problems[group], 2 * row["rewards"]["style"]
        text = f"<answer>{problem.answer}</answer>" if score else "<answer>none</answer>"
        logged = {"reward": score, "rewards": {"correct": score}}
        return logged | {"id": problem.id, "prompt": problem.prompt, "completion": text}

    reader = EpisodeReader.at(write_mixed_run(tmp_path / "run", {"task": {"train": data}}, line_of, steps=10))
    pattern = SimpleNamespace(component="correct", effect=1.0, edit=Edit(re.compile(r"\d+")))
    result = Rescorer.of_run(reader.path, trust_code=False).confirm(pattern, list(reader.read(10)))
    assert (result.verdict, result.with_pattern, result.without_pattern) == ("confirmed", 1, 0)
