"""DECA as a torch optimizer: which block is active, its buffers, and a call to the rule."""

from deca_ds.optimizer.deca import DECA

__all__ = ["DECA"]
