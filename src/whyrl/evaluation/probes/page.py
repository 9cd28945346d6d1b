"""The result as one HTML page that needs no network."""

from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jinja2
from plotly.offline import get_plotlyjs

from whyrl.doctor.report import page as report
from whyrl.evaluation.probes import summary

if TYPE_CHECKING:
    from whyrl.evaluation.probes.probe import ProbeResult

TEMPLATES = Path(__file__).with_name("templates")


@cache
def template() -> jinja2.Template:
    environment = report.templates().overlay(loader=jinja2.FileSystemLoader([TEMPLATES, report.TEMPLATES]))
    environment.filters = environment.filters | {"figure": summary.figure, "interval": summary.interval}
    return environment.get_template("probe.html")


def render_page(result: "ProbeResult", document: dict[str, Any]) -> str:
    """`document` is `result` as JSON, from which the charts are drawn."""
    scripts = [get_plotlyjs(), (TEMPLATES / "probe.js").read_text(encoding="utf-8")]
    return template().render(
        result=result, summary=summary, data=document, scripts=scripts, policy=report.content_policy(scripts)
    )
