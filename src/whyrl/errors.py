"""The one error that users are meant to see."""

import difflib
import importlib.util
from collections.abc import Iterable


class InputError(ValueError):
    """Bad input or usage. The message names the file, the place and the cure; the command line exits 2 with it."""


class Refusal(InputError):
    """A run that is set up, and measured unfit to begin. Nothing has crashed."""


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence to append to a message about a misspelt `word`; empty if nothing is close."""
    spellings = {name.lower(): name for name in known}
    close = difflib.get_close_matches(word.lower(), spellings, n=1)
    return f" Did you mean `{spellings[close[0]]}`?" if close else ""


def require(extra: str, *modules: str) -> None:
    """Name the install command if one of an extra's modules is missing."""
    for module in modules:
        if importlib.util.find_spec(module) is None:
            raise InputError(f'This needs {module}. In the whyrl checkout, run: pip install ".[{extra}]"')
