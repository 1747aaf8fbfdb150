"""From a user's file to the batches of one rank. Nothing here communicates with other ranks.

check(path, config)                        # before a launch: reads the first rows only, without torch
source = Source.open(path, config)         # every row, validated
labels = all_labels([source.labels, ...])  # over every client's file and the evaluation file
examples = source.encode(tokenizer, labels, context=model.config.max_position_embeddings)
examples, held_out = hold_out(examples, seed)        # where there is no evaluation file
mine = split(examples, clients, dirichlet, seed)[client]  # where clients share one file
micro_batches, supervised, tokens = Batches(mine, batch_size, shard, shards, accumulation, seed).at(step)
"""

from importlib import import_module
from typing import Any

# Loaded on first use, so that the command line can read the settings without waiting for Arrow or torch.
_HOMES = {
    "Batches": "batches",
    "Choices": "labels",
    "DataConfig": "config",
    "Example": "examples",
    "Examples": "examples",
    "Source": "source",
    "all_labels": "labels",
    "check": "source",
    "collate": "batches",
    "hold_out": "partition",
    "split": "partition",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
