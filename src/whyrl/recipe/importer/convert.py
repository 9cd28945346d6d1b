"""A file is read, translated by the rules of its trainer, and checked until it is a recipe that loads."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from whyrl.errors import InputError
from whyrl.files.masking import MASK, masked, remember
from whyrl.files.text import decode_strictly, reject_unsupported_format
from whyrl.recipe.foreign import VERL_SCRIPT, VERL_YAML
from whyrl.recipe.importer.documents import dotted, parse_document
from whyrl.recipe.importer.shell.expansion import UNKNOWN
from whyrl.recipe.importer.translation import Translation
from whyrl.recipe.importer.trl import translate_trl
from whyrl.recipe.importer.verl import translate_verl
from whyrl.recipe.importer.verl_command import read_command, report_unset_variables
from whyrl.recipe.importer.verl_settings import VERL
from whyrl.recipe.load import Tables, build_recipe, fill_defaults, nest
from whyrl.recipe.paths import paths_in
from whyrl.recipe.presets import non_default_values
from whyrl.recipe.schema import DEFAULTS, unshardable
from whyrl.recipe.sections import ONE_UPDATE
from whyrl.recipe.validate import inactive_keys

MAX_BYTES = 200_000
UNFILLED = re.compile(rf"{UNKNOWN.pattern}|(?i:\b(?:your_\w+|to_be_\w+|path/to)\b)|<\w+>")
ALWAYS_SHOWN = {"model.name", "task.train", "reward.correctness", "train.lr"}
ALWAYS_SHOWN |= {"rollout.prompts", "rollout.group_size", "rollout.max_tokens"}
SURROGATE = re.compile("[\ud800-\udfff]")
SECRETS = ("hub_token", "push_to_hub_token")  # whatever their values look like


@dataclass(frozen=True)
class Unmatched:
    setting: str
    value: Any
    reason: str


@dataclass(frozen=True)
class Imported:
    """A recipe, with all that its user should know about how it was made. Its secrets are masked."""

    file: str
    trainer: str
    version: str  # of the trainer, whose defaults stand in for the settings that the file leaves out
    recipe: Tables
    origins: dict[str, list[str]]  # the file's settings behind each dotted key; none if it comes from a default
    to_do: list[str]
    assumptions: list[str]
    differences: list[str]
    unmatched: list[Unmatched]


def import_config(path: Path, gpus: int | None = None, variables: Mapping[str, str] | None = None) -> Imported:
    """Translate a TRL config, a verl config or a verl script. `variables` are a script's, and `gpus` train."""
    remember(variables or {})
    t = _translate(_read(path), path, gpus, variables or {})
    if key := next(
        (key for key, value in t.values.items() if SURROGATE.search(json.dumps(value, ensure_ascii=False))), None
    ):
        raise InputError(f"{path}: the text for `{key}` has half of a surrogate pair, which is not a character.")
    _drop_what_cannot_act(t)
    build_recipe(nest(t.values), f"The recipe for {path} would be refused")
    paths = paths_in(t.values)
    t.to_do += [f"`{key}` has {found[0]}. Fill it in." for key, text, _ in paths if (found := UNFILLED.search(text))]
    if any(text.endswith((".parquet", ".jsonl", ".json", ".csv")) and text[0] not in "/~$" for _, text, _ in paths):
        t.assumptions.append(
            "A relative path starts from the recipe's folder, so save it where the trainer was started."
        )
    values = masked({key: t.values[key] for key in DEFAULTS if key in t.values})
    t.to_do += [f"A secret in `{key}` is masked. Put it back." for key in values if values[key] != t.values[key]]
    t.to_do += t.misspellings()
    given = masked(t.given) | {name: MASK for name in t.given if name.endswith(SECRETS) and t.given[name]}
    unmatched = [Unmatched(masked(name), given.get(name), reason) for name, reason in t.unmatched().items()]
    to_do, assumed, differences = (
        masked(list(dict.fromkeys(each))) for each in (t.to_do, t.assumptions, t.differences)
    )
    origins = {key: t.origins[key] for key in values}
    return Imported(
        path.name, t.trainer.name, t.trainer.version, nest(values), origins, to_do, assumed, differences, unmatched
    )


def _read(path: Path) -> str:
    try:
        with path.expanduser().open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Give a TRL config, a verl config or a verl script.") from None
    if len(data) > MAX_BYTES:
        raise InputError(f"{path}: a config or a script has at most {MAX_BYTES:,} bytes. Is this the data or a log?")
    reject_unsupported_format(data, str(path))
    return decode_strictly(data, str(path)).replace("\r\n", "\n").replace("\r", "\n")


def _translate(text: str, path: Path, gpus: int | None, variables: Mapping[str, str]) -> Translation:
    suffix, source = path.suffix.lower(), str(path)
    if suffix in (".toml", ".py", ".ipynb"):
        raise InputError(
            f"{path}: only YAML, JSON and shell scripts can be imported. From Python, save `args.to_json_string()`."
        )
    is_script = suffix in (".sh", ".bash", ".slurm", ".sbatch") or text.startswith("#!")
    if is_script or (
        suffix not in (".yaml", ".yml", ".json") and VERL_SCRIPT.search(text) and not VERL_YAML.search(text)
    ):
        t, program = read_command(text, source, variables)
        remember(t.given)
        report_unset_variables(translate_verl(t, program, gpus))
        return t
    if variables:
        raise InputError(f"{path} is not a shell script, so --var would have no effect.")
    document, repeated = parse_document(text, source)
    remember(document)
    if any(name.startswith("actor_rollout_ref") for name in document):
        t = translate_verl(Translation(VERL, source, dict(dotted(document))), "main_ppo", gpus)
    else:
        t = translate_trl(document, source, gpus)
    for name in sorted(document.keys() & {"defaults", "extends", "_base_"}):
        t.to_do.append(f"The file builds on others through `{name}`, which are not read. Import the resolved config.")
    t.assumptions += [f"`{name}` is given twice, and its last value counts." for name in repeated]
    return t


def _drop_what_cannot_act(t: Translation) -> None:
    """Remove the keys that would have no effect, and those that only repeat both trainers' default."""

    def drop(key: str, reason: str) -> None:
        del t.values[key]
        t.left_out |= dict.fromkeys(t.origins.pop(key), reason)

    try:
        recipe = fill_defaults(nest(t.values), t.source)
    except InputError as error:
        sources = [
            f"`{key}` comes from {', '.join(names)}."
            for key, names in t.origins.items()
            if names and f"`{key}`" in str(error)
        ]
        raise InputError(" ".join([str(error), *sources])) from None
    if ONE_UPDATE.holds(recipe):
        for key, values in (("algorithm.clip", ("cispo", "kl-cov")), ("algorithm.ratio", ("sequence",))):
            if t.values.get(key) in values:
                drop(key, "With one update per rollout the importance ratio is 1, so these do not change the gradient")
    if recipe.parallel.devices > 1 and (reason := next(unshardable(recipe), None)):
        t.to_do.append(f"The recipe is for one GPU, with the whole batch. {reason.partition('. ')[0].rstrip('.')}.")
        for key in t.values.keys() & {"parallel.devices", "vllm.tensor_parallel"}:
            drop(key, "These cannot be used together with the other settings")
    while True:
        recipe = fill_defaults(nest(t.values), t.source)
        if not (inactive := {key: why for key, why in inactive_keys(recipe).items() if key in t.values}):
            break
        for key, why in inactive.items():
            drop(key, f"These would have no effect: {why.partition('. ')[0]}")
    needed = non_default_values(recipe).keys() | ALWAYS_SHOWN
    for key in [key for key in t.values if key not in needed and not t.origins[key]]:
        drop(key, "")
