"""`whyrl vet`: is this speed-up safe?"""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

import typer

from whyrl.cli.output import JsonFlag, print_json, tell
from whyrl.cli.promote import show_gates
from whyrl.cli.train import RecipeArgument, SetOption, TrustFlag
from whyrl.errors import require


def vet(
    recipe: RecipeArgument,
    changes: Annotated[list[str], typer.Option("--try", metavar="KEY=VALUE", help="The change. May be repeated.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new folder for the two short runs.")],
    overrides: SetOption = None,
    steps: Annotated[int, typer.Option(min=4, metavar="N", help="Steps of each run.")] = 20,
    margin: Annotated[float, typer.Option(min=0, max=1, metavar="X", help="The held-out loss to rule out.")] = 0.05,
    trust_code: TrustFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Put a change to the sampler through three gates: fidelity, speed and held-out score. Exits 1 unless all pass.

    \b
    Examples:
      whyrl vet quickstart --try sampler.quantization=int4 --out runs/int4
      whyrl vet my.toml --try sampler.engine=vllm --try sampler.max_staleness=1 --out runs/vllm
    """
    from whyrl.runs.stored_recipe import open_recipe

    plain, fast = (open_recipe(recipe, [*(overrides or ()), *more], trust_code=trust_code) for more in ([], changes))
    require("train", "torch", "transformers", "peft")
    from whyrl.evaluation import vet

    with redirect_stdout(sys.stderr):  # a reward function may print
        result = vet.vet(plain, fast, out, steps, margin, tell)
    if as_json:
        print_json(result)
    else:
        gates = {name: (str(gate.status), gate.evidence) for name, gate in result.gates.items()}
        show_gates(result.verdict, " ".join(changes), gates)
    if result.verdict != "adopt":
        raise typer.Exit(1)
