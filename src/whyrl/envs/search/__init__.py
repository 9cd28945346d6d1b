"""Question answering with a search tool."""

from functools import partial

from whyrl.envs.environment import EnvFactory
from whyrl.envs.search.environment import SearchEnvironment
from whyrl.envs.search.passages import LoadEncoder, Retriever
from whyrl.envs.search.questions import read_questions
from whyrl.errors import require
from whyrl.recipe.schema import Recipe


def load_env_factory(recipe: Recipe, load_encoder: LoadEncoder | None = None) -> EnvFactory:
    """Dense retrieval needs PyTorch, which this package may not import, so its encoder is handed in."""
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
    from whyrl.envs.search.dense import Dense

    if load_encoder is None:
        raise TypeError("Dense retrieval needs `load_encoder`.")
    return Dense(Store(search.corpus), load_encoder(search.encoder, recipe.model.device))
