"""`whyrl check` tests whether a recipe can learn and fits in memory."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from whyrl.cli.options import JsonFlag, RecipeArgument, SetOption, TrustFlag
from whyrl.cli.output import print_json, print_status
from whyrl.errors import InputError, require


def check(
    recipe: RecipeArgument,
    overrides: SetOption = None,
    limit: Annotated[
        int | None,
        Option(metavar="N", min=0, help="Sample this many prompts, or all with 0. Default: 32, or 64 if in doubt."),
    ] = None,
    teachable: Annotated[
        Path | None, Option("--write-teachable", metavar="FILE", help="Write the prompts whose rewards vary.")
    ] = None,
    out: Annotated[Path | None, Option(metavar="DIR", help="Check the disk space for a run in this folder.")] = None,
    gpu: Annotated[
        str | None, Option(metavar="NAME", help="Only estimate memory, on a GPU such as h100, rtx-4090 or 48GB.")
    ] = None,
    gpus: Annotated[
        int | None,
        Option(metavar="N", min=1, max=4096, help="With --gpu, the number of GPUs. Default: what the recipe needs."),
    ] = None,
    prompt_tokens: Annotated[
        int | None,
        Option(metavar="N", min=1, max=10**7, help="With --gpu, the tokens in the longest prompt. Default: 512."),
    ] = None,
    trust_code: TrustFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Check that a recipe can learn and fits in memory, before the run. Exits 1 if something must be fixed first.

    \b
    Examples:
      whyrl check quickstart
      whyrl check my.toml --set rollout.max_tokens=256
      whyrl check my.toml --limit 0 --write-teachable teachable.jsonl
      whyrl check my.toml --gpu h100 --gpus 8
    """
    from whyrl.cli.terminal import show_preflight
    from whyrl.runs.stored_recipe import open_recipe
    from whyrl.trainer.preflight.memory.gpus import Machine, find_gpu

    if gpu is None and (gpus or prompt_tokens):
        raise InputError("--gpus and --prompt-tokens are for a memory estimate. Name the GPU too, as in --gpu h100.")
    if gpu is not None and (limit is not None or teachable or out):
        raise InputError("--gpu only estimates memory, so --limit, --write-teachable and --out would have no effect.")
    gpu_model = None if gpu is None else find_gpu(gpu)
    checked = open_recipe(recipe, overrides or (), trust_code=trust_code)
    require("train", "torch", "transformers", "peft")
    from whyrl.trainer.preflight import full_check
    from whyrl.trainer.preflight.memory.constraints import gpus_needed

    with redirect_stdout(sys.stderr):  # a reward function may print
        if gpu_model:
            result = full_check.check_memory_only(
                checked, Machine(gpu_model, gpus or gpus_needed(checked)), prompt_tokens
            )
        else:
            result = full_check.check(checked, out, sys.maxsize if limit == 0 else limit, teachable, print_status)
    if as_json:
        print_json(result)
    else:
        show_preflight(result, recipe, teachable)
    if result.verdict == "fix-first":
        raise Exit(1)
