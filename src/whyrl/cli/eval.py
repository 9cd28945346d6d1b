"""`whyrl eval`: score a model on a set, in a way that can be compared."""

import shlex
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from whyrl.cli.output import JsonFlag, console, plain, print_json, tell
from whyrl.cli.train import SetOption, TrustFlag
from whyrl.errors import InputError, require

if TYPE_CHECKING:
    from whyrl.evaluation.standalone import EvalResult
    from whyrl.recipe.schema import Recipe
    from whyrl.stats.intervals import Estimate

DataOption = Annotated[
    str | None,
    typer.Option(metavar="FILE", help="A file, a hub data set, a name such as math500, or one of the run's sets."),
]


def evaluate(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A hub id, folder, adapter, checkpoint or run folder.")],
    out: Annotated[Path, typer.Option(metavar="FILE.jsonl", help="Write a line for each sample here.")],
    data: DataOption = None,
    recipe: Annotated[
        str | None,
        typer.Option("--recipe", metavar="RECIPE", help="Measure as this recipe or run does. `none`: by the defaults."),
    ] = None,
    samples: Annotated[int | None, typer.Option(min=1, max=4096, metavar="N", help="Completions per problem.")] = None,
    temperature: Annotated[float | None, typer.Option(min=0, metavar="T", help="0 decodes greedily.")] = None,
    max_tokens: Annotated[int | None, typer.Option(min=1, metavar="N", help="The longest completion.")] = None,
    extract: Annotated[Literal["auto", "boxed"] | None, typer.Option(help="Where to find the answer.")] = None,
    system_prompt: Annotated[str | None, typer.Option(metavar="TEXT", help="Put before every prompt.")] = None,
    grader: Annotated[str | None, typer.Option(metavar="NAME", help="math, text, or file.py:name.")] = None,
    limit: Annotated[int | None, typer.Option(min=0, metavar="N", help="Only the first N problems. 0: all.")] = None,
    seed: Annotated[int | None, typer.Option(min=0, metavar="N", help="Decides the samples.")] = None,
    predictions: Annotated[
        Path | None,
        typer.Option("--write-predictions", metavar="FILE.jsonl", help="Write each SWE task's patch, for SWE-bench."),
    ] = None,
    overrides: SetOption = None,
    trust_code: TrustFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Score a model on a set, and write a file for `whyrl compare`.

    A run, its model/ and its checkpoints are measured by the run's own settings; any other model by the defaults
    (greedy, 512 tokens, the math grader). Flags win over both.

    \b
    Examples:
      whyrl eval runs/first --data math500 --out tuned.jsonl
      whyrl eval HuggingFaceTB/SmolLM2-135M-Instruct --recipe runs/first --data math500 --out base.jsonl
      whyrl eval runs/first --data heldout --samples 16 --out pass.jsonl
      whyrl eval runs/swe --data tasks.jsonl --out scores.jsonl --write-predictions patches.jsonl
    """
    from whyrl.recipe.evaluation import eval_recipe, run_of
    from whyrl.recipe.load import parse_override
    from whyrl.runs.stored_recipe import require_usable

    flags = {
        "eval.samples": samples,
        "eval.temperature": temperature,
        "rollout.max_tokens": max_tokens,
        "task.extract": extract,
        "task.system_prompt": system_prompt,
        "reward.correctness": grader,
        "eval.limit": limit,
        "seed": seed,
    }
    changes = dict(map(parse_override, overrides or ())) | {k: v for k, v in flags.items() if v is not None}
    if grader:
        changes["eval.grader"] = grader
    run = run_of(model)
    origin = None if recipe == "none" else recipe or (str(run) if run else None)
    source = recipe_in_force(origin) if origin else None
    settings = eval_recipe(model, data, source, changes)
    if origin:
        require_usable(origin, settings, changes, trust_code=trust_code)
    own = (source if origin == str(run) else recipe_in_force(str(run))) if run else None
    _refuse_to_harm(run, Path(settings.model.name), out)
    if predictions:
        _refuse_to_harm(run, Path(settings.model.name), predictions)
        _check_predictions(settings, predictions, out)
    require("train", "torch", "transformers", "peft")
    from whyrl.evaluation.standalone import benchmark

    tell(_settings(settings, origin, changes))
    if origin and not recipe:
        tell(f"To compare another model with this one, evaluate it with --recipe {shlex.quote(origin)}")
    with redirect_stdout(sys.stderr):  # a reward function may print
        result = benchmark(settings, out, _confounds(run, own, settings) if run and own else [])
    if predictions:
        from whyrl.envs.swe.tasks import write_predictions

        tell(f"Wrote {write_predictions(out, predictions):,} predictions to {predictions}")
    if as_json:
        print_json({"model": settings.model.name, "out": out, "settings_from": origin, **plain(result)})
    else:
        _show(result, out)


def recipe_in_force(origin: str) -> "Recipe":
    """A run's recipe.toml stays as it was written, so a cap that the guard raised is put on top."""
    from whyrl.recipe.evaluation import METHOD
    from whyrl.runs.folder import RunFolder
    from whyrl.runs.records import changed_settings, read_interventions
    from whyrl.runs.stored_recipe import read_recipe

    if (folder := RunFolder(Path(origin))).manifest.is_file():
        folder.read_manifest()  # which refuses a newer format
    changed = changed_settings(read_interventions(folder))
    return read_recipe(origin, [f"{key}={value}" for key, value in changed.items() if key in METHOD])


def _confounds(run: Path, trained: "Recipe", settings: "Recipe") -> list[str]:
    """What voided the run's gain still does on the same data, or with the same grader."""
    from whyrl.runs.folder import RunFolder
    from whyrl.runs.records import read_preflight

    findings, target = read_preflight(RunFolder(run)), settings.target_set
    same_data = {name for name, data in trained.eval_sets.items() if data == settings.eval_sets[target]}
    same_grader = {name for name in trained.eval_sets if trained.grader_of(name) == settings.grader_of(target)}
    return [
        f"{each.id}: {each.evidence}"
        for each in findings
        if (same_data if each.id == "eval-overlap" else same_grader).intersection(each.invalid_sets)
    ]


def _refuse_to_harm(run: Path | None, model: Path, out: Path) -> None:
    if run and model.resolve() == run and not (run / "model").is_dir():
        raise InputError(f"{run} has not finished, so it has no model/. Name a folder in {run / 'checkpoints'}.")
    for folder in out.resolve().parents:
        is_record = out.resolve().relative_to(folder).parts[0] in ("evals", "rollouts", "metrics.jsonl")
        if is_record and (folder / "manifest.json").is_file() and out.exists():
            raise InputError(f"{out} is part of a run's record, and would be overwritten. Name another file.")


def _check_predictions(recipe: "Recipe", predictions: Path, out: Path) -> None:
    from whyrl.files.targets import require_writable

    if recipe.task.env != "swe":
        raise InputError("--write-predictions is for SWE tasks. Give --recipe an SWE recipe, or --set task.env=swe.")
    if predictions.resolve() == out.resolve():
        raise InputError(f"--write-predictions and --out both name {out}. Give each a file of its own.")
    require_writable(predictions, recipe.eval_sets.values(), "predictions")


def _settings(recipe: "Recipe", origin: str | None, changes: dict[str, Any]) -> str:
    decoding = (
        f"{recipe.eval.samples} at temperature {recipe.eval.temperature:g}" if recipe.eval.temperature else "greedy"
    )
    system = "a system prompt" if recipe.task.system_prompt else "no system prompt"
    source = (f"Settings from {origin}" if origin else "Default settings") + (", and your flags" if changes else "")
    return (
        f"{source}: {decoding}, up to {recipe.rollout.max_tokens} tokens, {system}, "
        f"grader {recipe.grader_of(recipe.target_set)}, extract {recipe.task.extract}, seed {recipe.seed}."
    )


def _show(result: "EvalResult", out: Path) -> None:
    from rich.text import Text

    from whyrl.doctor.report.rich_text import Trimmed, hanging, line

    score = "accuracy" if result.pass_at_k else "mean score"
    rows = {
        score: f"{_interval(result.score)} on {result.score.n:,} items" if result.score.n else "none",
        **({} if result.accuracy is None or result.pass_at_k else {"accuracy": f"{result.accuracy:.3f}"}),
        **{f"pass@{k}": _interval(estimate) for k, estimate in result.pass_at_k.items() if k > 1},
        "cut off": f"{result.truncated:.1%} of samples; the mean length is {result.response_length:.0f} tokens",
        **({} if result.no_answer is None else {"no answer": f"{result.no_answer:.1%}"}),
        "unscored": f"{result.unscored:.1%}" + (", taken at the lowest score" if result.unscored else ""),
        **({"no evidence": " ".join(result.confounds)} if result.confounds else {}),
        "samples": str(out),
    }
    console().print(Trimmed(hanging((Text(label, "dim"), line(text)) for label, text in rows.items())))


def _interval(estimate: "Estimate") -> str:
    return f"{estimate.mean:.3f} (95% interval {estimate.low:.3f} to {estimate.high:.3f})"
