"""The output folder: what counts as a result, who writes it, and one run at a time."""

import fcntl
import json
import math
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from deca_ds.checkpoint import disk
from deca_ds.checkpoint.manifest import folders, step_of
from deca_ds.errors import ConfigError
from deca_ds.training.config import RunConfig
from deca_ds.training.monitors import Monitors

if TYPE_CHECKING:
    from deca_ds.world import World

SETTINGS, SUMMARY = "run_config.json", "summary.json"


def checkpoints_of(root: Path, client: int | str) -> Path:
    return root / "checkpoints" / f"client-{client}"


class Output:
    def __init__(self, run: RunConfig) -> None:
        self._run, self.root = run, run.output
        self.model = self.root / "model"
        self.metrics = self.root / "metrics.jsonl"
        self.summary = self.root / SUMMARY
        self.settings = self.root / SETTINGS
        self.monitors = Monitors(run)
        #: Whether this rank's client is the one that writes the shared results into this folder.
        self.client_writes = False
        #: Whether this rank does.
        self.writes = False

    def check(self) -> None:
        """Refuse a folder that cannot be written, or whose results would be lost unasked. Changes nothing."""
        self.monitors.check()
        nearest = next(path for path in (self.root, *self.root.absolute().parents) if os.path.lexists(path))
        if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
            raise ConfigError(f"cannot write to {self.root}: {nearest} is not a folder that you may write to")
        found = [path for path in (self.model, self.summary) if os.path.lexists(path)]
        if self._run.overwrite or (self._run.resume and (self._saved() or not found)):
            return
        found += [path for path in [self.metrics] if path.exists() and path.stat().st_size]
        found += [folder for folder in self._saved() if step_of(folder.name)]
        if found:
            resume = "--resume to continue that run, " if self._saved() else ""
            raise ConfigError(
                f"{self.root} already holds results ({found[0].relative_to(self.root)}). Add {resume}"
                "--overwrite to replace them, or choose another --output"
            )

    @contextmanager
    def claimed(self, world: "World") -> Iterator[None]:
        """Elect one writer for each distinct folder, so that clients with no common disk each get the results.

        Collective across all clients. Other runs are kept out until the block ends.
        """
        ticket = self.root / f".writer-{min(world.gather(secrets.token_hex(8)).values())}"
        for turn in (world.is_leader, world.shard == 0 and not world.is_leader):
            with world.together(), disk.writing(self.root), suppress(FileExistsError):
                if turn:
                    ticket.mkdir(parents=True)
                    self.writes = True
        with ExitStack() as held:
            with world.together(), disk.writing(self.root):
                if self.writes:
                    ticket.rmdir()
                    self._lock(held.enter_context((self.root / ".lock").open("w")))
                    self.monitors.start()
            self.client_writes = world.gather(self.writes)[world.transport.me._replace(shard=0)]
            yield

    def clear(self, world: "World") -> None:
        """Remove an earlier run. Its model stays until the new one replaces it."""
        with world.together(), disk.writing(self.root):
            if self.writes:
                self.summary.unlink(missing_ok=True)
            for folder in (
                self._saved() if self.writes else folders(checkpoints_of(self.root, world.local_client))
            ):
                shutil.rmtree(folder, ignore_errors=True)

    def finished_steps(self) -> int | None:
        """The length of the run whose model and summary are both here."""
        with suppress(OSError, ValueError, LookupError):
            return int(json.loads(self.summary.read_bytes())["steps"]) if self.model.is_dir() else None
        return None

    def write(self, path: Path, content: dict[str, Any]) -> None:
        if self.writes:
            disk.write_text(path, to_json(content, indent=2) + "\n")

    def append(self, rows: list[dict[str, Any]]) -> None:
        """Add the metrics of some steps."""
        if self.writes:
            with disk.writing(self.metrics), self.metrics.open("a") as file:
                file.writelines(f"{to_json(row)}\n" for row in rows)
            for row in rows:
                self.monitors.record(row["step"], row)

    def _saved(self) -> list[Path]:
        everyone = checkpoints_of(self.root, "*")
        return [folder for home in everyone.parent.glob(everyone.name) for folder in folders(home)]

    def _lock(self, file: IO[str]) -> None:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ConfigError(
                f"another run is writing to {self.root}; stop it, or choose another --output"
            ) from None
        except OSError:
            pass  # Some cluster file systems have no locks.


def to_json(content: Any, indent: int | None = None) -> str:
    """Strict JSON, in which what is not finite is null."""

    def finite(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: finite(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [finite(item) for item in value]
        return None if isinstance(value, float) and not math.isfinite(value) else value

    return json.dumps(finite(content), indent=indent)
