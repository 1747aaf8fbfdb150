"""What every reader yields, and how names and values are spelled once they are read."""

import json
import math
import re
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any

from deca_ds.errors import DataError

Row = dict[str, Any]
#: Rows with their line in the file, or their number where the format has no lines.
Rows = Iterator[tuple[int, Row]]

MAX_LINE = 16 * 2**20


class RowError(Exception):
    """A fault in one row. Whoever iterates over the rows adds the file and the line."""


@lru_cache(maxsize=1024)
def column_name(spelling: str) -> str:
    return re.sub(r"[\s_-]+", "_", spelling.strip().casefold())


def named(record: Any) -> Row:
    if not isinstance(record, dict):
        raise RowError(f"expected an object with named fields, not {record!r:.60}")
    row = {column_name(key): value for key, value in record.items()}
    if len(row) < len(record):
        raise RowError(f"two of the names {', '.join(record)} differ only in case or spacing; rename one")
    return row


def as_text(value: Any, what: str) -> str:
    if isinstance(value, str):
        return value
    if value is None or (isinstance(value, float) and not math.isfinite(value)):
        raise RowError(f"{what} is missing; fill it in or remove the row")
    if isinstance(value, list | dict | bytes):
        raise RowError(f"{what} must be text, not {value!r:.60}")
    return str(value)


def parsed(value: Any, what: str) -> Any:
    """Tables and some JSON files hold nested values as JSON in a string."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value) if value.strip() else None
    except (ValueError, RecursionError) as error:
        raise RowError(f"{what} is not valid JSON ({error})") from None


def lines(path: Path, limit: int = MAX_LINE) -> Iterator[str]:
    # Undecodable bytes are let through and caught below, because the decoder reads ahead and knows no lines.
    with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
        for number, line in enumerate(iter(lambda: file.readline(limit + 1), ""), 1):
            if len(line) > limit:
                raise DataError(f"{path}, line {number}: longer than {limit:,} characters; split it")
            try:
                line.encode()
            except UnicodeEncodeError:
                raise DataError(f"{path}, line {number}: not UTF-8 text; save the file as UTF-8") from None
            yield line
