"""These are the steps of `whyrl doctor`, which `--watch` repeats: read, diagnose, print, and write the files."""

from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from whyrl.cli.output import console, plain, print_json, print_status
from whyrl.doctor.diagnose import diagnose_run
from whyrl.doctor.diagnosis import Diagnosis
from whyrl.doctor.forecast import Outlook, outlook_of
from whyrl.doctor.logs import read
from whyrl.doctor.logs.linking import find_bare_rollouts, link_rollouts, without_rotated_parts
from whyrl.doctor.logs.reading import number_namesakes
from whyrl.doctor.report.files import read_manifest, write_postmortem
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
    forecast: int | None = None  # the step to forecast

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
    """The diagnoses of all paths. `sources`, `runs`, `diagnoses` and `outlooks` each have one item per run."""

    sources: list[Path]
    runs: list[Run]
    diagnoses: list[Diagnosis]
    errors: list[ReadError]
    outlooks: list[Outlook]
    forecast_step: int | None = None  # None where no step was asked for, and each outlook is for the planned steps

    @property
    def asked_outlooks(self) -> list[Outlook]:
        """Return the outlooks if a forecast was asked for. Otherwise only the page shows them."""
        return [] if self.forecast_step is None else self.outlooks

    @property
    def page_outlooks(self) -> list[Outlook | None]:
        """Return the outlooks that a page shows: those that were asked for, and those of runs that are still going."""
        shown = [self.forecast_step is not None or run.activity.status == "running" for run in self.runs]
        return [outlook if is_shown else None for outlook, is_shown in zip(self.outlooks, shown, strict=True)]

    def to_json(self) -> dict[str, Any]:
        runs = plain(self.diagnoses)
        for run, outlook in zip(runs, self.asked_outlooks, strict=False):
            run["forecast"] = outlook.forecast
            run["outlook"] = {key: getattr(outlook, key) for key in ("reason", "seconds_left", "zero_variance")}
        return {"format_version": FORMAT_VERSION, "runs": runs, "errors": self.errors}


def read_and_diagnose(request: DoctorRequest) -> DoctorResult:
    """Diagnose every run under the paths. A path that cannot be read becomes an error, and does not stop the others."""
    paths, errors = without_rotated_parts(list(dict.fromkeys(request.paths))), list[ReadError]()
    rollouts = {path: files for path in paths if paths[1:] and (files := find_bare_rollouts(path, request.mapping))}
    found = _read_paths([path for path in paths if path not in rollouts], request, errors)
    linked: list[Path] = []
    if len(found) == 1 and rollouts:
        run, linked = link_rollouts(found[0][1], rollouts)
        found = [(found[0][0], run)]
    others = _read_paths([path for path in rollouts if path not in linked], request, errors)
    found = sorted(found + others, key=lambda each: paths.index(each[0]))
    named = number_namesakes(_with_unique_names(found))
    runs = [run if request.until is None else run.until(request.until) for run in named]
    diagnoses = [diagnose_run(run) for run in runs]
    outlooks = [outlook_of(run, request.forecast) for run in runs]
    sources = [path for path, _ in found]
    return DoctorResult(sources, runs, diagnoses, errors, outlooks, request.forecast)


def _read_paths(paths: list[Path], request: DoctorRequest, errors: list[ReadError]) -> list[tuple[Path, Run]]:
    found = []
    for path in paths:
        try:
            found += [(path, run) for run in read(path, request.mapping)]
        except InputError as error:
            errors.append(ReadError(path, str(error)))
        except OSError as error:
            errors.append(ReadError(path, f"{error.filename or path}: {error.strerror}. Check the path."))
    return found


def _with_unique_names(found: list[tuple[Path, Run]]) -> list[Run]:
    """Return the runs, with the path added to every name that several of them share."""
    uses = Counter(run.name for _, run in found)
    return [
        replace(run, name=str(path) if str(path).endswith(run.name) else f"{path}: {run.name}")
        if uses[run.name] > 1
        else run
        for path, run in found
    ]


def print_result(result: DoctorResult, request: DoctorRequest) -> None:
    if result.runs and request.as_json:
        print_json(result.to_json())
    elif result.runs:
        show_result(result, request)
    for error in result.errors:
        print_status(error.message)


def show_result(result: DoctorResult, request: DoctorRequest) -> None:
    from whyrl.doctor.report.terminal import show_diagnoses

    show_diagnoses(console(), result.runs, result.diagnoses, result.asked_outlooks, verbose=request.verbose)


def write_files(result: DoctorResult, request: DoctorRequest) -> None:
    if not result.runs:
        return
    if request.html:
        from whyrl.doctor.report.page import render_page

        write_output(request.html, render_page(result.runs, result.diagnoses, result.page_outlooks))
    if request.postmortem:
        write_output(request.postmortem, _render_postmortems(result), write_postmortem)


def _render_postmortems(result: DoctorResult) -> str:
    from whyrl.doctor.report.postmortem import render_postmortem

    postmortems = []
    for source, run, diagnosis in zip(result.sources, result.runs, result.diagnoses, strict=True):
        # A manifest.json beside another framework's log, or above several runs, may describe anything.
        is_own = run.framework == "whyrl" and result.sources.count(source) == 1
        manifest = read_manifest(source if source.is_dir() else source.parent) if is_own else None
        postmortems.append(render_postmortem(run, diagnosis, manifest))
    return "\n".join(postmortems)


def exit_status(diagnoses: list[Diagnosis]) -> int:
    """Return the exit status of the worst verdict. An unfinished run counts as a failure."""
    if any(diagnosis.is_unfinished for diagnosis in diagnoses):
        return 1
    verdicts = {diagnosis.verdict for diagnosis in diagnoses}
    return next(status for verdict, status in EXIT_STATUS.items() if verdict in verdicts)
