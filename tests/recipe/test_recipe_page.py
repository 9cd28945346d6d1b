import runpy
from pathlib import Path


def test_the_recipe_reference_is_current():
    script = runpy.run_path(Path(__file__).parents[2] / "scripts/recipe_page.py")
    assert script["PAGE"].read_text(encoding="utf-8") == script["page"](), "Run scripts/recipe_page.py"
