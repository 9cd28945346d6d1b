"""`whyrl doctor`: say what broke in a run, when and why."""

from pathlib import Path
from typing import Annotated

import typer

from whyrl.cli.output import JsonFlag
from whyrl.errors import InputError


def doctor(
    paths: Annotated[
        list[Path], typer.Argument(metavar="PATH", help="Logs or folders; - is standard input.", readable=False)
    ],
    as_json: JsonFlag = False,
    verbose: Annotated[bool, typer.Option("--verbose", "-v", help="Show everything, not one screen.")] = False,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Write one offline page with charts.")] = None,
    postmortem: Annotated[Path | None, typer.Option(metavar="FILE", help="Write a postmortem in Markdown.")] = None,
    until: Annotated[
        int | None, typer.Option(metavar="STEP", min=0, help="Judge from what was known at this step.")
    ] = None,
    maps: Annotated[
        list[str] | None, typer.Option("--map", metavar="KEY=SIGNAL", help="Read a key as a signal. May be repeated.")
    ] = None,
    watch: Annotated[bool, typer.Option("--watch", help="Follow the logs; alert on findings and on silence.")] = False,
    webhook: Annotated[
        str | None, typer.Option(metavar="URL", help="With --watch, post alerts to Slack, Discord or the like.")
    ] = None,
) -> None:
    """Say what broke in a run, when and why.

    Exits 0 if the run is healthy or at risk, 1 if it is stalled, broken or unfinished, 2 if a path cannot be read,
    and 3 if there is too little to judge or the log is not of RL.

    \b
    Examples:
      whyrl doctor outputs/checkpoint-500/trainer_state.json
      whyrl doctor runs/a runs/b --html overlay.html
      whyrl doctor train.log --map avg_score=reward --watch
    """
    from whyrl.cli.visit import DoctorRequest, examine_paths, exit_status, show, write_files

    request = DoctorRequest(paths, _parse_mapping(maps or []), until, html, postmortem, as_json, verbose)
    request.check_outputs()
    if watch:
        from whyrl.cli.watch import follow

        raise typer.Exit(follow(request, webhook))
    if webhook is not None:
        raise InputError("--webhook posts the alerts of a watch. Add --watch.")
    visit = examine_paths(request)
    try:
        show(visit, request)
    finally:  # `| head` may have closed standard output
        write_files(visit, request)
    raise typer.Exit(2 if visit.unread else exit_status(visit.diagnoses))


def _parse_mapping(pairs: list[str]) -> dict[str, str]:
    """Checked before any log is read: a watch would otherwise wait for ever on a misspelt signal."""
    from whyrl.doctor.logs import check_mapping

    mapping = {}
    for pair in pairs:
        key, _, signal = map(str.strip, pair.rpartition("="))  # a key may itself hold an equals sign
        if not key:
            raise InputError(f"--map {pair}: write KEY=SIGNAL, such as --map avg_score=reward.")
        mapping[key] = signal
    check_mapping(mapping)
    return mapping
