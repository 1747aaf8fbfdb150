"""Files, saved `datasets` folders and Hub names, each as a stream of rows."""

import hashlib
import json
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from deca_ds.data.delimited import read_delimited
from deca_ds.data.rows import RowError, Rows, lines, named
from deca_ds.errors import DataError

MAX_JSON_ARRAY = 256 * 2**20
SUFFIXES = (".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".parquet", ".txt", ".md")
_HUB_NAME = re.compile(
    r"(?P<repo>(?P<owner>\w[\w.-]*)/[\w.-]+)(?::(?P<subset>[^:]+)(?=:))?(?::(?P<split>\w+))?"
)


@dataclass(frozen=True)
class Reader:
    rows: Callable[[], Rows]
    files: list[Path]
    #: What the number beside each row counts.
    unit: str = "line"
    #: The rows are the lines of one running text.
    running: bool = False

    def digests(self) -> Iterator[str]:
        for path in self.files:
            with path.open("rb") as file:
                yield hashlib.file_digest(file, "sha256").hexdigest()


def open_reader(name: str, is_header: Callable[[list[str]], bool], class_names: bool) -> Reader:
    """`is_header` finds a header below a title; `class_names` spells out a data set's class numbers."""
    path = Path(name).expanduser()
    suffix = path.suffix.lower()
    hub = _HUB_NAME.fullmatch(name)
    # What looks like a misspelt local path never goes to the network.
    if path.is_dir() or (hub and not suffix[1:].isalpha() and not Path(hub["owner"]).exists()):
        return _open_dataset(name, None if path.is_dir() else hub, class_names)
    if not path.is_file():
        fault = "is not a regular file" if path.exists() else "does not exist"
        raise DataError(f"data file {name} {fault}")
    match suffix:
        case ".csv" | ".tsv":
            return Reader(partial(read_delimited, path, is_header), [path])
        case ".json" | ".jsonl" | ".ndjson" if _is_array(path):
            return Reader(partial(_read_array, path), [path], "record")
        case ".json" | ".jsonl" | ".ndjson":
            return Reader(partial(_read_json_lines, path), [path])
        case ".parquet":
            return Reader(partial(_read_parquet, path), [path], "row")
        case ".txt" | ".md":
            return Reader(
                lambda: enumerate(({"text": line} for line in lines(path)), 1), [path], running=True
            )
    raise DataError(f"{name}: unknown format. The name must end in one of {', '.join(SUFFIXES)}")


def _numbered(place: str, records: Iterable[tuple[int, Any]]) -> Rows:
    for number, record in records:
        try:
            yield number, named(record)
        except RowError as error:
            raise DataError(f"{place} {number}: {error}") from None


def _json(text: str, path: Path, line: int, hint: str = "") -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        place = f"line {line + error.lineno - 1}, column {error.colno}"
        raise DataError(f"{path}, {place}: not valid JSON ({error.msg}){hint}") from None
    except (ValueError, RecursionError) as error:
        raise DataError(f"{path}, line {line}: not valid JSON ({error})") from None


def _is_array(path: Path) -> bool:
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        return file.read(4096).lstrip().startswith("[")


def _read_array(path: Path) -> Rows:
    if path.stat().st_size > MAX_JSON_ARRAY:
        raise DataError(
            f"{path}: a JSON array is read whole, so the limit is {MAX_JSON_ARRAY // 2**20} MiB. "
            "Save it as JSON Lines or Parquet, which have none"
        )
    records = _json("".join(lines(path, MAX_JSON_ARRAY)), path, 1)
    return _numbered(f"{path}, record", enumerate(records, 1))


def _read_json_lines(path: Path) -> Rows:
    hint = ". The file must hold one object on each line, or one array of objects"
    filled = ((number, line) for number, line in enumerate(lines(path), 1) if line.strip())
    return _numbered(f"{path}, line", ((at, _json(line.rstrip(), path, at, hint)) for at, line in filled))


def _read_parquet(path: Path) -> Rows:
    from pyarrow import ArrowException, parquet

    with reading(str(path), ArrowException), parquet.ParquetFile(path, pre_buffer=False) as file:
        records = (record for batch in file.iter_batches(1024) for record in batch.to_pylist())
        yield from _numbered(f"{path}, row", enumerate(records, 1))


def _open_dataset(name: str, hub: re.Match[str] | None, class_names: bool) -> Reader:
    folder = Path(name).expanduser()
    if not hub and not any((folder / mark).exists() for mark in ("state.json", "dataset_dict.json")):
        raise DataError(f"{name} is a folder that `datasets` did not save; name one file in it")
    import datasets

    # `datasets` reports a missing, gated or damaged data set through many unrelated exception types.
    with reading(f"{name} (no such file, so taken as a Hub data set)" if hub else name, Exception):
        if hub:
            dataset = datasets.load_dataset(hub["repo"], hub["subset"], split=hub["split"])
        else:
            dataset = datasets.load_from_disk(str(folder))
    if isinstance(dataset, datasets.DatasetDict):
        if len(dataset) != 1:
            choices = (f"{name}{':' if hub else '/'}{split}" for split in dataset)
            raise DataError(f"{name} has several splits; name one: {', '.join(choices)}")
        (dataset,) = dataset.values()
    classes = {
        column: dict(enumerate(feature.names))
        for column, feature in dataset.features.items()
        if class_names and isinstance(feature, datasets.ClassLabel)
    }

    def records() -> Iterator[dict[str, Any]]:
        for table in dataset.with_format("arrow").iter(1024):
            for record in table.to_pylist():
                yield record | {column: names.get(record[column]) for column, names in classes.items()}

    files = [Path(file["filename"]) for file in dataset.cache_files]
    return Reader(lambda: _numbered(f"{name}, row", enumerate(records(), 1)), files, "row")


@contextmanager
def reading(name: str, fault: type[Exception] = OSError) -> Iterator[None]:
    try:
        yield
    except DataError:
        raise
    except (OSError, fault) as error:
        raise DataError(f"cannot read {name}: {error}") from None
