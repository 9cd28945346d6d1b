"""`[teacher]`: on-policy distillation."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Literal

from pydantic import Field

from whyrl.recipe.table import Part, is_plain_url

if TYPE_CHECKING:
    from whyrl.recipe.schema import Recipe


class Teacher(Part):
    paths = ("name", "stands_in_for")

    name: str = ""
    """A hub id or a folder. Under the algorithm `distill` it is the only signal; under others it joins the reward."""
    revision: str = "main"
    """The hub branch, tag or commit."""
    url: str = ""
    """A vLLM server that serves `name`, on loopback or a private network. Empty: it is loaded beside the student."""
    kl: Literal["sampled", "top-k", "full"] = "full"
    """Reverse KL from the sampled token alone, from the teacher's likeliest tokens, or over the whole vocabulary."""
    top_k: int = Field(32, ge=1)
    """Those likeliest tokens. All the others count as one more."""
    coef: float = Field(1.0, gt=0)
    """The weight of the KL beside the task's advantage."""
    precision: Literal["auto", "bf16", "fp32"] = "auto"
    """`auto`: as the student's."""
    stands_in_for: str = ""
    """A larger teacher that `name` stands in for. `whyrl check` measures how well it does; training never loads it."""

    def impossible(self, recipe: "Recipe") -> Iterator[str]:
        if recipe.algorithm.name == "distill" and not self.name:
            yield "`teacher.name` is missing: distillation needs a model to learn from."
        if not self.url or not self.name:
            return
        if not is_plain_url(self.url):
            yield "`teacher.url` should be like http://127.0.0.1:8001, with no password and no query."
        if self.kl == "full":
            yield 'A served teacher cannot give its whole vocabulary. Set `teacher.kl` to "top-k" or "sampled".'
        if recipe.rollout.temperature != 1:
            yield "`rollout.temperature` must be 1 with `teacher.url`: vLLM gives a prompt's log-probs at no other."
        if self.stands_in_for:
            yield "`teacher.stands_in_for` needs a teacher that is loaded here. Remove it, or `teacher.url`."

    def without_effect(self, recipe: "Recipe") -> Iterator[tuple[list[str], str]]:
        if recipe.algorithm.name == "sft":
            yield self.keys, "SFT learns from its examples alone"
        elif not self.name:
            yield self.keys, "`teacher.name` is not set"
        else:
            if self.kl != "top-k":
                yield ["top_k"], "`teacher.kl` is not top-k"
            if self.url:
                yield ["precision"], "the server at `teacher.url` has its own"
