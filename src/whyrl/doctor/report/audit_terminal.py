"""An audit on a terminal, in one screen; and one transcript, whole."""

from collections.abc import Iterator, Sequence
from typing import TypeVar

import numpy as np
from rich.console import Console, ConsoleOptions, Group, RenderableType
from rich.table import Table
from rich.text import Text

from whyrl.doctor.audit.analysis import Audit, Behaviour, Measure, Tool
from whyrl.doctor.audit.episodes import SOLVED, Logged
from whyrl.doctor.report import audit_summary as say
from whyrl.doctor.report import summary, transcript
from whyrl.doctor.report.rich_text import Trimmed, cut, hanging, line
from whyrl.doctor.report.sparkline import Axis, sparkline
from whyrl.doctor.report.terminal import MAX_WIDTH, MIN_HEIGHT
from whyrl.files.text import printable
from whyrl.runs import Signal

Row = tuple[Measure | None, list[Text], Text]  # what its sparkline shows, its cells, and what follows them
Kind = TypeVar("Kind", bound=Measure)
ENTRY_STYLES = {"system": "dim", "user": "", "model": "bold", "call": "cyan", "result": "dim", "error": "red"}
DIFF_STYLES = {"file": "bold", "hunk": "cyan", "added": "green", "removed": "red", "": ""}
PAYOFF = "{:>4} {:>4} {:>5} {:>5}"


def show(console: Console, audit: Audit, *, verbose: bool = False) -> None:
    options = console.options.update_width(min(console.width, MAX_WIDTH))
    # From most to least: how many behaviours, how many of each other kind, and whether there are blank lines.
    rooms = [(None, None, True), (None, None, False), *((max(8, 2 * n), n, False) for n in range(6, 1, -1))]
    for behaviours, others, gaps in [*rooms, *((n, 2, False) for n in range(7, 2, -1))]:
        view = Group(*_view(audit, options, behaviours, others, gaps=gaps, verbose=verbose))
        if verbose or len(console.render_lines(view, options)) < max(console.height, MIN_HEIGHT):
            break
    console.print(Trimmed(view), width=options.max_width)


def _view(
    audit: Audit, options: ConsoleOptions, behaviours: int | None, others: int | None, *, gaps: bool, verbose: bool
) -> Iterator[RenderableType]:
    yield Text.assemble(line(audit.name, "bold"), (f" ({say.extent(audit)})", "dim"))
    yield line(say.summary(audit))
    pay = ("", "") if audit.is_evaluation else ("paid", "adv.")
    sections: list[tuple[str, str, Sequence[Measure], int | None]] = [
        ("Overall", "", audit.measures, others),
        ("Behaviour", PAYOFF.format("with", "w/o", *pay), audit.behaviours, behaviours),
        ("Tool calls", "errors", audit.tools, others),
        ("Stop", "", [each for each in audit.stops if each.name != "stop" or verbose], others),
        ("Failure", "latest (--show)", audit.failures, others and others + 1),
    ]
    rows: list[Row] = []
    for heading, tail, measures, most in sections:
        if measures:
            shown = _most_telling(measures, most)
            more = f" (+{len(measures) - len(shown)})" * (len(shown) < len(measures))
            headings = [Text(heading + more, "bold"), *(Text(each, "dim") for each in _headings(audit) if not rows)]
            rows += [(None, [], Text())] * gaps + [(None, headings, Text(tail, "dim"))]
            rows += [(each, _cells(audit, each, options), _tail(audit, each)) for each in shown]
    yield from _table(audit, rows, options)
    if gaps:
        yield Text()
    footer = [("Note", note) for note in audit.notes]
    if verbose:
        footer += [
            ("Error", f"{tool.name}: {summary.abridge(tool.last_error, 200)}")
            for tool in audit.tools
            if tool.last_error
        ]
    if gaps and audit.behaviours:
        advantage = "" if audit.is_evaluation else " adv.: its extra reward within a group."
        footer.append(("Key", f"with, w/o: success with and without it.{advantage}"))
    footer.append(("More", f"--show EPISODE, --html FILE{', -v' * (not verbose)}. {say.windows(audit)}"))
    yield hanging((Text(label, "dim"), line(text, "" if label == "Note" else "dim")) for label, text in footer)


def _most_telling(measures: Sequence[Kind], most: int | None) -> list[Kind]:
    """In their order. Of behaviours, those that changed or are paid for stay longest."""

    def is_dull(each: Measure) -> tuple[bool, bool]:
        if not isinstance(each, Behaviour):
            return False, False
        return each.trend == "unresolved" and not each.paid, each.overall.mean == 0

    kept = {each.name for each in sorted(measures, key=is_dull)[:most]}
    return [each for each in measures if each.name in kept]


def _headings(audit: Audit) -> list[str]:
    return ["early", "late", "change", ""] if audit.late_steps else ["mean", "95% interval"]


def _cells(audit: Audit, measure: Measure, options: ConsoleOptions) -> list[Text]:
    name = Text(" ") + cut(measure.name, max(14, options.max_width // 6))
    if not audit.late_steps:
        return [name, Text(say.mean(measure.overall)), Text(say.interval(measure.overall), "dim")]
    is_change = measure.trend != "unresolved"
    change = Text(say.interval(measure.change, "+").replace(" to ", ".."), "" if is_change else "dim")
    levels = [Text(say.mean(each)) for each in (measure.early, measure.late)]
    return [name, *levels, change, Text(measure.trend * is_change, "bold yellow")]


def _tail(audit: Audit, measure: Measure) -> Text:
    if isinstance(measure, Behaviour):
        successes = map(say.mean, (measure.success_with, measure.success_without))
        return Text(PAYOFF.format(*successes, say.pay(measure), say.advantage(measure)))
    if isinstance(measure, Tool):
        return line(f"{say.errors(measure)} of {measure.calls:,}", "red") if measure.errors else Text()
    if any(measure is failure for failure in audit.failures):
        episode = audit.examples[measure.name][-1]
        return line(episode.address) + Text(" ") + line((episode.line.error or episode.line.completion)[:200], "dim")
    if any(measure is stop for stop in audit.stops):
        return Text(transcript.STOPS.get(measure.name, ""), "dim")
    return Text()


def _table(audit: Audit, rows: list[Row], options: ConsoleOptions) -> Iterator[Text]:
    """The sparklines take the width that is left, and go if there is none."""
    columns = range(1 + len(_headings(audit)))
    widths = [max(cells[column].cell_len for _, cells, _ in rows if len(cells) > column) for column in columns]
    gap = Text(" " if options.max_width < 100 else "  ")
    spare = options.max_width - sum(widths) - len(gap) * (len(widths) + 1) - len(PAYOFF.format(*"    "))
    spark = min(40, spare, 4 * len(audit.stretches)) if audit.late_steps and spare >= 5 else 0
    for measure, cells, tail in rows:
        cells = [*cells, *(Text() for _ in widths[len(cells) :])]
        for column, (cell, width) in enumerate(zip(cells, widths, strict=True)):
            cell.align("right" if column else "left", width)
        if spark:
            cells.insert(1, Text(_course(measure, spark, options) if measure else " " * spark, "cyan"))
        row = gap.join([*cells, tail])
        row.truncate(options.max_width, overflow="crop" if options.ascii_only else "ellipsis")
        yield row


def _course(measure: Measure, width: int, options: ConsoleOptions) -> str:
    known = {index: each.mean for index, each in enumerate(measure.curve) if each}
    if not known:
        return " " * width
    signal = Signal("", np.array(list(known)), np.array(list(known.values())))
    top = say.top(measure) if min(known.values()) >= 0 else 0
    return sparkline("reward", signal, Axis(0, len(measure.curve) - 1, width), ascii_only=options.ascii_only, top=top)


def show_episode(console: Console, episode: Logged) -> None:
    problem = f"(problem {episode.line.id})" if episode.line.id is not None else ""
    outcome = line(episode.outcome, "bold green" if episode.outcome == SOLVED else "bold red")
    parts: list[RenderableType] = [
        Text(" ").join([Text(f"Episode {episode.address}", "bold"), outcome, line(problem, "dim")])
    ]
    parts += [line(", ".join(told)) for told in (transcript.facts(episode), transcript.behaviours(episode)) if told]
    if episode.line.error:
        parts.append(line(episode.line.error, "red"))
    for turn in transcript.turns(episode):
        parts += [Text(), *([_turn_heading(turn)] if turn.number and episode.is_agent else []), _entries(turn)]
    if (patch := transcript.patch(episode)) is not None:
        parts += [Text(), Text("Patch" if patch.strip() else "The patch is empty.", "bold")]
        parts += [_verbatim(row, DIFF_STYLES[kind]) for kind, row in transcript.diff_lines(patch) if patch.strip()]
    console.print(Trimmed(Group(*parts)))


def _turn_heading(turn: transcript.Turn) -> Text:
    return Text.assemble(
        (f"Turn {turn.number}", "bold"),
        f"  reward {summary.number(turn.reward)}" * bool(turn.reward),
        f"  verifier {summary.number(turn.verifier)}" * (turn.verifier is not None),
        ("  <- it went wrong here" * turn.went_wrong, "bold red"),
    )


def _entries(turn: transcript.Turn) -> Table:
    """Every line of text stands right of the labels, so that none can pass for a label or a heading."""
    rows = []
    for entry in turn.entries:
        style = ENTRY_STYLES[entry.kind]
        lead = line(f"{entry.label}:", f"bold {style}") + Text(" ") if entry.label else Text()
        text = _verbatim(entry.text.rstrip(), "" if entry.kind == "model" else style) or Text("(nothing)", "dim")
        rows.append((Text(f"  {entry.kind:<6}", style), Text.assemble(lead, text, overflow="fold")))
    return hanging(rows)


def _verbatim(text: str, style: str) -> Text:
    """With its lines and indentation, and nothing that could steer a terminal."""
    return Text(printable(text.replace("\r\n", "\n")).expandtabs(4), style, overflow="fold")
