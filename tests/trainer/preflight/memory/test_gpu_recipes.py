import json

import pytest
from typer.testing import CliRunner

from whyrl.cli import app
from whyrl.recipe.load import builtin_recipes
from whyrl.trainer.preflight.memory.estimate import estimate
from whyrl.trainer.preflight.memory.gpus import Machine, find_gpu

PROGRAMS = ["math", "search", "entropy", "moe", "swe", "distill"]
NAMES = [f"{program}-{gpus}gpu" for program in PROGRAMS for gpus in (1, 8)]


@pytest.mark.parametrize("gpu", ["h100", "a100-80gb"])
@pytest.mark.parametrize("name", NAMES)
def test_a_recipe_fits_its_gpus_and_uses_them_all(offline, name, gpu):
    recipe, models = offline(name)
    result = estimate(recipe, models, Machine(find_gpu(gpu), int(name[-4])))
    assert (result.verdict, result.walls, result.notes) == ("fits", [], [])
    assert result.cache_tokens is None or result.cache_tokens >= 8 * result.lengths.episode


@pytest.mark.parametrize("program", PROGRAMS)
def test_one_gpu_and_eight_differ_by_a_few_settings(offline, program):
    one, eight = (offline(f"{program}-{gpus}gpu")[0].flat() for gpus in (1, 8))
    changed = {key for key in one if one[key] != eight[key]}
    assert "parallel.devices" in changed
    assert len(changed) <= 8
    assert not any(key.startswith(("algorithm.", "task.", "reward.")) for key in changed)


def test_the_listing_sets_them_apart_and_says_that_they_have_never_run():
    on_cpu, on_gpus = CliRunner().invoke(app, ["recipes"]).stdout.split("\n\n")
    assert "never run" in on_gpus.splitlines()[0]
    assert [line.split()[0] for line in on_gpus.splitlines()[1:]] == NAMES
    assert on_cpu.splitlines()[1].split()[0] == "quickstart"
    assert all("never run" in builtin_recipes()[name].read_text() for name in NAMES)
    listed = json.loads(CliRunner().invoke(app, ["recipes", "--json"]).stdout)["recipes"]
    assert {each["name"]: each["gpus"] for each in listed if each["gpus"]} == {name: int(name[-4]) for name in NAMES}
