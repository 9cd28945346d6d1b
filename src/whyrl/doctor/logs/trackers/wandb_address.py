"""Recognise the address of a W&B run among the paths that a command is given."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

from whyrl.errors import InputError

# `Path` has turned the two slashes after the scheme into one.
ADDRESS = re.compile(r"(?:https?|wandb):/|(?:www\.)?wandb\.ai/", re.IGNORECASE)
NAME = r"(?!\.+/)([^/?#\\:]+)"
SHORT_FORM = re.compile(rf"wandb:/+{NAME}/{NAME}/(?:runs/)?{NAME}/", re.IGNORECASE)
WEB_FORM = re.compile(
    rf"(?:https?:/+)?(?:[^/]*@)?([^/]+)(?:/wandb)??/{NAME}/{NAME}(?:/(?:groups|sweeps)/[^/]+)?/runs/{NAME}/.*",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class RunAddress:
    entity: str
    project: str
    id: str
    host: str = ""  # as the address names it. It never decides where a request goes

    def __str__(self) -> str:
        return f"wandb://{self.entity}/{self.project}/{self.id}"


def is_address(path: Path) -> bool:
    return ADDRESS.match(path.as_posix()) is not None and not os.path.exists(path)  # noqa: PTH110 (it never raises)


def parse_address(path: Path) -> RunAddress:
    """Return the run that an address names, whichever of its tabs and views that shows."""
    text = unquote(re.split("[?#]", path.as_posix())[0]).rstrip("/") + "/"
    if short := SHORT_FORM.fullmatch(text):
        return RunAddress(*short.groups())
    if (web := WEB_FORM.fullmatch(text)) and not text.lower().startswith("wandb:"):
        return RunAddress(web[2], web[3], web[4], web[1].lower())
    raise InputError(
        f"{text.replace(':/', '://', 1)[:-1]}: this is not the address of a W&B run. "
        "Give https://wandb.ai/ENTITY/PROJECT/runs/ID or wandb://ENTITY/PROJECT/ID, or download the log."
    )
