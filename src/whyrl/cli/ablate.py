"""`whyrl ablate` proves the cause of a failure by experiment, or sweeps a recipe."""

import signal
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from whyrl.cli.options import JsonFlag, TrustFlag
from whyrl.cli.output import console, print_json, print_status
from whyrl.errors import InputError, require

if TYPE_CHECKING:
    from whyrl.ablation.request import AblationRequest
    from whyrl.doctor.experiment.result import AblationResult


def ablate(
    source: Annotated[str, Argument(metavar="RUN_OR_RECIPE", help="A run folder, a recipe, or with --command a log.")],
    out: Annotated[Path, Option(metavar="DIR", help="The ablation's folder. The same command continues it.")],
    tries: Annotated[
        list[str] | None, Option("--try", metavar="KEY=VALUE", help="Add an arm with this change. May be repeated.")
    ] = None,
    overrides: Annotated[
        list[str] | None, Option("--set", metavar="KEY=VALUE", help="Override a recipe key in every arm.")
    ] = None,
    seeds: Annotated[int, Option(min=1, max=32, metavar="N", help="Train each arm with this many seeds.")] = 1,
    budget: Annotated[
        int | None,
        Option(min=4, max=10**9, metavar="STEPS", help="The most steps over all arms. By default, twice the run's."),
    ] = None,
    command: Annotated[
        str | None, Option(metavar="TEMPLATE", help="Train the arms with this TRL or verl command.")
    ] = None,
    workers: Annotated[
        int | None, Option(min=1, max=64, metavar="N", help="Train this many arms at once. By default, as many as fit.")
    ] = None,
    trust_code: TrustFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Fork a run that broke or stalled, try each likely fix, and report which one worked.

    Given a recipe, train it once with each --try, and rank the arms.

    \b
    Examples:
      whyrl ablate runs/first --out runs/why
      whyrl ablate my.toml --out runs/sweep --try train.lr=1e-5 --try train.lr=3e-5 --seeds 3
      whyrl ablate trl-run --out why --command 'python train.py --output_dir {out} {overrides}'
    """
    from whyrl.ablation.request import AblationRequest
    from whyrl.doctor.report.ablation import render_result
    from whyrl.doctor.report.rich_text import MAX_WIDTH, line, print_view

    request = AblationRequest(
        source, out.expanduser(), tries or (), overrides or (), seeds, budget, workers, command, trust_code
    )
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with redirect_stdout(sys.stderr):  # a reward function may print
            result = run(request)
    except KeyboardInterrupt:
        print_status("Stopped. No finished arm is lost: run the same command to go on.")
        raise Exit(130) from None
    finally:
        signal.signal(signal.SIGTERM, previous)
    if as_json:
        print_json(result)
        return
    terminal = console()
    print_view(terminal, line(""), render_result(result, min(terminal.width, MAX_WIDTH)), line(""))
    files = {"Fixed recipe": "recipe.toml", "Report": "report.html", "Postmortem": "postmortem.md"}
    rows = [f"{label}: {request.out / name}" for label, name in files.items() if (request.out / name).exists()]
    for row in [*rows, *([f"To go on: {result.command}"] if result.command else [])]:
        terminal.print(line(row), soft_wrap=True)


def run(request: "AblationRequest") -> "AblationResult":
    from whyrl.doctor.logs.discovery import is_run_folder
    from whyrl.recipe.load import builtin_recipes

    request.tried_settings()  # This refuses a malformed --try before PyTorch is imported.
    if request.command is not None:
        from whyrl.ablation.commands.ablate import ablate_command

        return ablate_command(request)
    path = Path(request.source).expanduser()
    is_recipe = path.suffix == ".toml" or request.source in builtin_recipes()
    if not (path.exists() or request.source in builtin_recipes()):
        raise InputError(f"{path}: no such run folder, recipe file or built-in recipe.")
    if not (is_recipe or is_run_folder(path)):
        raise InputError(
            f"{path} is neither a whyrl run nor a recipe. For a run of TRL or verl, say how to train an arm, "
            "as in --command 'python train.py --output_dir {out} {overrides}'."
        )
    require("train", "torch", "transformers", "peft")
    from whyrl.ablation.recipes import ablate_run, sweep_recipe

    return ablate_run(request) if is_run_folder(path) else sweep_recipe(request)
