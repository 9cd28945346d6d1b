"""The probe's result is shown on the terminal and as an offline HTML page, in the same words."""

import math
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import jinja2
from plotly.offline import get_plotlyjs
from rich.console import Console, RenderableType
from rich.text import Text

from whyrl.doctor.report import page
from whyrl.doctor.report.rich_text import indented, labelled, line, print_view, table
from whyrl.evaluation.probes.drift import DriftResult
from whyrl.evaluation.probes.forks import ForkResult
from whyrl.evaluation.probes.pass_at_k import PassAtKResult
from whyrl.evaluation.probes.probe import ProbeResult
from whyrl.evaluation.probes.weights import WeightsResult
from whyrl.formatting import counted, figure, mean_with_interval

TEMPLATES = Path(__file__).with_name("templates")


def show_result(console: Console, result: ProbeResult) -> None:
    print_view(console, *_render_sections(result))


def render_page(result: ProbeResult, document: dict[str, Any]) -> str:
    """Return the HTML page. `document` is `result` as JSON, from which the charts are drawn."""
    scripts = [get_plotlyjs(), (TEMPLATES / "probe.js").read_text(encoding="utf-8")]
    values = {"result": result, "notes": collect_notes(result), "sentences": _describe_parts(result), "data": document}
    return _load_template().render(values, scripts=scripts, policy=page.content_policy(scripts))


@cache
def _load_template() -> jinja2.Template:
    environment = page.template_environment().overlay(loader=jinja2.FileSystemLoader([TEMPLATES, page.TEMPLATES]))
    environment.filters = environment.filters | {"with_interval": mean_with_interval, "fraction": _format_fraction}
    return environment.get_template("probe.html")


def _render_sections(result: ProbeResult) -> Iterator[RenderableType]:
    sentences = _describe_parts(result)

    def section(title: str, part: str) -> list[RenderableType]:
        return [Text(f"\n{title}", "bold"), *(indented(line(sentence)) for sentence in sentences[part])]

    yield labelled([("base", result.base), ("trained", result.trained)])
    if result.pass_at_k:
        yield from section(f"pass@k: {result.pass_at_k.verdict}", "pass_at_k")
        rows = [
            [str(at.k), *map(mean_with_interval, (at.base, at.trained, at.change), (".2f", ".2f", "+.2f"))]
            for at in result.pass_at_k.curve
        ]
        yield indented(table(["k", "base", "trained", "difference"], rows))
    if result.forks:
        yield from section("Fork tokens", "forks")
    if result.weights:
        yield from section("Weights", "weights")
        rows = [
            [
                name,
                f"{each.parameters:,}",
                figure(each.relative_l2, ".2e"),
                *map(_format_fraction, (each.moved, each.changed)),
            ]
            for name, each in result.weights.groups.items()
        ]
        yield indented(table(["group", "weights", "relative L2", "moved", "differ"], rows))
    if result.drift:
        yield from section("Drift", "drift")
    yield Text()
    yield from (line(f"Note: {note}", "yellow") for note in collect_notes(result))
    if result.pass_at_k or result.forks or result.drift:
        yield Text("Ranges are 95% intervals, over problems or texts.", "dim")


def _describe_parts(result: ProbeResult) -> dict[str, list[str]]:
    return {
        "pass_at_k": _describe_pass_at_k(result.pass_at_k) if result.pass_at_k else [],
        "forks": _describe_forks(result.forks) if result.forks else [],
        "weights": _describe_weights(result.weights) if result.weights else [],
        "drift": _describe_drift(result.drift) if result.drift else [],
    }


def _explain_verdict(result: PassAtKResult) -> str:
    """Return the sentence that explains the pass@k verdict."""
    k, change = result.curve[-1].k, result.curve[-1].change
    match result.verdict:
        case "expanded":
            return f"Within {k} tries it solves more problems than the base would within {2 * k}."
        case "narrowed":
            return f"Within {k} tries it solves fewer problems than the base, with no clear gain on the first."
        case "sharpened" if change.high < 0:
            return f"It is right more often on the first try, but within {k} tries it solves fewer problems."
        case "sharpened":
            return f"It is right more often on the first try, but {k} tries let the base make up ground."
    if change.low > 0:
        return f"It solves more problems within {k} tries, but the base's curve is still rising. Raise --samples."
    return "These samples cannot tell sharpening from expansion. More problems (--limit) might."


def _describe_pass_at_k(result: PassAtKResult) -> list[str]:
    worse = " It is right less often on the first try." if result.curve[0].change.high < 0 else ""
    unsolved = sum(not each.base[0] and not each.trained[0] for each in result.problems)
    by_neither = f"; {unsolved} stayed unsolved by both models" if unsolved else ""
    gained, lost = (
        f"{len(side.ids)}" + (f" ({len(side.beyond_luck)} beyond luck)" if side.ids else "")
        for side in (result.gained, result.lost)
    )
    return [
        _explain_verdict(result) + worse,
        f"Of {counted(len(result.problems), 'problem')}, it gained {gained} and lost {lost}{by_neither}.",
    ]


def _describe_forks(forks: ForkResult) -> list[str]:
    extent = f"{counted(forks.tokens, 'token')} of the base's greedy replies to {counted(forks.spearman.n, 'problem')}"
    if not forks.mean_change.mean > 0:
        return [f"{'No log-prob changed' if forks.mean_change.mean == 0 else 'Log-probs are not finite'} on {extent}."]
    return [
        f"The tenth of tokens with the highest base entropy holds {mean_with_interval(forks.top_tenth, '.0%')} of the "
        f"change in log-prob, and the top half {mean_with_interval(forks.top_half, '.0%')}.",
        f"Spearman's correlation of entropy and change is {mean_with_interval(forks.spearman, '.2f')}. A token moved "
        f"by {mean_with_interval(forks.mean_change, '.3g')} nats on average, over {extent}.",
        "A low-entropy token has little room to move, so even random weight changes show most on high-entropy ones.",
    ]


def _describe_weights(weights: WeightsResult) -> list[str]:
    total = weights.total
    if not total.changed:
        return ["The two models have the same weights."]
    if math.isnan(total.relative_l2):
        return ["Some weights are not finite."]
    return [
        f"The weights moved by {figure(total.relative_l2, '.2e')} of their norm, and {_format_fraction(total.moved)} "
        "of them by more than 0.01 of their tensor's standard deviation."
    ]


def _describe_drift(drift: DriftResult) -> list[str]:
    extent = f"{counted(drift.tokens, 'token')} of {counted(drift.kl.n, 'neutral text')}"
    if not math.isfinite(drift.kl.mean):
        return [f"Log-probs are not finite on {extent}."]
    kl = f"KL from the base is {mean_with_interval(drift.kl, '.3g')} nats per token, on {extent}."
    if drift.residual is None:
        return [kl, "The residual streams cannot be compared: they differ in shape, or the architecture hides them."]
    signed = [layer.signed for layer in drift.layers]
    top = max(range(len(signed)), key=lambda index: abs(signed[index].mean))
    largest = f", and largest in layer {top}, {mean_with_interval(signed[top], '+.2%')}" if signed[top].mean else ""
    directions = f"outward in {sum(each.low > 0 for each in signed)}, inward in {sum(each.high < 0 for each in signed)}"
    residual = f"{mean_with_interval(drift.residual, '+.2%')} over {counted(len(signed), 'layer')}"
    return [kl, f"Signed residual drift is {residual}: {directions}{largest}."]


def collect_notes(result: ProbeResult) -> list[str]:
    """Return the result's notes, with warnings about rounding."""
    notes = list(result.notes)
    if result.weights and result.weights.rounded:
        notes.append("The trained weights are in 16 bits. Rounding hides small moves, and makes an update look sparse.")
    if (result.forks or result.drift) and result.method["precision"] != "fp32":
        notes.append("The models ran in bf16, whose rounding can outweigh a small change: --set model.precision=fp32.")
    return notes


def _format_fraction(value: float) -> str:
    """Format a fraction of the weights. A few among millions are not shown as none."""
    return "none" if value == 0 else "under 0.01%" if value < 1e-4 else f"{value:.2%}"
