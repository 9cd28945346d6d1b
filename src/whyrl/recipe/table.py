"""What every table of a recipe has in common."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, ClassVar
from urllib.parse import urlsplit

from pydantic import BaseModel, ConfigDict

if TYPE_CHECKING:
    from whyrl.recipe.schema import Recipe


class Table(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False, use_attribute_docstrings=True)


class Part(Table):
    """The table of something that a run can do without. It brings its own rules."""

    paths: ClassVar[tuple[str, ...]] = ()  # keys that may hold a path, which is relative to the recipe

    def impossible(self, recipe: "Recipe") -> Iterator[str]:
        yield from ()

    def without_effect(self, recipe: "Recipe") -> Iterator[tuple[list[str], str]]:
        """Keys of this table that nothing reads in `recipe`, and why."""
        yield from ()

    @property
    def keys(self) -> list[str]:
        return list(type(self).model_fields)


def is_plain_url(text: str) -> bool:
    """With no password and no query: a recipe is stored with its run."""
    try:
        url = urlsplit(text)
        is_whole = url.scheme in ("http", "https") and bool(url.hostname) and url.port != 0
    except ValueError:
        return False
    return is_whole and "@" not in url.netloc and not (url.query or url.fragment) and text.isprintable()
