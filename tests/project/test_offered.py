"""What is offered once is offered for good. offered.txt holds a line for each such thing, and only ever grows."""

import dataclasses
import importlib
import inspect
import json
import shutil
from pathlib import Path
from typing import Literal, get_args, get_origin

import typer.main
from typer.testing import CliRunner

from whyrl.cli import app
from whyrl.doctor.catalogue import entries
from whyrl.lab.cases import CASES
from whyrl.recipe.load import DEFAULTS, builtin_recipes
from whyrl.recipe.schema import Recipe
from whyrl.runs.signals import FAMILIES, SIGNALS

HERE = Path(__file__).parent
MODULES = ["whyrl", "whyrl.rewards", "whyrl.envs", "whyrl.envs.sandbox", "whyrl.integrations.trl"]
# Run in a copy of the stored runs. Of those that sample, the inner keys could depend on the CPU.
READING = [
    "doctor collapse finished",
    "explain entropy-explosion",
    "recipes",
    "lab",
    "compare finished",
    "promote finished",
    "budget --delta 0.03 --items 100",
    "audit finished",
]
SAMPLING = [
    "check killed.toml --limit 2",
    "train killed.toml --out killed --resume",
    "eval killed --out scores.jsonl --limit 2",
    "probe killed --limit 2 --samples 2",
]


def flags():
    for name, command in typer.main.get_command(app).commands.items():
        yield from (f"flag {name} {flag}" for option in command.params for flag in option.opts if flag[0] == "-")


def recipe_keys():
    for key in DEFAULTS:
        yield f"key {key}"
        annotation = Recipe
        for name in key.split("."):
            annotation = annotation.model_fields[name].annotation
        if get_origin(annotation) is Literal:
            yield from (f"key {key}={choice}" for choice in get_args(annotation))


def names():
    yield from (f"recipe {name}" for name in builtin_recipes())
    yield from (f"lab {name}" for name in CASES)
    yield from (f"metric {name}" for name in (*SIGNALS, *(f"{family}/*" for family in FAMILIES)))
    yield from (f"id {entry.id}" for entry in entries())


def python(path, value):
    yield f"python {path}"
    if inspect.isfunction(value):
        for place, argument in enumerate(inspect.signature(value).parameters.values()):
            where = f"at {place}" if argument.kind is argument.POSITIONAL_OR_KEYWORD else "by name"
            if argument.name != "self" and argument.kind is not argument.VAR_KEYWORD:
                yield f"python {path}({argument.name}) {where}" + " optional" * (argument.default is not argument.empty)
    elif inspect.isclass(value) and value.__module__.startswith("whyrl"):
        page = (HERE.parents[1] / "docs/api.md").read_text(encoding="utf-8")
        (row,) = [line for line in page.splitlines() if line.startswith(f"| `{value.__name__}")]
        members = vars(value) | dict.fromkeys(getattr(value, "__dataclass_fields__", ()))
        for name, member in members.items():
            if f"`.{name}" in row or (name == "__init__" and not dataclasses.is_dataclass(value)):
                yield from python(f"{path}.{name}", member)


def key_paths(value, path):
    if isinstance(value, dict):
        for key, item in value.items():
            yield f"{path}.{key}"
            if key not in ("signals", "settings"):  # whose keys are data
                yield from key_paths(item, f"{path}.{key}")
    elif isinstance(value, list):
        for item in value:
            yield from key_paths(item, f"{path}[]")


def json_keys():
    for line in READING + SAMPLING:
        printed = CliRunner().invoke(app, [*line.split(), "--json"], catch_exceptions=False).stdout
        document = json.loads(printed)
        yield from key_paths(document if line in READING else dict.fromkeys(document), f"json {line.split()[0]} ")


def test_nothing_is_withdrawn_and_nothing_is_offered_unawares(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(HERE.parent / "fixtures/runs/v1", tmp_path / "runs"))
    shutil.copytree(HERE.parents[1] / "examples/collapse", "collapse")
    today = {*flags(), *recipe_keys(), *names(), *json_keys()}
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            today.update(python(f"{module.__name__}.{name}", getattr(module, name)))
    (tmp_path / "offered.txt").write_text("".join(f"{line}\n" for line in sorted(today)))

    promised = set((HERE / "offered.txt").read_text().splitlines())
    assert promised - today == set(), "Users' programs may rely on these. Keep them working."
    assert today - promised == set(), f"To offer these for good, copy {tmp_path / 'offered.txt'} to {HERE}."
