"""`whyrl audit`: what an agent does, over training."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from whyrl.cli.output import JsonFlag, console, plain, print_json, tell
from whyrl.errors import InputError, did_you_mean

if TYPE_CHECKING:
    from whyrl.doctor.audit.analysis import Audit
    from whyrl.doctor.audit.episodes import EpisodeReader, Logged


def audit(
    run: Annotated[
        Path, typer.Argument(metavar="RUN", help="A run folder, or one file of its rollouts or evals.", readable=False)
    ],
    as_json: JsonFlag = False,
    verbose: Annotated[bool, typer.Option("--verbose", "-v", help="Show everything, not one screen.")] = False,
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write one offline page with charts and transcripts.")
    ] = None,
    show: Annotated[
        str | None,
        typer.Option(metavar="EPISODE", help="Print one transcript: STEP:LINE, or the latest of a class, or `solved`."),
    ] = None,
    write_sft: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the successful transcripts, for `warm_start.data`.")
    ] = None,
) -> None:
    """Show what an agent does, how that changed over training, and how it fails.

    \b
    Examples:
      whyrl audit runs/search --html audit.html
      whyrl audit runs/search --show 12:3
      whyrl audit runs/search/evals/after/heldout.jsonl
      whyrl audit runs/swe --write-sft solved.jsonl
    """
    from whyrl.doctor.audit import analysis
    from whyrl.doctor.audit.episodes import EpisodeReader
    from whyrl.doctor.report import audit_terminal
    from whyrl.files.targets import write_output

    if show is not None and (html or write_sft or verbose):
        raise InputError("--show prints one transcript, whole. Leave out --html, --write-sft and --verbose.")
    logbook = EpisodeReader.at(run)
    if show is not None:
        episode = _find(logbook, show)
        return print_json(_transcript(episode)) if as_json else audit_terminal.show_episode(console(), episode)
    _check_outputs(run, html, write_sft)
    with console(stderr=True).status("Reading the episodes", spinner="line"):
        audited = analysis.audit(logbook)
    try:
        print_json(_document(audited)) if as_json else audit_terminal.show(console(), audited, verbose=verbose)
    finally:  # `| head` may have closed standard output
        if html:
            from whyrl.doctor.report.page import render_audit

            write_output(html, render_audit(audited))
        if write_sft:
            _write_successes(logbook, write_sft, is_evaluation=audited.is_evaluation)
    return None


def _check_outputs(run: Path, html: Path | None, sft: Path | None) -> None:
    from whyrl.files.targets import require_writable

    if html:
        require_writable(html, [run], "audit", "--html")
    if sft:
        require_writable(sft, [run], "sft", "--write-sft")
        if sft == html:
            raise InputError(f"--write-sft {sft}: that would replace another file. Name a new one.")


def _find(logbook: "EpisodeReader", wanted: str) -> "Logged":
    from whyrl.doctor.audit.analysis import nothing_in

    if episode := logbook.find(wanted):
        return episode
    if not any(logbook):
        raise InputError(nothing_in(logbook))
    outcomes: dict[str, None] = {}
    for step in reversed(logbook.files) if not wanted.replace(":", "").isdecimal() else ():
        latest = {episode.outcome: episode for episode in logbook.read(step)}
        if wanted in latest:
            return latest[wanted]
        outcomes |= dict.fromkeys(latest)
    steps = [step for step in logbook.files if step is not None]
    address = f"STEP:LINE, with a step from {steps[0]} to {steps[-1]} and a line from 1" if steps else "a line's number"
    classes = f"one of: {', '.join(list(outcomes)[:20])}" if outcomes else "a class of failure"
    hint = did_you_mean(wanted, outcomes)
    raise InputError(f"--show {wanted}: {logbook.path} has no such episode.{hint} Give {address}, or {classes}.")


def _document(audited: "Audit") -> dict[str, Any]:
    examples = {outcome: [episode.address for episode in kept] for outcome, kept in audited.examples.items()}
    return plain(replace(audited, examples={})) | {"examples": examples}


def _transcript(episode: "Logged") -> dict[str, Any]:
    logged = {"step", "id", "answer", "reward", "rewards", "error", "turn_rewards", "behaviours", "extra"}
    derived = {key: getattr(episode, key) for key in ("outcome", "score", "stop", "messages", "tools")}
    rest = {key: value for key, value in episode.line if key in logged}
    return {"episode": episode.address} | derived | rest


def _write_successes(logbook: "EpisodeReader", path: Path, *, is_evaluation: bool) -> None:
    from whyrl.doctor.audit.sft_export import export_sft_data
    from whyrl.files.targets import note_output, write_output

    found = export_sft_data(logbook)
    if not found.lines:
        raise InputError(
            f"--write-sft: no episode of {logbook.path} both scored 1 and ended by itself, so {path} was not written. "
            "Train for longer, or take them from a stronger model's `whyrl eval`."
        )
    write_output(path, "".join(found.lines))
    note_output(path, "sft")
    limit = " Earlier steps were left out, for the file's size." * found.is_full
    warning = " They come from an evaluation: do not judge a model that learns them on that set." * is_evaluation
    tell(f"Wrote {len(found.lines):,} distinct transcripts, of {found.solved:,} successes, to {path}.{limit}{warning}")
