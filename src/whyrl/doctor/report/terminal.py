"""A diagnosis on a terminal: the verdict first, then as much as fits on the screen."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import takewhile

from rich.cells import chop_cells
from rich.console import Console, ConsoleOptions, Group, RenderableType
from rich.table import Table
from rich.text import Text

from whyrl.doctor import run_records
from whyrl.doctor.diagnosis import Cause, Diagnosis, Finding
from whyrl.doctor.report import summary
from whyrl.doctor.report.curves import ends
from whyrl.doctor.report.findings import render_causes, render_examples, render_findings
from whyrl.doctor.report.interventions import InterventionSummary, accounts
from whyrl.doctor.report.rich_text import COLOURS, Trimmed, badge, cut, hanging, indented, line, with_code
from whyrl.doctor.report.sparkline import Axis, signal_rows, sparkline
from whyrl.runs import Run

MAX_WIDTH = 132  # longer lines are hard to read
MIN_HEIGHT = 24


@dataclass(frozen=True)
class DisplayLimits:
    """How many of each thing to show."""

    signals: int
    story: int
    causes: int
    examples: int
    notes: int
    gaps: bool = True  # blank lines between sections


# From most to least. The likeliest cause, with its check and fix, is never left out.
ROOMS = (
    DisplayLimits(signals=8, story=8, causes=3, examples=2, notes=4),
    DisplayLimits(signals=8, story=6, causes=3, examples=1, notes=2),
    DisplayLimits(signals=8, story=6, causes=2, examples=1, notes=2),
    DisplayLimits(signals=6, story=4, causes=2, examples=1, notes=1),
    DisplayLimits(signals=6, story=4, causes=1, examples=1, notes=1),
    DisplayLimits(signals=5, story=3, causes=1, examples=1, notes=0),
    DisplayLimits(signals=4, story=2, causes=1, examples=1, notes=0),
    DisplayLimits(signals=4, story=3, causes=1, examples=1, notes=0, gaps=False),
    DisplayLimits(signals=3, story=2, causes=1, examples=1, notes=0, gaps=False),
    DisplayLimits(signals=3, story=1, causes=1, examples=0, notes=0, gaps=False),
    DisplayLimits(signals=2, story=0, causes=1, examples=0, notes=0, gaps=False),
)


def show(console: Console, run: Run, diagnosis: Diagnosis, *, verbose: bool = False) -> None:
    options = console.options.update_width(min(console.width, MAX_WIDTH))
    told = accounts(run, diagnosis)

    def one_screen(room: DisplayLimits) -> Group:
        return _stack(_one_screen(run, diagnosis, told, room, options), gaps=room.gaps)

    def fits(room: DisplayLimits) -> bool:  # with a line to spare for the prompt
        return len(console.render_lines(one_screen(room), options)) < max(console.height, MIN_HEIGHT)

    if verbose:
        view = _stack(_everything(run, diagnosis, told, options), gaps=True)
    else:
        view = one_screen(ROOMS[bisect_left(ROOMS, True, hi=len(ROOMS) - 1, key=fits)])
    console.print(Trimmed(view), width=options.max_width)


def _stack(sections: Iterator[RenderableType], *, gaps: bool) -> Group:
    first, *rest = sections
    return Group(first, *(Group(Text(), section) if gaps else section for section in rest))


def _one_screen(
    run: Run, diagnosis: Diagnosis, told: list[InterventionSummary], room: DisplayLimits, options: ConsoleOptions
) -> Iterator[RenderableType]:
    story = diagnosis.story[: room.story]
    names = summary.signals_to_show([run], diagnosis.findings)
    yield _verdict(run, diagnosis, story)
    if diagnosis.preflight:
        yield _preflight(diagnosis, limit=max(1, room.story), with_fixes=room.gaps)
    if told:
        yield _guard(told, in_full=room.gaps)
    if names:
        yield signal_rows(run, diagnosis, names[: room.signals], options)
    gravest = summary.sort_by_severity(summary.serious(summary.from_the_log(diagnosis.findings)))
    quotes = [example for each in gravest for example in each.examples]
    if story or quotes[: room.examples]:
        yield Group(_story(story), render_examples(quotes[: room.examples], limit=options.max_width * 3 // 2))
    suspects = summary.suspects(diagnosis.findings)
    causes = [suspect.cause for suspect in suspects]
    # Beside a cause with evidence, a guess is worth its name and no more.
    likeliest = ([suspect.cause for suspect in suspects if not suspect.is_guess] or causes)[: room.causes]
    if likeliest:
        yield render_causes(likeliest)
    yield _footer(run, diagnosis, names, causes, len(likeliest), room, options.max_width)


def _everything(
    run: Run, diagnosis: Diagnosis, told: list[InterventionSummary], options: ConsoleOptions
) -> Iterator[RenderableType]:
    names = summary.signals_to_show([run], diagnosis.findings)
    yield _verdict(run, diagnosis, diagnosis.story)
    if diagnosis.preflight:
        yield _preflight(diagnosis, limit=len(diagnosis.preflight), with_fixes=True, with_examples=True)
    if told:
        yield _guard(told, in_full=True)
    if names:
        yield signal_rows(run, diagnosis, names, options)
    if diagnosis.story:
        yield _story(diagnosis.story)
    if findings := summary.from_the_log(diagnosis.findings):
        yield render_findings(findings)
    lists = {
        "Keys (correct one with --map KEY=SIGNAL)": [(name, summary.source(run, name)) for name in names],
        "Keys not used": [("", ", ".join(run.unmapped))] if run.unmapped else [],
        "Not checked": [(unchecked.id, f"needs {unchecked.needs}") for unchecked in diagnosis.unchecked],
        "Settings": [(key, str(value)) for key, value in run.settings.items()],
        "Notes": [("-", note) for note in diagnosis.notes],
    }
    for heading, rows in lists.items():
        if rows:
            labelled = [(cut(label, options.max_width // 2), line(text)) for label, text in rows]
            yield Group(Text(heading, "bold"), indented(hanging(labelled)))


def _verdict(run: Run, diagnosis: Diagnosis, story: list[str]) -> Group:
    lines = (
        line(summary.summary(diagnosis, story)),
        line(summary.advice(diagnosis), "bold"),
        line(summary.exported(diagnosis)),
    )
    return Group(title(run, diagnosis), *filter(None, lines))


def _preflight(diagnosis: Diagnosis, *, limit: int, with_fixes: bool, with_examples: bool = False) -> Table:
    findings = sorted(diagnosis.preflight, key=lambda finding: finding.severity != "critical")
    rows: list[tuple[Text, RenderableType]] = []
    for finding in findings[:limit]:
        heading = line(f"{finding.severity} {finding.id}:", COLOURS[finding.severity])
        rows.append((Text("Start-up", "bold"), Text.assemble(heading, " ", line(run_records.evidence(finding)))))
        if with_examples and finding.examples:
            rows.append((Text(), render_examples(finding.examples)))
        if with_fixes and finding.fix:
            rows.append((Text("fix", "dim"), with_code(line(finding.fix))))
    if rest := findings[limit:]:
        rows.append((Text("also", "dim"), line(", ".join(finding.id for finding in rest))))
    return hanging(rows)


def title(run: Run, diagnosis: Diagnosis) -> Text:
    about = line(f"({diagnosis.framework}, {summary.state(run, diagnosis)})", "dim")
    badges = [badge(diagnosis.verdict), *[badge("unfinished")] * diagnosis.is_unfinished]
    return Text(" ", overflow="fold").join([*badges, line(diagnosis.name, "bold"), about])


def _guard(told: list[InterventionSummary], *, in_full: bool) -> Table:
    rows = []
    for account in told:
        changed = f" Changed {account.changed}" if account.changed else ""
        rows.append((Text("Guard", "bold"), line(f"{account.heading} for {account.intervention.symptom}.{changed}")))
        if in_full:
            details = (("saw", account.happened), ("cause", account.why))
            rows += [(Text(label, "dim"), line(text)) for label, text in details if text]
        if in_full or account is told[-1]:
            rows.append((Text("result" if changed else "why", "dim"), line(account.outcome, COLOURS[account.tone])))
    return hanging(rows)


def _story(story: list[str]) -> Table:
    return hanging((Text("-", "dim"), line(sentence)) for sentence in story)


def _footer(
    run: Run, diagnosis: Diagnosis, names: list[str], causes: list[Cause], shown: int, room: DisplayLimits, width: int
) -> Table:
    width -= len("Not checked ")
    keys = [f"{run.signals[name].key}={name}" for name in names if run.signals[name].key != name]
    rows = [
        ("Findings", Text(", ").join(map(_tag, summary.serious(diagnosis.findings)))),
        ("Less likely", _as_many_as_fit([cause.id for cause in causes[shown:]] if room.gaps else [], width)),
        ("Harmless", _as_many_as_fit([each.id for each in diagnosis.findings if each.severity == "info"], width)),
        ("Not checked", _as_many_as_fit([each.id for each in diagnosis.unchecked], width)),
        ("Keys", _as_many_as_fit(keys, width * 3 // 2 if room.gaps else width)),
        *(("Note", line(note)) for note in diagnosis.notes[: room.notes]),
        ("More", Text(f"--verbose, --html FILE, whyrl explain {causes[0].id if causes else 'ID'}", "dim")),
    ]
    return hanging((Text(label, "dim"), text) for label, text in rows if text)


def _tag(finding: Finding) -> Text:
    onset = "" if finding.onset_step is None else f"@{finding.onset_step}"
    return Text.assemble((finding.id, COLOURS[finding.severity]), onset)


def _as_many_as_fit(items: list[str], width: int) -> Text:
    text = ""
    for count in range(len(items), 0, -1):
        text = ", ".join(items[:count]) + (f" and {len(items) - count} more" if count < len(items) else "")
        if len(text) <= width:
            break
    return cut(text, width)


def show_table(console: Console, runs: list[Run], diagnoses: list[Diagnosis]) -> None:
    """Several runs, a row each."""
    width = min(console.width, MAX_WIDTH)
    table = Table(box=None, pad_edge=False, collapse_padding=True, header_style="dim")
    has_causes = width >= 100
    for heading in ("verdict", "run", "score", "", "finding@step", *["likeliest cause"] * has_causes):
        table.add_column(heading, no_wrap=True, overflow="crop")
    names = _told_apart([diagnosis.name for diagnosis in diagnoses], max(12, width - (84 if has_causes else 62)))
    for name, run, diagnosis in zip(names, runs, diagnoses, strict=True):
        course, levels = Text(), Text()
        if reward := run.signals.get("reward") or next(iter(run.family("eval").values()), None):
            axis = Axis(*(summary.span(run) or (0, 0)), width=width // 9)
            course = Text(sparkline("reward", reward, axis, ascii_only=console.options.ascii_only), "cyan")
            levels = Text(" -> ".join(summary.number(level) for level in ends("reward", reward)))
        findings = summary.sort_by_severity(summary.serious(diagnosis.findings))
        others = Text(f" +{len(findings) - 1}" if len(findings) > 1 else "", "dim")
        gravest = _tag(findings[0]) + others if findings else Text("running" * (diagnosis.status == "running"), "dim")
        causes = [Text(each.cause.id) for each in summary.suspects(findings)[:1] if not each.is_guess]
        table.add_row(badge(diagnosis.verdict), name, course, levels, gravest, *causes * has_causes)
    console.print(Trimmed(table), width=width)
    console.print(Text("\nMore: --verbose for each run in full, --html FILE to overlay them", "dim"))


def _told_apart(names: list[str], width: int) -> list[Text]:
    """Names for a narrow column. Paths lose the folder that they share, and those that a cut makes alike are folded."""
    folders = [name.split("/")[:-1] for name in names if "/" in name]
    shared = takewhile(lambda level: len(level) > 1 and len(set(level)) == 1, zip(*folders, strict=False))
    prefix = "".join(f"{level[0]}/" for level in shared)
    short = [name.removeprefix(prefix) for name in names]
    cuts = [cut(name, width) for name in short]
    alike = Counter(each.plain for each in cuts)
    return [
        each if alike[each.plain] == 1 else Text("\n".join(chop_cells(line(name).plain, width)))
        for name, each in zip(short, cuts, strict=True)
    ]
