"""`whyrl view` serves a live page for runs, with a browser of their rollouts."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from whyrl.cli.options import JsonFlag, MapOption, parse_mapping


def view(
    paths: Annotated[
        list[Path], Argument(metavar="PATH", help="Run folders, logs or files of rollouts.", readable=False)
    ],
    port: Annotated[
        int | None, Option(metavar="N", min=0, max=65535, help="The port. By default 8642, or any free one.")
    ] = None,
    forecast: Annotated[
        int | None, Option(metavar="STEP", min=1, help="Forecast this step, in place of the last planned one.")
    ] = None,
    maps: MapOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Watch a run on a live page, and read its rollouts.

    Prints the page's address, which holds a secret, and serves it on 127.0.0.1 until Ctrl-C.

    \b
    Examples:
      whyrl view runs/first
      whyrl view outputs/grpo train.log --port 9000
    """
    from whyrl.cli.doctor_steps import DoctorRequest
    from whyrl.cli.view_server import serve_view

    request = DoctorRequest(paths, parse_mapping(maps or []), None, None, None, as_json, False, forecast)
    serve_view(request, port)
