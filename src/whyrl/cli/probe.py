"""`whyrl probe`: what training did to a model."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, Any

import typer

from whyrl.cli.eval import DataOption, recipe_in_force
from whyrl.cli.output import JsonFlag, console, plain, print_json, tell
from whyrl.cli.train import SetOption, TrustFlag
from whyrl.errors import InputError, require


def probe(
    base: Annotated[
        str, typer.Argument(metavar="BASE", help="A hub id, folder, adapter or checkpoint. Or, alone, a run folder.")
    ],
    trained: Annotated[str | None, typer.Argument(metavar="TRAINED", help="What training made of it.")] = None,
    data: DataOption = None,
    recipe: Annotated[
        str | None,
        typer.Option(
            "--recipe", metavar="RECIPE", help="Prompt and grade as this recipe or run does. `none`: defaults."
        ),
    ] = None,
    parts: Annotated[
        str | None,
        typer.Option(metavar="PART,PART", help="Of pass-at-k, forks, weights and drift. Default: all that can run."),
    ] = None,
    samples: Annotated[
        int | None,
        typer.Option(min=2, max=4096, metavar="N", help="Completions per problem: the largest k. Default: 16."),
    ] = None,
    limit: Annotated[
        int | None, typer.Option(min=0, metavar="N", help="Only the first N problems. Default: 64. 0: all.")
    ] = None,
    text: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Neutral text for drift: paragraphs, or a `text` column.")
    ] = None,
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The page with plots. Default: probe.html, in RUN or here.")
    ] = None,
    overrides: SetOption = None,
    trust_code: TrustFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Show what training did to a model: pass@k, fork tokens, weight movement, and drift on neutral text.

    A run folder alone is probed from the start of RL to its end, with its own prompts, environment and grader.
    pass@k and fork tokens need problems; weights and drift do not.

    \b
    Examples:
      whyrl probe runs/first
      whyrl probe Qwen/Qwen3-1.7B ./tuned --data math500 --samples 64 --set rollout.max_tokens=2048
      whyrl probe Qwen/Qwen3-1.7B ./adapter --parts weights,drift
    """
    from whyrl.evaluation.probes.pair import NEED_DATA, choose_parts, pair_of, start_of
    from whyrl.files.atomic import write_atomically
    from whyrl.files.targets import require_writable
    from whyrl.recipe.evaluation import run_of
    from whyrl.recipe.load import parse_override
    from whyrl.runs.stored_recipe import require_usable
    from whyrl.trainer.drift_corpus import read_texts

    run, home = run_of(trained or base), Path()
    if trained is None:
        if run is None:
            raise InputError(f"{base} is not a whyrl run folder. Give one, or two models: whyrl probe BASE TRAINED")
        base, trained, home = start_of(run, recipe_in_force(str(run))), base, run
    run = run or run_of(base)
    origin = None if recipe == "none" else recipe or (str(run) if run else None)
    source = recipe_in_force(origin) if origin else None
    chosen = choose_parts(parts, has_data=bool(data or (source and source.eval_sets)))
    _refuse_idle_flags(chosen, {"--data": data, "--limit": limit, "--samples": samples, "--text": text})
    flags = {key: value for key, value in {"eval.samples": samples, "eval.limit": limit}.items() if value is not None}
    changes = dict(map(parse_override, overrides or ())) | flags
    pair = pair_of(base, trained, data, source, changes)
    if origin:
        require_usable(origin, pair.trained, changes, trust_code=trust_code)
    if text:
        read_texts(text)
    page = html or home / "probe.html"
    require_writable(page, [*pair.base.eval_sets.values(), str(text)], "probe", "--html")
    require("train", "torch", "transformers", "peft")
    from whyrl.evaluation.probes.page import render_page
    from whyrl.evaluation.probes.probe import probe as measure
    from whyrl.evaluation.probes.summary import caveats, render

    if set(chosen) & set(NEED_DATA):
        tell(
            f"Prompting and grading as {origin} does" if origin else "Prompting and grading by `whyrl eval`'s defaults"
        )
    with redirect_stdout(sys.stderr):  # a reward function may print
        result = measure(pair, chosen, str(text or ""), tell)
    if parts is None and not set(chosen) & set(NEED_DATA):
        result.notes.append("pass@k and fork tokens need problems. Give --data a file or a standard set's name.")
    document = {**plain(result), "notes": caveats(result)}
    # The figures first: a full disk must not cost the sampling.
    if as_json:
        print_json(document | {"html": page})
    else:
        console().print(render(result))
    try:
        page.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(page, render_page(result, document))
    except OSError as error:
        raise InputError(f"Cannot write {page}: {error.strerror}. Make room, or give --html another file.") from None
    tell(f"The plots are in {page}")


def _refuse_idle_flags(parts: list[str], given: dict[str, Any]) -> None:
    readers = {"--samples": ["pass-at-k"], "--text": ["drift"]}
    for flag, value in given.items():
        needs = readers.get(flag, ["pass-at-k", "forks"])
        if value is not None and not set(needs) & set(parts):
            cure = "Add it to --parts" if flag in ("--data", "--text") else "Give --data, or add it to --parts"
            raise InputError(f"{flag} would have no effect without {' or '.join(needs)}. {cure}.")
