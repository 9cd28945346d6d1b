"""One HTML page that needs no network: charts, story, findings and samples, for one run or several.

Which completions to show: a few from before the trouble began, and a few from after.
"""

import base64
import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import jinja2
from plotly.offline import get_plotlyjs

from whyrl.doctor import run_records
from whyrl.doctor.audit.analysis import Audit, audit
from whyrl.doctor.audit.episodes import EpisodeReader, Logged
from whyrl.doctor.diagnosis import Diagnosis
from whyrl.doctor.report import audit_summary, summary, transcript
from whyrl.doctor.report import charts as overlay
from whyrl.doctor.report.charts import Chart, charts, heat_map
from whyrl.doctor.report.interventions import accounts
from whyrl.errors import InputError
from whyrl.files.text import printable
from whyrl.runs import Run, Sample

SHOWN = 3

Paid = TypeVar("Paid", Sample, Logged)

TEMPLATES = Path(__file__).with_name("templates")
MAX_AUDITED_STEPS = 200  # a watch rewrites the page again and again


@dataclass(frozen=True)
class SampleSection:
    heading: str
    samples: list[Sample]
    episodes: Sequence[Logged] = ()  # an agent's, whole. They are shown in place of the samples


def exhibits(samples: list[Sample], onset: int | None, logbook: EpisodeReader | None = None) -> list[SampleSection]:
    """The last step before `onset` beside the last of all. With no such step, the first beside the last."""
    steps = sorted({sample.step for sample in samples if sample.step is not None})
    if not steps:
        return [SampleSection("From the log", _spread(samples))] if samples else []
    early = max((step for step in steps[:-1] if onset is not None and step < onset), default=steps[0])
    return [
        SampleSection(
            _heading(step, onset),
            _spread([sample for sample in samples if sample.step == step]),
            _spread(list(logbook.read(step))) if logbook and step in logbook.files else [],
        )
        for step in sorted({early, steps[-1]})
    ]


def _heading(step: int, onset: int | None) -> str:
    if onset is None:
        return f"Step {step}"
    return f"{'Before' if step < onset else 'After'} the onset: step {step}"


def _spread(samples: list[Paid]) -> list[Paid]:
    """The best paid, the median and the worst paid, so that nobody picks the examples to suit the story."""
    ranked = sorted(samples, key=_pay, reverse=True)
    places = {round(place * (len(ranked) - 1) / (SHOWN - 1)) for place in range(SHOWN)}
    return [ranked[place] for place in sorted(places) if ranked]


def _pay(sample: Sample | Logged) -> float:
    return -math.inf if sample.reward is None or math.isnan(sample.reward) else sample.reward


def render_page(runs: list[Run], diagnoses: list[Diagnosis]) -> str:
    drawn, maps = charts(runs, diagnoses), [heat_map(run) for run in runs]
    ours = [(TEMPLATES / name).read_text(encoding="utf-8") for name in ("charts.js", "layers.js")]
    scripts = [get_plotlyjs(), *ours] if drawn or any(maps) else []
    logbooks = [EpisodeReader.at(run.folder) if run.folder and "turns" in run.signals else None for run in runs]
    page = templates().get_template("page.html")
    return page.render(
        runs=runs,
        diagnoses=diagnoses,
        charts=drawn,
        heat_maps=maps,
        logbooks=logbooks,
        audits=[_audit(logbook, run) for logbook, run in zip(logbooks, runs, strict=True)],
        data=_chart_data(runs, diagnoses, drawn) | {"heatMaps": [each and each.grids for each in maps]},
        scripts=scripts,
        policy=content_policy(scripts),
    )


def render_audit(audited: Audit) -> str:
    return templates().get_template("audit_page.html").render(audit=audited, policy=content_policy([]))


def _audit(logbook: EpisodeReader | None, run: Run) -> Audit | None:
    try:
        return audit(logbook.thinned(summary.last_step(run), MAX_AUDITED_STEPS)) if logbook else None
    except InputError:  # the rollouts have been deleted, and the rest of the page is still worth having
        return None


@cache
def templates() -> jinja2.Environment:
    """Shared, so not to be changed: compiling takes longer than rendering, and a watch renders many times."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(TEMPLATES),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"number": summary.number, "abridge": summary.abridge, "visible": _visible}
    environment.globals |= {
        "words": summary,
        "overlay": overlay,
        "exhibits": exhibits,
        "accounts": accounts,
        "zip": zip,
    }
    environment.globals |= {"audit_words": audit_summary, "audit_charts": audit_summary, "dialogue": transcript}
    environment.globals["preflight_evidence"] = run_records.evidence
    environment.policies["json.dumps_kwargs"] = {"allow_nan": False, "separators": (",", ":")}
    return environment


def _visible(text: object) -> str:
    """A browser would hide control characters, or let them reverse the text around them."""
    return printable(str(text).replace("\r\n", "\n"))


def _chart_data(runs: list[Run], diagnoses: list[Diagnosis], drawn: list[Chart]) -> dict[str, Any]:
    steps = [step for run in runs for path in (run, *run.abandoned.values()) for step in summary.span(path) or ()]
    return {
        "span": [min(steps, default=0), max(steps, default=0)],
        "lastGood": [None if each.verdict == "healthy" else each.last_good_step for each in diagnoses],
        "restarts": [[int(step) for step in run.restarts] for run in runs],
        "rollbacks": [[each.back_to for each in run.interventions if each.action == "rollback"] for run in runs],
        "charts": [chart.curves for chart in drawn],
    }


def content_policy(scripts: list[str]) -> str:
    """Has the browser itself refuse every request, and every script but ours."""
    digests = [base64.b64encode(hashlib.sha256(script.encode()).digest()).decode() for script in scripts]
    allowed = " ".join(f"'sha256-{digest}'" for digest in digests) or "'none'"
    return f"default-src 'none'; style-src 'unsafe-inline'; img-src data:; script-src {allowed}"
