"""These test the lab's machinery, on a barely trained model and runs of two steps."""

import json
import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import compress

import pytest
from typer.testing import CliRunner

from whyrl.cli import app
from whyrl.errors import InputError
from whyrl.files.user_dirs import cache_path
from whyrl.lab import sums
from whyrl.lab.case import HEALTHY, Case
from whyrl.lab.cases import CASES
from whyrl.lab.experiment import train_arm, write_inputs
from whyrl.recipe.load import load_recipe
from whyrl.runs.folder import RunFolder, read_lines
from whyrl.trainer.launch import train
from whyrl.trainer.models import tiny_models


def shorten(case):
    specs = {role: spec for role in ("model", "teacher", "verifier") if (spec := getattr(case, role))}
    models = {role: replace(spec, steps=120 if spec.name in ("base", "agent") else 4) for role, spec in specs.items()}

    def rows(question):
        return [each[:16] for each in case.rows(question)]

    files = {name: each[:16] for name, each in case.files().items()}.copy
    case = replace(case, files=files, first_stage={**case.first_stage, "train.steps": 2}) if case.first_stage else case
    return replace(case, steps=2, rows=rows, **models)


PLAIN = shorten(Case("plain", symptom="", cause="", story="", remedy=""))
EQUAL_SUMS = [(a, 59 - a) for a in range(10, 50)]  # Even a barely trained model gets many of these right.


@pytest.fixture(scope="module", autouse=True)
def small_lab(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        patch.setattr(sums, "split", lambda: sums.Split(8 * EQUAL_SUMS, EQUAL_SUMS))
        patch.setattr(tiny_models, "BATCH", 8)
        patch.setitem(HEALTHY, "rollout.prompts", 3)
        for name, case in CASES.items():
            patch.setitem(CASES, name, shorten(case))
        yield


def run(case, folder, arm="broken"):
    write_inputs(case, folder)
    train_arm(case, arm, folder, seed=0)
    return read_lines(folder / arm / "metrics.jsonl")


def without_timings(rows):
    return [{key: value for key, value in row.items() if not key.startswith("time/")} for row in rows]


def lab(*arguments):
    return CliRunner().invoke(app, ["lab", *map(str, arguments)])


@pytest.fixture(scope="module")
def healthy_metrics(tmp_path_factory):
    folder = tmp_path_factory.mktemp("healthy")
    return run(PLAIN, folder)


def test_building_the_base_model_is_deterministic(tmp_path):
    for name in "ab":
        tiny_models.build_model(replace(sums.BASE, steps=4), tmp_path / name)
    assert (tmp_path / "a/model.safetensors").read_bytes() == (tmp_path / "b/model.safetensors").read_bytes()


def test_concurrent_callers_build_the_base_model_once(tmp_path, monkeypatch):
    builds = []
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(tiny_models, "build_model", lambda spec, folder: builds.append(folder))
    with ThreadPoolExecutor(4) as pool:
        paths = set(pool.map(lambda _: tiny_models.base_model(sums.BASE), range(4)))
    assert len(builds) == 1
    assert [path.parent for path in paths] == [tmp_path / "whyrl"]


def test_an_interrupted_build_is_not_cached(tmp_path, monkeypatch):
    def interrupted(spec, folder):
        (folder / "config.json").write_text("{")
        raise KeyboardInterrupt

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(tiny_models, "build_model", interrupted)
    with pytest.raises(KeyboardInterrupt):
        tiny_models.base_model(sums.BASE)
    assert not cache_path(tiny_models.cache_name(sums.BASE)).exists()


def test_an_unusable_cache_names_the_fix(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    with pytest.raises(InputError, match="XDG_CACHE_HOME"):
        tiny_models.base_model(sums.BASE)


def test_an_injected_fault_is_labelled_and_its_recipe_alone_gives_the_fixed_run(tmp_path):
    shown = lab("stale-weights", "--out", tmp_path / "lab")
    recipe = tmp_path / "lab/broken/recipe.toml"
    assert all("inject" in text for text in (shown.stdout, recipe.read_text()))
    assert "broken (fault injected)" in (tmp_path / "lab/report.html").read_text(encoding="utf-8")
    train(load_recipe(recipe), tmp_path / "again", quiet=True)
    again, fixed = (read_lines(tmp_path / run / "metrics.jsonl") for run in ("again", "lab/fixed"))
    assert without_timings(again) == without_timings(fixed)


@pytest.mark.parametrize(
    ("name", "shows"),
    [
        ("stale-weights", lambda first, second: first["mismatch"] < 1e-4 < second["mismatch"]),
        ("lossy-sampler", lambda first, second: first["mismatch"] > 0.01),
        ("identical-samples", lambda first, second: first["zero_variance"] == second["zero_variance"] == 1),
        ("strict-grader", lambda first, second: first["reward"] == 0),
        ("non-finite", lambda first, second: not math.isfinite(float(first["grad_norm"]))),
    ],
)
def test_a_fault_affects_training_but_not_evaluation(name, shows, healthy_metrics, tmp_path):
    start, first, second = run(CASES[name], tmp_path)
    assert shows(first, second)
    assert not shows(*healthy_metrics[1:])
    assert start["eval/heldout"] == healthy_metrics[0]["eval/heldout"] > 0


def test_the_loss_mask_fault_trains_on_and_penalises_tool_output_and_changes_nothing_else(tmp_path):
    case = CASES["tool-tokens-in-loss"]
    broken, fixed = (run(case, tmp_path, arm) for arm in ("broken", "fixed"))
    assert fixed[1]["mismatch"] < 1e-4 < 0.5 < broken[1]["mismatch"]
    assert broken[1]["reward/overlong"] < fixed[1]["reward/overlong"] - 0.5
    assert (without_timings(broken)[0], broken[1]["reward/correct"]) == (
        without_timings(fixed)[0],
        fixed[1]["reward/correct"],
    )
    tokenizer = tiny_models.new_tokenizer(case.model)
    for arm in ("broken", "fixed"):
        segments = [each for line in read_lines(RunFolder(tmp_path / arm).rollouts(1)) for each in line["segments"]]
        trained = tokenizer.decode([id for each in segments for id in compress(each["ids"], each["mask"])])
        assert ("</result><assistant>" in trained) == (arm == "broken")


def test_gated_tool_calls_are_rewarded_only_with_a_right_answer(tmp_path):
    for arm in ("broken", "fixed"):
        run(CASES["tool-spam"], tmp_path, arm)
        wrong = [line for line in read_lines(RunFolder(tmp_path / arm).rollouts(1)) if not line["rewards"]["correct"]]
        assert any(line["reward"] for line in wrong) == (arm == "broken")


def test_the_inverted_balance_loss_raises_the_expert_load(tmp_path):
    case = CASES["router-collapse"]
    # The entropy bonus ensures that no update is skipped.
    case = replace(case, steps=4, broken={**case.broken, "algorithm.entropy_coef": 1e-6})
    broken, fixed = (run(case, tmp_path, arm) for arm in ("broken", "fixed"))
    assert broken[1]["loss"] == fixed[1]["loss"]
    assert broken[-1]["router/load"] > fixed[-1]["router/load"]


def test_the_pivot_case_has_a_gradient_only_with_its_teacher(tmp_path):
    runs = json.loads(lab("pivot", "--out", tmp_path, "--json").stdout)["arms"]
    broken, fixed = (runs[arm]["diagnosis"]["signals"] for arm in ("broken", "fixed"))
    assert broken["reward"]["mean"] == fixed["reward"]["mean"] == broken["grad_norm"]["mean"] == 0
    assert fixed["grad_norm"]["mean"] > 0
    assert load_recipe(runs["fixed"]["folder"]).teacher.name == str(tmp_path / "teacher")


def test_both_arms_start_from_one_first_stage_and_are_judged_for_promotion(tmp_path):
    shown = lab("forgetting", "--out", tmp_path)
    assert all(word in shown.stdout for word in ("whyrl promote", "reject")), shown.exception
    first, broken, fixed = (load_recipe(tmp_path / run) for run in ("first-stage", "broken", "fixed"))
    assert broken.model.name == fixed.model.name == str(tmp_path / "first-stage/model") != first.model.name
    sources = {line["source"] for line in read_lines(RunFolder(tmp_path / "fixed").rollouts(1))}
    assert sources == {"train", "first_train"}


def test_the_command_trains_every_arm_with_the_given_seed_and_shows_the_results(tmp_path):
    shown = lab("ungated-auxiliary", "--out", tmp_path, "--guard", "--seed", 3)
    assert shown.exit_code == 0, shown.exception
    assert all(word in shown.stdout for word in ("broken", "fixed", "held-out", "reward", "It did not step in"))
    recipes = [load_recipe(tmp_path / arm) for arm in ("broken", "fixed", "guarded")]
    assert [(each.guard.mode, each.seed) for each in recipes] == [("off", 3), ("off", 3), ("recover", 3)]
    assert recipes[1].reward.auxiliary == [f"{tmp_path / 'bonuses.py'}:brevity"]
    assert (tmp_path / "report.html").is_file()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["cold-strat", "--out", "new"], "Did you mean `cold-start`"),
        (["cold-start"], "--out"),
        (["--out", "new"], "Name a case"),
        (["cold-start", "--out", "."], "not empty"),
        (["cold-start", "--out", "train.jsonl"], "as a folder"),
    ],
)
def test_bad_usage_is_refused_and_leaves_existing_files_unchanged(arguments, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.jsonl").write_text("mine")
    error = lab(*arguments).exception
    assert isinstance(error, InputError)
    assert message in str(error)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
