"""What every reader yields, and how names and values are spelled once they are read."""

import codecs
import io
import json
import math
import operator
import re
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from deca_ds.errors import DataError

Row = dict[str, Any]
#: Rows with their line in the file, or their number where the format has no lines.
Rows = Iterator[tuple[int, Row]]

MAX_LINE, MAX_BYTES = 16 * 2**20, 16 * 2**30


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


def shared_length(one: Sequence[Any], other: Sequence[Any]) -> int:
    """Of the beginning that they have in common."""
    return sum(takewhile(bool, map(operator.eq, one, other)))


class TextFile(NamedTuple):
    path: Path
    encoding: str

    def lines(self, limit: int = MAX_LINE, start: int = MAX_BYTES + 1) -> Generator[str]:
        """Of the first `start` characters."""
        encoding = "utf-8-sig" if codecs.lookup(self.encoding).name == "utf-8" else self.encoding
        compression = {".gz": "gzip", ".zst": "zstd"}.get(self.path.suffix.lower())
        number, left = 0, start
        # Undecodable bytes are let through and caught below, because the decoder reads ahead and knows no lines.
        with io.TextIOWrapper(pa.input_stream(self.path, compression), encoding, "surrogateescape") as file:
            try:
                while left and (line := file.readline(min(limit + 1, left))):
                    number, left = number + 1, left - len(line)
                    if len(line) > limit:
                        raise DataError(
                            f"{self.path}, line {number}: longer than {limit:,} characters; split it"
                        )
                    line.encode()
                    yield line
            except UnicodeError:
                raise DataError(
                    f"{self.path}, line {max(1, number)}: not {self.encoding.upper()} text. Name the file's encoding, "
                    "as in --encoding utf-16 or --encoding windows-1252, or save it as UTF-8"
                ) from None
        if start - left > MAX_BYTES:
            raise too_large(str(self.path))


def too_large(name: str) -> DataError:
    return DataError(f"{name} is over the limit of {MAX_BYTES // 2**30} GiB; give each client a part of it")


@contextmanager
def reading(name: str, fault: type[Exception] = OSError) -> Iterator[None]:
    try:
        yield
    except DataError:
        raise
    except (OSError, fault) as error:
        raise DataError(f"cannot read {name}: {error}") from None
