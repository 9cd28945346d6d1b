"""Write docs/recipe.md from the recipe's schema: `python scripts/recipe_page.py`."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from whyrl.recipe.load import MAX_BYTES
from whyrl.recipe.schema import Recipe
from whyrl.recipe.table import Table

PAGE = Path(__file__).parent.parent / "docs/recipe.md"
INTRODUCTION = f"""\
# Recipe reference

<!-- Written by scripts/recipe_page.py from src/whyrl/recipe/schema.py. -->

A recipe is a TOML file of at most {MAX_BYTES:,} bytes. Only `model.name` and `task.train` are required. Paths in the
file are relative to the file; paths given with `--set` are relative to your shell. An unknown key, an impossible
value, or a value that could have no effect is refused with the reason. The defaults under `[algorithm]` are GRPO's;
[algorithms.md](algorithms.md) lists what each name changes.
"""


def page() -> str:
    blocks = [INTRODUCTION, table({"seed": Recipe.model_fields["seed"]})]
    for name, field in Recipe.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, Table):
            blocks += [f"## `[{name}]`\n", table(field.annotation.model_fields)]
    return "\n".join(blocks)


def table(fields: dict[str, FieldInfo]) -> str:
    return "".join(f"| {' | '.join(cells)} |\n" for cells in rows(fields))


def rows(fields: dict[str, FieldInfo]) -> Iterator[list[str]]:
    yield ["key", "default", "meaning"]
    yield ["---"] * 3
    for name, field in fields.items():
        meaning = " ".join((field.description or "").split())
        if get_origin(field.annotation) is Literal and len(choices := get_args(field.annotation)) > 1:
            meaning = f"One of {', '.join(f'`{choice}`' for choice in choices)}. {meaning}"
        yield [f"`{name}`", "required" if field.is_required() else f"`{json.dumps(field.default)}`", meaning]


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
