"""A diagnosis is printed on the terminal here: the verdict first, and then as much as fits on the screen."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile

from rich.cells import chop_cells
from rich.console import Console, ConsoleOptions, Group, RenderableType
from rich.table import Table
from rich.text import Text

from whyrl.doctor import run_records
from whyrl.doctor.diagnosis import Cause, Diagnosis, Finding
from whyrl.doctor.forecast import Outlook
from whyrl.doctor.report import rich_text, summary
from whyrl.doctor.report.curves import ends
from whyrl.doctor.report.findings import render_causes, render_examples, render_findings
from whyrl.doctor.report.interventions import InterventionSummary, summarize_interventions
from whyrl.doctor.report.rich_text import COLOURS, MAX_WIDTH, badge, cut, hanging, indented, labelled, line, with_code
from whyrl.doctor.report.sparkline import Axis, render_signal_rows, sparkline
from whyrl.formatting import join_to_fit, number, sort_by_severity
from whyrl.runs import Run

MIN_NAME_WIDTH, MIN_SPARKLINE_WIDTH = 12, 5  # These limit the columns of the table of runs.


@dataclass(frozen=True)
class DisplayLimits:
    """The most items of each kind that one screen shows."""

    signals: int
    story: int
    causes: int
    examples: int
    notes: int
    gaps: bool = True  # blank lines between sections


# These go from the most generous to the least. The likeliest cause, with its check, is never left out.
LIMITS = (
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


def show_diagnoses(
    console: Console, runs: list[Run], diagnoses: list[Diagnosis], outlooks: Sequence[Outlook] = (), *, verbose: bool
) -> None:
    """Print a single run's diagnosis, or a table of several. With `verbose`, each run follows the table in full."""
    if len(runs) == 1:
        show_run(console, runs[0], diagnoses[0], outlooks[0] if outlooks else None, verbose=verbose)
        return
    show_table(console, runs, diagnoses, outlooks)
    for run, diagnosis in zip(runs, diagnoses, strict=True) if verbose else ():
        console.print("\n")
        show_run(console, run, diagnosis, verbose=True)


def show_run(
    console: Console, run: Run, diagnosis: Diagnosis, outlook: Outlook | None = None, *, verbose: bool = False
) -> None:
    """Print one run: everything if `verbose`, and otherwise with the most generous limits that fit on the screen."""
    options = console.options.update_width(min(console.width, MAX_WIDTH))
    events = summarize_interventions(run, diagnosis)

    def stack(sections: Iterator[RenderableType], *, gaps: bool) -> Group:
        verdict, *rest = sections
        rest = [render_outlook(outlook), *rest] if outlook else rest
        return Group(verdict, *(Group(Text(), section) if gaps else section for section in rest))

    def one_screen(limits: DisplayLimits) -> Group:
        return stack(_brief_sections(run, diagnosis, events, limits, options), gaps=limits.gaps)

    def fits(limits: DisplayLimits) -> bool:
        return rich_text.fits_on_screen(console, one_screen(limits), options)

    if verbose:
        view = stack(_all_sections(run, diagnosis, events, options), gaps=True)
    else:
        view = one_screen(LIMITS[bisect_left(LIMITS, True, hi=len(LIMITS) - 1, key=fits)])
    rich_text.print_view(console, view)


def render_outlook(outlook: Outlook) -> Table:
    return hanging([(Text("Outlook", "bold"), Group(*map(line, outlook.describe())))])


def _brief_sections(
    run: Run, diagnosis: Diagnosis, events: list[InterventionSummary], limits: DisplayLimits, options: ConsoleOptions
) -> Iterator[RenderableType]:
    story = diagnosis.story[: limits.story]
    names = summary.signals_to_show([run], diagnosis.findings)
    yield _render_verdict(run, diagnosis, story)
    if diagnosis.preflight:
        yield _render_preflight(diagnosis, limit=max(1, limits.story), with_fixes=limits.gaps)
    if events:
        yield _render_guard(events, in_full=limits.gaps)
    if names:
        yield render_signal_rows(run, diagnosis, names[: limits.signals], options)
    most_severe = sort_by_severity(summary.serious(summary.drop_startup_findings(diagnosis.findings)))
    quotes = [example for each in most_severe for example in each.examples]
    if story or quotes[: limits.examples]:
        yield Group(_render_story(story), render_examples(quotes[: limits.examples], limit=options.max_width * 3 // 2))
    causes = summary.causes_to_show(diagnosis)
    # Beside a stated cause, the others are only named, in the footer. The fix of a guess could do harm.
    likeliest = causes[:1] if diagnosis.stated_cause else [replace(each, fix="") for each in causes[: limits.causes]]
    if likeliest or diagnosis.next_check:
        yield _render_ranking(diagnosis, likeliest)
    yield _render_footer(run, diagnosis, names, causes, len(likeliest), limits, options.max_width)


def _all_sections(
    run: Run, diagnosis: Diagnosis, events: list[InterventionSummary], options: ConsoleOptions
) -> Iterator[RenderableType]:
    names = summary.signals_to_show([run], diagnosis.findings)
    yield _render_verdict(run, diagnosis, diagnosis.story)
    if diagnosis.preflight:
        yield _render_preflight(diagnosis, limit=len(diagnosis.preflight), with_fixes=True, with_examples=True)
    if events:
        yield _render_guard(events, in_full=True)
    if names:
        yield render_signal_rows(run, diagnosis, names, options)
    if diagnosis.story:
        yield _render_story(diagnosis.story)
    if diagnosis.causes or diagnosis.next_check:
        yield _render_ranking(diagnosis, diagnosis.causes)
    if findings := summary.drop_startup_findings(diagnosis.findings):
        yield render_findings([replace(each, causes=summary.unranked_causes(diagnosis, each)) for each in findings])
    lists = {
        "Keys (correct one with --map KEY=SIGNAL)": [(name, summary.describe_source(run, name)) for name in names],
        "Keys not used": [("", ", ".join(run.unmapped))] if run.unmapped else [],
        "Not checked": [(unchecked.id, f"needs {unchecked.needs}") for unchecked in diagnosis.unchecked],
        "Settings": [(key, str(value)) for key, value in run.settings.items()],
        "Notes": [("-", note) for note in diagnosis.notes],
    }
    for heading, rows in lists.items():
        if rows:
            cells = [(cut(label, options.max_width // 2), line(text)) for label, text in rows]
            yield Group(Text(heading, "bold"), indented(hanging(cells)))


def _render_ranking(diagnosis: Diagnosis, causes: Sequence[Cause]) -> Group:
    doubt = summary.describe_doubt(diagnosis)
    return Group(*([with_code(line(doubt, "bold"))] if doubt else []), render_causes(causes))


def _render_verdict(run: Run, diagnosis: Diagnosis, story: list[str]) -> Group:
    reason = line(summary.describe_verdict(diagnosis, story))
    advice = line(summary.describe_next_step(diagnosis), "bold")
    export = line(summary.describe_export(diagnosis))
    lineage = [with_code(line(fork.describe(), "dim")) for fork in diagnosis.lineage]
    return Group(render_title(run, diagnosis), *filter(None, [reason, advice, export]), *lineage)


def _render_preflight(diagnosis: Diagnosis, *, limit: int, with_fixes: bool, with_examples: bool = False) -> Table:
    findings = sort_by_severity(diagnosis.preflight)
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


def render_title(run: Run, diagnosis: Diagnosis) -> Text:
    about = line(f"({diagnosis.framework}, {summary.describe_progress(run, diagnosis)})", "dim")
    badges = [badge(diagnosis.verdict), *[badge("unfinished")] * diagnosis.is_unfinished]
    return Text(" ", overflow="fold").join([*badges, line(diagnosis.name, "bold"), about])


def _render_guard(events: list[InterventionSummary], *, in_full: bool) -> Table:
    rows = []
    for event in events:
        changed = f" Changed {event.changed}" if event.changed else ""
        rows.append((Text("Guard", "bold"), line(f"{event.heading} for {event.intervention.symptom}.{changed}")))
        if in_full:
            details = (("saw", event.happened), ("cause", event.why))
            rows += [(Text(label, "dim"), line(text)) for label, text in details if text]
        if in_full or event is events[-1]:
            rows.append((Text("result" if changed else "why", "dim"), line(event.outcome, COLOURS[event.tone])))
    return hanging(rows)


def _render_story(story: list[str]) -> Table:
    return labelled(("-", sentence) for sentence in story)


def _render_footer(
    run: Run, diagnosis: Diagnosis, names: list[str], causes: list[Cause], shown: int, limits: DisplayLimits, width: int
) -> Table:
    width -= len("Not checked ")
    keys = [f"{run.signals[name].key}={name}" for name in names if run.signals[name].key != name]
    serious = summary.serious(diagnosis.findings)
    to_explain = causes[0].id if causes else serious[0].id if serious else "ID"
    rows = [
        ("Findings", Text(", ").join(map(_render_tag, serious))),
        ("Less likely", _join_to_fit(list(map(summary.name_cause, causes[shown:])) if limits.gaps else [], width)),
        ("Harmless", _join_to_fit([each.id for each in diagnosis.findings if each.severity == "info"], width)),
        ("Not checked", _join_to_fit([each.id for each in diagnosis.unchecked], width)),
        ("Keys", _join_to_fit(keys, width * 3 // 2 if limits.gaps else width)),
        *(("Note", line(note)) for note in diagnosis.notes[: limits.notes]),
        ("More", Text(f"--verbose, --html FILE, whyrl explain {to_explain}", "dim")),
    ]
    return labelled(rows)


def _render_tag(finding: Finding) -> Text:
    onset = "" if finding.onset_step is None else f"@{finding.onset_step}"
    return Text.assemble((finding.id, COLOURS[finding.severity]), onset)


def _join_to_fit(items: list[str], width: int) -> Text:
    """Join as many items as fit in `width`, and count the rest."""
    return cut(join_to_fit(items, width), width)


def show_table(console: Console, runs: list[Run], diagnoses: list[Diagnosis], outlooks: Sequence[Outlook] = ()) -> None:
    """Print a table with one row per run, and below it the outlooks."""
    width = min(console.width, MAX_WIDTH)
    scores = [run.signals.get("reward") or next(iter(run.family("eval").values()), None) for run in runs]
    columns = {
        "verdict": [badge(each.verdict) for each in diagnoses],
        "score": [Text(" -> ".join(map(number, ends("reward", each))) if each else "") for each in scores],
        "finding@step": list(map(_render_most_severe, diagnoses)),
        "cause": list(map(_render_stated_cause, diagnoses)),
    }
    # Where room is short, the sparkline goes first, and then the score. The finding and its cause always stay.
    widths = {heading: 1 + max(len(heading), *(cell.cell_len for cell in cells)) for heading, cells in columns.items()}
    room = width - sum(widths.values())
    if room < min(MIN_NAME_WIDTH, max(len(each.name) for each in diagnoses)):
        room += widths["score"]
        del columns["score"]
    names = _shorten_names([each.name for each in diagnoses], max(MIN_NAME_WIDTH, min(room, 20), room - 1 - width // 9))
    room -= 1 + max(len("run"), *(part.cell_len for name in names for part in name.split(allow_blank=True)))
    if "score" in columns and room >= MIN_SPARKLINE_WIDTH:
        for row, (run, score) in enumerate(zip(runs, scores, strict=True)):
            if score:
                axis = Axis(*(summary.step_span(run) or (0, 0)), width=min(room, width // 9))
                spark = sparkline("reward", score, axis, ascii_only=console.options.ascii_only)
                columns["score"][row] = Text.assemble((spark.ljust(axis.width), "cyan"), " ", columns["score"][row])
    columns = {"verdict": columns.pop("verdict"), "run": names} | columns
    table = Table(box=None, pad_edge=False, collapse_padding=True, header_style="dim")
    for heading in columns:
        table.add_column(heading, no_wrap=True, overflow="crop")
    for cells in zip(*columns.values(), strict=True):
        table.add_row(*cells)
    ahead = [(name, Group(*map(line, outlook.describe()))) for name, outlook in zip(names, outlooks, strict=False)]
    below: list[RenderableType] = [Text("\nOutlook", "bold"), indented(hanging(ahead))] if ahead else []
    more = Text("\nMore: --verbose for each run in full, --html FILE to overlay them", "dim")
    rich_text.print_view(console, table, *below, more)


def _render_most_severe(diagnosis: Diagnosis) -> Text:
    if not (findings := sort_by_severity(summary.serious(diagnosis.findings))):
        return Text("running" * (diagnosis.status == "running"), "dim")
    return _render_tag(findings[0]) + Text(f" +{len(findings) - 1}" if len(findings) > 1 else "", "dim")


def _render_stated_cause(diagnosis: Diagnosis) -> Text:
    stated = diagnosis.stated_cause
    return Text(stated.id) if stated else Text("cannot tell" * bool(diagnosis.next_check), "dim")


def _shorten_names(names: list[str], width: int) -> list[Text]:
    """Fit names in a narrow column. Paths lose their common folder, and names that would be cut alike are wrapped."""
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
