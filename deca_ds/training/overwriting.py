"""Replacing a run. The new one is a run folder within the old, until it is complete.

A file there holds the stage, so that the next launch finishes a replacement which a kill has cut short.
"""

import os
import shutil
from typing import Literal

from deca_ds.checkpoint import disk
from deca_ds.training.monitors import ON_DISK
from deca_ds.training.run_folder import SUCCESSOR, RunFolder

#: At "complete" the old run is still there, or part of it; at "cleared" it is gone.
Stage = Literal["training", "complete", "cleared"]


class Overwriting:
    """On one disk, by one process."""

    def __init__(self, home: RunFolder) -> None:
        self._home, self.folder = home, home.successor
        self._file = self.folder.path / ".stage"
        #: Where the new run's large files lie if the old run's are on another disk.
        self._remote = {
            home.successor.path / old.name: old / f".{SUCCESSOR}" for old in (home.model, home.checkpoints)
        }

    @property
    def stage(self) -> str:
        """Empty if no run is being replaced."""
        return disk.head(self._file).decode()

    def _reach(self, stage: Stage) -> None:
        disk.write_text(self._file, stage)

    def begin(self) -> None:
        self.discard()
        self.folder.path.mkdir(exist_ok=True)
        self._reach("training")
        for link, remote in self._remote.items():
            if (remote.parent.is_symlink() or remote.parent.is_mount()) and not os.path.lexists(link):
                remote.mkdir(exist_ok=True)
                link.symlink_to(os.path.join("..", remote.parent.name, remote.name))
        self.folder.clear()  # the user may have deleted the links, and left what they led to

    def discard(self) -> None:
        if self.stage:
            self.folder.clear()
            self._leave()

    def complete(self) -> None:
        if self.stage == "training":
            self._reach("complete")

    def clear_the_old(self) -> None:
        if self.stage == "complete":
            self._home.clear()
            self._reach("cleared")

    def move_in(self) -> None:
        if self.stage == "cleared":
            self._home.take(self.folder)
            self._leave()

    def _leave(self) -> None:
        for link, remote in self._remote.items():
            if link.is_symlink():
                link.unlink()
            disk.remove_if_empty(remote)
        # A monitor's file that holds no step yet is not recognised as a run's, but here it can be nothing else.
        for name in ON_DISK:
            shutil.rmtree(self.folder.path / name, ignore_errors=True)
        for folder in sorted(self.folder.path.rglob("*/"), reverse=True):
            disk.remove_if_empty(folder)
        self._file.unlink()
        disk.remove_if_empty(self.folder.path)
