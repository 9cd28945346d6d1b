"""`whyrl recipes`"""

from typing import Annotated

import typer

from whyrl.cli.output import JsonFlag, print_json
from whyrl.errors import InputError, did_you_mean


def recipes(
    name: Annotated[str | None, typer.Argument(metavar="[NAME]", help="The recipe to print.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """List the built-in recipes, or print one to start from.

    \b
    Example:
      whyrl recipes quickstart > my.toml
    """
    import tomllib

    from whyrl.recipe.load import builtin_recipes

    texts = {name: path.read_text(encoding="utf-8") for name, path in builtin_recipes().items()}
    about = {name: text.partition("\n")[0].lstrip("# ") for name, text in texts.items()}
    if name is None and as_json:
        print_json({"recipes": [{"name": name, "description": line} for name, line in about.items()]})
    elif name is None:
        print("\n".join(f"{name:{max(map(len, about))}}  {line}" for name, line in about.items()))
    elif name not in texts:
        raise InputError(
            f"No built-in recipe is called `{name}`.{did_you_mean(name, texts)} There are: {', '.join(texts)}."
        )
    elif as_json:
        print_json(tomllib.loads(texts[name]))
    else:
        print(texts[name], end="")
