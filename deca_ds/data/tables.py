"""Rows from the cells of a table, as people lay one out: below a title, with gaps, and with the header repeated."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

from deca_ds.data.rows import Rows
from deca_ds.errors import DataError

log = logging.getLogger("deca_ds")

HEADER_WITHIN = 20
type IsHeader = Callable[[list[str]], bool]


def find_header[Place](candidates: Mapping[Place, list[str]], is_header: IsHeader) -> Place:
    """The first whose cells are usable columns. Failing that, the one to show in the message."""
    names = {place: [*filter(None, cells)] for place, cells in candidates.items()}
    # A title can read like the header of a single column, so a header of several goes first.
    if usable := [place for place in names if is_header(names[place])]:
        return min(usable, key=lambda place: len(names[place]) == 1)
    return min(names, key=lambda place: -min(len(names[place]), 2))


def note_title(path: Path, unit: str, start: int) -> None:
    log.warning("%s: the header is on %s %d; what stands above it is taken as a title", path, unit, start + 1)


def width_of(header: Sequence[str]) -> int:
    return max((place + 1 for place, name in enumerate(header) if name), default=0)


def rows_under(header: list[str], records: Iterable[tuple[int, list[str]]], place: str, remedy: str) -> Rows:
    """`place` is what a message puts before a record's number."""
    width = width_of(header)
    if twice := [name for name in header if name and header.count(name) > 1]:
        raise DataError(f"{place.rpartition(',')[0]}: two columns are called '{twice[0]}'; rename one")
    for number, cells in records:
        if not "".join(cells).strip():
            continue
        if _repeats(header, cells):
            log.warning("%s %d: the header stands here again, and is skipped", place, number)
            continue
        if len(cells) < width or "".join(cells[width:]).strip():
            raise DataError(f"{place} {number}: {len(cells)} cell(s) under a header of {width}. {remedy}")
        yield number, {name: cell for name, cell in zip(header, cells, strict=False) if name}


def _repeats(header: list[str], cells: list[str]) -> bool:
    same = (cell.strip("\ufeff ").casefold() == name for cell, name in zip(cells, header, strict=False))
    return len(cells) == len(header) > 1 and all(same)
