"""The live page holds the latest diagnosis and the index of rollouts, and renders both for the server."""

import json
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from whyrl.doctor.audit.analysis import Audit
from whyrl.doctor.diagnosis import Diagnosis
from whyrl.doctor.forecast import Outlook
from whyrl.doctor.logs.discovery import run_root
from whyrl.doctor.logs.merge import is_dump
from whyrl.doctor.logs.rollouts import RolloutFile, find_rollouts_beside, find_rollouts_by_run
from whyrl.doctor.report.page import CHART_SCRIPTS, audit_run, page_variables, script_variables, template_environment
from whyrl.doctor.view.index import RolloutIndex
from whyrl.doctor.view.search import MAX_PAGES, PAGE_SIZE, RolloutQuery, search
from whyrl.files.text import printable
from whyrl.formatting import duration
from whyrl.runs import Run
from whyrl.runs.folder import RunFolder

MAX_ARRIVALS = 4
NO_CHARTS = {"span": [0, 0], "names": [], "charts": []}


@dataclass(frozen=True)
class Snapshot:
    """This is the rendered diagnosis. A browser that has its `version` is not sent it again."""

    version: int = 0
    title: str = "waiting for a log"
    html: str = ""
    data: dict[str, Any] = field(default_factory=lambda: NO_CHARTS)


class LivePage:
    """Background threads call the `update` methods, and the server's threads read what they leave."""

    def __init__(self, paths: list[Path], index: RolloutIndex) -> None:
        self.paths, self.index = paths, index
        self.snapshot = Snapshot()
        self.problems: dict[str, list[str]] = {}  # by the job that met them
        self._diagnosed: tuple[list[Run], list[Diagnosis], list[Outlook | None]] = [], [], []
        self._arrivals: list[tuple[float, str]] = []  # when each run's last step arrived, and its name, newest first
        self._audits: dict[str, tuple[Run, Audit | None]] = {}
        self._rollout_names: dict[Path, str] = {}  # by the folder or the log that they belong to
        self._rendered: list[object] = []  # what the snapshot was made from

    def set_diagnoses(self, runs: list[Run], diagnoses: list[Diagnosis], outlooks: list[Outlook | None]) -> None:
        """Take the runs that could be read. One whose log has gone stays as it was, so that its verdict is not lost."""
        rows = list(zip(runs, diagnoses, outlooks, strict=True))
        present = {each for run in runs for each in (run.name, _place_of(run))}
        gone = [
            (run, diagnosis, None)
            for run, diagnosis, _ in zip(*self._diagnosed, strict=True)
            if not present & {run.name, _place_of(run)} and not _has_joined(run, runs)
        ]
        self.problems["gone"] = [
            f"The log of {run.name} cannot be read now. Its diagnosis is from before that." for run, *_ in gone
        ]
        rows, now = rows + gone, time.time()
        self._diagnosed = [row[0] for row in rows], [row[1] for row in rows], [row[2] for row in rows]
        arrivals = [
            (now - run.activity.silence, f"Step {run.last_step}" + f" of {run.name}" * (len(runs) > 1))
            for run in runs
            if run.last_step is not None
        ]
        self._arrivals = sorted(arrivals, reverse=True) or self._arrivals

    def update_snapshot(self) -> None:
        """Render the diagnosis again if it, an audit or the set of runs with rollouts has changed."""
        diagnosed, audits, names = inputs = self._diagnosed, self._audits, self._rollout_names
        runs = diagnosed[0]
        if not runs or list(map(id, inputs)) == list(map(id, self._rendered)):
            return
        variables = page_variables(*diagnosed, [audits[run.name][1] if run.name in audits else None for run in runs])
        variables["data"]["rollouts"] = [root and names[root] for root in _match_rollouts(runs, list(names))]
        html = template_environment().get_template("diagnosis.html").render(variables, command="view")
        self.snapshot = Snapshot(self.snapshot.version + 1, printable(variables["title"]), html, variables["data"])
        self._rendered = list(inputs)

    def update_audits(self) -> None:
        """Audit the agents whose logs have been read again. This is slow, so the curves do not wait for it."""
        runs = [run for run in self._diagnosed[0] if run is not self._audits.get(run.name, [None])[0]]
        if audits := {run.name: (run, audit_run(run)) for run in runs if "turns" in run.signals}:
            self._audits = self._audits | audits

    def update_rollout_files(self) -> None:
        """Tell the index which files of rollouts there are now."""
        roots = _find_rollouts(self.paths)
        names = dict(self._rollout_names)
        for root in roots:
            short = printable((root if root.is_dir() else run_root(root)).resolve().name) or "rollouts"
            names.setdefault(root, printable(str(root)) if short in names.values() else short)
        self.index.track({names[root]: files for root, files in roots.items()})
        if names != self._rollout_names:
            self._rollout_names = names

    def render(self) -> str:
        scripts = script_variables((*CHART_SCRIPTS, "live.js", "rollouts.js"), is_live=True)
        return (
            template_environment().get_template("live.html").render(scripts, data=NO_CHARTS, title=self.snapshot.title)
        )

    def state_as_json(self, known_version: int) -> str:
        """Return what an open page asks for every second."""
        snapshot, now = self.snapshot, time.time()
        arrivals = (f"{step} arrived {duration(now - then)} ago." for then, step in self._arrivals[:MAX_ARRIVALS])
        state = {
            "arrival": printable(" ".join(arrivals)),
            "problems": [printable(problem) for problems in list(self.problems.values()) for problem in problems],
            "indexVersion": self.index.version,
            "snapshot": None if snapshot.version == known_version else vars(snapshot),
        }
        return json.dumps(state, allow_nan=False)

    def render_rollouts(self, query: RolloutQuery) -> str:
        runs, version = list(self.index.runs), self.index.version
        result = search(self.index, query) if runs and query.run in (None, *runs) else None
        template = template_environment().get_template("rollouts.html")
        return template.render(result=result, runs=runs, version=version, page_size=PAGE_SIZE, max_pages=MAX_PAGES)


def _place_of(run: Run) -> Path | str:
    """Return where a run is. Its name may change when another run appears, and its log with each checkpoint."""
    return run.folder or (run.name if run.log is None else run_root(run.log) / run.log.name)


def _has_joined(run: Run, others: list[Run]) -> bool:
    """Return whether a run of rollouts alone has become part of another, whose log appeared after them."""
    return is_dump(run) and any(run.samples[0] in other.samples for other in others if not is_dump(other))


def _find_rollouts(paths: list[Path]) -> dict[Path, list[RolloutFile]]:
    """Return each file once, under its run's folder or log. The files of a shell's glob count as their folder's."""
    roots: dict[Path, list[RolloutFile]] = {}
    seen: set[Path] = set()
    for path in paths:
        found = find_rollouts_by_run(path)
        if path.is_file():
            is_series = any(file.step is not None for file in found.get(path, ()))
            found = {path.parent if is_series else path: found.get(path) or find_rollouts_beside(path)}
        for root, files in found.items():
            if new := [file for file in files if file.path.absolute() not in seen]:
                roots.setdefault(root, []).extend(new)
                seen.update(file.path.absolute() for file in new)
    return roots


def _match_rollouts(runs: list[Run], roots: list[Path]) -> list[Path | None]:
    """Return for each run the innermost of `roots` that holds its log, unless that holds another run's too.

    A lone run gets the lone root, wherever that is.
    """

    def root_of(run: Run) -> Path | None:
        log = (RunFolder(run.folder).metrics if run.folder else run.log or Path("/")).absolute()
        holding = [root for root in roots if log.is_relative_to(root.absolute())]
        return max(holding, key=lambda root: len(root.absolute().parts), default=None)

    if len(runs) == len(roots) == 1:
        return [roots[0]]
    matched = list(map(root_of, runs))
    return [root if matched.count(root) == 1 else None for root in matched]
