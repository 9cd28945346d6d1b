"""Read a run's configuration, printed in its log or saved beside it, and translate it to whyrl's recipe keys."""

import io
import json
import math
import pickletools
import re
import tomllib
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from whyrl.doctor.logs.raw_log import flatten_config
from whyrl.files.text import to_text

SETTING_NAMES: dict[str, list[str]] = tomllib.loads(
    Path(__file__).with_name("settings.toml").read_text(encoding="utf-8")
)
# Settings that are words, in each framework's spelling. Any other value is left out.
CHOICES: dict[str, dict[Any, Any]] = {
    "algorithm.name": {name: name for name in ("grpo", "rloo", "gspo", "cispo")} | {"dr_grpo": "dr-grpo", "gae": "ppo"},
    "algorithm.ratio": {"token": "token", "sequence": "sequence"},
    "algorithm.reduction": {
        **dict.fromkeys(("token-mean", "token_mean", "bnpo", "dapo"), "token-mean"),
        **dict.fromkeys(("seq-mean-token-mean", "sequence_mean", "grpo"), "sequence-mean"),
        **dict.fromkeys(("seq-mean-token-sum-norm", "seq_mean_token_sum_norm", "dr_grpo"), "constant"),
    },
    "algorithm.baseline": {True: "group-std", "group": "group-std", False: "group-mean", "none": "group-mean"},
    "algorithm.sampling": {True: "dynamic", False: "plain"},
    "sampler.engine": {True: "vllm", False: "local"},
    "algorithm.mask_truncated": {True: True, False: False},
    "train.schedule": {name: name for name in ("constant", "cosine", "linear")} | {"constant_with_warmup": "constant"},
}
FRACTIONAL = ("_coef", "clip_low", "clip_high", "temperature", "lr", "weight_decay", "max_grad_norm")
MAY_BE_ZERO = ("_coef", "lora_rank", "warmup_steps", "weight_decay", "temperature", "seed")
OTHER_MODELS = re.compile(r"(?:^|\.)(?:critic|ref|reward_model|val_kwargs|eval|evaluation|teacher|sglang|vllm|env)\.")

CONFIG_NAME = re.compile(r"(?:.*[_.-])?(?:args|config|hparams|params|metadata)\.(?:json|ya?ml|toml|bin)|recipe\.toml")
MAX_CONFIG_BYTES = 2**22
MAX_LINE = 20_000
READ_ERRORS = (OSError, ValueError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error, yaml.YAMLError)

VALUE = r"""(?:'([^']{0,200})'|"([^"]{0,200})"|([^\s,'"{}\[\]()]{1,200}))"""
# A key of a printed dict, or of YAML. Either nests by the column in which the key starts.
NESTED_SETTING = re.compile(rf"""(?:['"]([\w.-]{{1,60}})['"]|^ *(\w{{1,60}})): ?{VALUE}?""")
# key=value, `key ....... value` and --key value
FLAT_SETTING = re.compile(
    rf"(?<![\w.-])(?:([A-Za-z][\w.]{{0,80}})(?: ?= ?| \.{{3,80}} )|--([\w.-]{{1,60}})[ =](?!-)){VALUE}"
)
# Libraries that print their own settings, with names such as `seed` and `temperature`.
OTHER_LIBRARY = re.compile(r"SamplingParams|ServerArgs|LLM engine|EngineArgs|generation_config|`max_new_tokens`")


def to_recipe_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """Translate a framework's dotted settings to recipe keys, using settings.toml."""
    by_leaf = defaultdict(list)
    for key, value in config.items():
        if not OTHER_MODELS.search(key) and isinstance(value, str | int | float):
            by_leaf[key.rpartition(".")[2]].append((f".{key}", value))

    def values(*names: str) -> list[Any]:
        return [value for name in names for key, value in by_leaf[name.rpartition(".")[2]] if key.endswith(f".{name}")]

    settings = {}
    for key, names in SETTING_NAMES.items():
        valid = (converted for value in values(*names) if (converted := _convert_setting(key, value)) is not None)
        if (value := next(valid, None)) is not None:
            settings[key] = value
    # verl and slime print a KL coefficient even when the term is switched off.
    if False in values("use_kl_loss"):
        in_reward = [] if False in values("use_kl_in_reward") else values("kl_ctrl.kl_coef", "kl_coef")
        settings["algorithm.kl_coef"] = _convert_setting("algorithm.kl_coef", in_reward[0]) or 0.0 if in_reward else 0.0
    if values("n_samples_per_prompt") and (prompts := values("rollout_batch_size")):
        settings["rollout.prompts"] = _convert_setting("rollout.prompts", prompts[0])
    if True in values("megatron_cfg.enabled") and (rates := values("megatron_cfg.optimizer.lr")):
        settings["train.lr"] = _convert_setting("train.lr", rates[0])  # NeMo-RL lists the rates of both its backends.
    if settings.get("algorithm.name") == "ppo":
        settings.pop("algorithm.baseline", None)
    return {key: value for key, value in settings.items() if value is not None}


def _convert_setting(key: str, value: Any) -> Any:
    if key in CHOICES:
        # An enum prints as <SchedulerType.COSINE: 'cosine'>.
        return CHOICES[key].get(value.lower().rpartition(".")[2].rstrip(":") if isinstance(value, str) else value)
    if key == "model.name":
        return value if isinstance(value, str) and value else None
    if isinstance(value, bool | str) or not 0 <= value < 1e15 or (value == 0 and not key.endswith(MAY_BE_ZERO)):
        return None
    if key.endswith(FRACTIONAL):
        return float(value) if value <= 1e4 else None
    return int(value) if value == int(value) else None


def parse_printed_config(lines: Iterable[str]) -> dict[str, Any]:
    """Return every setting in a printed dict, YAML, a dataclass's repr, an argparse dump or a command line."""
    config: dict[str, Any] = {}
    stacks: dict[bool, list[tuple[int, str]]] = {True: [], False: []}  # other output interleaves with a dict
    for line in lines:
        if len(line) > MAX_LINE or OTHER_LIBRARY.search(line):
            continue
        for match in NESTED_SETTING.finditer(line) if ":" in line else ():
            column, key = match.start(2) if match[2] else match.start(), match[1] or match[2]
            parents = stacks[not match[1]] = [parent for parent in stacks[not match[1]] if parent[0] < column][:8]
            if (text := match[3] or match[4] or match[5]) is None:
                parents.append((column, key))
            else:
                config.setdefault(".".join([*(name for _, name in parents), key]), _parse_literal(text))
        for match in FLAT_SETTING.finditer(line):
            key = (match[1] or match[2]).replace("-", "_")
            config.setdefault(key, _parse_literal(match[3] or match[4] or match[5] or ""))
    return config


def _parse_literal(text: str) -> Any:
    with suppress(ValueError):
        return number if math.isfinite(number := float(text)) else None
    return {"true": True, "false": False, "null": None}.get(text.lower(), None if text == "None" else text)


def read_saved_config(folder: Path, names: re.Pattern[str] = CONFIG_NAME) -> dict[str, Any]:
    """Return the settings in the folder's configuration files. A file that cannot be read is skipped."""
    config: dict[str, Any] = {}
    with suppress(OSError):
        for path in sorted(folder.iterdir()):
            if names.fullmatch(path.name) and path.is_file() and path.stat().st_size <= MAX_CONFIG_BYTES:
                with suppress(*READ_ERRORS):
                    config = _read_config_file(path) | config
    return config


def _read_config_file(path: Path) -> dict[str, Any]:
    if path.suffix == ".bin":
        return _parse_training_args(path.read_bytes())
    text = to_text(path.read_bytes())
    if path.suffix in (".yaml", ".yml"):
        return _parse_yaml(text)
    tree = tomllib.loads(text) if path.suffix == ".toml" else json.loads(text)
    if not isinstance(tree, dict) or "architectures" in tree or "transformers_version" in tree:
        return {}  # a model's own config.json or generation_config.json
    if "peft_type" in tree:
        return {"lora_rank": tree.get("r"), "model_name": tree.get("base_model_name_or_path")}
    if isinstance(arguments := tree.get("args"), list):
        return parse_printed_config([" ".join(map(str, arguments))])
    return dict(flatten_config(tree))


class TextLoader(yaml.BaseLoader):
    """Builds only text, lists and mappings, so a Python tag runs nothing and `1e-6` is left to `_parse_literal`."""

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        """Read a mapping where it is defined and not at its aliases, which could multiply it without bound."""
        is_repeat = isinstance(node, yaml.MappingNode) and node in self.constructed_objects
        return None if is_repeat else super().construct_object(node, deep)


def _parse_yaml(text: str) -> dict[str, Any]:
    tree = yaml.load(text, TextLoader)
    settings = flatten_config(tree) if isinstance(tree, dict) else ()
    # W&B puts each setting under a key named `value`.
    return {re.sub(r"\.value\b", "", key): _parse_literal(value) for key, value in settings if isinstance(value, str)}


def _parse_training_args(data: bytes) -> dict[str, Any]:
    """Return each name in training_args.bin with the plain value after it. The pickle is disassembled, never run."""
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        members = [name for name in archive.namelist() if name.endswith("data.pkl")]
        pickled = archive.open(members[0]).read(MAX_CONFIG_BYTES) if members else b"."
    config: dict[str, Any] = {}
    name = ""
    for opcode, argument, _ in pickletools.genops(pickled):
        if opcode.name in ("BINPUT", "LONG_BINPUT", "MEMOIZE"):
            continue
        value: Any = {"NEWTRUE": True, "NEWFALSE": False}.get(opcode.name, argument)
        if name and value is not None and "GET" not in opcode.name and opcode.name != "GLOBAL":
            config.setdefault(name, value)
        name = value if "UNICODE" in opcode.name else ""
    return config
