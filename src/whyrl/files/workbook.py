"""Read the cells of an Excel workbook, as the text that they would have in a CSV file."""

import io
import re
import warnings
import zipfile
from datetime import datetime
from typing import Any

from whyrl.errors import InputError
from whyrl.files.header import NumberedRow, check_cell_count
from whyrl.files.text import check_size

ZIP_MAGIC = b"PK\x03\x04"
MAX_UNPACKED_BYTES = 2**28
# A real sheet unpacks to about ten times its size. Apache POI sets the same limit, and spares small files too.
MAX_RATIO, RATIO_FROM_BYTES = 100, 2**25
QUOTED_FORMAT = re.compile(r'"[^"]*"|\\.')


def is_workbook(data: bytes) -> bool:
    return data.startswith(ZIP_MAGIC) and b"xl/workbook.xml" in data


def read_sheet(data: bytes, source: str, sheet: str = "") -> list[NumberedRow]:
    """Return the rows that hold something, from the sheet of that name or else from the one sheet with a table."""
    import openpyxl

    try:
        _reject_zip_bomb(data, source)
        with warnings.catch_warnings(action="ignore"):  # about styles and extensions, which are not read
            book = openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=True, keep_links=False)
            chosen = [each for each in book.worksheets if each.title.casefold() == sheet.casefold()]
            if sheet and not chosen:
                raise InputError(
                    f"{source}: no sheet `{sheet}` among {_format_titles(book.sheetnames)}. Name one of them."
                )
            visible = [each for each in book.worksheets if each.sheet_state == "visible"]
            return _read_only_table(chosen or visible, source)
    except InputError:
        raise
    except Exception:  # zipfile, the XML parser and openpyxl share no base class
        raise InputError(f"{source}: the workbook is damaged or cut short. Save or copy it again.") from None


def _reject_zip_bomb(data: bytes, source: str) -> None:
    archive = zipfile.ZipFile(io.BytesIO(data))
    size = sum(member.file_size for member in archive.infolist())
    if size > min(MAX_UNPACKED_BYTES, max(RATIO_FROM_BYTES, MAX_RATIO * len(data))):
        raise InputError(
            f"{source}: unpacks to {size / 2**20:,.0f} MiB, and the limit for a workbook is "
            f"{MAX_UNPACKED_BYTES // 2**20} MiB or {MAX_RATIO} times its size. Save the sheet as CSV."
        )
    if archive.testzip():  # which also finds a member that is larger than it claims
        raise zipfile.BadZipFile


def _read_only_table(sheets: list[Any], source: str) -> list[NumberedRow]:
    """Return the rows of the one sheet with a table. A sheet of notes has one column, so wider sheets are preferred."""
    filled = {sheet.title: records for sheet in sheets if (records := _read_cells(sheet, source))}
    wide = {title: records for title, records in filled.items() if len(records) > 1 and _has_columns(records)}
    tables = wide or filled
    if len(tables) > 1:
        raise InputError(
            f"{source}: the sheets {_format_titles(list(tables))} each hold a table. Save one as a file of its own, "
            f"or in a recipe name it as {source}:{next(iter(tables))}."
        )
    return next(iter(tables.values()), [])


def _has_columns(records: list[NumberedRow]) -> bool:
    return any(sum(map(bool, cells)) > 1 for _, cells in records)


def _read_cells(sheet: Any, source: str) -> list[NumberedRow]:
    sheet.reset_dimensions()  # some writers state a range that leaves rows out
    records = []
    count = size = 0
    for number, row in enumerate(sheet.iter_rows(), 1):
        cells = [_cell_text(cell) for cell in row]
        count, size = count + max(len(cells), 1), size + sum(map(len, cells))
        check_cell_count(count, source)
        check_size(size, source)  # a workbook stores a repeated text only once
        if any(map(str.strip, cells)):
            records.append((number, cells))
    width = max((len(cells) for _, cells in records), default=0)
    check_cell_count(width * len(records), source)
    return [(number, cells + [""] * (width - len(cells))) for number, cells in records]


def _cell_text(cell: Any) -> str:
    from openpyxl.utils.escape import unescape

    match cell.value:
        case None:
            return ""
        case str(text):
            return unescape(text).replace("\r\n", "\n")
        case int(number) | float(number) if "%" in QUOTED_FORMAT.sub("", cell.number_format):
            return f"{number * 100:.15g}%"
        case float(number):
            return f"{number:.15g}"  # as many digits as Excel keeps, so that 0.1 + 0.2 is 0.3
        case datetime() as moment:
            return str(moment).removesuffix(" 00:00:00")
        case other:
            return str(other)


def _format_titles(titles: list[str]) -> str:
    return ", ".join(f"`{title}`" for title in titles[:20])
