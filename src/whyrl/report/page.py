"""One HTML page that needs no network: charts, story, findings and samples, for one run or several."""

import base64
import hashlib
from pathlib import Path
from typing import Any

import jinja2
from plotly.offline import get_plotlyjs

from whyrl.doctor.diagnosis import Diagnosis
from whyrl.files.text import printable
from whyrl.report import overlay, words
from whyrl.report.charts import Chart, charts
from whyrl.report.recovery import accounts
from whyrl.report.samples import exhibits
from whyrl.runs import Run

TEMPLATES = Path(__file__).with_name("templates")


def render_page(runs: list[Run], diagnoses: list[Diagnosis]) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(TEMPLATES),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"number": words.number, "abridge": words.abridge, "visible": _visible}
    environment.globals |= {"words": words, "overlay": overlay, "exhibits": exhibits, "accounts": accounts, "zip": zip}
    environment.policies["json.dumps_kwargs"] = {"allow_nan": False, "separators": (",", ":")}
    drawn = charts(runs, diagnoses)
    scripts = [get_plotlyjs(), (TEMPLATES / "charts.js").read_text(encoding="utf-8")] if drawn else []
    return environment.get_template("page.html").render(
        runs=runs,
        diagnoses=diagnoses,
        charts=drawn,
        data=_chart_data(runs, diagnoses, drawn),
        scripts=scripts,
        policy=_policy(scripts),
    )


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


def _policy(scripts: list[str]) -> str:
    """Has the browser itself refuse every request, and every script but ours."""
    digests = [base64.b64encode(hashlib.sha256(script.encode()).digest()).decode() for script in scripts]
    allowed = " ".join(f"'sha256-{digest}'" for digest in digests) or "'none'"
    return f"default-src 'none'; style-src 'unsafe-inline'; img-src data:; script-src {allowed}"
