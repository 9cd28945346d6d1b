"""Keep the public interface compatible. offered.txt has a line for each public name, and lines are only ever added."""

import importlib
import inspect
import json
import shutil
from pathlib import Path
from typing import Literal, get_args, get_origin

import typer.main
from markdown_pages import code_blocks
from typer.testing import CliRunner

from whyrl.cli import app
from whyrl.doctor.catalogue import entries
from whyrl.lab.cases import CASES
from whyrl.recipe.load import DEFAULTS, builtin_recipes
from whyrl.recipe.schema import Recipe
from whyrl.runs.signals import FAMILIES, SIGNALS

HERE = Path(__file__).parent
MODULES = ["whyrl", "whyrl.rewards", "whyrl.envs", "whyrl.envs.sandbox", "whyrl.integrations.trl"]
PUBLIC_MEMBERS = {
    "Call": ["name", "arguments", "result", "error"],
    "DoctorCallback": ["__init__"],
    "Environment": [
        "__init__",
        "tools",
        "start",
        "respond",
        "is_done",
        "turn_reward",
        "reward",
        "partial_credit",
        "behaviours",
        "close",
    ],
    "InputError": [],
    "Problem": ["id", "prompt", "answer", "columns"],
    "Sandbox": ["__init__", "run", "close"],
    "Unscored": [],
}
# These commands run in a copy of the stored runs. For those that sample, only the top-level JSON keys are recorded,
# because the inner ones could depend on the CPU.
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
    "ablate killed --out why --workers 1 --budget 4",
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


def builtin_names():
    yield from (f"recipe {name}" for name in builtin_recipes())
    yield from (f"lab {name}" for name in CASES)
    yield from (f"metric {name}" for name in (*SIGNALS, *(f"{family}/*" for family in FAMILIES)))
    yield from (f"id {entry.id}" for entry in entries())


def python_names(path, value):
    """Yield a line for a public Python name, and one for each of its parameters or public members."""
    yield f"python {path}"
    if inspect.isfunction(value):
        for place, argument in enumerate(inspect.signature(value).parameters.values()):
            where = f"at {place}" if argument.kind is argument.POSITIONAL_OR_KEYWORD else "by name"
            if argument.name != "self" and argument.kind is not argument.VAR_KEYWORD:
                yield f"python {path}({argument.name}) {where}" + " optional" * (argument.default is not argument.empty)
    elif inspect.isclass(value) and value.__module__.startswith("whyrl"):
        members = vars(value) | dict.fromkeys(getattr(value, "__dataclass_fields__", ()))
        for name in members.keys() & PUBLIC_MEMBERS[value.__name__]:
            yield from python_names(f"{path}.{name}", members[name])


def key_paths(value, path):
    if isinstance(value, dict):
        for key, item in value.items():
            yield f"{path}.{key}"
            if key not in ("signals", "settings"):  # The keys of these two come from the data.
                yield from key_paths(item, f"{path}.{key}")
    elif isinstance(value, list):
        for item in value:
            yield from key_paths(item, f"{path}[]")


def json_keys():
    for line in READING + SAMPLING:
        printed = CliRunner().invoke(app, [*line.split(), "--json"], catch_exceptions=False).stdout
        document = json.loads(printed)
        yield from key_paths(document if line in READING else dict.fromkeys(document), f"json {line.split()[0]} ")


def test_no_public_name_is_removed_or_added_unrecorded(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(HERE.parent / "fixtures/runs/v1", tmp_path / "runs"))
    shutil.copytree(HERE.parents[1] / "examples/collapse", "collapse")
    current = {*flags(), *recipe_keys(), *builtin_names(), *json_keys()}
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            current.update(python_names(f"{module.__name__}.{name}", getattr(module, name)))
    (tmp_path / "offered.txt").write_text("".join(f"{line}\n" for line in sorted(current)))

    recorded = set((HERE / "offered.txt").read_text().splitlines())
    assert recorded - current == set(), "Users' programs may rely on these. Keep them working."
    assert current - recorded == set(), f"To make these public, copy {tmp_path / 'offered.txt'} to {HERE}."


def test_the_api_pages_training_example_runs(byte_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (example,) = [block for block in code_blocks("docs/api.md", "python") if "whyrl.train(" in block]
    names = {}
    exec(example.replace("overrides=[", f"overrides=['model.name={byte_model}', "), names)
    assert names["result"].step == 2
