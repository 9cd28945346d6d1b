"""`whyrl eval` scores a model on a set, in a way that can be compared."""

import shlex
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from whyrl.cli.options import DataOption, JsonFlag, SetOption, TrustFlag
from whyrl.cli.output import plain, print_json, print_status
from whyrl.errors import require


def evaluate(
    model: Annotated[str, Argument(metavar="MODEL", help="A hub id, model folder, adapter, checkpoint or run folder.")],
    out: Annotated[Path, Option(metavar="FILE.jsonl", help="Write one line per sample to this file.")],
    data: DataOption = None,
    recipe: Annotated[
        str | None,
        Option("--recipe", metavar="RECIPE", help="Use the settings of this recipe or run. `none` uses the defaults."),
    ] = None,
    samples: Annotated[int | None, Option(min=1, max=4096, metavar="N", help="The completions per problem.")] = None,
    temperature: Annotated[float | None, Option(min=0, metavar="T", help="The temperature. 0 is greedy.")] = None,
    max_tokens: Annotated[int | None, Option(min=1, metavar="N", help="The most tokens in a completion.")] = None,
    extract: Annotated[Literal["auto", "boxed"] | None, Option(help="How to find the answer in a completion.")] = None,
    system_prompt: Annotated[str | None, Option(metavar="TEXT", help="The system prompt for every problem.")] = None,
    grader: Annotated[str | None, Option(metavar="NAME", help="A grader, such as math, text or file.py:name.")] = None,
    limit: Annotated[int | None, Option(min=0, metavar="N", help="Use the first N problems, or all with 0.")] = None,
    seed: Annotated[int | None, Option(min=0, metavar="N", help="The random seed for sampling.")] = None,
    predictions: Annotated[
        Path | None,
        Option("--write-predictions", metavar="FILE.jsonl", help="Write each SWE task's patch in SWE-bench's format."),
    ] = None,
    overrides: SetOption = None,
    trust_code: TrustFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Score a model on a set, and write a file for `whyrl compare`.

    A run, its model/ and its checkpoints are evaluated with the run's own settings, and any other model with the
    defaults (greedy, 512 tokens, the math grader). Flags override both.

    \b
    Examples:
      whyrl eval runs/first --data math500 --out tuned.jsonl
      whyrl eval HuggingFaceTB/SmolLM2-135M-Instruct --recipe runs/first --data math500 --out base.jsonl
      whyrl eval runs/first --data heldout --samples 16 --out pass.jsonl
      whyrl eval runs/swe --data tasks.jsonl --out scores.jsonl --write-predictions patches.jsonl
    """
    from whyrl.cli.terminal import show_eval_result
    from whyrl.evaluation import request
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
    origin, source = request.choose_recipe(recipe, run)
    settings = eval_recipe(model, data, source, changes)
    if origin:
        require_usable(origin, settings, changes, trust_code=trust_code)
    run_recipe = (source if origin == str(run) else request.read_effective_recipe(str(run))) if run else None
    request.check_output(run, Path(settings.model.name), out)
    if predictions:
        request.check_output(run, Path(settings.model.name), predictions)
        request.check_predictions(settings, predictions, out)
    require("train", "torch", "transformers", "peft")
    from whyrl.evaluation.standalone import benchmark

    print_status(request.describe_settings(settings, origin, changes))
    if origin and not recipe:
        print_status(f"To compare another model with this one, evaluate it with --recipe {shlex.quote(origin)}")
    with redirect_stdout(sys.stderr):  # a reward function may print
        confounds = request.find_confounds(run, run_recipe, settings) if run and run_recipe else []
        result = benchmark(settings, out, confounds)
    if predictions:
        from whyrl.envs.swe.tasks import write_predictions

        print_status(f"Wrote {write_predictions(out, predictions):,} predictions to {predictions}")
    if as_json:
        print_json({"model": settings.model.name, "out": out, "settings_from": origin, **plain(result)})
    else:
        show_eval_result(result, out)
