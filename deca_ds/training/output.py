"""The output folder: what a run may do to it, who writes it, and one run at a time."""

import fcntl
import json
import logging
import math
import os
import secrets
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from deca_ds.checkpoint import disk, model_folder
from deca_ds.checkpoint.manifest import step_of
from deca_ds.checkpoint.pruning import checkpoint_files
from deca_ds.errors import ConfigError, DivergedError
from deca_ds.training.config import RunConfig
from deca_ds.training.monitors import Monitors
from deca_ds.training.overwriting import Overwriting
from deca_ds.training.run_folder import RunFolder
from deca_ds.training.stored_settings import INPUTS

if TYPE_CHECKING:
    from deca_ds.world import World

logger = logging.getLogger("deca_ds")


class Output:
    def __init__(self, run: RunConfig) -> None:
        #: Where the results end up, and where they are written, which differs while they replace others.
        self.home = self.folder = RunFolder(run.output)
        self.monitors = Monitors(run)
        #: Whether this rank's client is the one that writes the shared results into this folder.
        self.client_writes = False
        #: Whether this rank does.
        self.writes = False
        #: Whether `folder` had a run's model before this launch. One of format 1 cannot say so itself.
        self.held_a_model = False
        self._run, self._overwriting, self._lock_file = run, Overwriting(self.home), run.output / ".lock"

    def check(self, config_file: Path | None) -> None:
        """Refuse a folder that cannot be written, or in which anything would be lost unasked. Changes nothing."""
        self.monitors.check()
        for folder in (
            self.home.path,
            self.home.model,
            *self.home.checkpoints.glob("client-*"),
            self.home.checkpoints,
        ):
            disk.require_writable(folder)
        self._check_inputs(config_file)
        self._check_results()

    def require_room(self, model_bytes: int) -> None:
        place = self.folder.model if self.folder.model.is_dir() else self.folder.path
        shutil.rmtree(disk.draft_of(self.folder.model), ignore_errors=True)
        if (free := shutil.disk_usage(place).free) < model_bytes:
            raise ConfigError(
                f"the model will take {model_bytes:,} bytes, and {place} has {free:,} free. Free some, or make "
                f"{self.home.model} a link to a folder on another disk"
            )

    @contextmanager
    def claimed(self, world: "World") -> Iterator[None]:
        """Elect one keeper for each distinct folder, so that clients with no common disk each get the results.

        Collective across all clients. Other runs are kept out until the block ends, and if it ends well, its
        results then take the place of those that they overwrite.
        """
        overwriting, keeps = self._overwriting, False
        ticket = self.home.path / f".writer-{min(world.gather(secrets.token_hex(8)).values())}"
        # A host may hold only later ranks of a client, whose checkpoints need a keeper too.
        for turn in (world.is_leader, world.shard == 0 and not world.is_leader, world.shard > 0):
            with world.together(), disk.writing(self.home.path), suppress(FileExistsError):
                if turn:
                    ticket.mkdir(parents=True)
                    keeps = True
        self.writes = keeps and world.shard == 0
        self.client_writes = world.gather(self.writes)[world.transport.me._replace(shard=0)]

        def by_keepers(*actions: Callable[[], object]) -> None:
            for action in actions:
                with world.together(), disk.writing(self.home.path):
                    if keeps:
                        action()

        def anywhere(fact: object) -> bool:
            return any(world.gather(keeps and bool(fact)).values())

        def replace() -> None:
            by_keepers(overwriting.complete, overwriting.clear_the_old, overwriting.move_in)

        with ExitStack() as held:
            by_keepers(ticket.rmdir, lambda: self._lock(held.enter_context(self._lock_file.open("a"))))
            by_keepers(self._check_results)  # another run may have come and gone while this one loaded
            if anywhere(overwriting.stage in ("complete", "cleared")):
                replace()
            if self._run.overwrite and anywhere(self.home.saved() or self._present()):
                by_keepers(overwriting.begin)
                self.folder = overwriting.folder
            elif self._run.resume and anywhere(overwriting.stage and overwriting.folder.settings.exists()):
                self.folder = overwriting.folder
                if world.is_leader:
                    logger.info(
                        f"Going on with {self.folder.path}. Delete that folder to keep the earlier run."
                    )
            else:
                by_keepers(overwriting.discard)
            self.held_a_model = bool(self.folder.model_files())
            with world.together(), disk.writing(self.folder.path):
                if self.writes:
                    self.monitors.start(self.folder.path)
            try:
                yield
            except DivergedError:
                # It is not worth resuming. No meeting, since the optimizer may raise this on some ranks only.
                with suppress(OSError):
                    if keeps:
                        overwriting.discard()
                raise
            replace()

    def write(self, path: Path, content: dict[str, Any]) -> None:
        if self.writes:
            disk.write_text(path, to_json(content, indent=2) + "\n")

    def append(self, rows: list[dict[str, Any]]) -> None:
        """Add the metrics of some steps."""
        if self.writes:
            with disk.writing(self.folder.metrics), self.folder.metrics.open("a") as file:
                file.writelines(f"{to_json(row)}\n" for row in rows)
            for row in rows:
                self.monitors.record(row["step"], row)

    def _present(self) -> list[Path]:
        return [*self.home.model_files(), *filter(os.path.lexists, self.home.files)]

    def _check_inputs(self, config_file: Path | None) -> None:
        """A run's own run_config.json is the one input that it may write anew."""
        taken: set[Path] = set()
        drafts: list[Path] = []
        for run in (self.home, self.home.successor):
            saved = (file for folder in run.saved() for file in checkpoint_files(folder))
            taken.update(
                map(Path.resolve, [run.model, *run.files, *run.model_files(), *run.monitor_files(), *saved])
            )
            drafts.append(disk.draft_of(run.model).resolve())
            if config_file and run.wrote(run.settings) and config_file.resolve() == run.settings.resolve():
                config_file = None
        given = {"config": config_file} | self._run.model_dump(include=set(INPUTS))
        for setting, value in given.items():
            for name in filter(None, value if isinstance(value, list) else [value]):
                path = Path(name).expanduser()
                # A folder's files may be links into the output.
                parts = [path, *filter(Path.is_symlink, path.glob("*"))] if path.exists() else []
                if any(
                    real in taken or any(map(real.is_relative_to, drafts))
                    for real in map(Path.resolve, parts)
                ):
                    raise ConfigError(
                        f"--{setting.replace('_', '-')} {name} is among the files that a run in {self.home.path} "
                        "replaces. Copy it elsewhere, or choose another --output"
                    )

    def _check_results(self) -> None:
        run, home, stage = self._run, self.home, self._overwriting.stage
        models = home.model_files()
        in_the_way = [path for path in model_folder.model_files(home.model) if not models]
        if run.overwrite and not stage and os.path.lexists(successor := home.successor.path):
            # A checkpoint may still have been on its way there when its run was discarded.
            paths = successor.glob("[!.]*") if successor.is_dir() else [successor]
            in_the_way += [path for path in paths if path != home.successor.checkpoints]
        if not run.overwrite and not stage:
            in_the_way += [path for path in home.files if os.path.lexists(path) and not home.wrote(path)]
        if in_the_way:
            raise ConfigError(
                f"{in_the_way[0]} is in the way, and no run wrote it. Move it, or choose another --output"
            )
        resumable = home.saved() or stage
        found = [*models, *filter(Path.exists, [home.summary]), *([home.successor.path] if stage else [])]
        if run.overwrite or (run.resume and (resumable or not found)):
            return
        found += [home.metrics] * bool(disk.head(home.metrics))
        found += [folder for folder in home.saved() if step_of(folder.name)]
        # Settings alone are no result if a run left them here, having failed before its first step.
        found += [home.settings] * (home.settings.exists() and not self._lock_file.exists())
        if found:
            resume = "--resume to continue that run, " if resumable else ""
            raise ConfigError(
                f"{home.path} already holds results ({found[0].relative_to(home.path)}). Add {resume}"
                "--overwrite to replace them, or choose another --output"
            )

    def _lock(self, file: IO[str]) -> None:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ConfigError(
                f"another run is writing to {self.home.path}; stop it, or choose another --output"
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
