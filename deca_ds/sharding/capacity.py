"""The largest block that a rank's device can train."""

import psutil
import torch

from deca_ds.sharding.base import Shards
from deca_ds.sharding.state import Buffers, state_bytes

#: Share of what the weights leave free that a block may take. The rest is for activations, and for adapters
#: and what they keep of every layer.
BLOCK_SHARE, BESIDE_ADAPTERS = 0.6, 0.3


def block_capacity(shards: Shards, state_device: torch.device, buffers: Buffers, adapters: bool) -> int:
    """In elements. It depends on the device's total memory, not on its load, so a rerun plans the same."""
    ranks = shards.layout.ranks
    weights = shards.weight_bytes() if state_device == shards.device else 0
    itemsize = max(parameter.itemsize for parameter in shards.parameters.values())
    return capacity_beside(weights, device_memory(state_device, ranks), ranks, itemsize, buffers, adapters)


def device_memory(device: torch.device, ranks: int) -> int:
    """A GPU's, or this rank's share of the host's."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return psutil.virtual_memory().total // ranks


def capacity_beside(
    weights: int, memory: int, ranks: int, itemsize: int, buffers: Buffers, adapters: bool
) -> int:
    """Each rank holds its share of the state, and a whole gradient in the weights' dtype."""
    state = state_bytes(buffers, itemsize) / ranks
    return int(
        max(memory - weights, memory // 20)
        * (BESIDE_ADAPTERS if adapters else BLOCK_SHARE)
        / (state + itemsize)
    )
