"""One module a command: parse, call, print. Each imports its work inside the function, so `--help` is instant."""

import sys

import typer

from whyrl.cli.audit import audit
from whyrl.cli.budget import budget
from whyrl.cli.check import check
from whyrl.cli.compare import compare
from whyrl.cli.doctor import doctor
from whyrl.cli.eval import evaluate
from whyrl.cli.explain import explain
from whyrl.cli.lab import lab
from whyrl.cli.probe import probe
from whyrl.cli.promote import promote
from whyrl.cli.recipes import recipes
from whyrl.cli.train import train
from whyrl.cli.vet import vet
from whyrl.errors import InputError

app = typer.Typer(
    help="RL post-training for language models that tells you what broke and why.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


app.command()(check)
app.command()(train)
app.command()(recipes)
app.command()(doctor)
app.command()(explain)
app.command()(audit)
app.command("eval")(evaluate)
app.command()(compare)
app.command()(promote)
app.command()(probe)
app.command()(vet)
app.command()(budget)
app.command()(lab)


def main() -> None:
    from whyrl.files.text import printable

    try:
        app(prog_name="whyrl")
    except InputError as error:
        print(f"whyrl: {printable(str(error))}", file=sys.stderr)
        sys.exit(2)
