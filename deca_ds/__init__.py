"""Serverless full-parameter fine-tuning: block-wise Adam plus gossip between neighbours."""

# So that `deca-ds --help` does not wait for torch.
__lazy_modules__ = [
    "deca_ds.config",
    "deca_ds.errors",
    "deca_ds.fast",
    "deca_ds.integrations.sampling",
    "deca_ds.integrations.startup",
    "deca_ds.optimizer",
    "deca_ds.simulation",
    "deca_ds.world",
]

from deca_ds.config import DecaConfig
from deca_ds.errors import DecaError
from deca_ds.fast import fast_step
from deca_ds.integrations.sampling import keep_in_step
from deca_ds.integrations.startup import init_distributed
from deca_ds.optimizer import DECA
from deca_ds.simulation import simulate
from deca_ds.world import current_world

__all__ = [
    "DECA",
    "DecaConfig",
    "DecaError",
    "current_world",
    "fast_step",
    "init_distributed",
    "keep_in_step",
    "simulate",
]
