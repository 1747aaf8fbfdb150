"""Parquet files and the data sets of `datasets`, with nested values as they were before Arrow gave them one type."""

import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa

from deca_ds.data.rows import reading
from deca_ds.errors import DataError

type Records = Iterator[dict[str, Any]]


def parquet_records(path: Path) -> Records:
    from pyarrow import parquet

    with reading(str(path), pa.ArrowException), parquet.ParquetFile(path, pre_buffer=False) as file:
        yield from _records(file.iter_batches(1024))


def open_dataset(name: str, hub: re.Match[str] | None) -> Any:
    import datasets

    # `datasets` reports a missing, gated or damaged data set through many unrelated exception types.
    with reading(f"{name} (no such file, so taken as a Hub data set)" if hub else name, Exception):
        if hub:
            dataset = datasets.load_dataset(hub["repo"], hub["subset"], split=hub["split"])
        else:
            dataset = datasets.load_from_disk(str(Path(name).expanduser()))
    if isinstance(dataset, datasets.DatasetDict):
        if len(dataset) != 1:
            choices = (f"{name}{':' if hub else '/'}{split}" for split in dataset)
            raise DataError(f"{name} has several splits; name one: {', '.join(choices)}")
        (dataset,) = dataset.values()
    return dataset


def dataset_records(dataset: Any, class_names: bool) -> Records:
    """`class_names` spells out the class numbers."""
    classes = {
        column: dict(enumerate(feature.names))
        for column, feature in dataset.features.items()
        if class_names and hasattr(feature, "int2str")
    }
    for record in _records(dataset.with_format("arrow").iter(1024)):
        yield record | {column: names.get(record[column]) for column, names in classes.items()}


def _records(batches: Iterable[Any]) -> Records:
    for batch in batches:
        nested = [
            field for field in batch.schema if field.type.num_fields or isinstance(field.type, pa.JsonType)
        ]
        for record in batch.to_pylist():
            yield record | {field.name: _plain(record[field.name], field.type) for field in nested}


def _plain(value: Any, kind: pa.DataType) -> Any:
    """A struct has the fields of all rows, and null for those that this one lacks."""
    if value is None:
        return None
    if isinstance(kind, pa.JsonType):
        return json.loads(value)
    if pa.types.is_struct(kind):
        return {name: _plain(item, kind.field(name).type) for name, item in value.items() if item is not None}
    if pa.types.is_map(kind):
        return {key: _plain(item, kind.item_type) for key, item in value}
    return [_plain(item, kind.value_type) for item in value] if isinstance(value, list) else value
