"""One question, one tool, and an account of what the agent did with it."""

from collections.abc import Callable, Sequence
from typing import Any

from whyrl.envs import Call, Environment, Message, Problem, Unscored, calls, final_reply
from whyrl.envs.fields import as_messages
from whyrl.envs.search.passages import NOTHING_FOUND, Retriever, listed
from whyrl.envs.search.questions import mentions, token_f1
from whyrl.recipe.schema import Recipe
from whyrl.rewards.math.extract import final_text
from whyrl.rewards.references import ACCEPTED
from whyrl.rewards.text_answers import check_text, normalize_text

INSTRUCTION = "Answer the question. Search for what you need, then give a short answer between <answer> and </answer>."
MAX_QUERY_CHARS = 1000


class SearchEnvironment(Environment):
    def __init__(self, recipe: Recipe, retriever: Retriever, problem: Problem) -> None:
        super().__init__(problem)
        self.recipe, self.retriever = recipe, retriever
        self.accepted: list[str] = problem.columns[ACCEPTED]
        self.notes["passages"] = []  # the ids that each search found

    def tools(self) -> Sequence[Callable[..., Any]]:
        return [self.search]

    def search(self, query: str) -> str:
        """Finds the passages that best match the query."""
        query = query.encode(errors="replace").decode().strip()[:MAX_QUERY_CHARS]
        found = self.retriever.search(query, self.recipe.search.top_k) if query else []
        self.notes["passages"].append([passage.id for passage in found])
        return listed(found)

    def start(self) -> list[Message]:
        """A bare question is told how to answer. Whoever brings instructions keeps them."""
        messages = as_messages(self.problem.prompt, "user")
        text = messages[0]["content"]
        is_templated = text.startswith(("<|", "<s>", "<bos>", "<start_of_turn>", "[INST]"))
        if self.recipe.task.system_prompt or len(messages) > 1 or "<answer>" in text or is_templated:
            return messages
        return [messages[0] | {"content": f"{INSTRUCTION}\n\nQuestion: {text}"}]

    def reward(self, messages: list[Message]) -> float:
        if broken := [call for call in calls(messages) if call.error in ("failed", "timeout")]:
            raise Unscored(f"the retriever gave no passages. {broken[0].result}")  # no query can cause that
        reply = final_reply(messages)
        score = float(bool(check_text(reply, self.accepted)))
        if self.recipe.search.metric == "f1":
            score = max(score, token_f1(final_text(reply) or "", self.accepted, committed=True))
        if score < 1:
            self.notes["failure"] = self.failure(messages)
        return score

    def failure(self, messages: list[Message]) -> str:
        made = searches(messages)
        if made and not self.is_yes_or_no and not any(shows(call, self.accepted) for call in made):
            return "retrieval"
        if final_text(final_reply(messages)) is None or (calls(messages) and not made):
            return "format"
        return "extraction" if made else "no-search"

    def behaviours(self, messages: list[Message]) -> dict[str, float | None]:
        made, reply = searches(messages), final_reply(messages)
        answer, hits = final_text(reply), [shows(call, self.accepted) for call in made]
        evidence: dict[str, float | None] = {
            "retrieved": any(hits),
            "grounded": any(shows(call, [answer or ""]) for call in made),
            "refined": refined(made, hits),
        }
        return super().behaviours(messages) | {
            "searched": bool(made),
            **(dict.fromkeys(evidence) if self.is_yes_or_no else evidence),
            "redundant": redundancy(made),
            "answered": answer is not None,
            "exact_match": bool(check_text(reply, self.accepted)),
            "f1": token_f1(answer or "", self.accepted),
        }

    @property
    def is_yes_or_no(self) -> bool:
        """Such an answer is inferred. Finding the word in a passage says nothing."""
        return {normalize_text(answer) for answer in self.accepted} <= {"yes", "no", "true", "false"}


def searches(messages: list[Message]) -> list[Call]:
    return [call for call in calls(messages) if not call.error]


def lines_shown(call: Call) -> list[str]:
    """From the transcript, since a long result is cut before the model sees it."""
    return [] if call.result == NOTHING_FOUND else call.result.split("\n")


def shows(call: Call, answers: Sequence[str]) -> bool:
    return any(mentions(line, answers) for line in lines_shown(call))


def refined(made: list[Call], hits: list[bool]) -> bool | None:
    """Whether a first search that did not show the answer was followed by another query."""
    return any(call.key != made[0].key for call in made) if made and not hits[0] else None


def redundancy(made: list[Call]) -> float | None:
    """The share of searches that showed only passages seen before, however their queries were worded."""
    seen: set[str] = set()
    stale = 0
    for lines in map(lines_shown, made):
        stale += bool(lines) and seen.issuperset(lines)
        seen.update(lines)
    return stale / len(made) if made else None
