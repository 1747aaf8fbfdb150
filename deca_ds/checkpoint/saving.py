"""Saving a run in the background, and pruning what nobody can need any more."""

import os
import secrets
import shutil
import time
from collections import defaultdict
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor, nn

from deca_ds.checkpoint import disk
from deca_ds.checkpoint.manifest import CACHE, OPTIMIZER, Manifest, checksum, folder_name, folders, part_path
from deca_ds.checkpoint.pruning import remove_checkpoint
from deca_ds.model_status import status_of
from deca_ds.optimizer import DECA

KEPT = 2
_LEAST_PAUSE = 60.0
_PAUSE_PER_SECOND_WRITTEN = 50  # holds saving to 2% of the time even if none of it overlapped training


class Saver:
    """Saves one rank's part of each checkpoint. Make it before any weight changes, a resume included."""

    def __init__(self, home: Path, model: nn.Module, optimizer: DECA, identity: dict[str, Any]) -> None:
        self._home, self._optimizer, self._identity = home, optimizer, identity
        self._world = optimizer.world
        self._launch = min(self._world.gather(secrets.randbits(31)).values())
        self._changed: set[str] = set()
        status_of(model).listeners.append(self._changed.update)
        self._writer = ThreadPoolExecutor(1, thread_name_prefix="deca-checkpoint")
        self._writing: Future[tuple[Path, Manifest]] | None = None
        self._last: tuple[Path, Manifest] | None = None
        #: The checkpoints that are kept, each with the best one at its time, which is kept with it.
        self._complete: list[set[Path]] = []
        #: The name of the checkpoint that the run may go back to.
        self.best: str | None = None
        self._leftovers = folders(home)
        #: From the start of each save until it was on disk, mostly beside training.
        self.seconds = 0.0
        self._next_time = time.monotonic() + _LEAST_PAUSE

    def continue_from(self, folder: Path, names: list[str], best: str | None) -> None:
        """The run was restored from `folder`, which held the parameters `names`."""
        self._changed.update(names)
        self.best = best
        self._keep(folder, best)

    @property
    def due(self) -> bool:
        """Whether this rank would save now, going by the clock."""
        return (self._writing is None or self._writing.done()) and time.monotonic() > self._next_time

    def save(self, progress: dict[str, Any], cache: dict[str, Tensor], *, best: bool = False) -> None:
        """Copy what has changed to host memory and return. Collective across all clients."""
        self.commit()
        started = time.monotonic()
        if self._last and self._last[1].step >= self._optimizer.steps:
            self._launch += 1  # a site that waits or catches up saves again at the same step
        folder = self._home / folder_name(self._optimizer.steps, f"{self._launch:08x}")
        self.best = folder.name if best else self.best
        self._optimizer.settle()
        shards, state = self._optimizer.shards, self._optimizer.state_dict(weights=False)
        parts = {
            part: names
            for part, names in _parts(self._optimizer).items()
            if self._changed.intersection(names)
        }
        self._changed.clear()
        tensors = {part: {name: _copy(shards.read(name)) for name in names} for part, names in parts.items()}
        tensors[OPTIMIZER] = {key: _copy(tensor) for key, tensor in state.pop("slices").items()}
        tensors[CACHE] = {key: tensor.cpu().contiguous() for key, tensor in cache.items()}  # never written to
        manifest = Manifest(
            step=self._optimizer.steps,
            shard=self._world.shard,
            layout=shards.layout,
            identity=self._identity,
            progress=progress | {"best": self.best},
            optimizer=state,
            parts={},
            spans={name: shards.span(name) for names in parts.values() for name in names},
        ).model_copy(deep=True)
        self._writing = self._writer.submit(self._write, folder, manifest, tensors, started)

    def commit(self) -> None:
        """Wait until every rank of every client has written its part, and only then prune. Collective."""
        if self._writing is None:
            return
        writing, self._writing = self._writing, None
        with self._world.together():
            self._last = writing.result()
        self._keep(self._last[0], self.best)
        old, self._complete = self._complete[:-KEPT], self._complete[-KEPT:]
        for folder in sorted(set(self._leftovers).union(*old).difference(*self._complete)):
            self._writer.submit(remove_checkpoint, folder)
        self._leftovers = []

    def close(self) -> None:
        self.commit()
        self._writer.shutdown()

    def discard(self) -> None:
        """After `close`, in a run that saved only so that it could go back."""
        for folder in set[Path]().union(*self._complete):
            remove_checkpoint(folder)

    def _keep(self, folder: Path, best: str | None) -> None:
        self._complete.append({folder, self._home / (best or folder.name)})

    def _write(
        self, folder: Path, manifest: Manifest, tensors: dict[str, dict[str, Tensor]], started: float
    ) -> tuple[Path, Manifest]:
        with disk.writing(folder):
            # Moments and cached activations say much about the client's examples.
            self._home.mkdir(mode=0o700, parents=True, exist_ok=True)
            folder.mkdir(exist_ok=True)
            try:
                self._write_parts(folder, manifest, tensors)
                disk.sync(folder)
                manifest.write(folder)
                disk.sync(self._home)
            except Exception:
                # A full disk should not stay full of a checkpoint that can never be used.
                for path in folder.glob(f"*rank-{manifest.shard}.*"):
                    path.unlink()
                raise
        now = time.monotonic()
        self.seconds += now - started
        self._next_time = now + max(_LEAST_PAUSE, _PAUSE_PER_SECOND_WRITTEN * (now - started))
        return folder, manifest

    def _write_parts(self, folder: Path, manifest: Manifest, tensors: dict[str, dict[str, Tensor]]) -> None:
        for part in list(tensors):
            path = part_path(folder, manifest.shard, part)
            save_file(tensors.pop(part), path)
            disk.sync(path)
            manifest.parts[part] = checksum(path)
        if self._last is None:
            return
        earlier, before = self._last
        manifest.spans = before.spans | manifest.spans
        for part in before.parts.keys() - manifest.parts.keys():
            _share(part_path(earlier, manifest.shard, part), part_path(folder, manifest.shard, part))
            manifest.parts[part] = before.parts[part]


def _parts(optimizer: DECA) -> dict[str, list[str]]:
    """The parameters in each tensor file. One that several blocks share goes with the first of them."""
    first: dict[str, int] = {}
    for index, block in enumerate(optimizer.blocks):
        for name in sorted(block.names):
            first.setdefault(name, index)
    parts = defaultdict(list)
    for name, index in first.items():
        parts[f"block-{index}"].append(name)
    return parts


def _copy(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", copy=True).contiguous()


def _share(source: Path, target: Path) -> None:
    """A hard link costs no space, and pruning the earlier checkpoint cannot take the file away."""
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)
        disk.sync(target)
