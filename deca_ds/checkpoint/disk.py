"""Writes that a crash leaves either whole or absent."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError

from deca_ds.errors import CheckpointError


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


def write_text(path: Path, text: str) -> None:
    draft = path.with_name(f".{path.name}.partial")
    with writing(path):
        draft.write_text(text, encoding="utf-8")
        sync(draft)
        draft.replace(path)
        sync(path.parent)


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Yield a draft folder, which takes the place of `path` once it is complete."""
    draft, former = (path.with_name(f".{path.name}.{suffix}") for suffix in ("partial", "former"))
    with writing(path):
        for leftover in (draft, former):
            shutil.rmtree(leftover, ignore_errors=True)
        draft.mkdir(parents=True)
        try:
            yield draft
            for written in (*draft.rglob("*"), draft):
                sync(written)
            if os.path.lexists(path):
                path.rename(former)
            draft.rename(path)
            sync(path.parent)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
        shutil.rmtree(former, ignore_errors=True)
