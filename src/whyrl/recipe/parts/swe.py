"""`[swe]`: where repositories come from, and the sandbox in which they are worked on."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Literal

from pydantic import Field

from whyrl.recipe.table import Part

if TYPE_CHECKING:
    from whyrl.recipe.schema import Recipe


class Swe(Part):
    paths = ("repos", "python")

    sandbox: Literal["bubblewrap", "docker", "podman"] = "bubblewrap"
    """With `docker` or `podman`, each task runs in its image: the one in its `image` column, or else SWE-bench's."""
    repos: str = ""
    """For bubblewrap: a folder of git clones, each named `owner__name`, `owner/name` or `name`."""
    python: str = ""
    """For bubblewrap: the Python that has the repositories' dependencies. Empty: the one that runs whyrl."""
    partial_credit: float = Field(0.5, ge=0, lt=1)
    """In training, half a fix earns this times the share of FAIL_TO_PASS that it mends, if it breaks nothing."""
    test_timeout: float = Field(600.0, gt=0)
    """Seconds for one run of the hidden tests. The agent's own commands have `rollout.tool_timeout`."""
    memory_mb: int = Field(2048, ge=64)
    """For all the processes of a sandbox together."""
    disk_mb: int = Field(1024, ge=1)
    """For a sandbox's files, the repository among them. They are kept in memory."""
    processes: int = Field(128, ge=8)
    """The most processes and threads in a sandbox."""

    def impossible(self, recipe: "Recipe") -> Iterator[str]:
        if recipe.task.env == "swe" and (recipe.task.prompt_column or recipe.task.answer_column):
            yield "`task.prompt_column` and `task.answer_column` would have no effect: SWE-bench's columns are fixed."
        if recipe.task.env == "swe" and recipe.task.prompt_template:
            yield "`task.prompt_template` would have no effect: SWE-bench's columns are fixed."

    def without_effect(self, recipe: "Recipe") -> Iterator[tuple[list[str], str]]:
        if recipe.task.env != "swe":
            yield self.keys, "`task.env` is not swe"
        elif self.sandbox != "bubblewrap":
            yield ["repos", "python"], "a task's image brings its repository and its Python"
