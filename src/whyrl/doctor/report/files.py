"""A run's report.html and postmortem.md are written here, without overwriting anything that a user wrote."""

import hashlib
import itertools
import json
from pathlib import Path
from typing import Any

from whyrl.doctor.diagnosis import Diagnosis
from whyrl.files.atomic import write_atomically
from whyrl.files.targets import is_replaceable
from whyrl.runs import Run

# A postmortem's last line holds a digest of the rest, which tells whether anybody has edited it.
DIGEST_MARKER = "\n<!-- whyrl replaces this file unless you edit it: "


def write_reports(folder: Path, run: Run, diagnosis: Diagnosis) -> None:
    """Write report.html into a run's folder, and postmortem.md if the run broke or the guard intervened."""
    from whyrl.doctor.report.page import render_page
    from whyrl.doctor.report.postmortem import mark_closed, render_postmortem

    postmortem = folder / "postmortem.md"
    if diagnosis.verdict == "broken" or run.interventions:
        write_postmortem(postmortem, render_postmortem(run, diagnosis, read_manifest(folder)))
    elif earlier := _read_if_unedited(postmortem):
        write_postmortem(postmortem, mark_closed(earlier, run, diagnosis))
    write_atomically(report_path(folder), render_page([run], [diagnosis]))


def report_path(folder: Path) -> Path:
    """Return where the page goes. Another trainer's folder may already have a report.html of its own."""
    return folder / ("report.html" if is_replaceable(folder / "report.html", "doctor") else "whyrl-report.html")


def write_postmortem(path: Path, text: str) -> None:
    """Write a postmortem. An earlier one that was edited holds its owner's notes, so it gets a numbered name."""
    if path.is_file() and path.stat().st_size and _read_if_unedited(path) is None:
        numbered = (path.with_stem(f"{path.stem}-{number}") for number in itertools.count(1))
        path.rename(next(name for name in numbered if not name.exists()))
    write_atomically(path, _append_digest(text))


def _append_digest(text: str) -> str:
    return f"{text}{DIGEST_MARKER}{hashlib.sha256(text.encode(errors='replace')).hexdigest()[:16]} -->\n"


def _read_if_unedited(path: Path) -> str | None:
    """Return the postmortem's text if nobody has edited it, and otherwise None."""
    whole = path.read_text(encoding="utf-8", errors="replace") if path.is_file() else ""
    text = whole.rpartition(DIGEST_MARKER)[0]
    return text if _append_digest(text) == whole else None


def read_manifest(folder: Path) -> dict[str, Any] | None:
    """Return the folder's manifest, or None if it is unreadable. A postmortem is worth having without one."""
    try:
        manifest = json.loads((folder / "manifest.json").read_bytes())
    except (OSError, ValueError, RecursionError):
        return None
    return manifest if isinstance(manifest, dict) else None
