"""CSV and TSV. Every cell stays text, so "NA" and "007" are what they say.

The standard library parses them because Arrow's reader cannot name the line of a row that follows a
cell with line breaks.
"""

import csv
import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from deca_ds.data.rows import MAX_LINE, Rows, column_name, lines
from deca_ds.errors import DataError

log = logging.getLogger("deca_ds")

DELIMITERS = ",;\t|"
HEADER_WITHIN = 20


def read_delimited(path: Path, is_header: Callable[[list[str]], bool]) -> Rows:
    csv.field_size_limit(max(MAX_LINE, csv.field_size_limit()))
    top = list(islice(lines(path), HEADER_WITHIN))
    if not any(line.strip() for line in top):
        return
    start, delimiter = _find_header(top, is_header)
    if any(line.strip(DELIMITERS + " \n") for line in top[:start]):
        log.warning("%s: the header is on line %d; what stands above it is taken as a title", path, start + 1)
    header = _names(top[start], delimiter)
    if twice := [name for name in header if name and header.count(name) > 1]:
        raise DataError(f"{path}, line {start + 1}: two columns are called '{twice[0]}'; rename one")
    width = max((place + 1 for place, name in enumerate(header) if name), default=0)

    dialect: dict[str, Any] = {"delimiter": delimiter, "skipinitialspace": f"{delimiter} " in top[start]}
    if delimiter == "\t" and not _is_quoted(islice(lines(path), start, None), dialect):
        dialect["quoting"] = csv.QUOTE_NONE
    for line, cells in islice(_records(path, start, dialect), 1, None):
        if not "".join(cells).strip():
            continue
        if _repeats(header, cells):
            log.warning("%s, line %d: the header stands here again, and is skipped", path, line)
            continue
        if len(cells) < width or "".join(cells[width:]).strip():
            raise DataError(
                f"{path}, line {line}: {len(cells)} cell(s) under a header of {width}. Complete the row, "
                f"and put double quotes around any text that holds {delimiter!r} or a line break"
            )
        yield line, {name: cell for name, cell in zip(header, cells, strict=False) if name}


def _names(line: str, delimiter: str) -> list[str]:
    return [
        column_name(cell) for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    ]


def _find_header(top: list[str], is_header: Callable[[list[str]], bool]) -> tuple[int, str]:
    """The first line whose cells are usable columns. Failing that, the one to show in the message."""
    places = [(number, mark) for number in range(len(top)) for mark in DELIMITERS]
    names = {place: [name for name in _names(top[place[0]], place[1]) if name] for place in places}
    usable = [place for place in places if is_header(names[place])]
    # A title can read like the header of a single column, so a header of several goes first.
    if usable:
        return min(usable, key=lambda place: len(names[place]) == 1)
    return min(places, key=lambda place: -min(len(names[place]), 2))


def _is_quoted(text: Iterable[str], dialect: dict[str, Any]) -> bool:
    """Spreadsheets quote TSV as they do CSV, while most published TSV has quotes as ordinary characters."""
    with suppress(csv.Error):
        for _ in csv.reader(text, strict=True, **dialect):
            pass
        return True
    return False


def _repeats(header: list[str], cells: list[str]) -> bool:
    same = (cell.strip("\ufeff ").casefold() == name for cell, name in zip(cells, header, strict=False))
    return len(cells) == len(header) > 1 and all(same)


def _records(path: Path, start: int, dialect: dict[str, Any]) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(islice(lines(path), start, None), strict=True, **dialect)
    line = start + 1
    try:
        for cells in reader:
            yield line, cells
            line = start + reader.line_num + 1
    except csv.Error as error:
        raise DataError(
            f"{path}, line {line}: a quoted cell is not closed properly ({error}). "
            "Close it, and double each quote inside it"
        ) from None
