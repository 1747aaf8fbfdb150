"""Removing a checkpoint, and nothing that the user keeps in its folder."""

import re
from contextlib import suppress
from pathlib import Path

from deca_ds.checkpoint import disk

#: With the drafts that a kill leaves, ours and those of safetensors.
_WRITTEN = re.compile(
    r"\.?rank-\d+\.(json|(optimizer|cache|block-\d+)\.safetensors)(\.partial|\.deca-ds-draft)?|\.tmp\w{6}"
)


def checkpoint_files(folder: Path) -> list[Path]:
    return [path for path in folder.glob("*") if _WRITTEN.fullmatch(path.name)]


def remove_checkpoint(folder: Path) -> None:
    """Each of a client's ranks may do this at once. What a link leads to may be another run's."""
    for path in [folder] if folder.is_symlink() else checkpoint_files(folder):
        with suppress(FileNotFoundError):
            path.unlink()
    disk.remove_if_empty(folder)
