"""`whyrl train`"""

from pathlib import Path
from typing import Annotated

import typer

from whyrl.cli.output import JsonFlag, print_json

RecipeArgument = Annotated[str, typer.Argument(metavar="RECIPE", help="A TOML file, or a built-in recipe's name.")]
SetOption = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Override a recipe key. May be repeated.")
]
TrustFlag = Annotated[
    bool, typer.Option("--trust-code", help="Run the code that somebody else's run folder names. Read it first.")
]


def train(
    recipe: RecipeArgument,
    out: Annotated[Path, typer.Option(metavar="DIR", help="The run folder: new or empty, unless you --resume.")],
    overrides: SetOption = None,
    resume: Annotated[bool, typer.Option("--resume", help="Go on from the last checkpoint in --out.")] = False,
    trust_code: TrustFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Train a model by a recipe.

    \b
    Examples:
      whyrl train quickstart --out runs/first
      whyrl train my.toml --out runs/dapo --set algorithm.name=dapo
      whyrl train my.toml --out runs/first --resume --set train.steps=60
      whyrl train my.toml --out runs/big --set parallel.devices=8
    """
    import sys
    from contextlib import redirect_stdout

    import whyrl

    with redirect_stdout(sys.stderr if as_json else sys.stdout):  # a reward function may print
        outcome = whyrl.train(recipe, out, overrides=overrides or (), resume=resume, trust_code=trust_code)
    if as_json:
        print_json(outcome)
    if outcome.halted or outcome.verdict == "broken":
        raise typer.Exit(1)
    if outcome.interrupted_by:
        raise typer.Exit(128 + outcome.interrupted_by)
