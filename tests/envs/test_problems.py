import json
import re

import pyarrow
import pyarrow.parquet
import pytest

from whyrl.envs.problems import load_demonstrations, load_problems
from whyrl.errors import InputError

ASK = {"role": "user", "content": "2 + 5?"}
REPLY = {"role": "assistant", "content": "It is \\boxed{7}."}


@pytest.fixture
def save(tmp_path):
    def save(*rows):
        path = tmp_path / "data.jsonl"
        path.write_text("".join((row if isinstance(row, str) else json.dumps(row)) + "\n" for row in rows))
        return str(path)

    return save


@pytest.mark.parametrize(
    ("cell", "answer"),
    [
        (0, "0"),
        (7.0, "7"),
        ("7.0", "7"),
        (1e-7, "0.0000001"),
        ("025", "025"),
        ("Half of 14 is <<14/2=7>>7.\n#### 7\n", "7"),
        ("#### Step 1\nNot \\boxed{1} but $\\boxed{\\frac{1}{2}}$.", "\\frac{1}{2}"),
        ("So \\boxed{\\left\\{1\\right.}", "\\left\\{1\\right."),
        ("So $\\boxed 5$.", "5"),
        (["$x$"], "$x$"),
    ],
)
def test_the_answer_is_extracted_from_its_cell(save, cell, answer):
    assert load_problems(save({"prompt": "p", "answer": cell}))[0].answer == answer


@pytest.mark.parametrize(
    ("row", "prompt"),
    [
        ({"Question": "2 + 5?", "Ground Truth": 7}, "2 + 5?"),
        ({"problem": "2 + 5?", "solution": "We add them up: \\boxed{7}"}, "2 + 5?"),
        ({"problem": "2 + 5?", "solution": "\\boxed{8}", "answer": "7"}, "2 + 5?"),
        ({"instruction": "Add.", "input": "2, 5", "output": "7"}, "Add.\n\n2, 5"),
        ({"messages": [ASK, REPLY]}, [ASK]),
        ({"conversations": [{"from": "human", "value": "2 + 5?"}], "label": 7}, [ASK]),
        ({"prompt": json.dumps([ASK]), "answer": 7}, [ASK]),
        ({"prompt": repr([ASK]), "answer": 7}, [ASK]),
        ({"prompt": [{"role": "user", "content": [{"type": "text", "text": "2 + 5?"}]}], "answer": 7}, [ASK]),
    ],
)
def test_the_usual_layouts_are_detected(save, row, prompt):
    (problem,) = load_problems(save(row))
    assert (problem.prompt, problem.answer) == (prompt, "7")


@pytest.mark.parametrize("cell", [["Nile", "Nile River"], "['Nile', 'Nile River']"])
def test_a_list_can_be_a_choice_of_answers(save, cell):
    listed, plain = load_problems(save({"prompt": "a", "answers": cell}, {"prompt": "b", "answers": 7}), any_of=True)
    assert (listed.answer, listed.columns["golden_answers"]) == ("Nile", ["Nile", "Nile River"])
    assert (plain.answer, plain.columns["golden_answers"]) == ("7", ["7"])


def test_verl_parquet_is_read(tmp_path):
    rest = {"data_source": "sums", "reward_model": {"ground_truth": "7"}, "extra_info": {"answer": "long", "index": 0}}
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([{"prompt": [ASK], **rest}]), tmp_path / "t.parquet")
    (problem,) = load_problems(str(tmp_path / "t.parquet"))
    assert (problem.prompt, problem.answer, problem.columns) == ([ASK], "7", rest)


def test_columns_can_be_named_and_reach_reward_functions_unchanged(save):
    source = save({"ask": "p", "meta": {"gold": 1}, "answer": "x #### 2"}, {"ask": "q", "meta": {"gold": 3}})
    problems = load_problems(source, prompt_column="ask", answer_column="meta.gold")
    assert [problem.answer for problem in problems] == ["1", "3"]
    assert [problem.columns["answer"] for problem in problems] == ["x #### 2", None]


def test_an_answer_is_optional_for_a_custom_reward(save):
    assert load_problems(save({"prompt": "p"}), need_answer=False)[0].answer is None
    assert load_problems(save({"prompt": "p", "answer": {"tests": []}}), need_answer=False)[0].answer is None


def test_ids_are_unique_and_follow_the_prompt(save):
    p, q = {"prompt": "p", "answer": 1}, {"prompt": "q", "answer": 1}
    ids = [problem.id for problem in load_problems(save(p, q, p))]
    assert len(set(ids)) == 3
    assert [problem.id for problem in load_problems(save(q, p))] == [ids[1], ids[0]]
    named = load_problems(save(p | {"ID": 0}, p | {"ID": "0#2"}, p | {"ID": 0}))
    assert [problem.id for problem in named] == ["0", "0#2", "0#2#2"]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": " ", "solution": 1}, "`prompt` is empty"),
        ({"prompt": "p"}, "`solution` holds no answer"),
        ('{"prompt": "p", "solution": NaN}', "`solution` holds no answer"),
        ({"prompt": "p", "solution": "We add them up and get 7."}, "`solution` marks no final answer"),
        ({"prompt": ["p"], "solution": 1}, "`prompt` has an entry that is not a message"),
        ({"prompt": [{"role": "usr", "content": "p"}], "solution": 1}, "`prompt` has the role `usr`"),
        ({"prompt": [ASK, REPLY], "solution": 1}, "`prompt` leaves the model nothing"),
        ({"prompt": '[{"role": "user"', "solution": 1}, "`prompt` starts like a list"),
    ],
)
def test_a_bad_row_is_named(save, row, message):
    with pytest.raises(InputError, match=f"data.jsonl, line 2: {message}"):
        load_problems(save({"prompt": "p", "solution": 1}, row))


def test_a_missing_column_gets_a_suggestion(save):
    with pytest.raises(InputError, match=r"Did you mean `anwser`.*task\.answer_column"):
        load_problems(save({"prompt": "p", "anwser": 1}))


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [ASK, REPLY]},
        {"conversations": [{"from": "human", "value": ASK["content"]}, {"from": "gpt", "value": REPLY["content"]}]},
        {"prompt": [ASK], "completion": [REPLY]},
        {"Question": ASK["content"], "answer": 7, "Solution": REPLY["content"]},
    ],
)
def test_demonstrations_are_read_in_the_usual_layouts(save, row):
    assert load_demonstrations(save(row))[0].messages == [ASK, REPLY]


def test_a_demonstration_needs_a_reply(save):
    with pytest.raises(InputError, match="line 1: nothing to learn from"):
        load_demonstrations(save({"messages": [ASK]}))


def test_held_out_sums_are_unseen_in_either_order():
    def pairs(problems):
        operands = [tuple(map(int, re.findall(r"\d+", problem.prompt))) for problem in problems]
        assert [problem.answer for problem in problems] == [str(a + b) for a, b in operands]
        return {tuple(sorted(pair)) for pair in operands}

    train, test = pairs(load_problems("builtin:sums")), pairs(load_problems("builtin:sums:test"))
    assert len(test) == 200
    assert not train & test
    assert train | test == {(a, b) for a in range(2, 50) for b in range(a, 50)}
    assert load_problems("builtin:sums", split="test")[0].id == load_problems("builtin:sums:test")[0].id
    assert re.fullmatch(r"\d+ \+ \d+ = \d+", load_demonstrations("builtin:sums")[0].messages[1]["content"])


def test_a_second_header_in_another_order_is_refused(tmp_path):
    (path := tmp_path / "joined.csv").write_text("question,answer\n1+1?,2\nanswer,question\n4,2+2?\n")
    with pytest.raises(InputError, match="line 3: a second header"):
        load_problems(str(path))
