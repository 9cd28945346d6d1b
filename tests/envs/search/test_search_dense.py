import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from scripted import act_out, byte_tokenizer, setup_for
from transformers import BertConfig, BertModel

from whyrl import InputError
from whyrl.envs import calls
from whyrl.envs.search import dense
from whyrl.envs.search.dense import DenseRetriever
from whyrl.envs.search.store import Store
from whyrl.trainer.models import embedding
from whyrl.trainer.models.embedding import E5

TEXTS = [
    "The physician prescribed antibiotics for the infection.",
    "Cats purr.",
    "Shares fell sharply on Wall Street after the central bank raised rates.",
    "Lima is the capital of Peru.",
    "Trains run on rails. " * 20,
]


def save_encoder(folder, seed=0):
    tokenizer = byte_tokenizer()
    tokenizer.pad_token = tokenizer.eos_token
    torch.manual_seed(seed)
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    config = BertConfig(vocab_size=len(tokenizer), max_position_embeddings=128, **sizes)
    BertModel(config, add_pooling_layer=False).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.fixture
def corpus(tmp_path):
    (tmp_path / "corpus.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in TEXTS))
    return str(tmp_path / "corpus.jsonl")


def test_passages_are_ranked_by_the_cosine_of_mean_pooled_prefixed_texts(corpus, tmp_path, monkeypatch):
    monkeypatch.setattr(dense, "CHUNK", 3)
    monkeypatch.setattr(embedding, "BATCH", 2)
    encoder = E5(save_encoder(tmp_path / "e5"), "cpu")

    def alone(text):
        hidden = encoder.model(torch.tensor([encoder.tokenizer.encode(text)[:128]])).last_hidden_state[0].mean(0)
        return (hidden / hidden.norm()).detach().numpy()

    expected = np.stack([alone(f"passage: {text}") for text in TEXTS])
    np.testing.assert_allclose(encoder.passages(TEXTS), expected, atol=1e-5)
    retriever, queries = DenseRetriever(Store(corpus), encoder), ["Cats purr.", "Trains run", "capital"] * 4
    with ThreadPoolExecutor(8) as pool:
        for query, hits in zip(queries, pool.map(lambda query: retriever.search(query, 9), queries), strict=True):
            np.testing.assert_allclose(encoder.query(query)[0], alone(f"query: {query}"), atol=1e-5)
            assert [int(hit.id) for hit in hits] == list(np.argsort(-expected @ alone(f"query: {query}")))


def test_the_index_identity_depends_on_the_encoder_weights(corpus, tmp_path):
    def identity(name, seed):
        return DenseRetriever(Store(corpus), E5(save_encoder(tmp_path / name, seed), "cpu")).identity

    assert identity("a", 0) == identity("b", 0) != identity("a", 1)


def test_a_recipe_searches_with_its_encoder(byte_model, corpus, tmp_path):
    search = {"search__corpus": corpus, "search__retriever": "dense", "search__encoder": save_encoder(tmp_path / "e5")}
    setup = setup_for(byte_model, task__env="search", task__train="builtin:facts", search__top_k=2, **search)
    (episode,), _ = act_out(setup, ["<search>no such words</search>", "Lima"])
    assert calls(episode.messages)[0].result.count("\n- ") == 1 and episode.extra["failure"] == "retrieval"


def test_a_model_that_is_not_an_encoder_is_refused(byte_model, tmp_path):
    for name, message in [(tmp_path, "cannot open"), (byte_model, "not a whole BERT-like encoder")]:
        with pytest.raises(InputError, match=message):
            E5(str(name), "cpu")


@pytest.mark.real_model
def test_e5_finds_passages_that_share_no_word_with_the_query(corpus):
    retriever = DenseRetriever(Store(corpus), E5("intfloat/e5-small-v2", "cpu"))
    queries = ["doctor gave medicine", "sound made by a happy kitten", "stock market crash"]
    assert [retriever.search(query, 1)[0].text for query in queries] == TEXTS[:3]
