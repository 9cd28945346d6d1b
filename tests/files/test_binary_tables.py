import datetime
import zipfile

import openpyxl
import pyarrow
import pyarrow.feather
import pyarrow.ipc
import pyarrow.parquet
import pytest

from whyrl.errors import InputError
from whyrl.files.tables import read_rows

RECORDS = [{"prompt": "A café sells 3 cakes at €4. Total?", "answer": 12}, {"prompt": "5 × 6?", "answer": 30}]
SHEET = "xl/worksheets/sheet1.xml"


def write_stream(table, path):
    with pyarrow.ipc.new_stream(path, table.schema) as writer:
        writer.write_table(table, max_chunksize=1)


WRITERS = [pyarrow.parquet.write_table, pyarrow.feather.write_feather, write_stream]


def values(path, sheet=""):
    return [row.values for row in read_rows(path, sheet)]


@pytest.fixture
def workbook(tmp_path):
    def workbook(**sheets):
        book = openpyxl.Workbook()
        book.remove(book.active)
        for title, rows in sheets.items():
            sheet = book.create_sheet(title)
            for row in rows:
                sheet.append(row)
        book.save(tmp_path / "t.xlsx")
        return tmp_path / "t.xlsx"

    return workbook


def with_sheet_xml(path, change):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in members.items():
            archive.writestr(name, change(data) if name == SHEET else data)
    return path


@pytest.mark.parametrize("write", WRITERS)
def test_arrow_is_read_from_each_container(tmp_path, write):
    path = tmp_path / "t"
    write(pyarrow.Table.from_pylist(RECORDS), path)
    assert values(path) == RECORDS
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(InputError, match="damaged or cut short"):
        read_rows(path)


@pytest.mark.parametrize("write", WRITERS)
def test_arrow_columns_of_one_name_are_both_kept(tmp_path, write):
    write(pyarrow.table([[1], [2]], names=["a", "a"]), tmp_path / "t")
    assert values(tmp_path / "t") == [{"a": 1, "a (2)": 2}]


def test_a_sheet_reads_like_the_same_table_in_csv(workbook):
    path = workbook(
        Notes=[["Made in May"]], Sums=[["My sums"], [], list(RECORDS[0]), *([*r.values()] for r in RECORDS)]
    )
    assert values(path) == [record | {"answer": str(record["answer"])} for record in RECORDS]
    assert [row.place for row in read_rows(path)] == ["row 4", "row 5"]


def test_cells_read_as_the_sheet_shows_them(workbook):
    cells = [0.25, 0.1 + 0.2, 1.125, 7.0, "007", "1,3", datetime.date(2025, 1, 2), "#DIV/0!", "a_x000D_\nb"]
    path = workbook(Sheet=[["a"], *([cell] for cell in cells)])
    book = openpyxl.load_workbook(path)
    book.active["A2"].number_format = "0%"
    book.save(path)
    shown = ["25%", "0.3", "1.125", "7", "007", "1,3", "2025-01-02", "#DIV/0!", "a\nb"]
    assert [row["a"] for row in values(path)] == shown


def test_no_sheet_with_a_table_is_skipped_silently(workbook):
    path = workbook(train=[["a", "b"], [1, 2]], Test=[["a", "b"], [3, 4]])
    with pytest.raises(InputError, match="`train`, `Test` each hold a table"):
        read_rows(path)
    assert values(path, "test") == [{"a": "3", "b": "4"}]
    with pytest.raises(InputError, match="no sheet `dev`"):
        read_rows(path, "dev")


def test_rows_outside_the_range_that_a_sheet_states_are_read(workbook):
    path = with_sheet_xml(workbook(Sheet=[["a"], [1], [2]]), lambda xml: xml.replace(b"A1:A3", b"A1:A2"))
    assert values(path) == [{"a": "1"}, {"a": "2"}]


@pytest.mark.parametrize(
    ("change", "message"), [(lambda xml: xml + b" " * 2**25, "unpacks to 32 MiB"), (lambda xml: xml[:-40], "damaged")]
)
def test_a_zip_bomb_or_a_damaged_workbook_is_refused(workbook, change, message):
    with pytest.raises(InputError, match=message):
        read_rows(with_sheet_xml(workbook(Sheet=[["a"], [1]]), change))
