"""From a user's file to the batches of one rank. Nothing here communicates with other ranks.

check(path, config)                        # before a launch: reads the first rows only, without torch
source = Source.open(path, config)         # every row, validated
labels = all_labels([source.labels, ...])  # over every client's file and the evaluation file
examples = source.encode(tokenizer, labels, context=model.config.max_position_embeddings)
examples, held_out = hold_out(examples, seed)        # where there is no evaluation file
mine = split(examples, clients, dirichlet, seed)[client]  # where clients share one file
micro_batches, supervised, tokens = Batches(mine, batch_size, shard, shards, accumulation, seed).at(step)
"""

# So that the command line can read the settings without waiting for Arrow or torch.
__lazy_modules__ = [
    "deca_ds.data.batches",
    "deca_ds.data.config",
    "deca_ds.data.examples",
    "deca_ds.data.labels",
    "deca_ds.data.partition",
    "deca_ds.data.source",
]

from deca_ds.data.batches import Batches, collate
from deca_ds.data.config import DataConfig
from deca_ds.data.examples import Example, Examples
from deca_ds.data.labels import Choices, all_labels
from deca_ds.data.partition import hold_out, split
from deca_ds.data.source import Source, check

__all__ = [
    "Batches",
    "Choices",
    "DataConfig",
    "Example",
    "Examples",
    "Source",
    "all_labels",
    "check",
    "collate",
    "hold_out",
    "split",
]
