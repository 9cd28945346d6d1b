"""The arguments and options that several commands share."""

from typing import Annotated

from typer import Argument, Option

RecipeArgument = Annotated[str, Argument(metavar="RECIPE", help="A TOML file, or the name of a built-in recipe.")]
SetOption = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", help="Override a recipe key. May be repeated.")
]
DataOption = Annotated[
    str | None,
    Option(metavar="FILE", help="The problems: a file, a hub dataset, a name such as math500, or a run's eval set."),
]
TrustFlag = Annotated[
    bool, Option("--trust-code", help="Run the code that somebody else's run folder names. Read that code first.")
]
VerboseFlag = Annotated[bool, Option("--verbose", "-v", help="Show everything, not just what fits on one screen.")]
JsonFlag = Annotated[bool, Option("--json", help="Print only JSON on standard output.")]
