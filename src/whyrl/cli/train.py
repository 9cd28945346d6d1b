"""`whyrl train` trains a model from a recipe."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

from typer import Exit, Option

import whyrl
from whyrl.cli.options import JsonFlag, RecipeArgument, SetOption, TrustFlag
from whyrl.cli.output import print_json


def train(
    recipe: RecipeArgument,
    out: Annotated[Path, Option(metavar="DIR", help="The run folder. It must be new or empty, except with --resume.")],
    overrides: SetOption = None,
    resume: Annotated[bool, Option("--resume", help="Continue from the last checkpoint in --out.")] = False,
    fork_from: Annotated[
        str | None, Option("--from", metavar="RUN@STEP", help="Fork this checkpoint of another run, to go on from it.")
    ] = None,
    trust_code: TrustFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Train a model from a recipe.

    \b
    Examples:
      whyrl train quickstart --out runs/first
      whyrl train my.toml --out runs/dapo --set algorithm.name=dapo
      whyrl train my.toml --out runs/first --resume --set train.steps=60
      whyrl train my.toml --from runs/first@20 --out runs/slower --set train.lr=1e-6
      whyrl train my.toml --out runs/big --set parallel.devices=8
    """
    with redirect_stdout(sys.stderr if as_json else sys.stdout):  # a reward function may print
        result = whyrl.train(
            recipe, out, overrides=overrides or (), resume=resume, fork_from=fork_from, trust_code=trust_code
        )
    if as_json:
        print_json(result)
    if result.halted or result.verdict == "broken":
        raise Exit(1)
    if result.interrupted_by:
        raise Exit(128 + result.interrupted_by)
