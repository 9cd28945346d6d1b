"""`whyrl vet`: is this speed-up safe?"""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from whyrl.cli.output import JsonFlag, console, print_json, tell
from whyrl.cli.train import RecipeArgument, SetOption
from whyrl.errors import require

if TYPE_CHECKING:
    from whyrl.training.sampling.vet import Vetting

GOOD, BAD = ("adopt", "passed"), ("reject", "failed")


def vet(
    recipe: RecipeArgument,
    changes: Annotated[list[str], typer.Option("--try", metavar="KEY=VALUE", help="The change. May be repeated.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new folder for the two short runs.")],
    overrides: SetOption = None,
    steps: Annotated[int, typer.Option(min=4, help="Of each run.")] = 20,
    margin: Annotated[float, typer.Option(min=0, max=1, help="The held-out loss that must be ruled out.")] = 0.05,
    as_json: JsonFlag = False,
) -> None:
    """Put a change to the sampler through three gates: fidelity, speed and held-out score. Exits 1 unless all pass.

    \b
    Examples:
      whyrl vet quickstart --try sampler.quantization=int4 --out runs/int4
      whyrl vet my.toml --try sampler.engine=vllm --try sampler.max_staleness=1 --out runs/vllm
    """
    from whyrl.recipe.load import load_recipe

    plain, fast = load_recipe(recipe, overrides or ()), load_recipe(recipe, [*(overrides or ()), *changes])
    require("train", "torch", "transformers", "peft")
    from whyrl.training.sampling import vet

    with redirect_stdout(sys.stderr):  # a reward function may print
        result = vet.vet(plain, fast, out, steps, margin, tell)
    if as_json:
        print_json(result)
    else:
        _show(result, changes, margin)
    if result.verdict != "adopt":
        raise typer.Exit(1)


def _show(result: "Vetting", changes: list[str], margin: float) -> None:
    from rich.text import Text

    from whyrl.report.text import Trimmed, hanging, line

    evidence = {"fidelity": result.fidelity.describe()}
    if (speed := result.speed) and (held := result.heldout):
        (before, after), (low, high) = speed.seconds, speed.saved
        evidence["speed"] = f"{before:.3g} s a step without it and {after:.3g} with it: {low:.2g} to {high:.2g} s saved"
        evidence["heldout"] = (
            f"{held.means[0]:.3f} without it and {held.means[1]:.3f} with it, on {held.n} items: a change of "
            f"{held.ci[0]:+.3f} to {held.ci[1]:+.3f}, where {-margin:+g} must be ruled out"
        )
    rows = [
        (Text.assemble((f"{status:<11}", _style(status)), (name, "bold")), line(evidence.get(name, "")))
        for name, status in result.gates.items()
    ]
    headline = Text.assemble((f"{result.verdict.upper()} ", _style(result.verdict)), line(" ".join(changes)))
    console().print(headline, Text(), Trimmed(hanging(rows)), sep="\n")


def _style(word: str) -> str:
    return "bold green" if word in GOOD else "bold red" if word in BAD else "bold yellow"
