"""Each command has a module that parses, calls and prints. It imports its work lazily, so `--help` is instant."""

import sys
import traceback
from collections.abc import Callable
from typing import Annotated

from typer import Exit, Option, Typer

from whyrl.cli import (
    ablate,
    audit,
    budget,
    check,
    compare,
    doctor,
    eval,
    explain,
    lab,
    probe,
    promote,
    recipes,
    train,
    vet,
    view,
)
from whyrl.cli.output import print_status
from whyrl.errors import InputError, RankLostError
from whyrl.files.masking import mask

# Each command, with its line in `whyrl --help`, in the order in which a user meets them.
COMMANDS: dict[str, tuple[Callable[..., None], str]] = {
    "doctor": (doctor.doctor, "Diagnose what broke in a run, when and why, from any trainer's log."),
    "view": (view.view, "Watch a run on a live page, and read its rollouts."),
    "explain": (explain.explain, "Look up a symptom or an error in the failure catalogue."),
    "ablate": (ablate.ablate, "Prove the cause by experiment: fork the run, and try each fix."),
    "recipes": (recipes.recipes, "List the built-in recipes, or print one to start from."),
    "check": (check.check, "Check that a recipe can learn and fits in memory."),
    "train": (train.train, "Train a model from a recipe."),
    "eval": (eval.evaluate, "Score a model on an evaluation set."),
    "compare": (compare.compare, "Test whether a gain is more than noise."),
    "promote": (promote.promote, "Test whether a run passes its recipe's gates."),
    "budget": (budget.budget, "Estimate how many seeds or items it takes to detect a gain."),
    "audit": (audit.audit, "Find what the rewards teach, and how an agent fails."),
    "probe": (probe.probe, "Show what training changed in a model."),
    "vet": (vet.vet, "Test whether a faster sampler is safe to train with."),
    "lab": (lab.lab, "Break a tiny model's training on purpose, then fix it."),
}

app = Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
for name, (command, summary) in COMMANDS.items():
    app.command(name, short_help=summary)(command)


def print_version(requested: bool) -> None:
    if requested:
        from importlib.metadata import version

        print(f"whyrl {version('whyrl')}")
        raise Exit


@app.callback()
def options(
    version: Annotated[bool, Option("--version", callback=print_version, help="Print the version.")] = False,
) -> None:
    """RL post-training for language models that tells you what broke and why.

    \b
    Examples:
      whyrl doctor path/to/log-or-folder
      whyrl train quickstart --out runs/first
    """


def main() -> None:
    try:
        app(prog_name="whyrl")
    except InputError as error:
        print_status(str(error))
        sys.exit(2)
    except RankLostError as error:
        sys.exit(mask(f"RankLostError: {error}\nOnce that is fixed, add --resume to go on from the last checkpoint."))
    except Exception:
        sys.exit(mask(traceback.format_exc()).rstrip())
