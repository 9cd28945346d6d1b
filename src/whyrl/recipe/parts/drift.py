"""`[drift]`: how far the policy has moved on text that has nothing to do with its task."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from pydantic import Field

from whyrl.recipe.table import Part

if TYPE_CHECKING:
    from whyrl.recipe.schema import Recipe


class Drift(Part):
    paths = ("data",)

    every: int = Field(0, ge=0)
    """Steps between measurements of `drift/kl` and `drift/residual`, against the policy as RL starts. 0: never."""
    data: str = ""
    """A file of neutral text: paragraphs, or rows with a `text` column. Empty: the built-in text."""
    tokens: int = Field(64, ge=16, le=4096)
    """How much of it to read. A measurement is one forward pass over these; on a GPU, raise it."""

    def without_effect(self, recipe: "Recipe") -> Iterator[tuple[list[str], str]]:
        if not self.every:
            yield ["data", "tokens"], "`drift.every` is 0"
