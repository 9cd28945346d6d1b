"""A diagnosis on a terminal: the verdict first, then as much as fits on the screen."""

from collections.abc import Iterator
from dataclasses import dataclass

from rich.cells import cell_len, set_cell_size
from rich.console import Console, Group, RenderableType
from rich.table import Table
from rich.text import Text

from whyrl.doctor.diagnosis import Diagnosis
from whyrl.report import words
from whyrl.report.curves import ends
from whyrl.report.findings import COLOURS, Trimmed, badge, hanging, indented, line, render_causes, render_findings
from whyrl.report.sparkline import Axis, sparkline
from whyrl.runs import Run

MAX_WIDTH = 132  # longer lines are hard to read
MIN_HEIGHT = 24


@dataclass(frozen=True)
class Room:
    """How many of each thing to show."""

    signals: int
    story: int
    causes: int
    notes: int
    gaps: bool = True  # blank lines between sections


# From most to least. The likeliest cause, with its check and fix, is never left out.
ROOMS = (
    Room(signals=12, story=8, causes=3, notes=4),
    Room(signals=8, story=6, causes=3, notes=2),
    Room(signals=8, story=6, causes=2, notes=2),
    Room(signals=6, story=4, causes=2, notes=1),
    Room(signals=6, story=4, causes=1, notes=1),
    Room(signals=5, story=3, causes=1, notes=0),
    Room(signals=4, story=2, causes=1, notes=0),
    Room(signals=4, story=2, causes=1, notes=0, gaps=False),
    Room(signals=3, story=1, causes=1, notes=0, gaps=False),
    Room(signals=2, story=0, causes=1, notes=0, gaps=False),
)


def show(console: Console, run: Run, diagnosis: Diagnosis, *, verbose: bool = False) -> None:
    options = console.options.update_width(min(console.width, MAX_WIDTH))
    width, ascii_only = options.max_width, options.ascii_only
    if verbose:
        view = _stack(_everything(run, diagnosis, width, ascii_only), gaps=True)
    else:
        for room in ROOMS:
            view = _stack(_one_screen(run, diagnosis, room, width, ascii_only), gaps=room.gaps)
            if len(console.render_lines(view, options)) < max(console.height, MIN_HEIGHT):  # one is for the prompt
                break
    console.print(Trimmed(view), width=width)


def _stack(sections: Iterator[RenderableType], *, gaps: bool) -> Group:
    first, *rest = sections
    return Group(first, *(Group(Text(), section) if gaps else section for section in rest))


def _one_screen(run: Run, diagnosis: Diagnosis, room: Room, width: int, ascii_only: bool) -> Iterator[RenderableType]:
    yield _verdict(run, diagnosis)
    names = words.signals_to_show([run], diagnosis.findings)
    if names:
        yield _sparklines(run, diagnosis, names[: room.signals], width, ascii_only)
    if story := diagnosis.story[: room.story]:
        yield _story(story)
    if suspects := words.suspects(diagnosis.findings)[: room.causes]:
        heading = "Likely causes" if len(suspects) > 1 else "Likeliest cause"
        yield Group(Text(heading, "bold"), render_causes([suspect.cause for suspect in suspects]))
    yield _footer(diagnosis, room, width)


def _everything(run: Run, diagnosis: Diagnosis, width: int, ascii_only: bool) -> Iterator[RenderableType]:
    yield _verdict(run, diagnosis)
    names = words.signals_to_show([run], diagnosis.findings)
    if names:
        yield _sparklines(run, diagnosis, names, width, ascii_only)
    if diagnosis.story:
        yield _story(diagnosis.story)
    if diagnosis.findings:
        yield render_findings(diagnosis.findings)
    lists = {
        "Keys (correct one with --map KEY=SIGNAL)": [(name, words.source(run, name)) for name in names],
        "Keys not used": [("", ", ".join(run.unmapped))] if run.unmapped else [],
        "Not checked": [(unchecked.id, f"needs {unchecked.needs}") for unchecked in diagnosis.unchecked],
        "Settings": [(key, str(value)) for key, value in run.settings.items()],
        "Notes": [("-", note) for note in diagnosis.notes],
    }
    for heading, rows in lists.items():
        if rows:
            labelled = [(_cut(label, width // 3), line(text)) for label, text in rows]
            yield Group(Text(heading, "bold"), indented(hanging(labelled)))


def _verdict(run: Run, diagnosis: Diagnosis) -> Group:
    about = line(f"({diagnosis.framework}, {words.extent(run)})", "dim")
    title = Text(" ", overflow="fold").join([badge(diagnosis.verdict), line(diagnosis.name, "bold"), about])
    advice = words.advice(diagnosis)
    return Group(title, line(diagnosis.summary), *([line(advice, "bold")] if advice else []))


def _story(story: list[str]) -> Table:
    return hanging((Text("-", "dim"), line(sentence)) for sentence in story)


def _footer(diagnosis: Diagnosis, room: Room, width: int) -> Table:
    rows = [("Note", line(note)) for note in diagnosis.notes[: room.notes]]
    if diagnosis.findings:
        found = [Text(finding.id, COLOURS[finding.severity]) for finding in diagnosis.findings]
        rows.insert(0, ("Findings", Text(", ").join(found)))
    if diagnosis.unchecked:
        rows.append(("Not checked", _as_many_as_fit([each.id for each in diagnosis.unchecked], width - 12)))
    rows.append(("More", Text("--verbose, --html FILE, whyrl explain ID", "dim")))
    return hanging((Text(label, "dim"), text) for label, text in rows)


def _as_many_as_fit(items: list[str], width: int) -> Text:
    for count in range(len(items), 0, -1):
        text = ", ".join(items[:count]) + (f" and {len(items) - count} more" if count < len(items) else "")
        if len(text) <= width:
            break
    return line(text)


def _sparklines(run: Run, diagnosis: Diagnosis, names: list[str], width: int, ascii_only: bool) -> Table:
    """A row a signal: its name, its course, its first and last level, and the key that it was read from."""
    labels = [_cut(name, max(15, width // 5)) for name in names]
    levels = [[words.number(level) for level in ends(name, run.signals[name])] for name in names]
    keys = [_cut(words.other_key(run, name), width // 4, "dim") for name in names]
    used = (
        sum(max(cell_len(str(cell)) for cell in column) + 1 for column in (labels, *zip(*levels, strict=True), keys))
        + 4
    )
    axis = Axis(*(words.span(run) or (0, 0)), width=max(8, min(60, width - used)))
    table = Table.grid(padding=(0, 1))
    for justify in ("left", "left", "right", "left", "left", "left"):
        table.add_column(justify=justify, no_wrap=True, overflow="crop")
    for name, label, (start, end), key in zip(names, labels, levels, keys, strict=True):
        course = Text(sparkline(name, run.signals[name], axis, ascii_only=ascii_only), "cyan")
        for finding in reversed(words.gravest_first(words.serious(diagnosis.findings))):
            if name in finding.signals:
                course.stylize(COLOURS[finding.severity], int(axis.column(finding.onset_step or axis.first)))
        table.add_row(label, course, Text(start), Text("->", "dim"), Text(end), key)
    if first := words.first_onset(diagnosis):
        table.add_row("", _pointer(axis, first.onset_step or 0))
    return table


def _pointer(axis: Axis, step: int) -> Text:
    column, label = min(int(axis.column(step)), axis.width - 1), f"step {step}"
    fits_right = column + 2 + len(label) <= axis.width
    return Text(" " * column + f"^ {label}" if fits_right else f"{label} ^".rjust(column + 1), "dim")


def _cut(text: str, width: int, style: str = "") -> Text:
    """Keeps the end, which is where long keys and paths differ."""
    shown = line(text).plain
    if cell_len(shown) > width:
        shown = "..." + set_cell_size(shown[::-1], width - 3)[::-1]
    return Text(shown, style)


def show_table(console: Console, runs: list[Run], diagnoses: list[Diagnosis]) -> None:
    """Several runs, a row each."""
    width = min(console.width, MAX_WIDTH)
    table = Table(box=None, pad_edge=False, padding=(0, 1), header_style="dim")
    for heading in ("verdict", "run", "reward", "", "finding"):
        table.add_column(heading, no_wrap=heading != "finding", overflow="fold")
    for run, diagnosis in zip(runs, diagnoses, strict=True):
        course, levels = Text(), Text()
        if reward := run.signals.get("reward"):
            axis = Axis(*(words.span(run) or (0, 0)), width=width // 9)
            course = Text(sparkline("reward", reward, axis, ascii_only=console.options.ascii_only), "cyan")
            levels = Text(" -> ".join(words.number(level) for level in ends("reward", reward)))
        table.add_row(badge(diagnosis.verdict), _cut(diagnosis.name, width // 4), course, levels, _gravest(diagnosis))
    console.print(Trimmed(table), width=width)
    console.print(Text("\nMore: --verbose for each run in full, --html FILE to overlay them", "dim"))


def _gravest(diagnosis: Diagnosis) -> Text:
    findings = words.gravest_first(words.serious(diagnosis.findings))
    if not findings:
        return Text()
    onset = "" if findings[0].onset_step is None else f" @{findings[0].onset_step}"
    others = f" +{len(findings) - 1}" if len(findings) > 1 else ""
    return Text.assemble((findings[0].id, COLOURS[findings[0].severity]), onset, (others, "dim"))
