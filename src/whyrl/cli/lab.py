"""`whyrl lab` reproduces a training failure on a tiny model, and then its fix."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

from whyrl.cli.options import JsonFlag
from whyrl.cli.output import console, print_json, print_status
from whyrl.errors import InputError, did_you_mean, require

if TYPE_CHECKING:
    from whyrl.lab.case import Arm, Case
    from whyrl.lab.results import ArmResult


def lab(
    name: Annotated[str | None, Argument(metavar="NAME", help="The case to run. Without one, list all cases.")] = None,
    out: Annotated[Path | None, Option(metavar="DIR", help="A new or empty folder for the runs.")] = None,
    seed: Annotated[int, Option(metavar="N", min=0, max=2**32 - 1, help="The seed of every run.")] = 0,
    guard: Annotated[bool, Option("--guard", help="Also train the broken run with the guard on.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Break a tiny model's training on purpose, then fix it.

    \b
    Examples:
      whyrl lab
      whyrl lab entropy-explosion --out lab/entropy
      whyrl lab high-learning-rate --out lab/rate --guard
    """
    from whyrl.lab.cases import CASES

    if name is None:
        if out or guard or seed:
            raise InputError(f"Name a case to run: {', '.join(CASES)}.")
        _list_cases(CASES, as_json)
    elif name not in CASES:
        raise InputError(f"`{name}` is not a lab case; `whyrl lab` lists them.{did_you_mean(name, CASES)}")
    elif out is None:
        raise InputError(f"Give a folder for the runs: whyrl lab {name} --out lab/{name}")
    else:
        arms: list[Arm] = ["broken", "fixed", "guarded"] if guard else ["broken", "fixed"]
        _report_results(CASES[name], _train_arms(CASES[name], arms, out, seed), out, as_json)


def _list_cases(cases: "dict[str, Case]", as_json: bool) -> None:
    from whyrl.lab.view import show_cases

    if as_json:
        print_json({"cases": [_case_to_json(case) for case in cases.values()]})
    else:
        show_cases(console(), cases)


def _train_arms(case: "Case", arms: "list[Arm]", out: Path, seed: int) -> "dict[str, ArmResult]":
    """Train each arm of the case, after the base models that are not yet cached, and diagnose the runs."""
    require("train", "torch", "transformers")
    _make_empty_folder(out)
    from whyrl.files.user_dirs import cache_path
    from whyrl.lab.experiment import train_arm, write_inputs
    from whyrl.lab.results import judge_arm
    from whyrl.trainer.models.tiny_models import base_model, cache_name

    for model in case.models:
        if not (path := cache_path(cache_name(model))).is_dir():
            print_status(f"Training the lab's {model.name} model, once. It is kept in {path}")
        base_model(model)
    write_inputs(case, out)
    for arm in arms:
        print_status(f"Training {out / arm}")
        if signal := train_arm(case, arm, out, seed).interrupted_by:
            raise Exit(128 + signal)
    return {arm: judge_arm(case, arm, out) for arm in arms}


def _make_empty_folder(out: Path) -> None:
    try:
        out.mkdir(parents=True, exist_ok=True)
        has_files = any(out.iterdir())
    except OSError as error:
        raise InputError(f"Cannot use {out} as a folder: {error.strerror}. Give --out a new folder.") from None
    if has_files:
        raise InputError(f"{out} is not empty. Give --out a new folder.")


def _report_results(case: "Case", results: "dict[str, ArmResult]", out: Path, as_json: bool) -> None:
    """Write the page that overlays the arms, and print the results."""
    from whyrl.doctor.report.page import render_page
    from whyrl.evaluation.promote import decide_promotion
    from whyrl.files.atomic import write_atomically
    from whyrl.lab.view import show_interventions, show_promotions, show_results

    page = render_page([each.run for each in results.values()], [each.diagnosis for each in results.values()])
    write_atomically(out / "report.html", page)
    interventions = results["guarded"].run.interventions if "guarded" in results else []
    promotions = {arm: decide_promotion(out / arm) for arm in results if case.regression_set}
    if as_json:
        arms = {
            arm: {"folder": out / arm, "before": each.before, "after": each.after, "diagnosis": each.diagnosis}
            | {"promotion": promotions.get(arm)}
            for arm, each in results.items()
        }
        print_json(_case_to_json(case) | {"arms": arms, "interventions": interventions})
    else:
        show_results(console(), case, results)
        if promotions:
            show_promotions(console(), {arm: decision.failed for arm, decision in promotions.items()})
        if "guarded" in results:
            show_interventions(console(), interventions)
    print_status(f"The runs are overlaid in {out / 'report.html'}")


def _case_to_json(case: "Case") -> dict[str, Any]:
    about = {"name": case.name, "symptom": case.symptom, "cause": case.cause, "summary": case.story}
    return about | {"fix": case.remedy, "injected": bool(case.fault)}
