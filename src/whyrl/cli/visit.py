"""One visit of the doctor: read every path, examine every run, and hand out the results."""

from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from whyrl.cli.output import console, print_json, tell
from whyrl.doctor.diagnose import diagnose_run
from whyrl.doctor.diagnosis import Diagnosis
from whyrl.doctor.logs import read
from whyrl.doctor.report.files import manifest_in, write_postmortem
from whyrl.errors import InputError
from whyrl.files.targets import require_writable, write_output
from whyrl.runs import Run

FORMAT_VERSION = 1
# From the worst verdict to the best.
EXIT_STATUS = {"broken": 1, "stalled": 1, "inconclusive": 3, "not-rl": 3, "at-risk": 0, "healthy": 0}


@dataclass(frozen=True)
class DoctorRequest:
    paths: list[Path]
    mapping: dict[str, str]
    until: int | None
    html: Path | None
    postmortem: Path | None
    as_json: bool
    verbose: bool

    def check_outputs(self) -> None:
        if self.html:
            require_writable(self.html, self.paths, "doctor", "--html")
        if self.postmortem:
            require_writable(self.postmortem, self.paths, "postmortem", "--postmortem")
        if self.html and self.html == self.postmortem:
            raise InputError(f"--html and --postmortem both name {self.html}. Give each its own file.")


@dataclass(frozen=True)
class ReadError:
    path: Path
    message: str


@dataclass(frozen=True)
class DoctorResult:
    sources: list[Path]  # a run, as are the next two
    runs: list[Run]
    diagnoses: list[Diagnosis]
    unread: list[ReadError]

    def document(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, "runs": self.diagnoses, "errors": self.unread}


def exit_status(diagnoses: list[Diagnosis]) -> int:
    if any(diagnosis.is_unfinished for diagnosis in diagnoses):
        return 1
    verdicts = {diagnosis.verdict for diagnosis in diagnoses}
    return next(status for verdict, status in EXIT_STATUS.items() if verdict in verdicts)


def examine_paths(request: DoctorRequest) -> DoctorResult:
    """A path that cannot be read is set aside, and costs the others nothing."""
    found: list[tuple[Path, Run]] = []
    unread = []
    for path in dict.fromkeys(request.paths):
        try:
            found += [(path, run) for run in read(path, request.mapping)]
        except InputError as error:
            unread.append(ReadError(path, str(error)))
        except OSError as error:
            unread.append(ReadError(path, f"{error.filename or path}: {error.strerror}. Check the path."))
    runs = [run if request.until is None else run.until(request.until) for run in _named_apart(found)]
    return DoctorResult([path for path, _ in found], runs, [diagnose_run(run) for run in runs], unread)


def _named_apart(found: list[tuple[Path, Run]]) -> list[Run]:
    """Runs that share a name take their path into it."""
    uses = Counter(run.name for _, run in found)
    return [
        replace(run, name=str(path) if str(path).endswith(run.name) else f"{path}: {run.name}")
        if uses[run.name] > 1
        else run
        for path, run in found
    ]


def show(visit: DoctorResult, request: DoctorRequest) -> None:
    if visit.runs and request.as_json:
        print_json(visit.document())
    elif visit.runs:
        show_on_terminal(visit, verbose=request.verbose)
    for unread in visit.unread:
        tell(unread.message)


def show_on_terminal(visit: DoctorResult, *, verbose: bool) -> None:
    from whyrl.doctor.report import terminal

    out = console()
    if len(visit.runs) > 1:
        terminal.show_table(out, visit.runs, visit.diagnoses)
        if not verbose:
            return
    for run, diagnosis in zip(visit.runs, visit.diagnoses, strict=True):
        if len(visit.runs) > 1:
            out.print("\n")
        terminal.show(out, run, diagnosis, verbose=verbose)


def write_files(visit: DoctorResult, request: DoctorRequest) -> None:
    if not visit.runs:
        return
    if request.html:
        from whyrl.doctor.report.page import render_page

        write_output(request.html, render_page(visit.runs, visit.diagnoses))
    if request.postmortem:
        write_output(request.postmortem, _postmortems(visit), write_postmortem)


def _postmortems(visit: DoctorResult) -> str:
    from whyrl.doctor.report.postmortem import render_postmortem

    records = []
    for source, run, diagnosis in zip(visit.sources, visit.runs, visit.diagnoses, strict=True):
        # A manifest.json beside another framework's log, or above several runs, may describe anything.
        is_own = run.framework == "whyrl" and visit.sources.count(source) == 1
        manifest = manifest_in(source if source.is_dir() else source.parent) if is_own else None
        records.append(render_postmortem(run, diagnosis, manifest))
    return "\n".join(records)
