"""`whyrl recipes` lists the built-in recipes, or prints one."""

import re
from typing import Annotated

from typer import Argument

from whyrl.cli.options import JsonFlag
from whyrl.cli.output import print_json
from whyrl.errors import InputError, did_you_mean

TOPICS = ("quickstart", "math", "search", "entropy", "moe", "swe", "distill")  # The recipes are listed in this order.
HEADINGS = {
    False: "On a CPU:",
    True: "\nOn one or eight GPUs of 80 GB. These have never run; `whyrl check NAME --gpu GPU` fits one to your GPUs:",
}


def recipes(
    name: Annotated[
        str | None, Argument(metavar="NAME", help="The recipe to print. Without one, list all recipes.")
    ] = None,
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
    summaries = {name: text.partition("\n")[0].lstrip("# ") for name, text in texts.items()}
    names = sorted(texts, key=_sort_key)
    listed = {name: {"name": name, "summary": summaries[name], "gpus": _count_gpus(name)} for name in names}
    if name is None and as_json:
        print_json({"recipes": list(listed.values())})
    elif name is None:
        width = max(map(len, names))
        for on_gpus, heading in HEADINGS.items():
            rows = (f"  {each:{width}}  {summaries[each]}" for each in names if bool(_count_gpus(each)) == on_gpus)
            print(heading, *rows, sep="\n")
    elif name not in texts:
        hint = did_you_mean(name, texts)
        raise InputError(f"No built-in recipe is called `{name}`.{hint} There are: {', '.join(names)}.")
    elif as_json:
        print_json(listed[name] | {"recipe": tomllib.loads(texts[name])})
    else:
        print(texts[name], end="")


def _count_gpus(name: str) -> int:
    return int(suffix[1]) if (suffix := re.search(r"-(\d+)gpu$", name)) else 0


def _sort_key(name: str) -> tuple[bool, int, str]:
    topic = name.partition("-")[0]
    return _count_gpus(name) > 0, TOPICS.index(topic) if topic in TOPICS else len(TOPICS), name
