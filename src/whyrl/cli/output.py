"""Every command prints through these helpers: a console that interprets no markup, and strict JSON."""

import dataclasses
import io
import json
import math
import sys
from collections.abc import Mapping
from pathlib import PurePath
from typing import TYPE_CHECKING, Any

from whyrl.files.masking import masked
from whyrl.files.text import printable

if TYPE_CHECKING:
    from rich.console import Console


def console(*, stderr: bool = False) -> "Console":
    """Return a console that reads no markup. Style with `rich.text.Text`, and pass users' text through `printable`."""
    from rich.console import Console

    stream = sys.stderr if stderr else sys.stdout
    if isinstance(stream, io.TextIOWrapper):
        stream.reconfigure(errors="backslashreplace")  # a terminal that is not UTF-8 must not end the command
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def print_status(message: str) -> None:
    """Print a line on standard error, where it cannot corrupt the JSON on standard output."""
    print(f"whyrl: {printable(message)}", file=sys.stderr, flush=True)


def plain(value: Any) -> Any:
    """Return `value` in JSON's own types. NaN and infinity become null, and `internal` fields are left out."""
    if dataclasses.is_dataclass(value):
        public = (field.name for field in dataclasses.fields(value) if not field.metadata.get("internal"))
        return {name: plain(getattr(value, name)) for name in public}
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, PurePath):
        return str(value)
    if hasattr(value, "tolist"):  # NumPy's and PyTorch's arrays and scalars
        return plain(value.tolist())
    return value


def print_json(document: Any, *, one_line: bool = False) -> None:
    """Print data classes, mappings and arrays as strict JSON. It is all ASCII, so any terminal or pipe can take it."""
    print(json.dumps(masked(plain(document)), indent=None if one_line else 2, allow_nan=False), flush=True)
