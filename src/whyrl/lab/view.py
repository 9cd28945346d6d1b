"""The terminal shows a case's description, the curves of its runs side by side, and the doctor's diagnosis."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np
from rich.console import Console, Group, RenderableType
from rich.table import Table
from rich.text import Text

from whyrl.doctor.report import summary
from whyrl.doctor.report.curves import ends
from whyrl.doctor.report.findings import render_causes
from whyrl.doctor.report.rich_text import COLOURS, Trimmed, badge, hanging, line
from whyrl.doctor.report.sparkline import Axis, sparkline
from whyrl.doctor.report.terminal import MAX_WIDTH
from whyrl.formatting import number
from whyrl.lab.case import INJECTED, Case
from whyrl.lab.results import HELDOUT, ArmResult
from whyrl.runs import Signal
from whyrl.runs.records import Intervention

MAX_SIGNALS = 7
MAX_SPARKLINE_WIDTH = 40
LABEL_WIDTH, VALUE_WIDTH = 20, 9


def show_cases(console: Console, cases: Mapping[str, Case]) -> None:
    table = Table("case", "symptom", "fix", box=None, pad_edge=False, header_style="dim")
    for case in cases.values():
        table.add_row(Text(case.name, "bold"), case.symptom, case.remedy)
    console.print(Trimmed(table), width=min(console.width, MAX_WIDTH))
    console.print(Text("\nRun one: whyrl lab NAME --out DIR", "dim"))


def show_results(console: Console, case: Case, results: Mapping[str, ArmResult]) -> None:
    width = min(console.width, MAX_WIDTH)
    sections = {"Broken": case.story, "Fixed": case.remedy} | ({"Note": INJECTED} if case.fault else {})
    story = hanging((Text(label, "dim"), line(text)) for label, text in sections.items())
    curves = render_curves(case, results, width, console.options.ascii_only)
    view = Group(Text(case.name, "bold"), story, Text(), curves, Text(), *render_diagnosis(case, results["broken"]))
    console.print(Trimmed(view), width=width)


def show_interventions(console: Console, interventions: list[Intervention]) -> None:
    rows = [(Text(f"step {each.step}", "dim"), line(describe_intervention(each))) for each in interventions]
    view = Group(Text("\nThe guard", "bold"), hanging(rows) if rows else Text("It did not step in."))
    console.print(Trimmed(view), width=min(console.width, MAX_WIDTH))


def describe_intervention(record: Intervention) -> str:
    seen = f"Saw {record.symptom}" + (f", suspected {record.cause}" if record.cause else "")
    if record.action == "stop":
        return f"{seen}, and stopped. {record.reason}"
    return f"{seen}, went back to step {record.back_to}, and changed {record.change}."


def show_promotions(console: Console, failed_gates: Mapping[str, list[str]]) -> None:
    rows = [
        (Text(arm, "dim"), line(f"reject, for {', '.join(gates)}" if gates else "promote"))
        for arm, gates in failed_gates.items()
    ]
    console.print(Trimmed(Group(Text("\nwhyrl promote", "bold"), hanging(rows))), width=min(console.width, MAX_WIDTH))


def render_curves(case: Case, results: Mapping[str, ArmResult], width: int, ascii_only: bool) -> Table:
    """Return a table with one column per arm: its verdict, its held-out scores and a sparkline per signal."""
    runs = [result.run for result in results.values()]
    columns = max(4, min(MAX_SPARKLINE_WIDTH, (width - LABEL_WIDTH) // len(runs) - VALUE_WIDTH))
    axis = Axis(0, max(int(run.signals["reward"].steps[-1]) for run in runs), columns)
    table = Table("", *results, box=None, pad_edge=False, header_style="bold")
    table.add_row("verdict", *(badge(result.diagnosis.verdict) for result in results.values()))
    table.add_row("held-out", *(Text(f"{each.before:.0%} -> {each.after:.0%}", "bold") for each in results.values()))
    if case.regression_set:
        scores = (each.ends(case.regression_set) for each in results.values())
        table.add_row(case.regression_set, *(Text(f"{start:.0%} -> {end:.0%}", "bold") for start, end in scores))
    behaviours = (f"behaviour/{name}" for name in case.behaviours)
    names = [HELDOUT, *behaviours, *summary.signals_to_show(runs, results["broken"].diagnosis.findings)]
    shared = [name for name in dict.fromkeys(names) if all(name in run.signals for run in runs)]
    for name in shared[:MAX_SIGNALS]:
        signals = [run.signals[name] for run in runs]
        sparklines = shared_scale_sparklines(name, signals, axis, ascii_only)
        final_values = [number(ends(name, signal)[1]) for signal in signals]
        cells = zip(sparklines, final_values, strict=True)
        table.add_row(name, *(Text.assemble((drawn, "cyan"), " ", value) for drawn, value in cells))
    return table


def shared_scale_sparklines(name: str, signals: list[Signal], axis: Axis, ascii_only: bool) -> list[str]:
    """Draw the signals end to end as one sparkline and cut it apart, so that equal heights are equal values."""
    span = axis.last + 1
    steps = np.concatenate([signal.steps + index * span for index, signal in enumerate(signals)])
    joined = replace(signals[0], steps=steps, values=np.concatenate([signal.values for signal in signals]))
    joined_axis = Axis(0, span * len(signals) - 1, axis.width * len(signals))
    drawn = sparkline(name, joined, joined_axis, ascii_only=ascii_only)
    padding = len(drawn) - len(drawn.lstrip())  # Before a run's first point, the line holds the previous run's value.
    return [
        drawn[start + padding : start + axis.width].rjust(axis.width)
        for start in range(0, joined_axis.width, axis.width)
    ]


def render_diagnosis(case: Case, broken: ArmResult) -> Iterator[RenderableType]:
    """Yield the doctor's findings on the broken run, and the rank that it gives the true cause."""
    findings = summary.serious(broken.diagnosis.findings)
    yield Text("The doctor, on the broken run's metrics alone", "bold")
    if not findings:
        yield line(broken.diagnosis.summary)
    yield hanging((Text(each.id, COLOURS[each.severity]), line(each.evidence)) for each in findings)
    causes = broken.diagnosis.causes
    if causes:
        yield Group(Text(), render_causes(causes[:1]))
    ids = [cause.id for cause in causes]
    is_listed = any(cause.id == case.cause for finding in findings for cause in finding.causes)
    unranked = "lists it under a finding" if is_listed else "does not suspect it"
    rank = f"ranks it {ids.index(case.cause) + 1} of {len(ids)}" if case.cause in ids else unranked
    if ids == [case.cause]:
        rank = "suspects nothing else"
    yield Text.assemble("\nThe true cause is ", (case.cause, "bold"), f", and the doctor {rank}.")
    yield Text(f"More: whyrl explain {case.cause}", "dim")
