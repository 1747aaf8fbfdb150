"""The largest block that a rank's device can train."""

import psutil
import torch

from deca_ds.sharding.base import Shards

#: Master weights, two moments and the gradient in fp32, and compression's start and residual.
STATE_BYTES, CODING_BYTES = 16, 6
#: Share of what the weights leave free that a block may take. The rest is for activations.
BLOCK_SHARE = 0.6


def block_room(shards: Shards, state_device: torch.device, compressed: bool) -> int:
    """In elements. It depends on the device's total memory, not on its load, so a rerun plans the same."""
    if state_device.type == "cuda":
        memory = torch.cuda.get_device_properties(state_device).total_memory
    else:
        memory = psutil.virtual_memory().total // shards.layout.ranks
    if state_device == shards.device:
        memory = max(memory - shards.weight_bytes(), memory // 20)
    whole_gradient = max(parameter.itemsize for parameter in shards.parameters.values())
    state = (STATE_BYTES + CODING_BYTES * compressed) / shards.layout.ranks
    return int(memory * BLOCK_SHARE / (state + whole_gradient))
