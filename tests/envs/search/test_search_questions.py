import json
import re
from itertools import combinations

import pyarrow
import pyarrow.parquet
import pytest

from whyrl import InputError
from whyrl.envs import calls, final_reply
from whyrl.envs.problems import load_demonstrations
from whyrl.envs.search import facts
from whyrl.envs.search.bm25 import Bm25
from whyrl.envs.search.passages import format_passages
from whyrl.envs.search.questions import mentions, read_questions, token_f1
from whyrl.envs.search.store import Store
from whyrl.recipe.sections import TaskConfig

BOTH = ["Lima", "Lima, Peru"]
NAME = re.compile(r"\b(?!Where|Which)[A-Z][a-z]{4}\b")


def read(path, **task):
    return read_questions(TaskConfig(train=str(path), **task), str(path), "train")


def test_search_r1s_parquet_keeps_its_prompt_but_for_the_call_format(tmp_path):
    told = (
        "Think first. You can call a search engine by <search> query </search> and it will return the top searched "
        "results between <information> and </information>. Answer inside <answer> and </answer>. Question: Where?\n"
    )
    row = {"id": "test_0", "question": "Where?", "prompt": [{"role": "user", "content": told}], "data_source": "nq"}
    row["reward_model"] = {"style": "rule", "ground_truth": {"target": BOTH}}
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row, row]), tmp_path / "test.parquet")
    first, second = read(tmp_path / "test.parquet")
    assert first.columns["golden_answers"] == BOTH and first.id != second.id
    assert first.prompt[0]["content"] == (
        "Think first. You can call the search tool. Answer inside <answer> and </answer>. Question: Where?\n"
    )


@pytest.mark.parametrize(
    "columns",
    [
        {"golden_answers": BOTH},
        {"answer": [*BOTH, "", "Lima"]},
        {"answer": "Lima", "answer_aliases": ["Lima, Peru"]},
        {"answer": {"value": "Lima", "aliases": BOTH}},
        {"answers": {"text": BOTH, "answer_start": [3, 3]}},
        {"possible_answers": json.dumps(BOTH)},
        {"Answer": repr(BOTH)},
        {"answer": "['Lima'\n 'Lima, Peru']"},
        {"reward_model": "{'ground_truth': {'target': array(['Lima', 'Lima, Peru'], dtype=object)}}"},
    ],
)
def test_several_accepted_answers_are_read_as_data_sets_hold_them(tmp_path, columns):
    (tmp_path / "q.jsonl").write_text(json.dumps({"question": "Where?"} | columns))
    assert read(tmp_path / "q.jsonl")[0].columns["golden_answers"] == BOTH


def test_a_plain_cell_is_one_answer_and_its_column_can_be_named(tmp_path):
    (tmp_path / "q.csv").write_text('ask,answer,city\nWhere?,1990,"Lima, Peru"\n')
    assert read(tmp_path / "q.csv", prompt_column="ask")[0].columns["golden_answers"] == ["1990"]
    assert read(tmp_path / "q.csv", prompt_column="ask", answer_column="city")[0].answer == "Lima, Peru"


@pytest.mark.parametrize("answer", [None, "", [], "[]", {"other": "x"}, "['cut"])
def test_a_question_without_a_readable_answer_is_refused(tmp_path, answer):
    rows = [{"question": "Where?", "answer": "Lima"}, {"question": "Who?", "answer": answer}]
    (tmp_path / "q.jsonl").write_text("\n".join(map(json.dumps, rows)))
    with pytest.raises(InputError, match=r"q.jsonl, line 2: .*answer"):
        read(tmp_path / "q.jsonl")


@pytest.mark.parametrize(
    ("answer", "plain", "committed"),
    [
        ("the Barack Obama!", 1, 1),
        ("Obama", 2 / 3, 2 / 3),
        ("Barack Hussein Obama", 0.8, 0.8),
        ("Barack Obama, Mitt Romney", 2 / 3, 0),
        ("Obama Obama Obama", 0.4, 0),
        ("In 2008 the voters chose Barack Obama", 0.5, 0),
        ("Romney", 0, 0),
        ("", 0, 0),
    ],
)
def test_f1_gives_partial_credit_but_not_for_hedging_or_pasting(answer, plain, committed):
    assert token_f1(answer, ["44", "Barack Obama"]) == pytest.approx(plain)
    assert token_f1(answer, ["44", "Barack Obama"], committed=True) == pytest.approx(committed)


def test_listing_candidates_scores_less_than_guessing_among_them():
    candidates = ["Lima", "La Paz", "Rio de Janeiro", "Quito"]
    for size in (2, 3, 4):
        for listing in combinations(candidates, size):
            assert sum(token_f1(" ".join(listing), [truth], committed=True) for truth in listing) < 1


def test_a_text_holds_an_answer_only_as_whole_words():
    assert all(mentions(text, ["Paris", "東京"]) for text in ("in PARIS.", "Paris's mayor", "首都は東京です"))
    assert not mentions("A Parisian in 19901", ["Paris", "1990", ""])


def test_the_built_in_splits_share_no_name():
    names = [set(NAME.findall(str([row.values for row in facts.rows(split)]))) for split in facts.SPLITS]
    assert all(len(each) > 200 for each in names) and not any(a & b for a, b in combinations(names, 2))
    assert facts.rows("test")[1].values["prompt"] == "Where does the owner of Venot live?"  # under every Python


def test_each_built_in_answer_takes_as_many_searches_as_it_has_hops():
    retriever = Bm25(Store("builtin:facts"))
    for row in (row.values for split in ("train", "test") for row in facts.rows(split)):
        known, hops = set(NAME.findall(row["prompt"])), 0
        assert row["hops"] == 1 or row["answer"] not in format_passages(retriever.search(row["prompt"], 2))
        while row["answer"] not in known and hops < 3:
            known = {new for name in known for new in NAME.findall(format_passages(retriever.search(name, 2)))}
            hops += 1
        assert hops == row["hops"]


def test_the_demonstrations_show_what_the_retriever_finds_and_never_need_two_hops():
    retriever = Bm25(Store("builtin:facts"))
    for demonstration in load_demonstrations("builtin:facts:demos")[:45]:  # five of each kind
        made, reply = calls(demonstration.messages), final_reply(demonstration.messages)
        assert all(call.result == format_passages(retriever.search(call.arguments["query"], 2)) for call in made)
        assert mentions(made[0].result, [reply.removeprefix("Answer: ")])
