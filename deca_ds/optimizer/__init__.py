"""DECA as a torch optimizer: schedule, update rule, shards and gossip, put together."""

from deca_ds.optimizer.deca import DECA

__all__ = ["DECA"]
