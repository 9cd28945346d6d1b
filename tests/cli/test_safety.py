"""No command leaks a secret, runs a stranger's code or overwrites somebody's file."""

import json
import shutil
import sys

import pytest
import tiny
from runs_on_disk import run

import whyrl
from whyrl.cli import main
from whyrl.recipe.load import build_recipe
from whyrl.runs.folder import RunFolder, write_document
from whyrl.runs.stored_recipe import open_recipe, store_recipe

KEY, PASSWORD = "hf_" + "aB3dE" * 7, "tr0ub4dor-and-3"
LEAKY = f"""
def digits(completions, trainer_state, **kwargs):
    if trainer_state.global_step or len(completions[0]) % 2:
        raise ConnectionError("401 from https://me:{PASSWORD}@judge.test with " + "hf_" + "aB3dE" * 7)
    return [len(text) / 8 for text in completions]
"""
MARKING = tiny.REWARD + "\nimport pathlib\npathlib.Path(__file__).with_name('ran').touch()\n"


@pytest.fixture
def cli(monkeypatch, capsys):
    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["whyrl", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, "".join(capsys.readouterr())

    return call


@pytest.fixture(scope="module")
def project(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    recipe = tiny.write_recipe(folder, tiny_model(), train__steps=1)
    (folder / "reward.py").write_text(MARKING)
    run(recipe, folder / "runs/first")
    return folder


def texts_under(folder):
    return {path.name: path.read_text(errors="replace") for path in folder.rglob("*") if path.is_file()}


def leaks(texts):
    return [name for name, text in texts.items() if KEY in text or PASSWORD in text]


def test_a_rewards_exception_leaks_nothing(cli, tiny_model, tmp_path):
    recipe, out = tiny.write_recipe(tmp_path, tiny_model()), tmp_path / "run"
    (tmp_path / "reward.py").write_text(LEAKY)
    printed = {
        "check": cli("check", recipe, "--limit", 2, "--json")[1],
        "train": cli("train", recipe, "--out", out)[1],
        "doctor": cli("doctor", out, "--json", "--postmortem", out / "notes.md")[1],
    }
    stored = texts_under(out)
    assert "me:***@judge.test" in stored["step-000002.jsonl"]
    assert leaks(printed | stored) == []


def test_another_trainers_traceback_leaks_nothing(cli, tmp_path):
    rows = [str({"loss": 0.1, "reward": step / 10, "epoch": step / 9}) for step in range(9)]
    crash = ["Traceback (most recent call last):", f'    login(token="{KEY}")', f"OSError: redis://:{PASSWORD}@db:6379"]
    (tmp_path / "train.log").write_text("\n".join([*rows, *crash]) + "\n")
    files = ("--html", tmp_path / "out/page.html", "--postmortem", tmp_path / "out/notes.md")
    printed = {flag: cli("doctor", tmp_path / "train.log", flag, *files)[1] for flag in ("--json", "--verbose")}
    assert "***@db" in printed["--json"]
    assert leaks(printed | texts_under(tmp_path / "out")) == []
    assert PASSWORD not in repr(whyrl.diagnose(tmp_path / "train.log"))


def test_a_stored_recipe_has_no_secrets_and_its_owner_gets_them_back(tmp_path, monkeypatch):
    tables = {"model": {"name": "m"}, "task": {"train": "builtin:facts", "env": "search"}}
    tables |= {
        "search": {"retriever": "http", "url": f"http://me:{PASSWORD}@localhost:1/retrieve"},
        "sampler": {"engine": "vllm"},
    }
    recipe, folder = build_recipe(tables | {"vllm": {"args": ["--api-key", KEY]}}, "test"), RunFolder(tmp_path)
    write_document(folder.manifest, {"id": "abc"})
    store_recipe(folder, recipe)
    assert leaks(texts_under(tmp_path)) == []
    assert open_recipe(tmp_path).flat() == recipe.flat()
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "somebody else"))
    with pytest.raises(whyrl.InputError, match=r"--set search\.url="):
        open_recipe(tmp_path, trust_code=True)


@pytest.mark.parametrize("command", ["eval", "probe", "check", "train"])
def test_the_code_of_somebody_elses_run_needs_trust(cli, project, tmp_path, monkeypatch, command):
    copy = shutil.copytree(project, tmp_path / "download", ignore=shutil.ignore_patterns("ran"))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    theirs = copy / "runs/first"
    (theirs / "recipe.toml").write_text((theirs / "recipe.toml").read_text().replace(str(project), str(copy)))
    arguments = {
        "eval": ["--out", tmp_path / "scores.jsonl"],
        "probe": ["--parts", "pass-at-k", "--samples", 2],
        "check": ["--limit", 1],
        "train": ["--out", theirs, "--resume"],
    }[command]
    status, text = cli(command, theirs, *arguments)
    assert (status, "--trust-code" in text, "reward.py:digits" in text, (copy / "ran").exists()) == (
        2,
        True,
        True,
        False,
    )
    assert cli(command, theirs, *arguments, "--trust-code")[0] in (0, 1)
    assert (copy / "ran").exists()


def test_a_run_that_moved_with_its_project_evaluates_without_trust(cli, project, tmp_path):
    moved = project.rename(tmp_path / "elsewhere")
    try:
        assert cli("eval", moved / "runs/first", "--out", tmp_path / "scores.jsonl")[0] == 0
    finally:
        moved.rename(project)


def test_code_that_was_put_into_a_copy_of_ones_own_run_needs_trust(cli, project, tmp_path):
    theirs = shutil.copytree(project / "runs/first", tmp_path / "returned")
    (theirs / "reward.py").write_text(MARKING + "# and more\n")
    stored = (theirs / "recipe.toml").read_text()
    (theirs / "recipe.toml").write_text(stored.replace(str(project / "reward.py"), "reward.py"))
    assert cli("eval", theirs, "--out", tmp_path / "scores.jsonl")[0] == 2
    assert not (theirs / "ran").exists()


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        (["eval", "RUN", "--out"], "data.jsonl"),
        (["check", "RUN", "--limit", "4", "--write-teachable"], "data.jsonl"),
        (["doctor", "RUN", "--html"], "index.html"),
        (["doctor", "RUN", "--postmortem"], "README.md"),
        (["audit", "RUN", "--html"], "index.html"),
        (["probe", "RUN", "--parts", "weights", "--html"], "index.html"),
    ],
)
def test_a_command_replaces_only_its_own_output(cli, project, tmp_path, arguments, name):
    arguments, target = [project / "runs/first" if each == "RUN" else each for each in arguments], tmp_path / name
    target.write_text(mine := json.dumps({"id": "1", "prompt": "1+1=?", "answer": "2"}) + "\n")
    status, text = cli(*arguments, target)
    assert (status, "exists, and is not" in text, target.read_text()) == (2, True, mine)
    target.unlink()
    assert [cli(*arguments, target)[0] != 2 for _ in range(2)] == [True, True]
    assert target.stat().st_size


def test_weights_that_fail_their_checksum_are_not_evaluated(cli, project, tmp_path):
    checkpoint = shutil.copytree(project / "runs/first/checkpoints/step-000001", tmp_path / "checkpoint")
    weights = checkpoint / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-64] + bytes(64))
    status, text = cli("eval", checkpoint, "--data", project / "heldout.jsonl", "--out", tmp_path / "scores.jsonl")
    assert (status, "does not match its checksum" in text) == (2, True)


def test_evaluations_are_masked_and_hashes_are_not(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setenv("MY_API_KEY", "918273645546")
    recipe = tiny.write_recipe(tmp_path, tiny_model(), task__eval={"auth": "heldout.jsonl"})
    (tmp_path / "heldout.jsonl").write_text('{"prompt": "918273645546 1+1=?"}\n{"prompt": "2+9=?"}\n')
    whyrl.train(recipe, tmp_path / "run")
    assert whyrl.train(recipe, tmp_path / "run", overrides=["train.steps=4"], resume=True).step == 4
    assert not [file for file in (tmp_path / "run").rglob("*.*") if b"918273645546" in file.read_bytes()]
