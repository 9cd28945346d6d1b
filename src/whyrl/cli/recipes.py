"""`whyrl recipes` lists the built-in recipes, prints one, or translates another trainer's config into one."""

import re
from pathlib import Path
from typing import Annotated

from typer import Argument, Option, echo

from whyrl.cli.options import JsonFlag
from whyrl.cli.output import print_json, print_status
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
    source: Annotated[
        Path | None,
        Option("--from", metavar="FILE", help="Translate a TRL config in YAML or JSON, a verl script, or verl's YAML."),
    ] = None,
    gpus: Annotated[
        int | None,
        Option(min=1, max=64, metavar="N", help="With --from, the GPUs that train. TRL's batch grows with it."),
    ] = None,
    variables: Annotated[
        list[str] | None, Option("--var", metavar="NAME=VALUE", help="With --from, a variable that the script expects.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """List the built-in recipes, print one to start from, or translate a TRL or verl config.

    \b
    Examples:
      whyrl recipes quickstart > my.toml
      whyrl recipes math-8gpu > my.toml
      whyrl recipes --from grpo.yaml --gpus 8 > my.toml
      whyrl recipes --from run_grpo.sh --var MODEL_PATH=Qwen/Qwen3-4B > my.toml
    """
    if source and name:
        raise InputError("Give a built-in recipe's name or --from, and not both.")
    if source:
        _translate(source, gpus, variables or [], as_json)
    elif gpus or variables:
        raise InputError("--gpus and --var would have no effect without --from.")
    else:
        _show_builtin(name, as_json)


def _translate(source: Path, gpus: int | None, variables: list[str], as_json: bool) -> None:
    from whyrl.formatting import counted
    from whyrl.recipe.importer.convert import import_config
    from whyrl.recipe.importer.render import render

    if not all(re.match(r"\w+=", each) for each in variables):
        raise InputError("--var takes NAME=VALUE, as in --var NNODES=1. A script's first argument has the name 1.")
    imported = import_config(source, gpus, dict(each.partition("=")[::2] for each in variables))
    if as_json:
        print_json(imported)
        return
    echo(render(imported).encode(), nl=False)  # TOML is UTF-8, whatever the locale.
    print_status(
        f"Read the recipe's comments. They list {counted(len(imported.to_do), 'thing')} to do, "
        f"{counted(len(imported.differences), 'difference')} in the objective, and "
        f"{counted(len(imported.unmatched), 'setting')} that it lacks."
    )


def _show_builtin(name: str | None, as_json: bool) -> None:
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
        hint += " To translate a file, write --from before it." * Path(name).suffix.startswith(".")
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
