"""The terminal shows an audit on one screen, or one whole transcript."""

import re
from collections.abc import Iterator, Sequence
from typing import TypeVar

import numpy as np
from rich.console import Console, ConsoleOptions, Group, RenderableType
from rich.table import Table
from rich.text import Text

from whyrl.doctor.audit.analysis import Audit, BehaviourMeasure, Measure, ToolUse
from whyrl.doctor.audit.episodes import SOLVED, Logged
from whyrl.doctor.mining.results import Example, LearnedPattern
from whyrl.doctor.report import audit_summary, transcript
from whyrl.doctor.report.audit_summary import (
    format_advantage,
    format_errors,
    format_interval,
    format_mean,
    format_weight,
)
from whyrl.doctor.report.rich_text import MAX_WIDTH, cut, fits_on_screen, hanging, labelled, line, print_view
from whyrl.doctor.report.sparkline import Axis, sparkline
from whyrl.files.text import printable
from whyrl.formatting import abridge, number
from whyrl.runs import Signal

Row = tuple[Measure | None, list[Text], Text]  # what its sparkline shows, its cells, and what follows them
AnyMeasure = TypeVar("AnyMeasure", bound=Measure)
ENTRY_STYLES = {"system": "dim", "user": "", "model": "bold", "call": "cyan", "result": "dim", "error": "red"}
DIFF_STYLES = {"file": "bold", "hunk": "cyan", "added": "green", "removed": "red", "": ""}
MAX_PATTERNS = 5
OUTCOME_COLUMNS = "{:>4} {:>4} {:>6} {:>5}"


def show_audit(console: Console, audit: Audit, *, verbose: bool = False) -> None:
    """Print the audit, with fewer and fewer rows until it fits on the screen, unless `verbose`."""
    options = console.options.update_width(min(console.width, MAX_WIDTH))
    # Each layout gives the most behaviours, the most rows of each other kind, and whether there are blank lines.
    layouts = [(None, None, True), (None, None, False), *((max(8, 2 * n), n, False) for n in range(6, 1, -1))]
    for behaviours, others, gaps in [*layouts, *((n, 2, False) for n in range(7, 2, -1))]:
        view = Group(*_render_audit(audit, options, behaviours, others, gaps=gaps, verbose=verbose))
        if verbose or fits_on_screen(console, view, options):
            break
    print_view(console, view)


def _render_audit(
    audit: Audit, options: ConsoleOptions, behaviours: int | None, others: int | None, *, gaps: bool, verbose: bool
) -> Iterator[RenderableType]:
    yield Text.assemble(line(audit.name, "bold"), (f" ({audit_summary.describe_extent(audit)})", "dim"))
    yield line(audit_summary.summarize(audit))
    yield from _render_patterns(audit, options, others, gaps=gaps, verbose=verbose)
    reward_headings = ("", "") if audit.is_evaluation else ("reward", "adv.")
    sections: list[tuple[str, str, Sequence[Measure], int | None]] = [
        ("Overall", "", audit.measures, others),
        ("Behaviour", OUTCOME_COLUMNS.format("with", "w/o", *reward_headings), audit.behaviours, behaviours),
        ("Tool calls", "errors", audit.tools, others),
        ("Stop", "", [each for each in audit.stops if each.name != "stop" or verbose], others),
        ("Failure", "latest (--show)", audit.failures, others and others + 1),
    ]
    rows: list[Row] = []
    for heading, tail, measures, limit in sections:
        if measures:
            shown = _most_important(measures, limit)
            more = f" (+{len(measures) - len(shown)})" * (len(shown) < len(measures))
            headings = [Text(heading + more, "bold"), *(Text(each, "dim") for each in _headings(audit) if not rows)]
            rows += [(None, [], Text())] * gaps + [(None, headings, Text(tail, "dim"))]
            rows += [(each, _render_cells(audit, each, options), _render_tail(audit, each)) for each in shown]
    yield from _align_rows(audit, rows, options)
    if gaps:
        yield Text()
    footer = [("Note", note) for note in audit.notes]
    if verbose:
        errors = (f"{tool.name}: {abridge(tool.last_error, 200)}" for tool in audit.tools if tool.last_error)
        footer += [("Error", error) for error in errors]
    if gaps and audit.behaviours:
        advantage = "" if audit.is_evaluation else " adv.: its extra reward within a group."
        footer.append(("Key", f"with, w/o: success with and without it.{advantage}"))
    windows = audit_summary.describe_windows(audit)
    confirm = ", --confirm" * (bool(audit.learned) and not any(each.confirmation for each in audit.learned))
    footer.append(("More", f"--show EPISODE, --html FILE{confirm}{', -v' * (not verbose)}. {windows}"))
    yield labelled((label, line(text, "" if label == "Note" else "dim")) for label, text in footer)


def _render_patterns(
    audit: Audit, options: ConsoleOptions, limit: int | None, *, gaps: bool, verbose: bool
) -> Iterator[RenderableType]:
    """Render each learned or unclear pattern with examples, and name the intended ones."""
    rows: list[tuple[Text, RenderableType]] = []
    shown = audit.learned[: limit or (None if verbose else MAX_PATTERNS)]
    for pattern in shown:
        verdict = pattern.confirmation.describe() if pattern.confirmation else ""
        facts = line(f"{audit_summary.describe_effect(pattern)} {pattern.remark} {verdict}")
        examples = pattern.examples[: None if verbose else int(limit is None or pattern is shown[0])]
        quoted = [_render_example(each, options.max_width - len("Intended ")) for each in examples]
        rows.append((Text("Learned", "bold yellow"), Group(_render_heading(pattern, options), facts, *quoted)))
    if more := len(audit.learned) - len(shown):
        rows.append((Text(), Text(f"and {more} more (-v)", "dim")))
    unclear = audit.with_success[: None if limit is None else int(not shown)]
    if unclear and limit is not None and limit <= 2:  # The screen is nearly full.
        name = line(unclear[0].pattern, "bold", is_content=True)
        rows, unclear = [*rows, (Text("Unclear", "bold"), name + Text(" grew along with success (-v)"))], []
    for pattern in unclear:
        doubt = audit_summary.WITH_SUCCESS * (pattern is unclear[-1])
        facts = line(f"{audit_summary.describe_with_success(pattern)} {doubt}")
        examples = pattern.examples[: None if verbose else 1]
        quoted = [_render_example(each, options.max_width - len("Intended ")) for each in examples]
        rows.append((Text("Unclear", "bold"), Group(_render_heading(pattern, options), facts, *quoted)))
    if verbose:
        intended = [f"{each.pattern}. {audit_summary.describe_effect(each)} {each.remark}" for each in audit.intended]
    else:
        intended = ["; ".join(f"{each.pattern}, {each.direction} by {each.component}" for each in audit.intended)]
    rows += [
        (Text("Intended", "dim"), line(text, "dim", is_content=True)) for text in intended if text and limit is None
    ]
    if rows:
        yield from [Text()] * gaps
        yield hanging(rows)


def _render_heading(pattern: LearnedPattern, options: ConsoleOptions) -> Text:
    name = line(pattern.pattern, "bold", is_content=True)
    return Text("  ").join([name, Text(_draw_pattern(pattern, options), "cyan")])


def _render_example(example: Example, width: int) -> Text:
    """Render an excerpt on one line, with its address and with the pattern in view."""
    before, match, after = (
        printable(re.sub(r"\s+", " ", each), is_content=True) for each in (example.before, example.match, example.after)
    )
    before = f"…{before[-width // 3 :]}" if match and len(before) > width // 3 else before
    row = Text.assemble((f"{example.address} {before}", "dim"), (match, "bold"), (after, "dim"), no_wrap=True)
    row.truncate(width, overflow="crop")
    return row


def _draw_pattern(pattern: LearnedPattern, options: ConsoleOptions) -> str:
    points = len(pattern.curve)
    signal, top = Signal("", np.arange(points), np.array(pattern.curve)), audit_summary.pattern_polyline(pattern).high
    return sparkline("reward", signal, Axis(0, points - 1, points), ascii_only=options.ascii_only, top=top)


def _most_important(measures: Sequence[AnyMeasure], limit: int | None) -> list[AnyMeasure]:
    """Keep `limit` measures, in their order. Behaviours that changed or are rewarded are the last to be dropped."""

    def drop_priority(each: Measure) -> tuple[bool, bool]:
        if not isinstance(each, BehaviourMeasure):
            return False, False
        return each.trend == "unresolved" and not each.paid, each.overall.mean == 0

    kept = {each.name for each in sorted(measures, key=drop_priority)[:limit]}
    return [each for each in measures if each.name in kept]


def _headings(audit: Audit) -> list[str]:
    return ["early", "late", "change", ""] if audit.late_steps else ["mean", "95% interval"]


def _render_cells(audit: Audit, measure: Measure, options: ConsoleOptions) -> list[Text]:
    width = max(14, options.max_width // 4)
    name = Text(" ") + cut(measure.name.removeprefix("reward/") if len(measure.name) > width else measure.name, width)
    if not audit.late_steps:
        return [name, Text(format_mean(measure.overall)), Text(format_interval(measure.overall), "dim")]
    is_change = measure.trend != "unresolved"
    change = Text(format_interval(measure.change, "+").replace(" to ", ".."), "" if is_change else "dim")
    levels = [Text(format_mean(each)) for each in (measure.early, measure.late)]
    return [name, *levels, change, Text(measure.trend * is_change, "bold yellow")]


def _render_tail(audit: Audit, measure: Measure) -> Text:
    """Return what follows a measure's numbers: its outcomes, its errors or an example, depending on its kind."""
    if isinstance(measure, BehaviourMeasure):
        successes = map(format_mean, (measure.success_with, measure.success_without))
        return Text(OUTCOME_COLUMNS.format(*successes, format_weight(measure), format_advantage(measure)))
    if isinstance(measure, ToolUse):
        return line(f"{format_errors(measure)} of {measure.calls:,}", "red") if measure.errors else Text()
    if any(measure is failure for failure in audit.failures):
        episode = audit.examples[measure.name][-1]
        text = line(episode.line.error or episode.line.completion, "dim", is_content=not episode.line.error)
        return line(episode.address) + Text(" ") + text[:200]
    if any(measure is stop for stop in audit.stops):
        return Text(transcript.STOPS.get(measure.name, ""), "dim")
    return Text()


def _align_rows(audit: Audit, rows: list[Row], options: ConsoleOptions) -> Iterator[Text]:
    """Align the rows. The sparklines take the width that is left, and are dropped if there is none."""
    columns = range(1 + len(_headings(audit)))
    widths = [max(cells[column].cell_len for _, cells, _ in rows if len(cells) > column) for column in columns]
    gap = Text(" " if options.max_width < 100 else "  ")
    spare = options.max_width - sum(widths) - len(gap) * (len(widths) + 1) - len(OUTCOME_COLUMNS.format(*"    "))
    spark = min(40, spare, 4 * len(audit.stretches)) if audit.late_steps and spare >= 5 else 0
    for measure, cells, tail in rows:
        cells = [*cells, *(Text() for _ in widths[len(cells) :])]
        for column, (cell, width) in enumerate(zip(cells, widths, strict=True)):
            cell.align("right" if column else "left", width)
        if spark:
            cells.insert(1, Text(_draw_sparkline(measure, spark, options) if measure else " " * spark, "cyan"))
        row = gap.join([*cells, tail])
        row.truncate(options.max_width, overflow="crop" if options.ascii_only else "ellipsis")
        yield row


def _draw_sparkline(measure: Measure, width: int, options: ConsoleOptions) -> str:
    known = {index: each.mean for index, each in enumerate(measure.curve) if each}
    if not known:
        return " " * width
    signal = Signal("", np.array(list(known)), np.array(list(known.values())))
    top = audit_summary.chart_top(measure) if min(known.values()) >= 0 else 0
    return sparkline("reward", signal, Axis(0, len(measure.curve) - 1, width), ascii_only=options.ascii_only, top=top)


def show_episode(console: Console, episode: Logged) -> None:
    problem = f"(problem {episode.line.id})" if episode.line.id is not None else ""
    outcome = line(episode.outcome, "bold green" if episode.outcome == SOLVED else "bold red")
    heading = Text(" ").join([Text(f"Episode {episode.address}", "bold"), outcome, line(problem, "dim")])
    parts: list[RenderableType] = [heading]
    facts = (transcript.describe_result(episode), transcript.describe_behaviours(episode))
    parts += [line(", ".join(phrases)) for phrases in facts if phrases]
    if episode.line.error:
        parts.append(line(episode.line.error, "red"))
    for turn in transcript.split_turns(episode):
        headings = [_render_turn_heading(turn)] if turn.number and episode.is_agent else []
        parts += [Text(), *headings, _render_entries(turn)]
    if (patch := transcript.find_patch(episode)) is not None:
        parts += [Text(), Text("Patch" if patch.strip() else "The patch is empty.", "bold")]
        rows = transcript.classify_diff_lines(patch) if patch.strip() else []
        parts += [_verbatim(row, DIFF_STYLES[kind], is_content=True) for kind, row in rows]
    if evidence := transcript.find_evidence(episode):
        parts += [Text(), Text("Evidence", "bold"), line(evidence)]
    print_view(console, *parts, max_width=console.width)


def _render_turn_heading(turn: transcript.Turn) -> Text:
    return Text.assemble(
        (f"Turn {turn.number}", "bold"),
        f"  reward {number(turn.reward)}" * bool(turn.reward),
        f"  verifier {number(turn.verifier)}" * (turn.verifier is not None),
        ("  <- it went wrong here" * turn.went_wrong, "bold red"),
    )


def _render_entries(turn: transcript.Turn) -> Table:
    """Render a turn. All text stays to the right of the labels, so that none can pass for a label or a heading."""
    rows = []
    for entry in turn.entries:
        style = ENTRY_STYLES[entry.kind]
        lead = line(f"{entry.label}:", f"bold {style}") + Text(" ") if entry.label else Text()
        is_content = entry.kind not in ("result", "error")
        text = _verbatim(entry.text.rstrip(), "" if entry.kind == "model" else style, is_content=is_content)
        text = text or Text("(nothing)", "dim")
        rows.append((Text(f"  {entry.kind:<6}", style), Text.assemble(lead, text, overflow="fold")))
    return hanging(rows)


def _verbatim(text: str, style: str, *, is_content: bool) -> Text:
    """Return the text with its lines and indentation, and with anything that could control a terminal escaped."""
    return Text(printable(text.replace("\r\n", "\n"), is_content=is_content).expandtabs(4), style, overflow="fold")
