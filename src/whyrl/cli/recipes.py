"""`whyrl recipes`"""

import re
from typing import Annotated

import typer

from whyrl.cli.output import JsonFlag, print_json
from whyrl.errors import InputError, did_you_mean

PROGRAMS = ("quickstart", "math", "search", "entropy", "moe", "swe", "distill")  # in the order of docs/journey.md
HEADINGS = {
    False: "On a CPU:",
    True: "On one or eight GPUs of 80 GB. These have never run; `whyrl check NAME --gpu CARD` fits one to your cards:",
}


def recipes(
    name: Annotated[str | None, typer.Argument(metavar="NAME", help="The recipe to print.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """List the built-in recipes, or print one to start from.

    \b
    Examples:
      whyrl recipes quickstart > my.toml
      whyrl recipes math-8gpu > my.toml
    """
    import tomllib

    from whyrl.recipe.load import builtin_recipes

    texts = {name: path.read_text(encoding="utf-8") for name, path in builtin_recipes().items()}
    about = {name: text.partition("\n")[0].lstrip("# ") for name, text in texts.items()}
    listed = {name: {"name": name, "summary": about[name], "gpus": _gpus(name)} for name in sorted(about, key=_place)}
    if name is None and as_json:
        print_json({"recipes": list(listed.values())})
    elif name is None:
        print(_listing(about))
    elif name not in texts:
        raise InputError(
            f"No built-in recipe is called `{name}`.{did_you_mean(name, texts)} There are: {', '.join(listed)}."
        )
    elif as_json:
        print_json(listed[name] | {"recipe": tomllib.loads(texts[name])})
    else:
        print(texts[name], end="")


def _gpus(name: str) -> int:
    return int(suffix[1]) if (suffix := re.search(r"-(\d+)gpu$", name)) else 0


def _place(name: str) -> tuple[bool, int, str]:
    program = name.partition("-")[0]
    return _gpus(name) > 0, PROGRAMS.index(program) if program in PROGRAMS else len(PROGRAMS), name


def _listing(about: dict[str, str]) -> str:
    names, width = sorted(about, key=_place), max(map(len, about))
    return "\n\n".join(
        "\n".join([heading, *(f"  {name:{width}}  {about[name]}" for name in names if bool(_gpus(name)) == on_gpus)])
        for on_gpus, heading in HEADINGS.items()
    )
