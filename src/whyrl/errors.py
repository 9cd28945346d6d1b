"""The one error that users are meant to see."""

import difflib
import importlib.util
import json
from collections.abc import Iterable


class InputError(ValueError):
    """Bad input or usage. The message names the file, the place and the cure; the command line exits 2 with it."""


class PreflightFailed(InputError):
    """A run that is set up, and found unfit to begin or to go on. Nothing has crashed."""


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence to append to a message about a misspelt `word`; empty if nothing is close."""
    spellings = {name.lower(): name for name in known}
    word = word.lower()
    # One letter turns a short name into another name, as `dapo` into `dpo`, so it must be shuffled or cut short.
    alike = [name for name in spellings if len(word) > 4 or sorted(name) == sorted(word) or name.startswith(word)]
    close = difflib.get_close_matches(word, alike, n=1, cutoff=0.7)
    return f" Did you mean `{spellings[close[0]]}`?" if close else ""


def require(extra: str, *modules: str) -> None:
    """Name the install command if one of an extra's modules is missing."""
    for module in modules:
        if importlib.util.find_spec(module) is None:
            raise InputError(f"This needs {module}. {how_to_install(extra)}")


def how_to_install(extra: str) -> str:
    """From wherever this copy came, as the installer recorded it. The bare name could fetch a stranger's package."""
    from importlib.metadata import distributions

    records = (found.read_text("direct_url.json") for found in distributions(name="whyrl"))
    origin = json.loads(next(records, None) or "{}")
    if vcs := origin.get("vcs_info"):
        return f'Run: pip install "whyrl[{extra}] @ {vcs["vcs"]}+{origin["url"]}@{vcs["commit_id"]}"'
    if "archive_info" in origin:
        return f'Run: pip install "whyrl[{extra}] @ {origin["url"]}"'
    return f'In the whyrl checkout, run: pip install ".[{extra}]"'
