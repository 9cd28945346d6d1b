"""Find the header in the cells of a CSV file or a sheet, and line the rows up under it."""

from collections import Counter
from collections.abc import Iterable
from itertools import compress

from whyrl.errors import InputError
from whyrl.files.numbers import to_number

SAMPLE_ROWS = 60
MAX_CELLS = 20_000_000

NumberedRow = tuple[int, list[str]]  # the line on which a row starts, and its cells


def check_cell_count(cells: int, source: str) -> None:
    if cells > MAX_CELLS:
        raise InputError(f"{source}: more than the limit of {MAX_CELLS:,} cells. Split it, or drop some columns.")


def split_header(records: list[NumberedRow], source: str, separator: str = "") -> tuple[list[str], list[NumberedRow]]:
    """Return the column names and the rows under them, each with a cell for every name."""
    if not records:
        return [], []
    start = _find_header([cells for _, cells in records[:SAMPLE_ROWS]])
    header = [name.removeprefix("# ").strip() for name in records[start][1]]
    check_cell_count(len(header) * len(records), source)
    body = [record for record in records[start + 1 :] if not _is_repeated_header(header, record[1])]
    for line, cells in body:
        if len(cells) == len(header) and cells[0].strip() in header and sorted(map(str.strip, cells)) == sorted(header):
            raise InputError(f"{source}, line {line}: a second header, in another order. Give the parts one order.")
    _pad_rows(body, len(header), separator, source)
    _drop_empty_columns(header, body)
    return unique_names(header), body


def unique_names(header: Iterable[str]) -> list[str]:
    """Name an unnamed column by its position, and a second `answer` column `answer (2)`."""
    seen: Counter[str] = Counter()
    names = []
    for position, name in enumerate(header, 1):
        name = name or f"column {position}"
        seen[name] += 1
        names.append(name if seen[name] == 1 else f"{name} ({seen[name]})")
    return names


def _find_header(rows: list[list[str]]) -> int:
    """Return the index of the first row that names the columns in use. Titles and notes above it fill fewer."""
    filled = [{column for column, cell in enumerate(cells) if cell.strip()} for cells in rows]
    uses = Counter(column for columns in filled for column in columns)
    in_use = {column for column, count in uses.items() if count > len(rows) / 2}
    is_wide = sum(len(columns) > 1 for columns in filled) > 1
    for index, columns in enumerate(filled):
        is_title = _is_comment(rows, index) or (is_wide and len(columns) == 1 and len(rows[index]) != 2)
        if not is_title and in_use - {0} <= columns:  # pandas leaves its index, the first column, unnamed
            return index
    return 0


def _is_comment(rows: list[list[str]], index: int) -> bool:
    """Return whether a row is a comment. NumPy writes its header as one, so one right above numbers does not count."""
    below = rows[index + 1] if index + 1 < len(rows) else []
    return rows[index][0].startswith("# ") and all(to_number(cell) is None for cell in below)


def _is_repeated_header(header: list[str], cells: list[str]) -> bool:
    """Return whether a row repeats the header, as happens where files were joined or a run was resumed."""
    names = (cell.lstrip("\ufeff").removeprefix("# ").strip() for cell in cells)
    return len(cells) == len(header) and all(map(str.__eq__, names, header))


def _pad_rows(body: list[NumberedRow], width: int, separator: str, source: str) -> None:
    for line, cells in body:
        if len(cells) == width:
            continue
        if any(map(str.strip, cells[width:])):
            raise InputError(
                f"{source}, line {line}: {len(cells)} cells under a header of {width}. "
                f"Put double quotes around a cell that holds {separator!r}."
            )
        cells[:] = cells[:width] + [""] * (width - len(cells))


def _drop_empty_columns(header: list[str], body: list[NumberedRow]) -> None:
    kept = [bool(name) or any(cells[column].strip() for _, cells in body) for column, name in enumerate(header)]
    if not all(kept):
        for cells in (header, *(cells for _, cells in body)):
            cells[:] = compress(cells, kept)
