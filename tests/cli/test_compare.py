import json
import unicodedata
from pathlib import Path

import pytest
from typer.testing import CliRunner

from whyrl.cli import app
from whyrl.errors import InputError

METHOD = {"data_hash": "d1", "temperature": 0.0, "max_tokens": 32, "samples": 1}


@pytest.fixture(autouse=True)
def in_a_fresh_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, rows):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text("".join((row if isinstance(row, str) else json.dumps(row)) + "\n" for row in rows))


def scores(name, right, n=40, **columns):
    write(name, [{"id": item, "score": int(item < right), **columns} for item in range(n)])


def shown(*arguments):
    return CliRunner().invoke(app, ["compare", *arguments], catch_exceptions=False).stdout


def compare(*arguments):
    return json.loads(shown(*arguments, "--json"))


def refused(message, *arguments):
    with pytest.raises(InputError, match=message):
        compare(*arguments)


@pytest.mark.parametrize(
    ("header", "row", "right", "wrong"),
    [
        ("id,score", "{},{}", "1", "0"),
        ("Question ID;Is Correct", "{}.0;{}", "TRUE", "FALSE"),
        ("task_id\tresult", "{}\t{}", "pass", "fail"),
        ("id;reward", "{};{}", "1,0", "0,0"),
        ("id,accuracy", "{},{}", "100%", "0%"),
        ("id,Score (%)", "{},{}", "100", "0"),
        ("id,score", "{},{}", "100", "0"),
    ],
)
def test_tables_in_many_formats_pair_by_id_in_any_order(header, row, right, wrong):
    scores("a.jsonl", 10)
    write("b.csv", [header, *(row.format(item, right if item < 30 else wrong) for item in reversed(range(40)))])
    result = compare("a.jsonl", "b.csv")
    assert (result["n"], result["delta"], result["verdict"]) == (40, 0.5, "better")
    assert 0 < result["ci"][0] < 0.5 < result["ci"][1]


def test_chosen_columns_and_lists_of_samples_are_read_and_a_total_row_is_skipped():
    write("a.csv", ["key,mine", "x,0", "y,1", "Total,1"])
    write("b.jsonl", [{"key": "x", "mine": [1, 0]}, {"key": "y", "mine": [True]}])
    refused("--id COLUMN", "a.csv", "b.jsonl")
    assert compare("a.csv", "b.jsonl", "--id", "key", "--score", "mine")["delta"] == 0.25


def test_unresolved_says_what_would_settle_it():
    scores("a.jsonl", 10)
    scores("b.jsonl", 12)
    items = compare("a.jsonl", "b.jsonl")["to_settle"]["items"]
    assert items > 40
    assert f"about {items} items" in shown("a.jsonl", "b.jsonl")


def test_arms_measured_differently_are_refused():
    scores("a.jsonl", 10, method=METHOD)
    scores("more.jsonl", 30, method=METHOD | {"samples": 4})
    scores("longer.jsonl", 30, method=METHOD | {"max_tokens": 64})
    assert compare("a.jsonl", "more.jsonl")["verdict"] == "better"
    refused("max_tokens is 32 against 64", "a.jsonl", "longer.jsonl")
    assert "max_tokens" in compare("a.jsonl", "longer.jsonl", "--allow", "max_tokens")["notes"][0]


def test_one_id_must_be_one_question():
    scores("a.jsonl", 10, prompt="2 + 2?")
    scores("b.jsonl", 10, prompt="3 + 3?")
    refused(r'prompt differs for the item `0`: "2 \+ 2\?" against "3', "a.jsonl", "b.jsonl")


def test_a_table_that_went_through_a_spreadsheet_gives_the_same_result():
    ids = [f"{item:03}" for item in range(20)] + [f"Algèbre-{item}" for item in range(20)]
    write("a.jsonl", [{"id": id, "prompt": f"Où est\n{id}?", "score": 0.25, "extract": "auto"} for id in ids])
    rows = [f'{id.lstrip("0").upper() or 0};"Où\xa0est\n{id}?";0,75; auto' for id in ids]
    lines = ["Scores of the tuned model", "", "ID;Prompt;Score;Extract", *rows, ";;;", "Mean;;0,75;", "Std dev;;0;"]
    Path("b.csv").write_text(unicodedata.normalize("NFD", "\n".join(lines)), encoding="utf-16", newline="\r\n")
    result = compare("a.jsonl", "b.csv")
    assert (result["n"], result["delta"]) == (40, 0.5)
    assert any("leading zeros" in note for note in result["notes"])


def test_ambiguous_ids_are_refused():
    write("a.csv", ["id,score", "1.9,1", "1.10,1", "07,1", "7,0"])
    write("b.csv", ["id,score", "1.9,1", "1.1,1", "007,1", "7,0"])
    refused(r"lacks 2 of 6 items \(`07`, `1.10`\).*a spreadsheet may have rewritten", "a.csv", "b.csv")


def test_settings_are_checked_however_the_header_spells_them():
    scores("a.jsonl", 1, n=2, max_tokens=32)
    write("b.csv", ["ID,Score,Max Tokens", "0,1,64", "1,1,64"])
    refused("max_tokens is 32.* against 64", "a.jsonl", "b.csv")


def test_a_prompt_that_is_given_only_once_names_all_its_samples():
    write("a.csv", ["id,prompt,score", "x,2 + 2?,1", "x,,0", "y,3 + 3?,1", "y,,1"])
    assert compare("a.csv", "a.csv")["means"] == [0.75, 0.75]


def test_an_item_of_our_own_is_never_taken_for_a_total():
    write("a.jsonl", [{"id": id, "score": 1, "method": METHOD} for id in ("clamp", "mean")])
    assert compare("a.jsonl", "a.jsonl")["n"] == 2


def test_missing_items_are_named_and_never_dropped_unasked():
    scores("a.jsonl", 10)
    scores("b.jsonl", 30, n=38)
    refused(r"b.jsonl lacks 2 of 40 items \(`38`, `39`\).*--intersect", "a.jsonl", "b.jsonl")
    assert compare("a.jsonl", "b.jsonl", "--intersect")["n"] == 38


def test_the_interval_allows_for_unscored_samples():
    write("a.csv", ["id,score", "x,1", "y,1"])
    write("b.jsonl", [{"id": "x", "score": 1}, {"id": "x", "score": None}, {"id": "y", "score": None}])
    result = compare("a.csv", "b.jsonl")
    assert (result["n"], result["verdict"], result["unscored"]) == (2, "unresolved", [0, pytest.approx(2 / 3)])
    assert result["ci"][0] <= -0.75 and result["ci"][1] >= 0
    assert any(note.startswith("b.jsonl: 2 unscored samples") for note in result["notes"])


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([], "no rows"),
        (["id,score", "0,1", "1,great"], "line 3: `score` is `great`"),
        (["id,score", "0,1", "1,inf"], "line 3: `score` is `inf`"),
        (["id,score", "0,1", ",1"], "line 3: `id` is empty"),
        (["id,score", "0,85", "1,60"], "one scale"),
        (["id,score", "0,", "1,"], "No item has a score"),
        (["id,score", "7,1"], "No item is in every file"),
        (["id,model,score", "0,m,1", "0,n,1"], "line 3: a second model"),
        (["id,top_p,score", "0,1,1", "1,0.9,1"], "line 3: `top_p` is not as in line 2"),
    ],
)
def test_a_bad_score_file_is_refused_with_the_reason(rows, message):
    scores("a.jsonl", 1, n=2)
    write("b.csv", rows)
    refused(message, "a.jsonl", "b.csv")


def test_seeds_can_be_a_folder_a_pattern_a_list_or_a_column():
    rights = (12, 30, 14)
    for seed, right in enumerate(rights):
        scores(f"a/seed{seed}.jsonl", 10 + seed)
        scores(f"b/seed{seed}.jsonl", right)
    write("b.csv", ["id,seed,score", *(f"{i},{s},{i < r}" for s, r in enumerate(rights) for i in range(40))])
    arms = ("b", "b/*.jsonl", "b/seed0.jsonl,b/seed1.jsonl,b/seed2.jsonl", "b.csv")
    first, *others = (compare("a", arm) for arm in arms)
    assert (first["seeds"], first["n"], first["verdict"]) == ([3, 3], 40, "unresolved")
    assert all(other["ci"] == first["ci"] for other in others)


def test_files_that_could_be_seeds_or_sets_are_not_guessed_at():
    for name in ("a/aime24", "a/aime25", "b/aime24", "b/aime25"):
        scores(f"{name}.jsonl", 10)
    refused("--files seeds or --files sets", "a", "b")
    assert compare("a", "b", "--files", "sets")["n"] == 80
    assert compare("a", "b", "--files", "seeds")["n"] == 40


def test_run_folders_are_compared_set_by_set():
    for run in ("runs/one", "runs/two"):
        for stage, heldout, other in (("before", 5, 30), ("after", 30, 10)):
            scores(f"{run}/evals/{stage}/heldout.jsonl", heldout, method=METHOD)
            scores(f"{run}/evals/{stage}/other.jsonl", other, method=METHOD | {"data_hash": "d2"})
    result = compare("runs/one")
    assert {name: row["verdict"] for name, row in result["sets"].items()} == {"heldout": "better", "other": "worse"}
    assert (result["n"], result["confidence"]) == (80, pytest.approx(1 - 0.05 / 3))
    assert compare("runs/one", "runs/two")["delta"] == 0
    assert compare("runs/*")["seeds"] == compare("runs/*/evals/before", "runs")["seeds"] == [2, 2]
    refused("lacks the sets `other`", "runs/one/evals/before/heldout.jsonl", "runs/two")
    refused("not a run folder", "runs/one/evals/before/heldout.jsonl")
    refused("no such file", "runs/three")
    write("runs/two/recipe.toml", [])
    write("runs/two/manifest.json", [{"format_version": 2}])
    refused("from a newer whyrl", "runs/two")


def test_picking_among_checkpoints_widens_the_interval():
    scores("run/evals/before/heldout.jsonl", 10)
    for step in range(10):
        scores(f"run/evals/step-{step:06}/heldout.jsonl", 8 + step)
    arms = ("run/evals/before", "run/evals/step-000009")
    assert compare(*arms)["verdict"] == "unresolved"
    assert compare(*arms, "--comparisons", "1")["verdict"] == "better"
    refused("checkpoints of one run", "run/evals/before", "run/evals/step-*")


def lm_eval(folder, strict, flexible, **settings):
    rows = [
        {
            "doc_id": item,
            "arguments": {"gen_args_0": {"arg_0": f"Question {item}", "arg_1": {"until": ["\n"], **settings}}},
            "filtered_resps": ["4"],
            "filter": name,
            "metrics": ["exact_match"],
            "prompt_hash": f"hash{item}",
            "exact_match": float(item < right),
        }
        for name, right in (("strict-match", strict), ("flexible-extract", flexible))
        for item in range(40)
    ]
    write(f"{folder}/model/samples_gsm8k_2026-01-02T03-04-05.678.jsonl", rows)
    write(f"{folder}/model/results_2026-01-02T03-04-05.678.json", [{"results": {}}])


def test_lm_evaluation_harness_filters_are_never_mixed():
    lm_eval("a", 0, 20)
    lm_eval("b", 20, 22)
    lm_eval("hot", 20, 22, temperature=0.7)
    result = compare("a", "b")
    assert result["sets"]["gsm8k"]["delta"] == 0.5
    assert "strict-match" in result["notes"][0]
    assert compare("a", "b", "--filter", "flexible-extract")["delta"] == 0.05
    refused("no filter `loose`", "a", "b", "--filter", "loose")
    refused("temperature is unset against 0.7", "a", "hot")


def test_markup_in_a_set_name_is_escaped():
    for arm in "ab":
        scores(f"{arm}/[red]\x1b[2J.jsonl", 10)
    assert "[red]\\x1b[2J" in shown("a", "b")


def test_row_numbers_are_not_taken_for_items():
    for name, right in (("a.jsonl", 1), ("b.jsonl", 3)):
        write(name, [{"index": n, "question": f"q{n // 8}", "score": int(n // 8 < right)} for n in range(80)])
    refused("may number samples", "a.jsonl", "b.jsonl")
    result = compare("a.jsonl", "b.jsonl", "--id", "question")
    assert (result["n"], result["verdict"]) == (10, "unresolved")
    assert compare("a.jsonl", "b.jsonl", "--id", "index")["n"] == 80


@pytest.mark.parametrize("column", ["dataset", "step"])
def test_sets_or_checkpoints_in_one_file_are_not_averaged(column):
    write("a.jsonl", [{"id": item, column: part, "score": part} for part in (0, 1) for item in range(9)])
    refused(f"line 10: the id `0` comes again under another `{column}`", "a.jsonl", "a.jsonl")


def test_a_run_column_holds_seeds():
    write("a.jsonl", [{"id": item, "run": run, "score": item < run} for run in range(3) for item in range(9)])
    assert compare("a.jsonl", "a.jsonl")["seeds"] == [3, 3]


def test_a_json_object_of_scores_is_read_and_a_table_without_a_header_is_refused():
    scores("a.jsonl", 10)
    write("b.json", [{str(item): item < 30 for item in range(40)}])
    assert compare("a.jsonl", "b.json")["delta"] == 0.5
    write("b.csv", ["7,1", "8,0"])
    refused("Put a header", "a.jsonl", "b.csv")


def test_several_candidates_are_ranked_against_the_baseline_with_a_correction_for_their_number():
    for name, right in (("base", 10), ("same", 10), ("best", 35), ("good", 25)):
        scores(f"{name}.jsonl", right)
    names = ["base.jsonl", "same.jsonl", "best.jsonl", "good.jsonl"]
    arms = compare(*names)["arms"]
    assert [(arm["name"], arm["verdict"]) for arm in arms] == [
        ("best.jsonl", "better"),
        ("good.jsonl", "better"),
        ("same.jsonl", "unresolved"),
    ]
    assert arms[1]["ci"] == compare("base.jsonl", "good.jsonl", "--comparisons", "3")["ci"]
    assert shown(*names).splitlines()[1].split()[:4] == ["best.jsonl", "40", "0.250", "0.875"]
