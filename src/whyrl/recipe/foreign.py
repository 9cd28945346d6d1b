"""A TRL config or a verl command line is recognised here, so that a command which wants a recipe can say what to do."""

import re
import shlex
from pathlib import Path

from whyrl.errors import InputError

VERL_OVERRIDE = r"\+{0,2}(?:actor_rollout_ref\.[\w.]+|algorithm\.adv_estimator|data\.train_(?:files|batch_size))="
VERL_SCRIPT = re.compile(rf"(?<![\w.]){VERL_OVERRIDE}|\bverl[./][\w./]*main_\w+")
VERL_YAML = re.compile(r"""(?:^|[{,])[ \t]*["']?actor_rollout_ref[\w.]*["']?[ \t]*:""", re.MULTILINE)
TRL_KEYS = "model_name_or_path|num_generations|max_completion_length|per_device_train_batch_size|reward_funcs"
TRL_CONFIG = re.compile(rf"""(?:^|[{{,])[ \t]*["']?(?:{TRL_KEYS})["']?[ \t]*:""", re.MULTILINE)
KINDS = {VERL_YAML: "a verl config", VERL_SCRIPT: "a verl command line", TRL_CONFIG: "a TRL config"}


def refuse_foreign(path: Path, text: str) -> None:
    """Raise an error that points to the importer, if this text, which is not TOML, is another trainer's."""
    if re.search(r"^\[(model|task)\]", text, re.MULTILINE):
        return
    code = re.sub(r"(?m)^[ \t]*#.*", "", text)
    if kind := next((kind for pattern, kind in KINDS.items() if pattern.search(code)), None):
        command = f"whyrl recipes --from {shlex.quote(str(path))} > recipe.toml"
        raise InputError(f"{path} is {kind}, and not a recipe. Translate it with:\n  {command}")
