"""`whyrl doctor` diagnoses what broke in a run, when and why."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from whyrl.cli.options import JsonFlag, MapOption, VerboseFlag, parse_mapping
from whyrl.errors import InputError


def doctor(
    paths: Annotated[
        list[Path],
        Argument(metavar="PATH", help="Logs, folders or W&B runs. Use - for standard input.", readable=False),
    ],
    as_json: JsonFlag = False,
    verbose: VerboseFlag = False,
    html: Annotated[Path | None, Option(metavar="FILE", help="Write an offline HTML report with charts.")] = None,
    postmortem: Annotated[Path | None, Option(metavar="FILE", help="Write a postmortem in Markdown.")] = None,
    until: Annotated[int | None, Option(metavar="STEP", min=0, help="Diagnose the run as it was at this step.")] = None,
    forecast: Annotated[
        int | None, Option(metavar="STEP", min=1, help="Give an 80% interval for the reward at this step.")
    ] = None,
    maps: MapOption = None,
    watch: Annotated[bool, Option("--watch", help="Follow the logs, and alert on findings and on silence.")] = False,
    webhook: Annotated[
        str | None, Option(metavar="URL", help="With --watch, post alerts to this Slack or Discord webhook.")
    ] = None,
) -> None:
    """Diagnose what broke in a run, when and why.

    Exits 0 if the run is healthy or at risk, 1 if it is stalled, broken or unfinished, 2 if a path cannot be read,
    and 3 if there is too little to judge or the log is not from RL training.

    \b
    Examples:
      whyrl doctor outputs/checkpoint-500/trainer_state.json
      whyrl doctor runs/a runs/b --html overlay.html
      whyrl doctor train.log --map avg_score=reward --watch
      whyrl doctor https://wandb.ai/ENTITY/PROJECT/runs/ID --forecast 1000
    """
    from whyrl.cli import doctor_steps

    mapping = parse_mapping(maps or [])
    request = doctor_steps.DoctorRequest(paths, mapping, until, html, postmortem, as_json, verbose, forecast)
    request.check_outputs()
    if watch:
        from whyrl.cli.watch import watch_logs

        raise Exit(watch_logs(request, webhook))
    if webhook is not None:
        raise InputError("--webhook posts the alerts of a watch. Add --watch.")

    result = doctor_steps.read_and_diagnose(request)
    try:
        doctor_steps.print_result(result, request)
    finally:  # `| head` may have closed standard output
        doctor_steps.write_files(result, request)
    raise Exit(2 if result.errors else doctor_steps.exit_status(result.diagnoses))
