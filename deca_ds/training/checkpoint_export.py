"""Turning the clients' checkpoints into a model folder, in one process."""

__lazy_modules__ = [
    "deca_ds.checkpoint.base_model",
    "deca_ds.checkpoint.export",
    "deca_ds.checkpoint.resuming",
    "deca_ds.sharding",
    "deca_ds.training.divergence",
    "deca_ds.training.pretrained",
]

import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from deca_ds.checkpoint import disk
from deca_ds.checkpoint.base_model import BaseModelFiles
from deca_ds.checkpoint.export import export
from deca_ds.checkpoint.manifest import folders, step_of
from deca_ds.checkpoint.resuming import Checkpoint, fingerprint
from deca_ds.errors import CheckpointError, ConfigError, DivergedError
from deca_ds.sharding import find_shards
from deca_ds.training.divergence import has_sound_weights
from deca_ds.training.pretrained import Pretrained, load_weights
from deca_ds.training.run_folder import RunFolder
from deca_ds.training.stored_settings import card_of, read_settings

if TYPE_CHECKING:
    from deca_ds.sharding.base import Shards

logger = logging.getLogger("deca_ds")


def export_checkpoint(run: Path, output: Path, step: int | None, model: str | None) -> int:
    """Write the average of the clients whose checkpoints are in the folder `run`, and return its step."""
    if os.path.lexists(output):
        raise ConfigError(f"{output} already exists; choose another --output")
    disk.require_writable(output)
    source = RunFolder(run)
    if not source.wrote(source.settings):
        raise ConfigError(
            f"{run} holds no {source.settings.name} of a run; give the --output of `deca-ds train`"
        )
    source.mention_successor()
    settings = read_settings(source.settings)
    settings["model"] = model or settings["model"]
    homes = [
        home for client in range(settings["clients"]) if (home := source.checkpoints_of(client)).is_dir()
    ]
    names = [folder.name for folder in folders(homes[0])] if homes else []
    if not (wanted := [name for name in names if step_of(name) and step in (None, step_of(name))]):
        steps = ", ".join(str(step_of(name)) for name in names if step_of(name)) or "none"
        finished = f". Its finished model is {source.model}" * bool(source.finished_steps())
        raise CheckpointError(f"{run} has no such checkpoint. Steps saved: {steps}{finished}")

    tokenizer = Pretrained.open(settings["model"]).tokenizer
    shards = find_shards(load_weights(settings["model"], settings["dtype"]), 0, 1)
    clients = _newest_whole(homes, wanted, shards)
    if not fingerprint(shards).items() <= clients[0].identity.items():
        raise CheckpointError(
            f"{run} did not begin with the model {settings['model']}; give that one with --model"
        )
    if len(clients) < settings["clients"]:
        logger.warning(
            f"Averaging only the {len(clients)} of {settings['clients']} clients that {run} holds."
        )
    shares = [client.identity["client_weight"] for client in clients]
    for part in clients[0].parts:
        # As differences from the first client, so that a block on which all agree keeps its bits.
        first = clients[0].weights(part)
        mean = {name: values.float().clone() for name, values in first.items()}
        for client, share in zip(clients[1:], shares[1:], strict=True):
            for name, values in client.weights(part).items():
                mean[name].add_(values.float() - first[name], alpha=share / sum(shares))
        shards.write(mean)
    clients[0].add_adapters()
    if not has_sound_weights(shards):
        raise DivergedError(f"the run had diverged by step {clients[0].step}; try an earlier --step")
    card = card_of(
        settings, clients[0].step, clients[0].progress["prompt"], {}, clients[0].progress.get("privacy")
    )
    export(shards, BaseModelFiles(settings["model"], shards.model), tokenizer, card, output)
    return clients[0].step


def _newest_whole(homes: Sequence[Path], names: Sequence[str], shards: "Shards") -> "list[Checkpoint]":
    reasons = []
    for name in reversed(names):
        try:
            clients = [Checkpoint(home / name, shards) for home in homes]
        except CheckpointError as error:
            reasons.append(str(error))
        else:
            for reason in reasons:
                logger.warning("Skipping a checkpoint: %s.", reason)
            return clients
    raise CheckpointError(f"no checkpoint is whole: {'; '.join(reasons)}. Restore the files")
