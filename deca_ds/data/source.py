"""A data file: recognised from its first rows, then validated whole and kept as memory-mapped Arrow."""

__lazy_modules__ = ["deca_ds.data.encoding", "deca_ds.data.examples"]

import hashlib
import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from itertools import batched, islice
from typing import Any, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from deca_ds.data.config import DataConfig
from deca_ds.data.encoding import encode
from deca_ds.data.examples import Examples
from deca_ds.data.fields import is_empty
from deca_ds.data.labels import LabelSet
from deca_ds.data.readers import Reader, open_reader
from deca_ds.data.recognise import recognise, unused
from deca_ds.data.rows import MAX_BYTES, MAX_LINE, RowError, Rows, column_name, reading, too_large
from deca_ds.data.scratch import digest, shared_table
from deca_ds.data.shapes import Shape
from deca_ds.data.validated import Validated
from deca_ds.errors import DataError

log = logging.getLogger("deca_ds")

FIRST_ROWS = 1000
# Bounds on a record batch, and so on the memory that reading and tokenizing take.
BATCH_ROWS, BATCH_CHARACTERS = 4096, 2**19
SCHEMA = pa.schema({"line": pa.int64(), "text": pa.string(), "answer": pa.string()})
_UNITS = pa.schema({"line": pa.int64(), "unit": pa.uint64()})
_COLUMNS = pa.schema({"name": pa.string(), "nested": pa.bool_()})


def check(path: str | os.PathLike[str], config: DataConfig) -> Shape:
    """Raise a `DataError` unless the file exists and its first rows are usable. Imports no torch.

    `str()` of the result names its kind and its columns. Columns that only later rows have may yet change it.
    """
    name = os.fspath(path)
    with reading(name):
        reader = _reader(name, config)
        first = list(islice(reader.rows(), FIRST_ROWS))
        try:
            shape = _shape(name, _columns(first), config)
        except DataError:
            shape = _shape(name, _columns(reader.rows() if reader.ragged else first), config)
        for _ in _validated(name, reader, shape, iter(first), whole=False):
            pass
    return shape


class Source(Validated):
    """All rows of one file. The ranks of a host share one copy, which the first of them prepares."""

    @classmethod
    def open(cls, path: str | os.PathLike[str], config: DataConfig) -> Self:
        """Read a file, a saved `datasets` folder or a Hub name. A bad row is a `DataError` with its line."""
        name = os.fspath(path)

        def columns() -> Iterator[pa.RecordBatch]:
            with reading(name):
                found = _columns(islice(reader.rows(), None if reader.ragged else FIRST_ROWS))
            yield pa.record_batch([list(found), list(found.values())], schema=_COLUMNS)

        def build() -> Iterator[pa.RecordBatch]:
            if ignored := unused(names, shape):
                log.warning("%s is read as %s; not used: %s", name, shape, ", ".join(ignored))
            with reading(name):
                for batch in _batched(_validated(name, reader, shape, reader.rows(), whole=True)):
                    yield pa.record_batch(list(zip(*batch, strict=True)), schema=SCHEMA)

        with reading(name):
            reader = _reader(name, config)
            key = digest(list(reader.digests()), [file.suffixes[-2:] for file in reader.files], config)
        names = dict(
            zip(*shared_table(digest(key, "columns"), _COLUMNS, columns).to_pydict().values(), strict=True)
        )
        shape = _shape(name, names, config)
        return cls(name, config, shape, reader, shared_table(key, SCHEMA, build), key)

    def encode(
        self,
        tokenizer: Any,
        labels: Sequence[str] | None = None,
        context: int | None = None,
        apart: bool = False,
    ) -> Examples:
        """Tokenize every row.

        `labels` is the list that all clients share (see `all_labels`); unset, it is this file's own.
        `context` is the model's `max_position_embeddings`, if it has one. With `apart`, raw text of two rows never
        shares a window.
        """
        return encode(self, tokenizer, labels or self.labels, context, apart)

    def units(self, column: str, lines: NDArray[np.int64]) -> NDArray[np.uint64]:
        """For each of these lines, a hash of its value in `column`, whatever its letter case and spacing."""

        def hashes() -> Iterator[tuple[int, int]]:
            for line, row in self.reader.rows():
                value = row.get(column_name(column))
                if is_empty(value) or not (text := "".join(str(value).casefold().split()).removesuffix(".0")):
                    raise DataError(
                        f"{self.name}, {self.reader.place(line)}: no value in '{column}', which --privacy-unit names; "
                        "fill it in, or name another column"
                    )
                yield line, int.from_bytes(hashlib.sha256(text.encode(errors="replace")).digest()[:8])

        def build() -> Iterator[pa.RecordBatch]:
            with reading(self.name):
                for batch in batched(hashes(), BATCH_ROWS, strict=False):
                    yield pa.record_batch(list(zip(*batch, strict=True)), schema=_UNITS)

        known, units = (
            each.to_numpy() for each in shared_table(digest(self.key, column), _UNITS, build).columns
        )
        order = np.argsort(known, kind="stable")
        return np.asarray(units[order[np.searchsorted(known, lines, sorter=order)]])


def _reader(name: str, config: DataConfig) -> Reader:
    def is_header(names: list[str]) -> bool:
        try:
            recognise(names, config)
        except RowError:
            return False
        return True

    reader = open_reader(name, config, is_header)
    if sum(file.stat().st_size for file in reader.files) > MAX_BYTES:
        raise too_large(name)
    return reader


def _columns(rows: Iterable[tuple[int, dict[str, Any]]]) -> dict[str, bool]:
    """Each with whether it holds lists."""
    found: dict[str, bool] = {}
    for _, row in rows:
        if not found.keys() >= row.keys():
            found |= {name: isinstance(value, list) for name, value in row.items() if name not in found}
    return found


def _shape(name: str, columns: dict[str, bool], config: DataConfig) -> Shape:
    if not columns:
        raise DataError(f"{name} has no rows")
    try:
        return recognise(columns, config, [column for column, nested in columns.items() if nested])
    except RowError as error:
        raise DataError(f"{name} has the columns {', '.join(map(repr, columns)):.300}: {error}") from None


def _validated(
    name: str, reader: Reader, shape: Shape, rows: Rows, whole: bool
) -> Iterator[tuple[int, str, str]]:
    labels, last_lines = LabelSet(), {}
    for line, row in rows:
        try:
            text, answer = shape.read(row)
            if len(text) + len(answer) > MAX_LINE:
                raise RowError(f"longer than {MAX_LINE:,} characters; split it")
            (text + answer).encode()
            if shape.kind == "labelled":
                labels.add(answer)
                last_lines[answer] = line
        except RowError as error:
            raise DataError(f"{name}, {reader.place(line)}: {error}") from None
        except UnicodeEncodeError:
            raise DataError(f"{name}, {reader.place(line)}: half of a surrogate pair; remove it") from None
        yield line, text, answer
    if whole and (strays := labels.strays()):
        places = ", ".join(f"{label!r} ({reader.place(last_lines[label])})" for label in strays)
        log.warning("%s: these labels have one row each, and count as classes: %.300s", name, places)


def _batched(rows: Iterator[tuple[int, str, str]]) -> Iterator[list[tuple[int, str, str]]]:
    batch, characters = [], 0
    for row in rows:
        batch.append(row)
        characters += len(row[1]) + len(row[2])
        if len(batch) == BATCH_ROWS or characters >= BATCH_CHARACTERS:
            yield batch
            batch, characters = [], 0
    if batch:
        yield batch
