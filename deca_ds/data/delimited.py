"""CSV and TSV. Every cell stays text, so "NA" and "007" are what they say.

The standard library parses them because Arrow's reader cannot name the line of a row that follows a
cell with line breaks.
"""

import csv
from collections.abc import Iterator
from itertools import islice
from typing import Any

from deca_ds.data.labels import MAX_LABELS
from deca_ds.data.rows import MAX_LINE, Rows, TextFile, column_name
from deca_ds.data.tables import HEADER_WITHIN, IsHeader, find_header, note_title, rows_under, width_of
from deca_ds.errors import DataError

DELIMITERS = ",;\t|"


def read_delimited(file: TextFile, is_header: IsHeader) -> Rows:
    csv.field_size_limit(max(MAX_LINE, csv.field_size_limit()))
    top = list(islice(file.lines(), HEADER_WITHIN))
    if not any(line.strip() for line in top):
        return
    names = {(number, mark): _names(line, mark) for number, line in enumerate(top) for mark in DELIMITERS}
    start, delimiter = place = find_header(names, is_header)
    if any(line.strip(DELIMITERS + " \n") for line in top[:start]):
        note_title(file.path, "line", start)
    dialect: dict[str, Any] = {"delimiter": delimiter, "skipinitialspace": f"{delimiter} " in top[start]}
    if delimiter == "\t" and not _is_quoted(file, start, dialect):
        dialect["quoting"] = csv.QUOTE_NONE
    records = _unmerged(
        islice(_records(file, start, dialect), 1, None), file, width_of(names[place]), delimiter
    )
    remedy = (
        f"Complete the row, and put double quotes around any text that holds {delimiter!r} or a line break"
    )
    yield from rows_under(names[place], records, f"{file.path}, line", remedy)


def _names(line: str, delimiter: str) -> list[str]:
    return [
        column_name(cell) for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    ]


def _is_quoted(file: TextFile, start: int, dialect: dict[str, Any]) -> bool:
    """Spreadsheets quote TSV as they do CSV, while most published TSV has quotes as ordinary characters.

    There, two stray quotes can pass for a cell with line breaks. But each line is then a whole row too.
    """
    try:
        broken = [any("\n" in cell for cell in cells) for _, cells in _records(file, start, dialect)]
    except DataError:
        return False
    tabs = {line.count("\t") for line in islice(file.lines(), start, None) if line.strip()}
    return not any(broken) or len(tabs) > 1 or tabs == {0}


def _unmerged(
    records: Iterator[tuple[int, list[str]]], file: TextFile, width: int, delimiter: str
) -> Iterator[tuple[int, list[str]]]:
    """Refuses a first cell whose lines all look like rows, each ending in what other rows end in."""
    endings: set[str] = set()
    suspects: dict[int, set[str]] = {}
    for line, cells in records:
        if len(endings) <= MAX_LABELS and len(cells) >= width > 1:
            endings.add(cells[width - 1])
            inner = [text.split(delimiter) for text in cells[0].split("\n")[:-1]]
            if inner and all(len(parts) >= width for parts in inner):
                suspects[line] = {parts[-1] for parts in inner}
        yield line, cells
    if merged := [line for line, own in suspects.items() if own <= endings]:
        raise DataError(
            f"{file.path}, line {merged[0]}: the quote that opens this row is closed in a later one, so the rows "
            "between would become one text. Put quotes around each such cell, and double those inside it"
        )


def _records(file: TextFile, start: int, dialect: dict[str, Any]) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(islice(file.lines(), start, None), strict=True, **dialect)
    line = start + 1
    try:
        for cells in reader:
            yield line, cells
            line = start + reader.line_num + 1
    except csv.Error as error:
        raise DataError(
            f"{file.path}, line {line}: a quoted cell is not closed properly ({error}). "
            "Close it, and double each quote inside it"
        ) from None
