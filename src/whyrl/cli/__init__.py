"""One module a command: parse, call, print. Each imports its work inside the function, so `--help` is instant."""

import sys
import traceback
from collections.abc import Callable
from typing import Annotated

import typer

from whyrl.cli.audit import audit
from whyrl.cli.budget import budget
from whyrl.cli.check import check
from whyrl.cli.compare import compare
from whyrl.cli.doctor import doctor
from whyrl.cli.eval import evaluate
from whyrl.cli.explain import explain
from whyrl.cli.lab import lab
from whyrl.cli.output import tell
from whyrl.cli.probe import probe
from whyrl.cli.promote import promote
from whyrl.cli.recipes import recipes
from whyrl.cli.train import train
from whyrl.cli.vet import vet
from whyrl.errors import InputError
from whyrl.files.masking import mask

# Each command, with its line in `whyrl --help`, in the order in which a user meets them.
COMMANDS: dict[str, tuple[Callable[..., None], str]] = {
    "doctor": (doctor, "Say what broke in a run, when and why, from any trainer's log."),
    "explain": (explain, "Look up a symptom or an error in the failure catalogue."),
    "recipes": (recipes, "List the built-in recipes, or print one to start from."),
    "check": (check, "Find out whether a recipe can learn and will fit."),
    "train": (train, "Train a model by a recipe."),
    "eval": (evaluate, "Score a model on a set."),
    "compare": (compare, "Say whether a gain is more than noise."),
    "promote": (promote, "Say whether a run passes its recipe's gates."),
    "budget": (budget, "Say how many seeds or items a gain needs."),
    "audit": (audit, "Show what an agent does, and how it fails."),
    "probe": (probe, "Show what training did to a model."),
    "vet": (vet, "Say whether a faster sampler is safe to train with."),
    "lab": (lab, "Break a tiny model's training on purpose, then fix it."),
}

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
for name, (command, summary) in COMMANDS.items():
    app.command(name, short_help=summary)(command)


def print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"whyrl {version('whyrl')}")
        raise typer.Exit


@app.callback()
def options(
    version: Annotated[bool, typer.Option("--version", callback=print_version, help="Print the version.")] = False,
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
        tell(str(error))
        sys.exit(2)
    except Exception:
        sys.exit(mask(traceback.format_exc()).rstrip())
