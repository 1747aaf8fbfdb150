"""Files, shards, saved `datasets` folders and Hub names, each as a stream of rows."""

__lazy_modules__ = ["deca_ds.data.workbook"]

import glob
import hashlib
import json
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from deca_ds.data.arrow import dataset_records, open_dataset, parquet_records
from deca_ds.data.config import DataConfig
from deca_ds.data.delimited import read_delimited
from deca_ds.data.rows import RowError, Rows, TextFile, named, reading
from deca_ds.data.tables import IsHeader
from deca_ds.data.workbook import read_workbook
from deca_ds.errors import DataError

MAX_JSON_ARRAY = 256 * 2**20
_JSON, _BINARY = (".json", ".jsonl", ".ndjson"), (".parquet", ".xlsx", ".xlsm")
SUFFIXES = (".csv", ".tsv", *_JSON, *_BINARY, ".txt", ".md")
_COMPRESSED = (".gz", ".zst")
_HUB_NAME = re.compile(
    r"(?P<repo>(?P<owner>\w[\w.-]*)/[\w.-]+)(?::(?P<subset>[^:]+)(?=:))?(?::(?P<split>\w+))?"
)
_SPLIT = re.compile(r"(?<![a-z])(train|test|val|dev|eval)(?:ing|id|idation)?(?![a-z])")
#: The number of a row is that of its file, times this, plus its own.
_PER_FILE = 2**40


@dataclass(frozen=True)
class Reader:
    rows: Callable[[], Rows]
    files: list[Path]
    #: What the number beside each row counts.
    unit: str = "line"
    #: The rows are the lines of one running text.
    running: bool = False
    #: A row may have columns that earlier ones lack.
    ragged: bool = False
    #: Rows are numbered within each of the files.
    sharded: bool = False

    def digests(self) -> Iterator[str]:
        for path in self.files:
            with path.open("rb") as file:
                yield hashlib.file_digest(file, "sha256").hexdigest()

    def place(self, number: int) -> str:
        file, own = divmod(int(number), _PER_FILE)
        return f"{self.files[file].name}, {self.unit} {own}" if self.sharded else f"{self.unit} {own}"


def open_reader(name: str, config: DataConfig, is_header: IsHeader) -> Reader:
    """`is_header` finds a header below a title."""
    path, hub = Path(name).expanduser(), _HUB_NAME.fullmatch(name)
    saved = any((path / mark).exists() for mark in ("state.json", "dataset_dict.json"))
    # What looks like a misspelt local path never goes to the network.
    if saved or (hub and not path.suffix[1:].isalpha() and not Path(hub["owner"]).exists()):
        dataset = open_dataset(name, None if saved else hub)
        files = [Path(file["filename"]) for file in dataset.cache_files]
        records = partial(dataset_records, dataset, class_names=not config.label_names)
        return Reader(lambda: _numbered(f"{name}, row", enumerate(records(), 1)), files, "row")
    if path.is_file():
        return _open_file(path, config, is_header)
    readers = [_open_file(file, config, is_header) for file in _shards(name, path)]

    def rows() -> Rows:
        for index, reader in enumerate(readers):
            yield from ((index * _PER_FILE + number, row) for number, row in reader.rows())

    files = [reader.files[0] for reader in readers]
    return Reader(
        rows, files, readers[0].unit, readers[0].running, ragged=not readers[0].running, sharded=True
    )


def _shards(name: str, path: Path) -> list[Path]:
    """Of a folder or a pattern, in the order of their names."""
    if path.is_dir():
        found = [
            file for file in path.glob("[!._~]*") if not file.stem.lower().startswith(("readme", "license"))
        ]
        if inner := next((file for file in found if file.is_dir()), None):
            raise DataError(
                f"{name} has folders in it; name one, or give a pattern in quotes, such as '{inner}/*'"
            )
    else:
        found = [Path(file) for file in glob.glob(str(path), recursive=True)]
    if not (files := sorted(file for file in found if file.is_file())):
        fault = (
            "holds no file"
            if path.is_dir()
            else "is not a regular file"
            if path.exists()
            else "does not exist"
        )
        raise DataError(f"data file {name} {fault}")
    splits = sorted({split for file in files for split in _SPLIT.findall(file.name.lower())[:1]})
    if len(formats := sorted(set(map(_format, files)))) > 1 or len(splits) > 1:
        kinds, pattern = (formats, f"*{formats[0]}*") if len(formats) > 1 else (splits, "*train*")
        raise DataError(
            f"{name} mixes files of several kinds ({', '.join(kinds)}); give a pattern in quotes, such as "
            f"'{files[0].parent / pattern}'"
        )
    return files


def _format(path: Path) -> str:
    return (path.with_suffix("") if path.suffix.lower() in _COMPRESSED else path).suffix.lower()


def _open_file(path: Path, config: DataConfig, is_header: IsHeader) -> Reader:
    suffix, file = _format(path), TextFile(path, config.encoding)
    if suffix not in SUFFIXES or (suffix in _BINARY and suffix != path.suffix.lower()):
        raise DataError(
            f"{path}: unknown format. The name must end in one of {', '.join(SUFFIXES)}; text may be compressed as "
            + " or ".join(_COMPRESSED)
        )
    match suffix:
        case ".csv" | ".tsv":
            return Reader(partial(read_delimited, file, is_header), [path])
        case ".parquet":
            return Reader(
                lambda: _numbered(f"{path}, row", enumerate(parquet_records(path), 1)), [path], "row"
            )
        case ".xlsx" | ".xlsm":
            return Reader(partial(_read_sheet, path, config.sheet, is_header), [path], "row")
        case ".txt" | ".md":
            return Reader(
                lambda: enumerate(({"text": line} for line in file.lines()), 1), [path], running=True
            )
    with closing(file.lines(MAX_JSON_ARRAY, start=4096)) as lines:
        if next((line.lstrip() for line in lines if line.strip()), "").startswith("["):
            return Reader(partial(_read_array, file), [path], "record", ragged=True)
    return Reader(partial(_read_json_lines, file), [path], ragged=True)


def _read_sheet(path: Path, sheet: str | None, is_header: IsHeader) -> Rows:
    with reading(str(path), Exception):  # of zip, XML and openpyxl
        yield from read_workbook(path, sheet, is_header)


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


def _read_array(file: TextFile) -> Rows:
    text = ""
    if (size := file.path.stat().st_size) <= MAX_JSON_ARRAY:
        size = len(text := "".join(file.lines(MAX_JSON_ARRAY + 1, start=MAX_JSON_ARRAY + 1)))
    if size > MAX_JSON_ARRAY:
        raise DataError(
            f"{file.path}: a JSON array is read whole, so the limit is {MAX_JSON_ARRAY // 2**20} MiB. "
            "Save it as JSON Lines or Parquet, which have none"
        )
    return _numbered(f"{file.path}, record", enumerate(_json(text, file.path, 1), 1))


def _read_json_lines(file: TextFile) -> Rows:
    hint, path = ". The file must hold one object on each line, or one array of objects", file.path
    filled = ((number, line) for number, line in enumerate(file.lines(), 1) if line.strip())
    return _numbered(f"{path}, line", ((at, _json(line.rstrip(), path, at, hint)) for at, line in filled))
