"""Turning the clients' checkpoints into a model folder, in one process."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path

from deca_ds.checkpoint.export import export
from deca_ds.checkpoint.manifest import folders, step_of
from deca_ds.checkpoint.resuming import Checkpoint, fingerprint
from deca_ds.config import read_json
from deca_ds.errors import CheckpointError, ConfigError
from deca_ds.sharding import find_shards
from deca_ds.sharding.base import Shards
from deca_ds.training.output import SETTINGS, checkpoints_of
from deca_ds.training.pretrained import Pretrained, load_weights

logger = logging.getLogger("deca_ds")


def export_checkpoint(run: Path, output: Path, step: int | None) -> int:
    """Write the average of the clients whose checkpoints are in the folder `run`, and return its step."""
    if os.path.lexists(output):
        raise ConfigError(f"{output} already exists; choose another --output")
    settings = read_json(run / SETTINGS)
    homes = [home for client in range(settings["clients"]) if (home := checkpoints_of(run, client)).is_dir()]
    names = [folder.name for folder in folders(homes[0])] if homes else []
    if not (wanted := [name for name in names if step_of(name) and step in (None, step_of(name))]):
        steps = ", ".join(str(step_of(name)) for name in names if step_of(name)) or "none"
        finished = f". Its finished model is {run / 'model'}" * (run / "model").is_dir()
        raise CheckpointError(f"{run} has no such checkpoint. Steps saved: {steps}{finished}")

    tokenizer = Pretrained.open(settings["model"]).tokenizer
    shards = find_shards(load_weights(settings["model"], settings["dtype"]), 0, 1)
    clients = _newest_whole(homes, wanted, shards)
    clients[0].check_identity(fingerprint(shards))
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
    export(shards, tokenizer, clients[0].progress["prompt"], output)
    return clients[0].step


def _newest_whole(homes: Sequence[Path], names: Sequence[str], shards: Shards) -> list[Checkpoint]:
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
