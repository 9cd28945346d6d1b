"""The arguments and options that several commands share."""

from typing import Annotated

from typer import Argument, Option

from whyrl.errors import InputError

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
MapOption = Annotated[
    list[str] | None, Option("--map", metavar="KEY=SIGNAL", help="Read a logged key as a signal. May be repeated.")
]


def parse_mapping(pairs: list[str]) -> dict[str, str]:
    """Parse and check `--map` before any log is read, since a watch would wait for ever on a misspelt signal."""
    from whyrl.doctor.logs import check_mapping

    mapping = {}
    for pair in pairs:
        key, _, signal = map(str.strip, pair.rpartition("="))  # a key may itself hold an equals sign
        if not key:
            raise InputError(f"--map {pair}: write KEY=SIGNAL, such as --map avg_score=reward.")
        mapping[key] = signal
    check_mapping(mapping)
    return mapping
