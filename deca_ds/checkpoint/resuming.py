"""Finding the newest checkpoint that all clients have, and loading it under any rank count or sharding."""

import json
import logging
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from deca_ds.checkpoint.manifest import (
    CACHE,
    OPTIMIZER,
    DamagedError,
    Manifest,
    folders,
    manifest_path,
    part_path,
    step_of,
)
from deca_ds.errors import CheckpointError
from deca_ds.optimizer import DECA
from deca_ds.optimizer.adapting import merge_saved
from deca_ds.sharding.base import Shards
from deca_ds.world import World
from deca_ds.world.agreement import digest

logger = logging.getLogger("deca_ds")


class Checkpoint:
    """The verified files from which one rank restores its state."""

    def __init__(self, folder: Path, shards: Shards) -> None:
        self.folder, self._shards = folder, shards
        self._manifests = self._read_manifests()
        for manifest in self._manifests:
            manifest.verify(folder)
        first = self._manifests[0]
        self.step, self.identity, self.progress = first.step, first.identity, first.progress
        #: The parameters that training has changed, and the files that hold them.
        self.names, self.parts = list(first.spans), sorted(first.parts.keys() - {OPTIMIZER, CACHE})

    def check_identity(self, identity: dict[str, Any]) -> None:
        now = json.loads(json.dumps(identity))
        changes = [
            f"{key} was {self.identity.get(key)!r} and is now {value!r}"
            for key, value in now.items()
            if self.identity.get(key) != value
        ]
        if changes:
            raise CheckpointError(
                f"{self.folder} belongs to another run: {'; '.join(changes)}. Resume with the model, data "
                "and settings that it began with, or choose another --output"
            )

    def restore(self, optimizer: DECA) -> None:
        """Load the weights and the optimizer's state. Collective within the client."""
        for part in self.parts:
            self._shards.write(self.weights(part))
        optimizer.load_state_dict(self._manifests[0].optimizer | {"slices": self._slices()})

    def add_adapters(self) -> None:
        """To the saved weights in a model that has no optimizer."""
        facts = self._manifests[0].optimizer["deca"]
        if facts.get("adapters"):
            merge_saved(
                self._shards, facts["adapters"]["weights"], facts["settings"]["adapter_rank"], self._slices()
            )

    def _slices(self) -> dict[str, Tensor]:
        return {
            key: tensor for saved in self._manifests for key, tensor in self._load(saved, OPTIMIZER).items()
        }

    def cache(self) -> dict[str, Tensor]:
        """The prefix cache, unless the examples are now dealt to other ranks."""
        first = self._manifests[0]
        return self._load(first, CACHE) if first.layout == self._shards.layout else {}

    def weights(self, part: str) -> dict[str, Tensor]:
        """This rank's slices of the parameters in one of `parts`."""
        pieces = defaultdict(list)
        for manifest in self._manifests:
            for name, saved in self._load(manifest, part).items():
                start, stop = self._shards.span(name)
                offset = manifest.spans[name][0]
                pieces[name].append(saved[max(start - offset, 0) : max(stop - offset, 0)])
        return {name: torch.cat(pieces[name]).to(self._shards.device) for name in sorted(pieces)}

    def _read_manifests(self) -> list[Manifest]:
        """Only this rank's if the client is sharded as it was, so that its hosts need share no disk."""
        shards = self._shards
        if manifest_path(self.folder, shards.rank).exists():
            own = self._manifest(shards.rank)
            if own.layout == shards.layout:
                return [own]
        return [self._manifest(shard) for shard in range(self._manifest(0).layout[1])]

    def _manifest(self, shard: int) -> Manifest:
        path = manifest_path(self.folder, shard)
        if not path.exists():
            raise CheckpointError(f"{path} is missing")
        manifest = Manifest.read(path)
        if (manifest.step, manifest.shard) != (step_of(self.folder.name), shard):
            raise DamagedError(f"{path} was written for rank {manifest.shard} at step {manifest.step}")
        return manifest

    def _load(self, manifest: Manifest, part: str) -> dict[str, Tensor]:
        # Mapped, not read: a rank touches only the ranges that it needs.
        return load_file(part_path(self.folder, manifest.shard, part))


def fingerprint(shards: Shards) -> dict[str, str]:
    """The part of a checkpoint's identity that names the model which training began with. Collective."""
    return {"the model's fingerprint": digest([shards.shapes, shards.checksums()])}


def newest_common(home: Path, shards: Shards, world: World) -> Checkpoint | None:
    """None if no client has trained past its first checkpoint. Collective across all clients."""
    found = world.gather([folder.name for folder in folders(home)])
    names = sorted({name for names in found.values() for name in names}, key=lambda n: (step_of(n), n))
    reasons: list[str] = []
    for name in reversed(names):
        checkpoint, fault = None, None
        try:
            checkpoint = Checkpoint(home / name, shards)
        except CheckpointError as error:
            fault = (isinstance(error, DamagedError), str(error))
        faults = [fault for fault in world.gather(fault).values() if fault]
        if not faults:
            if world.is_leader:
                for reason in reasons:
                    logger.warning("Skipping a checkpoint: %s.", reason)
            return checkpoint
        reasons.append(max(map(tuple, faults))[1])
    if any(map(step_of, names)):
        raise CheckpointError(
            f"no checkpoint is whole on every client: {'; '.join(reasons)}. Restore the files (a client that "
            "changes its sharding must see those of all its former ranks), or start again with --overwrite"
        )
    return None
