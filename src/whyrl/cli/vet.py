"""`whyrl vet` tests whether a faster sampler is safe to train with."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from whyrl.cli.options import JsonFlag, RecipeArgument, SetOption, TrustFlag
from whyrl.cli.output import print_json, print_status
from whyrl.errors import require


def vet(
    recipe: RecipeArgument,
    changes: Annotated[list[str], Option("--try", metavar="KEY=VALUE", help="A change to test. May be repeated.")],
    out: Annotated[Path, Option(metavar="DIR", help="A new folder for the two short runs.")],
    overrides: SetOption = None,
    steps: Annotated[int, Option(min=4, metavar="N", help="The number of steps in each run.")] = 20,
    margin: Annotated[float, Option(min=0, max=1, metavar="X", help="The fall in held-out score to rule out.")] = 0.05,
    trust_code: TrustFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Test a change to the sampler with three gates: fidelity, speed and held-out score. Exits 1 unless all pass.

    \b
    Examples:
      whyrl vet quickstart --try sampler.quantization=int4 --out runs/int4
      whyrl vet my.toml --try sampler.engine=vllm --try sampler.max_staleness=1 --out runs/vllm
    """
    from whyrl.cli.terminal import show_gates
    from whyrl.runs.stored_recipe import open_recipe

    baseline = open_recipe(recipe, overrides or (), trust_code=trust_code)
    candidate = open_recipe(recipe, [*(overrides or ()), *changes], trust_code=trust_code)
    require("train", "torch", "transformers", "peft")
    from whyrl.evaluation.vet import vet_change

    with redirect_stdout(sys.stderr):  # a reward function may print
        result = vet_change(baseline, candidate, out, steps, margin, print_status)
    if as_json:
        print_json(result)
    else:
        show_gates(result.verdict, " ".join(changes), result.gates)
    if result.verdict != "adopt":
        raise Exit(1)
