"""Where a run's files lie, and which of the files there a run wrote.

Content tells them from the user's files of the same names, so folders of every format need no list of them.
"""

import json
import logging
import os
import shutil
from contextlib import suppress
from pathlib import Path

from deca_ds.checkpoint import disk, model_folder
from deca_ds.checkpoint.manifest import folders
from deca_ds.checkpoint.pruning import checkpoint_files, remove_checkpoint
from deca_ds.training.monitors import ON_DISK, monitor_files

logger = logging.getLogger("deca_ds")

#: The folder, within a run's, of the run that is to replace it.
SUCCESSOR = "overwriting"
#: Keys that a run always writes, and that nobody would type together.
SETTINGS_KEYS = {"model", "data", "clients", "sharding", "transport", "timeout", "cache_bytes", "seed"}
_KEYS = {
    "run_config.json": SETTINGS_KEYS,
    "summary.json": {"steps", "eval", "eval_before", "sent_bytes", "peak_memory_bytes"},
}


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path, self.model, self.checkpoints = path, path / "model", path / "checkpoints"
        self.summary, self.metrics = path / "summary.json", path / "metrics.jsonl"
        self.settings = path / "run_config.json"
        #: The settings come last: without them, nothing reads the folder as a run.
        self.files = (self.summary, self.metrics, self.settings)

    @property
    def successor(self) -> "RunFolder":
        return RunFolder(self.path / SUCCESSOR)

    def mention_successor(self) -> None:
        if self.successor.settings.exists():
            logger.warning(f"Using the earlier run. The one that is to replace it is {self.successor.path}.")

    def checkpoints_of(self, client: int) -> Path:
        return self.checkpoints / f"client-{client}"

    def saved(self) -> list[Path]:
        """Every client's checkpoints, complete or not."""
        homes = (home for home in self.checkpoints.glob("client-*") if home.name[7:].isdigit())
        return [folder for home in homes for folder in folders(home) if checkpoint_files(folder)]

    def wrote(self, file: Path) -> bool:
        """Whether this one of `files` is there, and a run's."""
        if file == self.metrics:
            if start := disk.head(file).partition(b"\n")[0]:
                # A kill may have cut the line anywhere.
                return b'{"step": '.startswith(start) or (
                    start.startswith(b'{"step": ') and self._is_row(start)
                )
            return file.is_file() and self.wrote(self.settings)
        with suppress(ValueError, TypeError):
            return _KEYS[file.name] <= set(json.loads(disk.head(file, 2**28)))
        return False

    def _is_row(self, line: bytes) -> bool:
        return b'"client_loss": [' in line if line.endswith(b"}") else self.wrote(self.settings)

    @property
    def holds_a_run(self) -> bool:
        return self.wrote(self.settings) and self.wrote(self.metrics)

    def model_files(self) -> list[Path]:
        """Those that a run wrote."""
        return list(model_folder.written(self.model, self.holds_a_run))

    def monitor_files(self) -> list[Path]:
        return list(monitor_files(self.path, disk.head(self.metrics))) if self.holds_a_run else []

    def finished_steps(self) -> int | None:
        """The length of the run whose model and summary are both here."""
        whole = self.wrote(self.summary) and (self.model / model_folder.CONFIG).is_file()
        summary = json.loads(self.summary.read_bytes()) if whole else {"steps": None}
        steps: int | None = summary.get("planned_steps", summary["steps"])
        return steps

    def clear(self) -> None:
        """Remove what a run wrote. May be repeated after a kill."""
        model_folder.remove(self.model, self.holds_a_run)
        shutil.rmtree(disk.draft_of(self.model), ignore_errors=True)
        for folder in self.saved():
            remove_checkpoint(folder)
            disk.remove_if_empty(folder.parent)
        for file in [*self.monitor_files(), *filter(self.wrote, self.files)]:
            file.unlink()

    def take(self, source: "RunFolder") -> None:
        """Move a whole run into this cleared folder. May be repeated after a kill."""
        if source.model.is_dir():
            model_folder.move(source.model, self.model)
        for path in (source.checkpoints, *(source.path / name for name in ON_DISK), *source.files):
            if os.path.exists(path):
                disk.move(path, self.path / path.name)
        disk.sync(self.path)
