"""The result in words, for the terminal and the page alike.

The result for a terminal.
"""

import math
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from whyrl.doctor.report.rich_text import Trimmed, hanging, indented, line
from whyrl.formatting import counted
from whyrl.stats.intervals import Estimate

if TYPE_CHECKING:
    from whyrl.evaluation.probes.drift import Drift
    from whyrl.evaluation.probes.forks import Forks
    from whyrl.evaluation.probes.pass_at_k import Reach
    from whyrl.evaluation.probes.probe import ProbeResult
    from whyrl.evaluation.probes.weights import Weights


def figure(value: float, spec: str) -> str:
    return format(value + 0.0, spec) if math.isfinite(value) else "-"


def share(value: float) -> str:
    """Of millions of weights, a few are not none."""
    return "none" if value == 0 else "under 0.01%" if value < 1e-4 else f"{value:.2%}"


def interval(estimate: Estimate, spec: str) -> str:
    if not math.isfinite(estimate.low + estimate.high):
        return figure(estimate.mean, spec)
    return f"{figure(estimate.mean, spec)} ({figure(estimate.low, spec)} to {figure(estimate.high, spec)})"


def meaning(reach: "Reach") -> str:
    k, change = reach.curve[-1].k, reach.curve[-1].change
    match reach.verdict:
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


def of_reach(reach: "Reach") -> list[str]:
    worse = " It is right less often on the first try." if reach.curve[0].change.high < 0 else ""
    unsolved = sum(not each.base[0] and not each.trained[0] for each in reach.problems)
    beyond_both = f"; {unsolved} stayed beyond both models" if unsolved else ""
    gained, lost = (
        f"{len(side.ids)}" + (f" ({len(side.beyond_luck)} beyond luck)" if side.ids else "")
        for side in (reach.gained, reach.lost)
    )
    return [
        meaning(reach) + worse,
        f"Of {counted(len(reach.problems), 'problem')}, it gained {gained} and lost {lost}{beyond_both}.",
    ]


def of_forks(forks: "Forks") -> list[str]:
    extent = f"{counted(forks.tokens, 'token')} of the base's greedy replies to {counted(forks.spearman.n, 'problem')}"
    if not forks.mean_change.mean > 0:
        return [f"{'No log-prob changed' if forks.mean_change.mean == 0 else 'Log-probs are not finite'} on {extent}."]
    return [
        f"The tenth of tokens where the base was least sure holds {interval(forks.top_tenth, '.0%')} of the change "
        f"in log-prob, and the less sure half {interval(forks.top_half, '.0%')}.",
        f"Spearman's correlation of entropy and change is {interval(forks.spearman, '.2f')}. A token moved by "
        f"{interval(forks.mean_change, '.3g')} nats on average, over {extent}.",
        "A sure token has little room to move, so random changes to the weights also gather at the unsure ones.",
    ]


def of_weights(weights: "Weights") -> list[str]:
    total = weights.total
    if not total.changed:
        return ["The two models have the same weights."]
    if math.isnan(total.relative_l2):
        return ["Some weights are not finite."]
    return [
        f"The weights moved by {figure(total.relative_l2, '.2e')} of their norm, and {share(total.moved)} of them "
        "by more than 0.01 of their tensor's standard deviation."
    ]


def of_drift(drift: "Drift") -> list[str]:
    extent = f"{counted(drift.tokens, 'token')} of {counted(drift.kl.n, 'neutral text')}"
    if not math.isfinite(drift.kl.mean):
        return [f"Log-probs are not finite on {extent}."]
    lines = [f"KL from the base is {interval(drift.kl, '.3g')} nats a token, on {extent}."]
    if drift.residual is None:
        return [
            *lines,
            "The residual streams cannot be compared: they differ in shape, or the architecture hides them.",
        ]
    signed = [layer.signed for layer in drift.layers]
    farthest = max(range(len(signed)), key=lambda index: abs(signed[index].mean))
    return [
        *lines,
        f"Signed residual drift is {interval(drift.residual, '+.2%')} over {counted(len(signed), 'layer')}: outward in "
        f"{sum(each.low > 0 for each in signed)}, inward in {sum(each.high < 0 for each in signed)}"
        + (
            f", and largest in layer {farthest}, {interval(signed[farthest], '+.2%')}."
            if signed[farthest].mean
            else "."
        ),
    ]


def caveats(result: "ProbeResult") -> list[str]:
    notes = list(result.notes)
    if result.weights and result.weights.rounded:
        notes.append("The trained weights are in 16 bits. Rounding hides small moves, and makes an update look sparse.")
    if (result.forks or result.drift) and result.method["precision"] != "fp32":
        notes.append("The models ran in bf16, whose rounding can outweigh a small change: --set model.precision=fp32.")
    return notes


def render(result: "ProbeResult") -> RenderableType:
    return Trimmed(Group(*blocks(result)))


def blocks(result: "ProbeResult") -> Iterator[RenderableType]:
    yield hanging([(Text("base", "dim"), line(result.base)), (Text("trained", "dim"), line(result.trained))])
    if reach := result.pass_at_k:
        yield from section(f"pass@k: {reach.verdict}", of_reach(reach))
        yield table(
            ["k", "base", "trained", "difference"],
            (
                [str(at.k), interval(at.base, ".2f"), interval(at.trained, ".2f"), interval(at.change, "+.2f")]
                for at in reach.curve
            ),
        )
    if result.forks:
        yield from section("Fork tokens", of_forks(result.forks))
    if result.weights:
        yield from section("Weights", of_weights(result.weights))
        yield table(
            ["group", "weights", "relative L2", "moved", "differ"],
            (
                [name, f"{of.parameters:,}", figure(of.relative_l2, ".2e"), share(of.moved), share(of.changed)]
                for name, of in result.weights.groups.items()
            ),
        )
    if result.drift:
        yield from section("Drift", of_drift(result.drift))
    yield Text()
    yield from (line(f"Note: {note}", "yellow") for note in caveats(result))
    if result.pass_at_k or result.forks or result.drift:
        yield Text("Ranges are 95% intervals, over problems or texts.", "dim")


def section(title: str, sentences: list[str]) -> Iterator[RenderableType]:
    yield Text(f"\n{title}", "bold")
    yield from (indented(line(sentence)) for sentence in sentences)


def table(headings: list[str], rows: Iterable[list[str]]) -> RenderableType:
    grid = Table(box=None, header_style="dim", pad_edge=False)
    for index, heading in enumerate(headings):
        grid.add_column(heading, justify="right" if index else "left", overflow="fold")
    for row in rows:
        grid.add_row(*row)
    return indented(grid)
