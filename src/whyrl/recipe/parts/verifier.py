"""`[verifier]`: a language model that scores episodes."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Literal

from pydantic import Field

from whyrl.recipe.table import Part, is_plain_url

if TYPE_CHECKING:
    from whyrl.recipe.schema import Recipe


class Verifier(Part):
    paths = ("name",)

    name: str = ""
    """A hub id or a folder; with `url`, the name under which the server offers the model."""
    revision: str = "main"
    """The hub branch, tag or commit."""
    url: str = ""
    """An OpenAI-compatible server, such as `http://localhost:8000/v1`. Empty: the model is loaded beside the policy."""
    api_key_env: str = ""
    """The name of the environment variable that holds the server's key. Empty: no key is sent."""
    criteria: list[str] = Field(["The agent solves the task correctly."], min_length=1, max_length=20)
    """Statements that hold of a good episode. Each is scored apart, and the scores are averaged."""
    per: Literal["episode", "turn"] = "episode"
    """`turn` scores the transcript as it stood after each turn."""
    analysis_tokens: int = Field(0, ge=0)
    """The most tokens that the verifier may write before its score. 0: it scores at once."""
    repeats: int = Field(1, ge=1, le=64)
    """Analyses sampled for each criterion. Their scores are averaged."""
    weight: float = Field(0.0, ge=0)
    """The score, from 0 to 1, times this is added to the reward. 0: the score is only logged."""
    trial_prompts: int = Field(0, ge=0)
    """Prompts on which a verifier with a weight must beat chance before step 1. 0: 32, or 64 if few groups disagree."""
    max_chars: int = Field(24_000, ge=1000)
    """In a longer transcript, the longest messages lose their middle."""
    concurrency: int = Field(16, ge=1, le=1024)
    """Requests to the server at one time."""
    timeout: float = Field(120.0, gt=0, le=86_400)
    """Seconds to wait for the server's reply."""

    def impossible(self, recipe: "Recipe") -> Iterator[str]:
        if self.url and not is_plain_url(self.url):
            yield (
                "`verifier.url` should be like http://localhost:8000/v1, with no password and no query: the recipe is "
                "stored with the run. Put a key in an environment variable, and name that in `verifier.api_key_env`."
            )
        if self.api_key_env and not self.api_key_env.isidentifier():
            yield "`verifier.api_key_env` should be the name of an environment variable, never the key itself."
        if len({criterion.strip() for criterion in self.criteria} - {""}) < len(self.criteria):
            yield "`verifier.criteria` has an empty or a repeated entry. Remove it."

    def without_effect(self, recipe: "Recipe") -> Iterator[tuple[list[str], str]]:
        if recipe.algorithm.name == "sft":
            yield self.keys, "SFT samples nothing to score"
            return
        if not self.name:
            yield self.keys, "`verifier.name` is not set"
            return
        if self.url:
            yield ["revision"], "the server chooses its own weights"
        else:
            yield ["api_key_env", "concurrency", "timeout"], "`verifier.url` is not set"
        if not self.weight:
            yield ["trial_prompts"], "`verifier.weight` is 0"
        if not self.analysis_tokens:
            yield ["repeats"], "without an analysis, every repeat has the same score. Set `verifier.analysis_tokens`"
        if not recipe.task.multi_turn:
            yield ["per"], "`task.env` is math, whose one turn is the episode"
        if recipe.algorithm.name == "distill":
            yield ["weight"], "`distill` trains on no reward. Choose grpo, and keep the `[teacher]`"
