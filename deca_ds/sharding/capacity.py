"""The largest block that a rank's device can train."""

import psutil
import torch

from deca_ds.config import DecaConfig
from deca_ds.sharding.base import Shards

#: Master weights, two moments and the gradient in fp32, and compression's start and residual.
STATE_BYTES, CODING_BYTES = 16, 6
#: Share of what the weights leave free that a block may take. The rest is for activations.
BLOCK_SHARE = 0.6


def block_capacity(shards: Shards, state_device: torch.device, config: DecaConfig, clients: int) -> int:
    """In elements. It depends on the device's total memory, not on its load, so a rerun plans the same."""
    ranks = shards.layout.ranks
    weights = shards.weight_bytes() if state_device == shards.device else 0
    itemsize = max(parameter.itemsize for parameter in shards.parameters.values())
    return capacity_beside(weights, device_memory(state_device, ranks), ranks, itemsize, config, clients)


def device_memory(device: torch.device, ranks: int) -> int:
    """A GPU's, or this rank's share of the host's."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return psutil.virtual_memory().total // ranks


def capacity_beside(
    weights: int, memory: int, ranks: int, itemsize: int, config: DecaConfig, clients: int
) -> int:
    """Each rank holds its share of the state, and a whole gradient in the weights' dtype."""
    state = (STATE_BYTES + itemsize * config.tracks(clients) + CODING_BYTES * config.compressed) / ranks
    return int(max(memory - weights, memory // 20) * BLOCK_SHARE / (state + itemsize))
