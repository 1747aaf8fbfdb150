"""Arrow tables on disk that the ranks of a host build once, map into memory, and remove when they exit.

The tables hold private text, so they sit in a folder that only the user can enter and do not outlive their
last reader. The folder is under TMPDIR because that is local to the host, where file locks are reliable.
"""

import atexit
import fcntl
import hashlib
import os
import shutil
import stat
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import pyarrow as pa

from deca_ds.errors import DataError

#: Entries that this process reads. A shared lock on each tells other processes to leave it.
_held: dict[Path, int] = {}


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode(errors="backslashreplace")).hexdigest()[:32]


def shared_table(key: str, schema: pa.Schema, build: Callable[[], Iterable[pa.RecordBatch]]) -> pa.Table:
    """The table named `key`, which must cover all that it depends on. Only the first to ask calls `build`."""
    try:
        entry = _hold(key)
        finished, partial = entry / "table.arrow", entry / "partial"
        with (entry / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not finished.exists():
                with partial.open("wb") as sink, pa.ipc.new_file(sink, schema) as writer:
                    for batch in build():
                        writer.write_batch(batch)
                partial.rename(finished)
        return pa.ipc.open_file(pa.memory_map(str(finished))).read_all()
    except OSError as error:
        raise DataError(
            f"cannot prepare the data in {tempfile.gettempdir()}: {error}. Set TMPDIR to a folder with room"
        ) from None


def _hold(key: str) -> Path:
    root = Path(tempfile.gettempdir()) / f"deca-ds-data-{os.getuid()}"
    root.mkdir(mode=0o700, exist_ok=True)
    status = root.lstat()
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.getuid() or status.st_mode & 0o077:
        raise DataError(f"{root} is not a folder private to you. Remove it, or set TMPDIR to another folder")
    entry = root / key
    if entry not in _held or not entry.exists():
        with _locked(root, fcntl.LOCK_EX):
            entry.mkdir(exist_ok=True)
            _held[entry] = os.open(entry, os.O_RDONLY)
            fcntl.flock(_held[entry], fcntl.LOCK_SH)
    return entry


@atexit.register
def _sweep() -> None:
    """Remove every entry that no process reads, those that a killed run left behind too."""
    roots = {entry.parent for entry in _held}
    while _held:
        os.close(_held.popitem()[1])
    for root in roots:
        with suppress(FileNotFoundError), _locked(root, fcntl.LOCK_EX):
            for entry in root.iterdir():
                with suppress(BlockingIOError), _locked(entry, fcntl.LOCK_EX | fcntl.LOCK_NB):
                    shutil.rmtree(entry)


@contextmanager
def _locked(folder: Path, mode: int) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, mode)
        yield
    finally:
        os.close(descriptor)
