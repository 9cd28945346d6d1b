"""A list or an object in a cell of a CSV file, which holds only text."""

import ast
import json
import re
from typing import Any

from whyrl.errors import InputError

START = re.compile(r"""\s*(?:[\[{]\s*["']|(?:\[\s*\]|\{\s*\})\s*$)""")
QUOTED = re.compile(r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\"""")


def decoded(cell: Any) -> Any:
    """What a cell spells in JSON, or as Python or NumPy print it, the last without commas. Any other cell stays."""
    if not isinstance(cell, str) or not START.match(cell):
        return cell
    try:
        return json.loads(cell, strict=False)
    except (ValueError, RecursionError):
        pass
    try:
        if re.fullmatch(r"\[[\s,]*\]", QUOTED.sub("", cell).strip()):
            return [ast.literal_eval(item) for item in QUOTED.findall(cell)]
        return ast.literal_eval(re.sub(r"array\((\[.*?\]),\s*dtype=object\)", r"\1", cell.strip(), flags=re.DOTALL))
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        raise InputError('starts like a list, but cannot be read. Write it as JSON: ["one", "another"]') from None
