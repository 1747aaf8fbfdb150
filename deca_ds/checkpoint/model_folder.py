"""Which files of a model folder were written with the model, and replacing just those."""

import hashlib
import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from deca_ds.checkpoint import disk
from deca_ds.checkpoint.model_card import ModelCard

CONFIG, RECORD, README = "config.json", "fine_tuning.json", "README.md"
#: Where the card goes if the user keeps a README.md of their own in the folder.
_SECOND_README = "README.deca-ds.md"
MODEL_FILE = re.compile(
    r"(generation_|tokenizer_)?config\.json|tokenizer\.json|model(-\d+-of-\d+)?\.safetensors(\.index\.json)?"
    r"|(chat_template|additional_chat_templates/.*)\.jinja"
)


def model_files(folder: Path) -> list[Path]:
    """Those that make any model, whoever wrote them. Format 1 wrote these, and no record of it."""
    return [path for name, path in _files(folder).items() if MODEL_FILE.fullmatch(name)]


def written(folder: Path, unrecorded: bool) -> dict[Path, str | None]:
    """The files that came with the model, each with its mark if known: the config first, the record last.

    `unrecorded` says that a model without a record is a run's all the same.
    """
    files: dict[Path, str | None] = dict.fromkeys(model_files(folder) if unrecorded else ())
    with suppress(OSError, ValueError, LookupError, TypeError):
        marks = dict(json.loads((folder / RECORD).read_bytes())["files"])
        marks |= {_SECOND_README: marks[README], RECORD: None}
        files = {path: marks[name] for name, path in _files(folder).items() if name in marks}
    return {
        path: files[path]
        for path in sorted(files, key=_turn, reverse=True)
        if path.name != README or files[path] == _mark(path)
    }


def remove(folder: Path, unrecorded: bool) -> None:
    for path, mark in written(folder, unrecorded).items():
        if mark in (None, _mark(path)):
            path.unlink()
        else:
            disk.set_aside(path)


def move(source: Path, folder: Path) -> None:
    """Into a folder that holds no model. It does not load as one until the last file is there."""
    if not folder.is_dir():
        return disk.move(source, folder)
    for path in sorted(source.iterdir(), key=_turn):
        taken = path.name == README and os.path.lexists(folder / README)
        disk.move(path, folder / (_SECOND_README if taken else path.name))
    disk.sync(folder)
    return disk.remove_if_empty(source)


@contextmanager
def replacing(folder: Path, card: ModelCard, unrecorded: bool = False) -> Iterator[Path]:
    """Yield a draft, which takes the place of the model in `folder` once it is complete."""
    draft = disk.draft_of(folder)
    with disk.writing(folder):
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(parents=True)
        try:
            yield draft
            (draft / README).write_text(card.markdown(), encoding="utf-8")
            marks = {name: _mark(path) for name, path in _files(draft).items()}
            (draft / RECORD).write_text(json.dumps(card.model_dump() | {"files": marks}, indent=2) + "\n")
            for path in (*draft.rglob("*"), draft):
                disk.sync(path)
        except BaseException:
            shutil.rmtree(draft, ignore_errors=True)
            raise
        remove(folder, unrecorded)
        move(draft, folder)
        disk.sync(folder.parent)


def _files(folder: Path) -> dict[str, Path]:
    paths = [*folder.glob("*"), *folder.glob("additional_chat_templates/*")]
    return {str(path.relative_to(folder)): path for path in sorted(paths) if path.is_file()}


def _turn(path: Path) -> int:
    return {RECORD: -1, CONFIG: 1}.get(path.name, 0)


def _mark(path: Path) -> str:
    """Tells an edited file from the one that was written, without reading gigabytes of weights."""
    return f"{path.stat().st_size} {hashlib.sha256(disk.head(path, 2**20)).hexdigest()[:16]}"
