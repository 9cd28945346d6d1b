"""This module reads the rows of a data source: a file, a folder, a hub data set or a built-in one."""

import importlib
import os
import re
from dataclasses import dataclass
from pathlib import Path

from whyrl.errors import InputError, did_you_mean, require
from whyrl.files.arrow import is_saved_dataset, shards
from whyrl.files.tables import Row, arrow_rows, read_rows
from whyrl.recipe.sections import GYM


@dataclass(frozen=True)
class StandardSet:
    hub_id: str
    config: str = ""
    only_split: str = ""  # A benchmark has one split, whatever its publisher called it.


STANDARD_SETS = {
    "gsm8k": StandardSet("openai/gsm8k", config="main"),
    "math500": StandardSet("HuggingFaceH4/MATH-500", only_split="test"),
    "aime24": StandardSet("HuggingFaceH4/aime_2024", only_split="train"),
    "aime25": StandardSet("math-ai/aime25", only_split="test"),
    "amc23": StandardSet("math-ai/amc23", only_split="test"),
    "minerva": StandardSet("math-ai/minervamath", only_split="test"),
    "olympiadbench": StandardSet("math-ai/olympiadbench", only_split="test"),
}
# Each built-in set has a module, whose `rows(split)` generates it, and a list of splits.
GENERATED = {
    "sums": ("sums", ("train", "test")),
    "facts": ("search.facts", ("train", "test", "demos")),
    "bugs": ("swe.bugs", ("train", "test", "demos")),
    "formulas": ("swe.formulas", ("train", "test")),
}
HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
FILE_SUFFIX = re.compile(r"\.(jsonl?|ndjson|csv|tsv|txt|parquet|arrow|feather|gz|xlsx?)$", re.IGNORECASE)
SLICED = re.compile(r"([^\[\]]*)(?:\[(-?\d{1,12})?:(-?\d{1,12})?\])?")
SPLIT = re.compile(r"(train|test|val|dev$|eval).*|.*\[.*\]")


def read_source(source: str, split: str) -> list[Row]:
    """Return the rows of `source`. `split` applies if the source has splits and names none."""
    rows = _rows(source, split)
    if not rows:
        raise InputError(f"{source}: there are no rows. Give one JSON object per line, or a header with rows under it.")
    return rows


def _rows(source: str, split: str) -> list[Row]:
    if source.startswith(f"{GYM}:"):  # Its package imports this module.
        return importlib.import_module("whyrl.envs.reasoning_gym.tasks").rows(source, split)
    if os.path.isfile(source):  # noqa: PTH113 (Path.is_file raises on a name that is too long)
        return read_rows(Path(source))
    name, *options = re.split(r":(?![^\[]*\])", source)  # A colon inside train[:100] is not a separator.
    if len(options) == 1 and name.lower().endswith(".xlsx"):
        return read_rows(Path(name), sheet=options[0])
    if len(options) <= 2 and os.path.isdir(name) and is_saved_dataset(Path(name)):  # noqa: PTH112
        return _read_saved(source, Path(name), options[-1] if options else split)
    if name == "builtin":
        return _read_built_in(source, options, split)
    if standard := STANDARD_SETS.get(name.lower()):
        return _load_dataset(
            source, standard.hub_id, standard.config, ":".join(options) or standard.only_split or split
        )
    is_hub_id = HUB_ID.fullmatch(name) and not FILE_SUFFIX.search(name)
    if len(options) <= 2 and (is_hub_id or os.path.isdir(name)):  # noqa: PTH112
        config, named_split = _config_and_split(options)
        return _load_dataset(source, name, config, named_split or split)
    raise InputError(
        f"{source}: no such file.{did_you_mean(Path(name).name, [*STANDARD_SETS, GYM])} Give a file, a hub data set as "
        f"owner/name[:config][:split], or one of: {', '.join(STANDARD_SETS)}, builtin:sums, {GYM}:NAME."
    )


def _read_built_in(source: str, options: list[str], split: str) -> list[Row]:
    name, split, *more = [*options, split, split][: max(2, len(options))]
    module, splits = GENERATED.get(name, ("", ()))
    if more or split not in splits:
        known = ", ".join(f"builtin:{name}[:{'|'.join(splits)}]" for name, (_, splits) in GENERATED.items())
        raise InputError(f"{source}: no such built-in set. There are: {known}.")
    return importlib.import_module(f"whyrl.envs.{module}").rows(split)


def _read_saved(source: str, folder: Path, split: str) -> list[Row]:
    if not (parts := SLICED.fullmatch(split)):
        raise InputError(f"{source}: `{split}` is not a split. Write its name, or a slice such as train[:1000].")
    rows = arrow_rows(row.values for file in shards(folder, parts[1]) for row in read_rows(file))
    return rows[slice(*(int(end) if end else None for end in parts.groups()[1:]))]


def _config_and_split(options: list[str]) -> tuple[str, str]:
    if len(options) == 1 and SPLIT.fullmatch(options[0]):
        return "", options[0]
    config, split, *_ = [*options, "", ""]
    return config, split


def _load_dataset(source: str, name: str, config: str, split: str) -> list[Row]:
    require("train", "datasets")
    import datasets

    try:
        records = datasets.load_dataset(name, config or None, split=split).to_list()
    except Exception as error:  # The library, its HTTP client and its parsers share no base class.
        raise InputError(
            f"{source}: could not load the `{split}` split: {str(error).rstrip('.')}. Check the name and the "
            "connection, or choose with owner/name:config:split. A gated data set needs `hf auth login`."
        ) from None
    return arrow_rows(records)
