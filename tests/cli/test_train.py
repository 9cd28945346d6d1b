import json
import sys

import pytest
import tiny

from whyrl.cli import main
from whyrl.recipe.load import load_recipe


@pytest.fixture
def whyrl(monkeypatch, capsys):
    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["whyrl", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit:
            main()
        return exit.value.code, *capsys.readouterr()

    return call


def test_with_json_standard_output_holds_nothing_else(whyrl, tiny_model, tmp_path):
    recipe = tiny.write_recipe(tmp_path, tiny_model())
    (tmp_path / "reward.py").write_text(tiny.REWARD + "print('noise')\n")
    status, out, err = whyrl("train", recipe, "--out", tmp_path / "run", "--set", "train.steps=2", "--json")
    outcome = json.loads(out)
    assert (status, outcome["step"]) == (0, 2)
    assert list(outcome) == [
        "folder",
        "step",
        "verdict",
        "evals",
        "best",
        "rollbacks",
        "halted",
        "interrupted_by",
        "model_step",
        "preflight",
    ]
    assert list(outcome["evals"]["heldout"])[:6] == ["n", "before", "after", "delta", "ci", "verdict"]
    assert all(text in err for text in ("noise", "2/2", "95% interval", "report.html"))


def test_escape_codes_in_the_data_do_not_reach_the_terminal(whyrl, tiny_model, tmp_path):
    recipe = tiny.write_recipe(tmp_path, tiny_model(), train__steps=1)
    (tmp_path / "train.jsonl").write_text(json.dumps({"prompt": "[/bold]\x1b[2J", "answer": 1}) + "\n")
    status, _, err = whyrl("train", recipe, "--out", tmp_path / "run")
    assert status == 0
    assert "[/bold]\\x1b[2J" in err


def test_a_mistake_exits_2_with_one_line(whyrl, tmp_path):
    status, out, err = whyrl("train", "quickstrat", "--out", tmp_path / "run")
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert "Did you mean `quickstart`?" in err


def test_every_listed_recipe_prints_as_a_file_that_loads(whyrl, tmp_path):
    names = [entry["name"] for entry in json.loads(whyrl("recipes", "--json")[1])["recipes"]]
    assert "quickstart" in names
    for name in names:
        (tmp_path / "mine.toml").write_text(whyrl("recipes", name)[1])
        assert load_recipe(tmp_path / "mine.toml") == load_recipe(name)
