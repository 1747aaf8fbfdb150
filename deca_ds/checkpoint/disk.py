"""Writes that a crash leaves either whole or absent, and that replace no file by accident."""

import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from safetensors import SafetensorError

from deca_ds.errors import CheckpointError, ConfigError

logger = logging.getLogger("deca_ds")

_DRAFT = ".deca-ds-draft"


@contextmanager
def writing(what: Path) -> Iterator[None]:
    """Turn a full disk and the like into a message."""
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise CheckpointError(
            f"cannot write {what}: {error}. Free some space or fix the folder's permissions, then add "
            "--resume: earlier checkpoints are intact"
        ) from None


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def require_writable(folder: Path) -> None:
    """It need not exist yet. A link that leads nowhere may stand for a disk that is not mounted."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        link = f", a link to {nearest.readlink()}," if nearest.is_symlink() else ""
        raise ConfigError(f"cannot write to {folder}: {nearest}{link} is not a folder that you may write to")


def draft_of(path: Path) -> Path:
    """On the disk of `path`, even if that is a folder which links to another."""
    return path / _DRAFT if path.is_dir() else path.with_name(f".{path.name}{_DRAFT}")


def write_text(path: Path, text: str) -> None:
    draft = draft_of(path)
    with writing(path):
        draft.write_text(text, encoding="utf-8")
        sync(draft)
        draft.replace(path)
        sync(path.parent)


def move(source: Path, target: Path) -> None:
    """A folder joins the one that is there. A file that is in the way is set aside."""
    if source.is_dir() and target.is_dir():
        for child in list(source.iterdir()):
            move(child, target / child.name)
        remove_if_empty(source)
        return
    if os.path.lexists(target):
        set_aside(target)
    shutil.move(source, target)


def set_aside(path: Path) -> None:
    names = (path.with_name(f"{path.name}.kept-{number}") for number in count(1))
    kept = path.rename(next(name for name in names if not os.path.lexists(name)))
    logger.warning(f"{path} is not as a run wrote it, so it is kept, as {kept.name}.")


def remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def head(path: Path, size: int = 2**16) -> bytes:
    """The start of a file; nothing if there is no such file to read."""
    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        return b""
    with path.open("rb") as file:
        return file.read(size)
