import json

import pytest
from typer.testing import CliRunner

from whyrl.cli import app
from whyrl.errors import InputError


def budget(*flags):
    return CliRunner().invoke(app, ["budget", *flags], catch_exceptions=False).stdout


def test_a_single_flag_gives_a_single_figure():
    assert json.loads(budget("--delta", "0.03", "--sigma", "0.05", "--json"))["seeds"] == 44
    assert json.loads(budget("--items", "36", "--json"))["half_width"] == pytest.approx(0.163, abs=5e-4)


def test_no_flags_give_both_tables():
    tables = json.loads(budget("--json"))
    assert [row["seeds"] for row in tables["seed_table"]] == [16, 25, 44, 99]
    assert [round(row["half_width"], 3) for row in tables["item_table"]] == [0.163, 0.098, 0.044, 0.031]
    assert "99 seeds" in budget()
    assert "±16.3 points" in budget()


@pytest.mark.parametrize("value", ["0", "-0.1", "2", "nan", "1e-300"])
def test_a_gain_is_a_fraction(value):
    with pytest.raises(InputError, match="--delta"):
        budget("--delta", value)
