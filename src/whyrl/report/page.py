"""One HTML page that needs no network: charts, story, findings and samples, for one run or several."""

import base64
import hashlib
from functools import cache
from pathlib import Path
from typing import Any

import jinja2
from plotly.offline import get_plotlyjs

from whyrl.audit.analysis import Audit, audit
from whyrl.audit.episodes import Logbook
from whyrl.doctor import preflight
from whyrl.doctor.diagnosis import Diagnosis
from whyrl.errors import InputError
from whyrl.files.text import printable
from whyrl.report import audit_charts, audit_words, dialogue, overlay, words
from whyrl.report.charts import Chart, charts
from whyrl.report.heat_map import heat_map
from whyrl.report.recovery import accounts
from whyrl.report.samples import exhibits
from whyrl.runs import Run

TEMPLATES = Path(__file__).with_name("templates")
MAX_AUDITED_STEPS = 200  # a watch rewrites the page again and again


def render_page(runs: list[Run], diagnoses: list[Diagnosis]) -> str:
    drawn, maps = charts(runs, diagnoses), [heat_map(run) for run in runs]
    ours = [(TEMPLATES / name).read_text(encoding="utf-8") for name in ("charts.js", "layers.js")]
    scripts = [get_plotlyjs(), *ours] if drawn or any(maps) else []
    logbooks = [Logbook.at(run.folder) if run.folder and "turns" in run.signals else None for run in runs]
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


def _audit(logbook: Logbook | None, run: Run) -> Audit | None:
    try:
        return audit(logbook.thinned(words.last_step(run), MAX_AUDITED_STEPS)) if logbook else None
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
    environment.filters |= {"number": words.number, "abridge": words.abridge, "visible": _visible}
    environment.globals |= {"words": words, "overlay": overlay, "exhibits": exhibits, "accounts": accounts, "zip": zip}
    environment.globals |= {"audit_words": audit_words, "audit_charts": audit_charts, "dialogue": dialogue}
    environment.globals["preflight_evidence"] = preflight.evidence
    environment.policies["json.dumps_kwargs"] = {"allow_nan": False, "separators": (",", ":")}
    return environment


def _visible(text: object) -> str:
    """A browser would hide control characters, or let them reverse the text around them."""
    return printable(str(text).replace("\r\n", "\n"))


def _chart_data(runs: list[Run], diagnoses: list[Diagnosis], drawn: list[Chart]) -> dict[str, Any]:
    steps = [step for run in runs for path in (run, *run.abandoned.values()) for step in words.span(path) or ()]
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
