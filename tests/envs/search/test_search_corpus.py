import gzip
import json
import math
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import datasets
import pyarrow
import pyarrow.parquet
import pytest

from whyrl import InputError
from whyrl.envs.search import corpus
from whyrl.envs.search.bm25 import Bm25
from whyrl.envs.search.corpus import read_corpus
from whyrl.envs.search.passages import Passage
from whyrl.envs.search.store import Store

PASSAGES = [
    Passage("a", "Lima", "It is the capital of Peru."),
    Passage("b", "Zürich", "Trams are running, day and night."),
    Passage("c", "東京", "東京は日本の首都です。"),
]
ROWS = [passage._asdict() for passage in PASSAGES]
JSONL = "".join(json.dumps(row) + "\n" for row in ROWS)


def parquet():
    sink = pyarrow.BufferOutputStream()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row | {"embedding": [0.5]} for row in ROWS]), sink)
    return sink.getvalue().to_pybytes()


LAYOUTS = {
    "plain.jsonl": JSONL.encode(),
    "windows.jsonl": (JSONL + "\n").replace("\n", "\r\n").encode("utf-8-sig"),
    "packed.jsonl.gz": gzip.compress(JSONL.encode()),
    "beir.jsonl": JSONL.replace('"id"', '"_id"').encode(),
    "r1.jsonl": "\n".join(json.dumps({"id": p.id, "contents": f'"{p.title}"\n{p.text}'}) for p in PASSAGES).encode(),
    "dpr.tsv": ("ID\tText\tTitle\n" + "".join(f"{p.id}\t{p.text}\t{p.title}\n" for p in PASSAGES)).encode("utf-16"),
    "table.parquet": parquet(),
}


@pytest.fixture
def saved(tmp_path):
    def save(content=JSONL, name="corpus.jsonl"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return str(tmp_path / name)

    return save


def found(retriever, query, count=3):
    return [passage.id for passage in retriever.search(query, count)]


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("name", LAYOUTS)
def test_every_layout_gives_the_same_passages(saved, monkeypatch, name, streamed):
    monkeypatch.setattr(corpus, "STREAMED_FROM", 0 if streamed else 2**26)
    assert list(Store(saved(LAYOUTS[name], name))) == PASSAGES


def test_what_is_left_out_of_a_corpus_is_reported(saved, tmp_path, caplog):
    saved('{"text": "kept"}\n{"text": ""}\n{"text": null}\n', "docs/rows.jsonl")
    saved("no", "docs/paper.pdf")
    assert [passage.text for passage in read_corpus(str(tmp_path / "docs"))] == ["kept"]
    assert "2 in all, the first at line 2" in caplog.text and "1, such as paper.pdf" in caplog.text


def test_a_saved_data_set_is_a_corpus(tmp_path):
    datasets.Dataset.from_dict({"text": ["one", "two"]}).save_to_disk(tmp_path / "saved")
    assert [passage.text for passage in read_corpus(str(tmp_path / "saved"))] == ["one", "two"]


def test_a_folder_is_cut_into_passages_that_lose_no_word(saved, tmp_path):
    text = " ".join(f"Sentence {number} has exactly seven words here." for number in range(60))
    for name, content in {"long_read.md": text, "more.jsonl": JSONL, ".hidden.txt": "no", "photo.png": "no"}.items():
        saved(content, f"docs/{name}")
    passages = list(read_corpus(str(tmp_path / "docs")))
    cut, rows = passages[:-3], passages[-3:]
    assert rows == PASSAGES and " ".join(passage.text for passage in cut) == text
    assert all(p.title == "long read" and len(p.text.split()) <= 100 and p.text.endswith(".") for p in cut)
    unspaced = list(read_corpus(saved("字" * 5000, "unspaced.txt")))
    assert len(unspaced) == 5 and sum(passage.text.count("字") for passage in unspaced) == 5000


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no passages"),
        ('{"text": " "}', "no passages"),
        ('{"text": "?!"}', "no words"),
        ('{"text": "fine"}\n{"words": "x"}', "line 2: no `text` or `contents` among `words`"),
        ('{"text": ["x"]}', "line 1: .* holds a list"),
        ('{"text": "fine"}\n{"text": "cut', "line 2: not .*JSON"),
        (gzip.compress(JSONL.encode())[:-20], "cut short"),
    ],
)
def test_a_bad_corpus_is_refused_and_leaves_no_index(saved, cache, monkeypatch, content, message, streamed):
    monkeypatch.setattr(corpus, "STREAMED_FROM", 0 if streamed else 2**26)
    with pytest.raises(InputError, match=message):
        Bm25(Store(saved(content)))
    assert not [path for path in cache.iterdir() if path.is_dir() and not path.name.startswith("passages")]


def test_errors_name_the_limit_or_the_missing_path(saved, tmp_path, monkeypatch):
    (tmp_path / "empty").mkdir()
    monkeypatch.setattr(corpus, "MAX_PASSAGES", 2)
    for source, message in [(tmp_path / "no", "no such"), (tmp_path / "empty", "no file"), (saved(), "limit of 2 ")]:
        with pytest.raises(InputError, match=message):
            Store(str(source))
    monkeypatch.setenv("XDG_CACHE_HOME", saved())
    with pytest.raises(InputError, match="Set XDG_CACHE_HOME"):
        Store(saved())


def test_bm25_matches_stems_accents_titles_and_unspaced_scripts(saved):
    retriever = Bm25(Store(saved()))
    queries = ["CAPITALS", "zurich", "tram runs", "日本", "the of", "unheard", ""]
    assert [found(retriever, query) for query in queries] == [["a"], ["b"], ["b"], ["c"], [], [], []]


def test_bm25_ranks_by_the_formula_and_breaks_ties_by_position(saved):
    texts = ["fox dog", "fox fox cat cow hen", "dog", "fox dog", "cat", "fox fox fox", "fox dog"]
    retriever = Bm25(Store(saved("\n".join(json.dumps({"text": text}) for text in texts))))
    documents = [text.split() for text in texts]

    def score(words):
        norm = 0.9 * (0.6 + 0.4 * len(words) * len(documents) / sum(map(len, documents)))
        rarity = {w: math.log((len(texts) + 1) / (sum(w in d for d in documents) + 0.5)) for w in ("fox", "dog")}
        return sum(idf * words.count(word) / (words.count(word) + norm) for word, idf in rarity.items())

    ranked = [str(n) for n in sorted(range(len(texts)), key=lambda n: -score(documents[n])) if score(documents[n])]
    assert [found(retriever, "fox dog", count) for count in (2, 5, 99)] == [ranked[:2], ranked[:5], ranked]


def test_a_corpus_is_indexed_once_by_its_content(saved, capsys):
    first = Bm25(Store(saved()))
    assert "Indexing 3 passages" in capsys.readouterr().err
    assert Bm25(Store(saved(name="copy.jsonl"))).identity == first.identity and not capsys.readouterr().err
    edited = Bm25(Store(saved(JSONL.replace("Peru", "Perv"))))
    assert edited.identity != first.identity and (found(edited, "Perv"), found(first, "Perv")) == (["a"], [])


@pytest.mark.parametrize("file", ["passages-*/passages.jsonl", "passages-*/offsets.npy", "bm25-*/data*.npy"])
def test_a_damaged_cache_is_named(saved, cache, file):
    Bm25(Store(saved()))
    (path,) = cache.glob(file)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(InputError, match=f"{path.parent}: .*Delete the folder"):
        Bm25(Store(saved()))


def test_processes_that_start_together_build_one_index():
    code = (
        "from whyrl.envs.search.bm25 import Bm25, Store; import sys;"
        "print(Bm25(Store('builtin:facts')).search('river', 1)[0].id, 'torch' in sys.modules)"
    )
    with ThreadPoolExecutor() as pool:
        runs = list(pool.map(lambda _: subprocess.run([sys.executable, "-c", code], capture_output=True), range(2)))
    assert [run.stdout.split() for run in runs] == [[b"0.2", b"False"]] * 2
    assert sum(run.stderr.count(b"Indexing") for run in runs) == 1


def test_threads_find_what_one_thread_finds():
    retriever = Bm25(Store("builtin:facts"))
    queries = [passage.text for passage in retriever.store][:300]
    with ThreadPoolExecutor(16) as pool:
        assert [hits[0].text for hits in pool.map(lambda query: retriever.search(query, 2), queries)] == queries
