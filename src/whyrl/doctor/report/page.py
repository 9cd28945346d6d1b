"""The HTML report is one offline page with the charts, story, findings and samples of one run or several."""

import base64
import hashlib
import math
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import jinja2
from plotly.offline import get_plotlyjs

from whyrl.doctor import run_records
from whyrl.doctor.audit.analysis import Audit, audit_episodes
from whyrl.doctor.audit.episodes import EpisodeReader, Logged
from whyrl.doctor.diagnosis import Diagnosis
from whyrl.doctor.forecast import Forecast, Outlook
from whyrl.doctor.report import audit_summary, summary, transcript
from whyrl.doctor.report.charts import Chart, build_charts, build_heat_map
from whyrl.doctor.report.differences import compare_at_matched_steps, compare_settings
from whyrl.doctor.report.interventions import summarize_interventions
from whyrl.errors import InputError
from whyrl.files.text import printable
from whyrl.formatting import abridge, counted, figure, join_to_fit, number, step_range
from whyrl.runs import Run, Sample

TEMPLATES = Path(__file__).with_name("templates")
CHART_SCRIPTS = ("charts.js", "layers.js")
TITLE_ORDER = ("broken", "stalled", "at-risk", "inconclusive", "not-rl", "healthy")
REWRITE_SECONDS, STALE_SECONDS = 60, 180  # A watch writes its page at least this often, and a page this old is stale.
SAMPLES_SHOWN = 3  # samples per step
MAX_AUDITED_STEPS = 200  # `--watch` rewrites the page again and again

Rewarded = TypeVar("Rewarded", Sample, Logged)


@dataclass(frozen=True)
class SampleSection:
    heading: str
    samples: list[Sample]
    episodes: Sequence[Logged] = ()  # an agent's whole episodes, which are shown in place of the samples

    @property
    def caption(self) -> str:
        shown: Sequence[Logged | Sample] = self.episodes or self.samples
        noun, rewards = "episodes" if self.episodes else "completions", {each.reward for each in shown}
        if not any(map(_is_scored, shown)):
            return f"These {noun} have no logged reward."
        if len(rewards) == 1:
            return f"No scored {noun[:-1]} here has another reward than {number(rewards.pop())}."
        return f"The {noun} with the highest{', the median' * (len(shown) > 2)} and the lowest reward."


def render_page(
    runs: list[Run], diagnoses: list[Diagnosis], outlooks: Sequence[Outlook | None] = (), *, is_watched: bool = False
) -> str:
    """Return the offline page. With `is_watched`, it reloads itself, since its file will be written again."""
    variables = page_variables(runs, diagnoses, outlooks, [audit_run(run) for run in runs])
    variables["data"]["staleAt"] = time.time() + STALE_SECONDS if is_watched else None
    names = (*CHART_SCRIPTS, "reload.js") if variables["charts"] or is_watched else ()
    page = template_environment().get_template("page.html")
    return page.render(
        variables | script_variables(names), written=time.strftime("%Y-%m-%d %H:%M:%S %Z") if is_watched else ""
    )


def page_variables(
    runs: list[Run], diagnoses: list[Diagnosis], outlooks: Sequence[Outlook | None], audits: list[Audit | None]
) -> dict[str, Any]:
    """Return what a page needs to include `diagnosis.html`."""
    return {
        **chart_variables(runs, diagnoses, forecasts=[each.forecast if each else None for each in outlooks]),
        "title": _describe_verdicts(diagnoses),
        "readers": [_episode_reader(run) for run in runs],
        "outlooks": outlooks or [None] * len(runs),
        "differences": compare_settings(runs) if len(runs) > 1 else None,
        "matched": compare_at_matched_steps(runs) if len(runs) > 1 else [],
        "audits": audits,
    }


def chart_variables(
    runs: list[Run], diagnoses: list[Diagnosis], first: str = "", forecasts: Sequence[Forecast | None] = ()
) -> dict[str, Any]:
    """Return what a page needs to include `signals.html`. The chart of the signal `first` leads."""
    drawn = sorted(build_charts(runs, diagnoses, forecasts), key=lambda chart: chart.signal != first)
    heat_maps = [build_heat_map(run) for run in runs]
    return {
        "runs": runs,
        "diagnoses": diagnoses,
        "charts": drawn,
        "heat_maps": heat_maps,
        "data": _chart_data(runs, diagnoses, drawn) | {"heatMaps": [each and each.grids for each in heat_maps]},
    }


@cache
def script_variables(names: tuple[str, ...], *, is_live: bool = False) -> dict[str, Any]:
    """Return the named scripts after Plotly, and the policy that allows them. A live page may also ask its server."""
    scripts = [get_plotlyjs(), *((TEMPLATES / name).read_text(encoding="utf-8") for name in names)] if names else []
    return {"scripts": scripts, "policy": content_policy(scripts) + "; connect-src 'self'" * is_live}


def render_audit(result: Audit) -> str:
    return template_environment().get_template("audit_page.html").render(audit=result, policy=content_policy([]))


def audit_run(run: Run) -> Audit | None:
    """Return the audit of an agent that whyrl trained, or None for any other run."""
    try:
        reader = _episode_reader(run)
        return audit_episodes(reader.thinned(summary.last_step(run), MAX_AUDITED_STEPS)) if reader else None
    except InputError:  # the rollouts have been deleted, and the rest of the page is still worth having
        return None


def _episode_reader(run: Run) -> EpisodeReader | None:
    with suppress(InputError):  # the folder may have gone since it was read
        return EpisodeReader.at(run.folder) if run.folder and "turns" in run.signals else None
    return None


def _describe_verdicts(diagnoses: list[Diagnosis]) -> str:
    """Return the page's title. The verdict leads, since a tab shows only the start."""
    verdicts = [each.verdict + ", unfinished" * each.is_unfinished for each in diagnoses]
    if len(diagnoses) == 1:
        return f"{verdicts[0]}: {diagnoses[0].name}"
    worst_first = sorted(verdicts, key=lambda verdict: TITLE_ORDER.index(verdict.partition(",")[0]))
    return "; ".join(f"{count} {verdict}" for verdict, count in Counter(worst_first).items())


@cache
def template_environment() -> jinja2.Environment:
    """Return the shared environment, which callers must not change. It is cached, since `--watch` renders often."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(TEMPLATES),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"number": number, "figure": figure, "abridge": abridge, "visible": _visible}
    environment.filters |= {"counted": counted, "join_to_fit": join_to_fit, "evidence": run_records.evidence}
    environment.globals |= {"summary": summary, "audit_summary": audit_summary, "transcript": transcript, "zip": zip}
    environment.globals |= {each.__name__: each for each in (step_range, choose_samples, summarize_interventions)}
    environment.policies["json.dumps_kwargs"] = {"allow_nan": False, "separators": (",", ":")}
    return environment


def _visible(text: object, is_content: bool = False) -> str:
    """Escape control characters, which a browser would hide or let reverse the text around them."""
    return printable(str(text).replace("\r\n", "\n"), is_content=is_content)


def _chart_data(runs: list[Run], diagnoses: list[Diagnosis], drawn: list[Chart]) -> dict[str, Any]:
    steps = [step for run in runs for path in (run, *run.abandoned.values()) for step in summary.step_span(path) or ()]
    return {
        "names": [printable(run.name) for run in runs],
        "span": [min(steps, default=0), max(steps, default=0)],
        "lastGood": [None if each.verdict == "healthy" else each.last_good_step for each in diagnoses],
        "restarts": [[int(step) for step in run.restarts] for run in runs],
        "rollbacks": [[each.back_to for each in run.interventions if each.action == "rollback"] for run in runs],
        "charts": [chart.curves for chart in drawn],
    }


def content_policy(scripts: list[str]) -> str:
    """Return a Content-Security-Policy under which the browser refuses every request, and every script but ours."""
    digests = [base64.b64encode(hashlib.sha256(script.encode()).digest()).decode() for script in scripts]
    allowed = " ".join(f"'sha256-{digest}'" for digest in digests) or "'none'"
    return f"default-src 'none'; style-src 'unsafe-inline'; img-src data:; script-src {allowed}"


def choose_samples(
    samples: list[Sample], onset: int | None, reader: EpisodeReader | None = None
) -> list[SampleSection]:
    """Choose samples from the last step before `onset`, or else from the first step, and from the final step."""
    steps = sorted({sample.step for sample in samples if sample.step is not None})
    if not steps:
        return [SampleSection("From the log", _pick_best_median_worst(samples))] if samples else []
    early = max((step for step in steps[:-1] if onset is not None and step < onset), default=steps[0])
    return [
        SampleSection(
            _section_heading(step, onset),
            _pick_best_median_worst([sample for sample in samples if sample.step == step]),
            _pick_best_median_worst(list(reader.read(step))) if reader and step in reader.files else [],
        )
        for step in sorted({early, steps[-1]})
    ]


def _section_heading(step: int, onset: int | None) -> str:
    if onset is None:
        return f"Step {step}"
    return f"{'Before' if step < onset else 'After'} the onset: step {step}"


def _pick_best_median_worst(samples: list[Rewarded]) -> list[Rewarded]:
    """Return the samples with the highest, median and lowest reward, so that none is picked to suit the story."""
    ranked = sorted(filter(_is_scored, samples), key=lambda sample: sample.reward or 0.0, reverse=True) or samples
    ranks = {round(rank * (len(ranked) - 1) / (SAMPLES_SHOWN - 1)) for rank in range(SAMPLES_SHOWN)}
    return [ranked[rank] for rank in sorted(ranks) if ranked]


def _is_scored(sample: Sample | Logged) -> bool:
    return sample.reward is not None and not math.isnan(sample.reward)
