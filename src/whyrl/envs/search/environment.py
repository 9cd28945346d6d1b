"""A search episode has one question and one tool, and records what the agent did with the tool."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from whyrl.envs import Call, Environment, Message, Problem, Unscored, calls, final_reply
from whyrl.envs.environment import EnvFactory
from whyrl.envs.fields import as_messages
from whyrl.envs.search.passages import NOTHING_FOUND, LoadEncoder, Retriever, format_passages
from whyrl.envs.search.questions import mentions, read_questions, token_f1
from whyrl.errors import require
from whyrl.recipe.schema import Recipe
from whyrl.rewards.math.extract import final_text
from whyrl.rewards.references import ACCEPTED
from whyrl.rewards.text_answers import check_text, normalize_text

INSTRUCTION = "Answer the question. Search for what you need, then give a short answer between <answer> and </answer>."
MAX_QUERY_CHARS = 1000


def search_factory(recipe: Recipe, load_encoder: LoadEncoder | None = None) -> EnvFactory:
    retriever, search = open_retriever(recipe, load_encoder), recipe.search
    identity = f"search {retriever.identity} top-{search.top_k} {search.metric}"
    return EnvFactory(partial(SearchEnvironment, recipe, retriever), identity, partial(read_questions, recipe.task))


def open_retriever(recipe: Recipe, load_encoder: LoadEncoder | None) -> Retriever:
    search = recipe.search
    if search.retriever == "http":
        from whyrl.envs.search.remote import HttpRetriever

        return HttpRetriever(search.url, recipe.rollout.tool_timeout)
    require("train", "bm25s", "filelock")
    from whyrl.envs.search.store import Store

    if search.retriever == "bm25":
        from whyrl.envs.search.bm25 import Bm25

        return Bm25(Store(search.corpus))
    require("dense", "faiss")
    from whyrl.envs.search.dense import DenseRetriever

    if load_encoder is None:
        raise TypeError("Dense retrieval needs `load_encoder`.")
    return DenseRetriever(Store(search.corpus), load_encoder(search.encoder, recipe.model.device))


class SearchEnvironment(Environment):
    def __init__(self, recipe: Recipe, retriever: Retriever, problem: Problem) -> None:
        super().__init__(problem)
        self.recipe, self.retriever = recipe, retriever
        self.accepted: list[str] = problem.columns[ACCEPTED]
        self.notes["passages"] = []  # Each search adds the ids that it found.

    def tools(self) -> Sequence[Callable[..., Any]]:
        return [self.search]

    def search(self, query: str) -> str:
        """Finds the passages that best match the query."""
        query = query.encode(errors="replace").decode().strip()[:MAX_QUERY_CHARS]
        found = self.retriever.search(query, self.recipe.search.top_k) if query else []
        self.notes["passages"].append([passage.id for passage in found])
        return format_passages(found)

    def start(self) -> list[Message]:
        """Add the instruction to a bare question. A prompt that has its own instructions stays as it is."""
        messages = as_messages(self.problem.prompt, "user")
        text = messages[0]["content"]
        is_templated = text.startswith(("<|", "<s>", "<bos>", "<start_of_turn>", "[INST]"))
        if self.recipe.task.system_prompt or len(messages) > 1 or "<answer>" in text or is_templated:
            return messages
        return [messages[0] | {"content": f"{INSTRUCTION}\n\nQuestion: {text}"}]

    def reward(self, messages: list[Message]) -> float:
        if broken := [call for call in calls(messages) if call.error in ("failed", "timeout")]:
            raise Unscored(f"the retriever gave no passages. {broken[0].result}")  # No query can cause that.
        reply = final_reply(messages)
        score = float(bool(check_text(reply, self.accepted)))
        if self.recipe.search.metric == "f1":
            score = max(score, token_f1(final_text(reply) or "", self.accepted, committed=True))
        if score < 1:
            self.notes["failure"] = self.failure(messages)
        return score

    def failure(self, messages: list[Message]) -> str:
        queries = searches(messages)
        if queries and not self.is_yes_or_no and not any(shows_answer(call, self.accepted) for call in queries):
            return "retrieval"
        if final_text(final_reply(messages)) is None or (calls(messages) and not queries):
            return "format"
        return "extraction" if queries else "no-search"

    def behaviours(self, messages: list[Message]) -> dict[str, float | None]:
        queries, reply = searches(messages), final_reply(messages)
        answer, hits = final_text(reply), [shows_answer(call, self.accepted) for call in queries]
        evidence: dict[str, float | None] = {
            "retrieved": any(hits),
            "grounded": any(shows_answer(call, [answer or ""]) for call in queries),
            "refined": refined_query(queries, hits),
        }
        return super().behaviours(messages) | {
            "searched": bool(queries),
            **(dict.fromkeys(evidence) if self.is_yes_or_no else evidence),
            "redundant": redundancy(queries),
            "answered": answer is not None,
            "exact_match": bool(check_text(reply, self.accepted)),
            "f1": token_f1(answer or "", self.accepted),
        }

    @property
    def is_yes_or_no(self) -> bool:
        """Tell whether the answer is yes or no, in which case finding the word in a passage means nothing."""
        return {normalize_text(answer) for answer in self.accepted} <= {"yes", "no", "true", "false"}


def searches(messages: list[Message]) -> list[Call]:
    return [call for call in calls(messages) if not call.error]


def lines_shown(call: Call) -> list[str]:
    """Return the passages that the model saw. They come from the transcript, since a long result is truncated."""
    return [] if call.result == NOTHING_FOUND else call.result.split("\n")


def shows_answer(call: Call, answers: Sequence[str]) -> bool:
    return any(mentions(line, answers) for line in lines_shown(call))


def refined_query(queries: list[Call], hits: list[bool]) -> bool | None:
    """Tell whether a first search that did not show the answer was followed by another query."""
    return any(call.key != queries[0].key for call in queries) if queries and not hits[0] else None


def redundancy(queries: list[Call]) -> float | None:
    """Return the fraction of searches that showed only passages seen before, however their queries were worded."""
    seen: set[str] = set()
    stale = 0
    for lines in map(lines_shown, queries):
        stale += bool(lines) and seen.issuperset(lines)
        seen.update(lines)
    return stale / len(queries) if queries else None
