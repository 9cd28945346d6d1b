"""These test data sets whose prompts, answers or tool calls are not simply one column each."""

import json

import pyarrow
import pyarrow.parquet
import pytest

from whyrl.envs.problems import load_demonstrations, load_problems
from whyrl.errors import InputError

PETS = [
    {"context": "Ann has 3 cats and 2 dogs.", "question": "How many pets?", "answer": 5},
    {"context": "Bo has 1 cat.", "question": "How many pets?", "answer": 1},
]
CALLS = [("weather", {"city": "Oslo"}), ("lookup", {"ids": ["a", "b"]})]


@pytest.fixture
def save(tmp_path):
    def save(rows, kind="jsonl"):
        path = tmp_path / f"data.{kind}"
        if kind == "parquet":
            pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
        else:
            path.write_text(rows if isinstance(rows, str) else "\n".join(map(json.dumps, rows)))
        return str(path)

    return save


def read(source, **options):
    return [(problem.prompt, problem.answer) for problem in load_problems(source, **options)]


@pytest.mark.parametrize("name", ["context", "Passage", "Sachverhalt"])
def test_an_unused_column_that_tells_equal_prompts_apart_is_named_with_a_fix_that_works(save, name):
    source = save([{name: row["context"], "question": row["question"], "answer": row["answer"]} for row in PETS])
    with pytest.raises(InputError, match=f"line 1 and line 2: two equal prompts .* `{name}`, .* is unused") as error:
        load_problems(source)
    template = json.loads(str(error.value).partition("prompt_template = ")[2].removesuffix("`."))
    assert read(source, prompt_template=template)[1] == ("Bo has 1 cat.\n\nHow many pets?", "1")


def test_an_environment_may_show_other_columns_itself(save):
    assert len(load_problems(save(PETS), single_turn=False)) == 2


@pytest.mark.parametrize("name", ["id", "annotator", "row_number", "notes", "language"])
def test_label_noise_is_accepted(save, name):
    texts = ["Where is my card?", "Where is my card?", "Lost it", "Top up", "Close it"]
    rows = [{"text": text, "category": f"intent_{n}", name: f"x{n}"} for n, text in enumerate(texts)]
    assert read(save(rows)) == [(row["text"], row["category"]) for row in rows]


def test_the_topic_of_a_question_is_not_its_answer(save):
    with pytest.raises(InputError, match="no `answer` column"):
        load_problems(save([{"question": "2 + 5?", "category": "sums", "result": 7}]))


def test_a_prompt_template_is_filled_from_the_columns(save):
    template = "{Context} {question} Put it in \\boxed{}, not in {{braces}}."
    prompt = "Bo has 1 cat. How many pets? Put it in \\boxed{}, not in {braces}."
    problem = load_problems(save(PETS), prompt_template=template)[1]
    assert (problem.prompt, problem.columns) == (prompt, PETS[1])
    assert load_demonstrations(save(PETS), prompt_template=template)[1].messages[0]["content"] == prompt
    with pytest.raises(InputError, match=r"names `contxt`.*Did you mean `context`"):
        load_problems(save(PETS), prompt_template="{contxt}")


@pytest.mark.parametrize(
    ("rows", "prompt", "answer"),
    [
        ([{"Body": "Bo has 9.", "Question": "How many?", "Answer": 9.0}], "Bo has 9.\nHow many?", "9"),
        ([{"body": "Bo has 9.", "question": "How many?", "answer": "9 (apples)"}], "Bo has 9.\nHow many?", "9"),
        ([{"question": "Q", "options": ["A)5", "B)6"], "correct": "B"}], "Q\nA)5\nB)6", "B"),
        ([{"question": "Q", "options": {"A": "5", "B": "6"}, "answer": None, "label": "B"}], "Q\nA. 5\nB. 6", "B"),
        ([{"question": "Q", "choices": ["x", "y"], "answer": n} for n in (1, 0)], "Q\nA. x\nB. y", "B"),
        ([{"question": "Q", "choices": {"text": ["x"], "label": ["A"]}, "answer": "A"}], "Q\nA. x", "A"),
        ([{"question": "Q A) x B) y", "choices": ["x", "y"], "answer": "A"}], "Q A) x B) y", "A"),
        ([{"question": "1 - 1?", "choices": [1, 0], "answer": 0}], "1 - 1?", "0"),
        ([{"question": "Q", "answer": "2 (x+1)"}], "Q", "2 (x+1)"),
    ],
)
def test_published_layouts_are_read(save, rows, prompt, answer):
    assert read(save(rows))[0] == (prompt, answer)


@pytest.mark.parametrize("header", ["prompt,answer,answer", "prompt,Answer,answer", "prompt,answer,answer.1"])
def test_two_answer_columns_that_differ_are_refused(save, header):
    source = save(f"{header}\n2+2?,4,4\n3+3?,7,6\n", "csv")
    for load in (load_problems, load_demonstrations):
        with pytest.raises(InputError, match="two `answer` columns, and they differ at line 3"):
            load(source)


def tool_rows(encode=lambda value: value):
    return [
        {
            "messages": [
                {"role": "user", "content": "Go.", "tool_calls": encode([])},
                {"role": "assistant", "tool_calls": encode([{"function": {"name": name, "arguments": arguments}}])},
            ],
            "tools": encode([{"name": name, "parameters": {"properties": {key: {"title": key} for key in arguments}}}]),
        }
        for name, arguments in CALLS
    ]


@pytest.mark.parametrize(
    ("rows", "kind"),
    [
        (tool_rows(), "parquet"),
        (tool_rows(json.dumps), "parquet"),
        (pyarrow.Table.from_pylist(tool_rows()).to_pylist(), "jsonl"),
        ([row | {"messages": list(map(json.dumps, row["messages"]))} for row in tool_rows()], "parquet"),
    ],
    ids=["objects", "calls as text", "exported from Arrow", "messages as text"],
)
def test_arrow_padding_is_removed_from_calls_and_tools(save, rows, kind):
    for each, (name, arguments) in zip(load_demonstrations(save(rows, kind)), CALLS, strict=True):
        assert each.messages[0] == {"role": "user", "content": "Go."}
        assert each.messages[1]["tool_calls"][0]["function"] == {"name": name, "arguments": arguments}
        assert each.tools[0]["function"]["parameters"]["properties"] == {key: {"title": key} for key in arguments}


def test_a_null_that_a_call_really_passes_stays(save):
    row = tool_rows()[0]
    row["messages"][1]["tool_calls"][0]["function"]["arguments"] = {"city": None}
    assert load_demonstrations(save([row]))[0].messages[1]["tool_calls"][0]["function"]["arguments"] == {"city": None}


def test_a_completion_continues_a_prefilled_reply(save):
    prompt = [{"role": "user", "content": "2 + 5?"}, {"role": "assistant", "content": "It is"}]
    (demonstration,) = load_demonstrations(save([{"prompt": prompt, "completion": " 7."}]))
    assert demonstration.messages == [prompt[0], {"role": "assistant", "content": "It is 7."}]
