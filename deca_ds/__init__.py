"""Serverless full-parameter fine-tuning: block-wise Adam plus gossip between neighbours."""

from importlib import import_module
from typing import Any

# Loaded on first use, so that `deca-ds --help` does not wait for torch.
_HOMES = {
    "DECA": "optimizer",
    "DecaConfig": "config",
    "DecaError": "errors",
    "current_world": "world",
    "fast_step": "fast",
    "init_distributed": "integrations.startup",
    "keep_in_step": "integrations.sampling",
    "simulate": "simulation",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
