"""The errors that users are meant to see, and helpers for their messages."""

import difflib
import importlib.util
import json
from collections.abc import Iterable


class InputError(ValueError):
    """The input or usage is bad. The message names the file, the place and the fix, and the command exits with 2."""


class PreflightFailed(InputError):
    """A check found that a run should not start or continue. Nothing has crashed."""


class RankLostError(RuntimeError):
    """Another rank has died, failed or stopped answering. This process's own traceback would say nothing of why."""


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """Return a sentence that suggests the known name closest to `word`, or "" if none is close."""
    spellings = {name.lower(): name for name in known}
    word = word.lower()
    # One letter turns a short name into another name, as `dapo` into `dpo`, so accept only an anagram or a prefix.
    candidates = [name for name in spellings if len(word) > 4 or sorted(name) == sorted(word) or name.startswith(word)]
    close = difflib.get_close_matches(word, candidates, n=1, cutoff=0.7)
    return f" Did you mean `{spellings[close[0]]}`?" if close else ""


def require(extra: str, *modules: str) -> None:
    """Raise an error that gives the install command if one of an extra's modules is missing."""
    for module in modules:
        if importlib.util.find_spec(module) is None:
            raise InputError(f"This needs {module}. {how_to_install(extra)}")


def how_to_install(extra: str) -> str:
    """Return a pip command for this copy's recorded origin, since the bare name could fetch a stranger's package."""
    from importlib.metadata import distributions

    records = (found.read_text("direct_url.json") for found in distributions(name="whyrl"))
    origin = json.loads(next(records, None) or "{}")
    if vcs := origin.get("vcs_info"):
        return f'Run: pip install "whyrl[{extra}] @ {vcs["vcs"]}+{origin["url"]}@{vcs["commit_id"]}"'
    if "archive_info" in origin:
        return f'Run: pip install "whyrl[{extra}] @ {origin["url"]}"'
    return f'In the whyrl checkout, run: pip install ".[{extra}]"'
