"""Terminal, Markdown and HTML views of a diagnosis."""

import itertools
import json
from pathlib import Path
from typing import Any

from whyrl.doctor.diagnosis import Diagnosis
from whyrl.files.atomic import write_atomically
from whyrl.runs import Run


def write_reports(folder: Path, run: Run, diagnosis: Diagnosis) -> None:
    """Write report.html into a run's folder, and postmortem.md if the run broke."""
    from whyrl.report.page import render_page
    from whyrl.report.postmortem import render_postmortem

    write_atomically(folder / "report.html", render_page([run], [diagnosis]))
    if diagnosis.verdict == "broken":
        write_postmortem(folder / "postmortem.md", render_postmortem(run, diagnosis, manifest_in(folder)))


def write_postmortem(path: Path, text: str) -> None:
    """An earlier, different postmortem may hold its owner's notes, so it is kept under a numbered name."""
    if path.is_file() and path.read_bytes() not in (b"", text.encode()):
        numbered = (path.with_stem(f"{path.stem}-{number}") for number in itertools.count(1))
        path.rename(next(name for name in numbered if not name.exists()))
    write_atomically(path, text)


def manifest_in(folder: Path) -> dict[str, Any] | None:
    """None if the folder has no readable manifest: a postmortem is worth having without one."""
    try:
        manifest = json.loads((folder / "manifest.json").read_bytes())
    except (OSError, ValueError, RecursionError):
        return None
    return manifest if isinstance(manifest, dict) else None
