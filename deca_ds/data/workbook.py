"""One sheet of an Excel workbook. A formula counts as the value that was saved with it."""

from collections.abc import Iterator
from contextlib import closing
from datetime import datetime
from itertools import islice
from pathlib import Path
from typing import Any

import openpyxl

from deca_ds.data.rows import Rows, column_name
from deca_ds.data.tables import HEADER_WITHIN, IsHeader, find_header, note_title, rows_under
from deca_ds.errors import DataError


def read_workbook(path: Path, sheet: str | None, is_header: IsHeader) -> Rows:
    with closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as book:
        sheets = {each.title: each for each in book.worksheets}
        for each in sheets.values():
            each.reset_dimensions()  # some programs write wrong ones, which would cut rows off
        tops = {
            title: [[*map(_text, row)] for row in each.iter_rows(max_row=HEADER_WITHIN, values_only=True)]
            for title, each in sheets.items()
        }
        names = {
            title: dict(enumerate([*map(column_name, row)] for row in top)) for title, top in tops.items()
        }
        filled = [title for title, top in tops.items() if any(map(any, top))]
        usable = [
            title for title in filled if any(is_header([*filter(None, row)]) for row in names[title].values())
        ]
        chosen = (
            [title for title in filled if title.casefold() == sheet.casefold()] if sheet else usable or filled
        )
        if not filled:
            return
        if len(chosen) != 1:
            raise DataError(f"{path} has the sheets {', '.join(map(repr, filled))}; choose one with --sheet")
        (title,) = chosen
        start = find_header(names[title], is_header)
        if any(map(any, tops[title][:start])):
            note_title(path, "row", start)
        header = names[title][start]
        padded = (row + [""] * (len(header) - len(row)) for row in _cells(sheets[title], path))
        records = islice(enumerate(padded, 1), start + 1, None)
        yield from rows_under(header, records, f"{path}, row", "Give that column a name, or empty the cell")


def _cells(sheet: Any, path: Path) -> Iterator[list[str]]:
    for row in sheet.iter_rows():
        if failed := next((cell for cell in row if cell.data_type == "e"), None):
            raise DataError(f"{path}, cell {failed.coordinate}: the error {failed.value}; repair its formula")
        yield [_text(cell.value) for cell in row]


def _text(value: Any) -> str:
    if isinstance(value, datetime):
        return str(value).removesuffix(" 00:00:00")
    # Excel writes a carriage return so, and openpyxl leaves it.
    return "" if value is None else str(value).replace("_x000D_", "")
