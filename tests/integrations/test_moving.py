"""The tables of docs/trl-and-verl.md, against the installed TRL and the recipe's schema."""

import re
from ast import literal_eval
from dataclasses import fields
from fnmatch import fnmatch
from pathlib import Path

import pytest
from trl import GRPOConfig

from whyrl.recipe.load import DEFAULTS

PAGE = (Path(__file__).parents[2] / "docs/trl-and-verl.md").read_text(encoding="utf-8")
# Of how TRL lays out, generates and logs, or deprecated there.
NOT_SETTINGS_OF_A_RUN = [
    "log_*",
    "num_completions_to_print",
    "pad_to_multiple_of",
    "cache_implementation",
    "*transformers_*",
    "ds3_gather_for_generation",
    "vllm_group_port",
    "vllm_importance_sampling_cap",
    "_*",
]


def rows(first_heading):
    table = PAGE.partition(f"\n| {first_heading} | default |")[2].partition("\n\n")[0].splitlines()[2:]
    assert table
    return [[cell.strip(" *`") for cell in line.split("|")[1:5]] for line in table]


def test_trls_fields_and_defaults_are_the_installed_ones():
    installed = {field.name: field.default for field in fields(GRPOConfig)}
    stated = {name: literal_eval(default) for name, default, _, _ in rows("`GRPOConfig`")}
    assert stated == {name: installed[name] for name in stated}


def test_every_field_of_grpos_own_is_translated_or_said_to_have_no_counterpart():
    named = [*re.findall(r"`([a-z][\w*]+)`", PAGE), *NOT_SETTINGS_OF_A_RUN]
    assert [name for name in GRPOConfig.__annotations__ if not any(fnmatch(name, each) for each in named)] == []


@pytest.mark.parametrize("table", ["`GRPOConfig`", "verl"])
def test_the_recipes_keys_and_defaults_are_the_schemas(table):
    for _, _, key, default in rows(table):
        assert key in DEFAULTS
        assert not default or literal_eval(default) == DEFAULTS[key], key
