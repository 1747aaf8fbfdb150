"""A data file: recognised from its first rows, then validated whole and kept as memory-mapped Arrow."""

__lazy_modules__ = ["deca_ds.data.encoding", "deca_ds.data.examples"]

import logging
import os
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import Any, Self

import pyarrow as pa

from deca_ds.data.config import DataConfig
from deca_ds.data.encoding import encode
from deca_ds.data.examples import Examples
from deca_ds.data.labels import LabelSet
from deca_ds.data.readers import Reader, open_reader, reading
from deca_ds.data.recognise import recognise, unused
from deca_ds.data.rows import MAX_LINE, RowError, Rows
from deca_ds.data.scratch import digest, shared_table
from deca_ds.data.shapes import Shape
from deca_ds.data.validated import Validated
from deca_ds.errors import DataError

log = logging.getLogger("deca_ds")

FIRST_ROWS = 1000
MAX_BYTES = 16 * 2**30
# Bounds on a record batch, and so on the memory that reading and tokenizing take.
BATCH_ROWS, BATCH_CHARACTERS = 4096, 2**19
SCHEMA = pa.schema({"line": pa.int64(), "text": pa.string(), "answer": pa.string()})


def check(path: str | os.PathLike[str], config: DataConfig) -> Shape:
    """Raise a `DataError` unless the file exists and its first rows are usable. Imports no torch.

    `.kind` of the result is "labelled", "completion", "instruction", "chat" or "text", and `str()` of it
    names the columns too.
    """
    name = os.fspath(path)
    with reading(name):
        reader = _reader(name, config)
        shape, rows, _ = _start(name, reader, config)
        for _ in _validated(name, reader, shape, islice(rows, FIRST_ROWS), whole=False):
            pass
    return shape


class Source(Validated):
    """All rows of one file. The ranks of a host share one copy, which the first of them prepares."""

    @classmethod
    def open(cls, path: str | os.PathLike[str], config: DataConfig) -> Self:
        """Read a file, a saved `datasets` folder or a Hub name. A bad row is a `DataError` with its line."""
        name = os.fspath(path)

        def build() -> Iterator[pa.RecordBatch]:
            with reading(name):
                shape, rows, ignored = _start(name, reader, config)
                if ignored:
                    log.warning("%s is read as %s; not used: %s", name, shape, ", ".join(ignored))
                for batch in _batched(_validated(name, reader, shape, rows, whole=True)):
                    yield pa.record_batch(list(zip(*batch, strict=True)), schema=SCHEMA)

        with reading(name):
            reader = _reader(name, config)
            key = digest(list(reader.digests()), os.path.splitext(name)[1], config)
            shape = _start(name, reader, config)[0]
        return cls(name, config, shape, reader, shared_table(key, SCHEMA, build), key)

    def encode(
        self, tokenizer: Any, labels: Sequence[str] | None = None, context: int | None = None
    ) -> Examples:
        """Tokenize every row.

        `labels` is the list that all clients share (see `all_labels`); unset, it is this file's own.
        `context` is the model's `max_position_embeddings`, if it has one.
        """

        return encode(self, tokenizer, labels or self.labels, context)


def _reader(name: str, config: DataConfig) -> Reader:
    def is_header(names: list[str]) -> bool:
        try:
            recognise(names, config)
        except RowError:
            return False
        return True

    reader = open_reader(name, is_header, class_names=not config.label_names)
    if sum(file.stat().st_size for file in reader.files) > MAX_BYTES:
        raise DataError(
            f"{name} is over the limit of {MAX_BYTES // 2**30} GiB; give each client a part of it"
        )
    return reader


def _start(name: str, reader: Reader, config: DataConfig) -> tuple[Shape, Rows, list[str]]:
    """The shape, all rows, and the columns that the shape leaves unused."""
    rows = reader.rows()
    first = list(islice(rows, FIRST_ROWS))
    if not first:
        raise DataError(f"{name} has no rows")
    names = list(dict.fromkeys(column for _, row in first for column in row))
    nested = [column for column, value in first[0][1].items() if isinstance(value, list)]
    try:
        shape = recognise(names, config, nested)
    except RowError as error:
        raise DataError(f"{name} has the columns {', '.join(map(repr, names)):.300}: {error}") from None
    return shape, chain(first, rows), unused(names, shape)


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
            raise DataError(f"{name}, {reader.unit} {line}: {error}") from None
        except UnicodeEncodeError:
            raise DataError(f"{name}, {reader.unit} {line}: half of a surrogate pair; remove it") from None
        yield line, text, answer
    if whole and (strays := labels.strays()):
        places = ", ".join(f"{label!r} ({reader.unit} {last_lines[label]})" for label in strays)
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
