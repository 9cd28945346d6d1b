"""Write docs/recipe.md from the recipe's schema: `python scripts/recipe_page.py`."""

# ruff: noqa: E501 (the rows of a table)

import json
from pathlib import Path
from typing import Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from whyrl.recipe.load import MAX_BYTES
from whyrl.recipe.markers import PathKind, Trait, Unused
from whyrl.recipe.schema import Recipe
from whyrl.recipe.sections import Section

PAGE = Path(__file__).parent.parent / "docs/recipe.md"
INTRODUCTION = f"""\
# Recipe reference

<!-- Written by scripts/recipe_page.py from src/whyrl/recipe/sections.py. -->

A recipe is a TOML file of at most {MAX_BYTES:,} bytes. Only `model.name` and `task.train` are required.

    whyrl recipes                         # list the built-in ones
    whyrl recipes quickstart > my.toml    # print one to start from

With `--json`, the list is `recipes`, each with its `name`, `summary` and `gpus`. A single one also has its `recipe`.

- **Paths** in the file are relative to the file; those given with `--set KEY=VALUE`, to your shell.
- **Mistakes** are refused with the reason: an unknown key, an impossible value, or a value that could have no effect.
  But keys of the file that a `--set` leaves without effect are only ignored, with a warning.
- **A run's `recipe.toml`** spells out every value, yet `--set` acts on it as on the recipe that it came from: another
  `algorithm.name` brings its own settings.
- **Spelling.** Letter case, `-` for `_`, numbers in quotes and Windows paths are understood. Put text that has a
  backslash between single quotes, as in `'Answer in \\boxed{{}}.'`.
- **The defaults under `[algorithm]`** are GRPO's; [algorithms.md](algorithms.md) lists what each name changes.

## What does not combine

These are refused before the run. Other features combine: the tests train mixes of them, and resume each.

| This | Not with | Because |
| --- | --- | --- |
| `sft` | a teacher, a verifier, a warm start, KL, `moe.replay`, `sampler.max_staleness`, a quantised sampler, a guard that acts | it samples nothing |
| `distill` | dynamic sampling, KL in the reward, auxiliary rewards, `verifier.weight` | it trains on no reward |
| `distill`, unless `teacher.kl` is `sampled` | a ratio, a clip or a correction | its loss has no importance ratio |
| `reward.normalize` | a baseline other than `group-std`, KL in the reward, a weighted per-turn verifier | it divides by the standard deviation, and gives an episode one advantage |
| several devices | QLoRA, 8-bit Adam, MPS | they cannot be sharded |
| QLoRA | `learner.fp8`, `sampler.quantization` | each rounds the same layers |
| LoRA | `moe.freeze_router`, NCCL transfer | routers are frozen already, and an adapter goes by disk |
| vLLM | `sampler.device`, `sampler.quantization` | those are the local sampler's |
| `vllm.colocate` | `sampler.max_staleness`, NCCL transfer, prefill servers | trainer and server take turns on a GPU |
| `teacher.url` | the full KL, a temperature other than 1, `teacher.stands_in_for` | vLLM gives only the top tokens, at temperature 1 |

## Keys

Setting a key while it is *unused* is an error. `--resume` refuses a change to any key that is not marked *may change on
resume*, except that a path may name the same file in another folder.
"""


def page() -> str:
    blocks = [INTRODUCTION, table({"seed": Recipe.model_fields["seed"]})]
    for name, field in Recipe.model_fields.items():
        if isinstance(section := field.annotation, type) and issubclass(section, Section):
            about = f"{section.__doc__} *For every key: {shared}.*" if (shared := notes(field)) else section.__doc__
            blocks += [f"### `[{name}]`\n", f"{about}\n", table(section.model_fields)]
    return "\n".join(blocks)


def table(fields: dict[str, FieldInfo]) -> str:
    rows = [["Key", "Default", "Meaning", "Notes"], ["---"] * 4]
    for name, field in fields.items():
        default = "required" if field.is_required() else f"`{json.dumps(field.default)}`"
        rows.append([f"`{name}`", default, meaning(field), notes(field)])
    return "".join(f"| {' | '.join(cells)} |\n" for cells in rows)


def meaning(field: FieldInfo) -> str:
    is_list = get_origin(field.annotation) is list
    kind = get_args(field.annotation)[0] if is_list else field.annotation
    choices = ", ".join(f"`{choice}`" for choice in get_args(kind)) if get_origin(kind) is Literal else ""
    description = " ".join((field.description or "").split())
    return f"{'Any' if is_list else 'One'} of {choices}. {description}" if choices else description


def notes(field: FieldInfo) -> str:
    """Describe the markers of a key or a section."""
    facts = [marker.value for marker in field.metadata if isinstance(marker, Trait | PathKind)]
    unused = ", or ".join(marker.when for marker in field.metadata if isinstance(marker, Unused))
    return "; ".join([*facts, f"unused when {unused}"] if unused else facts)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
