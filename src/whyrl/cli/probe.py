"""`whyrl probe` shows what training changed in a model."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from whyrl.cli.options import DataOption, JsonFlag, SetOption, TrustFlag
from whyrl.cli.output import console, plain, print_json, print_status
from whyrl.errors import InputError, require


def probe(
    base: Annotated[
        str, Argument(metavar="BASE", help="The base: a hub id, folder, adapter or checkpoint. Or a run folder alone.")
    ],
    trained: Annotated[str | None, Argument(metavar="TRAINED", help="The model that was trained from BASE.")] = None,
    data: DataOption = None,
    recipe: Annotated[
        str | None,
        Option("--recipe", metavar="RECIPE", help="Prompt and grade as this recipe or run does. `none` uses defaults."),
    ] = None,
    parts: Annotated[
        str | None,
        Option(metavar="PART,PART", help="Run only these of pass-at-k, forks, weights and drift. Default: all."),
    ] = None,
    samples: Annotated[
        int | None, Option(min=2, max=4096, metavar="N", help="The completions per problem, or largest k. Default: 16.")
    ] = None,
    limit: Annotated[
        int | None, Option(min=0, metavar="N", help="Use the first N problems, or all with 0. Default: 64.")
    ] = None,
    text: Annotated[
        Path | None, Option(metavar="FILE", help="Measure drift on this file of paragraphs, or on its `text` column.")
    ] = None,
    html: Annotated[
        Path | None, Option(metavar="FILE", help="The HTML report. Default: probe.html in the run or current folder.")
    ] = None,
    overrides: SetOption = None,
    trust_code: TrustFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Show what training changed in a model: pass@k, fork tokens, weight movement, and drift on neutral text.

    A run folder alone is probed from the start of RL to its end, with its own prompts, environment and grader.
    pass@k and fork tokens need problems; weights and drift do not.

    \b
    Examples:
      whyrl probe runs/first
      whyrl probe Qwen/Qwen3-1.7B ./tuned --data math500 --samples 64 --set rollout.max_tokens=2048
      whyrl probe Qwen/Qwen3-1.7B ./adapter --parts weights,drift
    """
    from whyrl.evaluation.probes.pair import NEED_DATA, build_model_pair, choose_parts, find_starting_model
    from whyrl.evaluation.request import choose_recipe, read_effective_recipe
    from whyrl.files.atomic import write_atomically
    from whyrl.files.targets import require_writable
    from whyrl.recipe.evaluation import run_of
    from whyrl.recipe.load import parse_override
    from whyrl.runs.stored_recipe import require_usable
    from whyrl.trainer.drift_corpus import read_texts

    run, page_folder = run_of(trained or base), Path()
    if trained is None:
        if run is None:
            raise InputError(f"{base} is not a whyrl run folder. Give one, or two models: whyrl probe BASE TRAINED")
        base, trained, page_folder = find_starting_model(run, read_effective_recipe(str(run))), base, run
    run = run or run_of(base)
    origin, source = choose_recipe(recipe, run)
    chosen = choose_parts(parts, has_data=bool(data or (source and source.eval_sets)))
    _refuse_unused_flags(chosen, {"--data": data, "--limit": limit, "--samples": samples, "--text": text})
    flags = {key: value for key, value in {"eval.samples": samples, "eval.limit": limit}.items() if value is not None}
    changes = dict(map(parse_override, overrides or ())) | flags
    pair = build_model_pair(base, trained, data, source, changes)
    if origin:
        require_usable(origin, pair.trained, changes, trust_code=trust_code)
    if text:
        read_texts(text)
    page = html or page_folder / "probe.html"
    require_writable(page, [*pair.base.eval_sets.values(), str(text)], "probe", "--html")
    require("train", "torch", "transformers", "peft")
    from whyrl.evaluation.probes.probe import run_probes
    from whyrl.evaluation.probes.report import collect_notes, render_page, show_result

    uses_data = bool(set(chosen) & set(NEED_DATA))
    if uses_data:
        print_status(f"Prompting and grading as {origin or '`whyrl eval` by default'} does")
    with redirect_stdout(sys.stderr):  # a reward function may print
        result = run_probes(pair, chosen, str(text or ""), print_status)
    if parts is None and not uses_data:
        result.notes.append("pass@k and fork tokens need problems. Give --data a file or a standard set's name.")
    document = {**plain(result), "notes": collect_notes(result)}
    # Print before writing the page, so that a full disk does not waste the sampling.
    if as_json:
        print_json(document | {"html": page})
    else:
        show_result(console(), result)
    try:
        page.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(page, render_page(result, document))
    except OSError as error:
        raise InputError(f"Cannot write {page}: {error.strerror}. Make room, or give --html another file.") from None
    print_status(f"The plots are in {page}")


def _refuse_unused_flags(parts: list[str], given: dict[str, Any]) -> None:
    """Refuse a flag that none of the chosen parts reads."""
    parts_by_flag = {"--samples": ["pass-at-k"], "--text": ["drift"]}
    for flag, value in given.items():
        needs = parts_by_flag.get(flag, ["pass-at-k", "forks"])
        if value is not None and not set(needs) & set(parts):
            fix = "Add it to --parts" if flag in ("--data", "--text") else "Give --data, or add it to --parts"
            raise InputError(f"{flag} would have no effect without {' or '.join(needs)}. {fix}.")
