import gzip
import json
import math

import pyarrow
import pyarrow.parquet
import pytest

from whyrl.errors import InputError
from whyrl.files import arrow, text
from whyrl.files.tables import find_column, parse_csv, read_rows, to_number

CLEAN = [{"step": "1", "reward": "0.5"}, {"step": "2", "reward": "0.125"}]
RECORDS = [{"prompt": "Größe?\u2028", "answer": 0}, {"prompt": "b", "answer": 7}]
JSONL = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)


def values(rows):
    return [row.values for row in rows]


@pytest.fixture
def read(tmp_path):
    def read(data):
        (tmp_path / "data").write_bytes(data.encode() if isinstance(data, str) else data)
        return read_rows(tmp_path / "data")

    return read


@pytest.mark.parametrize(
    "table",
    [
        "step,reward\n1,0.5\n2,0.125",
        "step;reward\r\n1;0,5\r\n2;0,125\r\n",
        "step\treward\r1\t0.5\r2\t0.125\r",
        "step|reward\n1|0.5\n2|0.125\n",
        "sep=;\nstep;reward\n1;0,5\n2;0,125\n",
        'step,reward\n1,"0,5"\n2,"0,125"\n',
        "My run\n\nstep,reward\n1,0.5\n2,0.125\n",
        "My run, second try;\n;\nstep;reward\n1;0,5\n2;0,125\n",
        "# made today, by me\nstep,reward\n1,0.5\n2,0.125\n",
        ",,,\n, step , reward ,\n,1,0.5,\n,,,\n\n,2,0.125,\n",
        "step,reward\n1,0.5\n\ufeffstep,reward\n2,0.125\n",
        "# step,reward\n1,0.5\n2,0.125\n",
        "step,reward\n1,0.5,\n2,0.125,\n",
    ],
)
def test_an_untidy_table_reads_like_a_clean_one(table):
    assert values(parse_csv(table, "t.csv")) == CLEAN


@pytest.mark.parametrize("cells", [["Write a poem; short", "Name a dog"], ["a", "b, c", "d", "e, f"], ["a", "b, c"]])
def test_a_lone_column_may_hold_a_separator(cells):
    assert [row.values["Prompt"] for row in parse_csv("\n".join(["Prompt", *cells]), "t.csv")] == cells


def test_row_locations_are_line_numbers_of_the_file():
    rows = parse_csv('sep=,\nTitle\na,b\n"two\nlines",1\n\nx,2\n', "t.csv")
    assert [(row.place, row.values["a"]) for row in rows] == [("line 4", "two\nlines"), ("line 7", "x")]


def test_no_column_is_lost():
    assert values(parse_csv(",a,a\n0,1,2\n1,3\n", "t.csv")) == [
        {"column 1": "0", "a": "1", "a (2)": "2"},
        {"column 1": "1", "a": "3", "a (2)": ""},
    ]


def test_long_cells_with_separators_inside_are_read_whole():
    prompt = "a; b | c,\n" * 30_000
    assert parse_csv(f'prompt,answer\n"{prompt}",1\n', "t.csv")[0].values == {"prompt": prompt, "answer": "1"}


@pytest.mark.parametrize(
    ("table", "column"),
    [
        ("a;b\n1,234;x\n0,5;x\n", ["1.234", "0.5"]),
        ("a;b\n1,234;0,5\n2,345;1\n", ["1.234", "2.345"]),
        ("a;b\n1.000;0,5\n2.000;1\n", ["1000", "2000"]),
        ('a,b\n"1,234",x\n999,x\n', ["1234", "999"]),
        ("a;b\n1,234;x\n2,345;x\n", ["1,234", "2,345"]),
        ('a,b\n"2,3",x\n5,x\n7,x\n', ["2,3", "5", "7"]),
        ("a\n0,5\n1,25\n", ["0.5", "1.25"]),
        ("a;b\n1,2;x\nx + 1;x\n", ["1,2", "x + 1"]),
        ('a,b\n"1,3",x\n"2,4",x\n"3,5",x\n', ["1,3", "2,4", "3,5"]),
        ("a\tb\n3,1\t0,05\n12,15\t0,5\n", ["3,1", "12,15"]),
        ("a;b\n1,3;x\n2,4;x\n3,5;x\n", ["1,3", "2,4", "3,5"]),
        ("a;b\n1,3;x\n2;x\n", ["1.3", "2"]),
        ("a;b\n3,20;x\n4,15;x\n", ["3.20", "4.15"]),
        ('a,b\n"1,3",x\n"2,05",x\n', ["1.3", "2.05"]),
        ("a;b\n1.250;x\n12.000;x\n56;x\n", ["1250", "12000", "56"]),
        ("a;b\n1.125;x\n0.5;x\n", ["1.125", "0.5"]),
        ("a,b\n1.250,x\n12.000,x\n56,x\n", ["1.250", "12.000", "56"]),
    ],
)
def test_decimal_commas_are_rewritten_only_where_the_file_shows_their_meaning(table, column):
    assert [row.values["a"] for row in parse_csv(table, "t.csv")] == column


@pytest.mark.parametrize(
    "table",
    [
        'q,a\n"Half of 10?,5\n2+2?,4\nFeet in 24",2\n7*8?,56\n',
        'q,a\n"Half of 10?,5\nFeet in 24",2\n',
        'q, a\n"Half of 10?, 5\nFeet in 24", 2\n7*8?, 56\n',
        'q\ta\n"Lost it, help\tlost\nIs it late\tlate\nMy "card"\tcard\n',
        'q,a\n"Half of 10?,5\n"2+2?",4\n',
        'a,q\nfive,"Half of 10?\nfour,2+2?\ntwo,Feet in 24"\n',
    ],
)
def test_a_stray_quote_never_merges_rows(table):
    with pytest.raises(InputError, match="line 2: a quote"):
        parse_csv(table, "t.csv")


@pytest.mark.parametrize(
    "cell", ["Hello, Ann.\nWhat is 2+2?", "Take (1,2).\nWhat is x?", "It costs $1,200\nand half?", "Sum:\na,1\nb,2\n?"]
)
def test_a_multiline_cell_is_not_taken_for_a_stray_quote(cell):
    assert [row.values["q"] for row in parse_csv(f'q,a\n"{cell}",4\nb,5\n', "t.csv")] == [cell, "b"]


def test_a_quotation_at_the_start_of_a_cell_keeps_its_quotes():
    rows = parse_csv('q\ta\n"Hamlet" is by whom?\t"Shakespeare"\n', "t.tsv")
    assert values(rows) == [{"q": '"Hamlet" is by whom?', "a": "Shakespeare"}]


def test_to_number_reads_spreadsheet_notation():
    spellings = {" 1e-3 ": 0.001, "12,5 %": 0.125, "−2": -2, "1,234.5": 1234.5, "1\u00a0234,5": 1234.5, True: 1}
    assert {cell: to_number(cell) for cell in spellings} == spellings
    assert all(to_number(cell) is None for cell in ["", "n/a", "1,234", "1_0", "1,2,3", None, [1], 10**400])
    assert math.isnan(to_number("NaN"))


@pytest.mark.parametrize(
    "data",
    [
        JSONL.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
        JSONL.encode("utf-16"),
        JSONL.encode("utf-16-le"),
        JSONL.encode("utf-16-be"),
        gzip.compress(JSONL.encode(), mtime=0),
        json.dumps(RECORDS, indent=2),
        f"```json\n// two rows\n{JSONL}```\n",
        json.dumps({"version": 1, "data": RECORDS}),
        "\n".join(json.dumps(record, indent=2) for record in RECORDS),
    ],
    ids=range(9),
)
def test_json_rows_are_read_in_any_wrapping(read, data):
    assert values(read(data)) == RECORDS


def test_parquet_rows_are_read(read, tmp_path):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(RECORDS), tmp_path / "t")
    assert values(read((tmp_path / "t").read_bytes())) == RECORDS


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ('{"a": 1}\n{"a": \n{"a": 3}\n', "line 2: not valid JSON"),
        ('{"a": 1}\n[1]\n', "line 2: not an object"),
        ("[" * 100_000, "nested deeper"),
        ('{"a":' + "[" * 70 + "]" * 70 + "}", "nested deeper"),
        ('{"a":' + "9" * 5000 + "}", "too many digits"),
        ("a,b\n1,2\n3,4,5\n6,7\n", "line 3: 3 cells"),
        ('a,b\n1,2\n"3,4\n5,6\n', "line 3: a quote is never closed"),
        (b"PK\x03\x04....", "a zip archive"),
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "binary"),
        (b"PAR1 and no more", "damaged"),
        ("a;b\nx;56\ny;1.250\n", "line 3: .* 1.250 could be 1250 or a decimal"),
        ('{"a": 1}\n{"a": 1, "a": 2}\n', "line 2: an object has two values for `a`"),
        ('{"data": [{"a": 1}], "examples": [{"a": 2}]}', "rows under both `data` and `examples`"),
        (gzip.compress(b"a,b\n1,2\n")[:-6], "damaged"),
    ],
    ids=range(14),
)
def test_bad_files_are_refused_with_the_location(read, data, message):
    with pytest.raises(InputError, match=message):
        read(data)


def test_the_size_limit_holds_after_unpacking(read, monkeypatch):
    monkeypatch.setattr(text, "MAX_BYTES", 1000)
    with pytest.raises(InputError, match="limit"):
        read(gzip.compress(b"a\n" * 1000))


@pytest.mark.parametrize("as_category", [False, True])
def test_the_size_limit_counts_every_copy_of_a_text_in_parquet(tmp_path, monkeypatch, as_category):
    monkeypatch.setattr(arrow, "MAX_BYTES", 100_000)
    column = pyarrow.array(["x" * 1000] * 1000)
    pyarrow.parquet.write_table(
        pyarrow.table({"a": column.dictionary_encode() if as_category else column}), tmp_path / "t"
    )
    with pytest.raises(InputError, match="limit"):
        read_rows(tmp_path / "t")


def test_columns_are_found_in_any_spelling_by_order_of_preference():
    assert find_column(["Target", "Ground Truth"], ["answer", "ground_truth", "target"]) == "Ground Truth"
    assert find_column(["a"], ["b"]) is None
