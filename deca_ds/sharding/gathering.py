"""The all-gather of weights. gloo's own fills a second buffer and copies out of it, at 2 to 4 times the cost."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

#: Below this many bytes, one collective's latency matters more than the copy.
LARGE = 1 << 20
_stock = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor  # its name on GPU images


class _Broadcasts(dist.Work):
    def __init__(self, works: Sequence[Any]) -> None:
        super().__init__()
        self._works = works

    def wait(self, timeout: timedelta = timedelta(0)) -> bool:
        while self._works:  # a finished work would keep its tensor alive
            work, *self._works = self._works
            work.wait(timeout)
        return True


def all_gather(output_tensor: Tensor, input_tensor: Tensor, group: Any = None, async_op: bool = False) -> Any:
    """`dist.all_gather_into_tensor`; on a CPU, each rank's part is broadcast straight into its place."""
    if not output_tensor.is_cpu or output_tensor.nbytes < LARGE:
        return _stock(output_tensor, input_tensor, group, async_op)
    parts = output_tensor.detach().view(dist.get_world_size(group), input_tensor.numel())
    mine = parts[dist.get_rank(group)]
    if mine.data_ptr() != input_tensor.data_ptr():
        mine.copy_(input_tensor.detach().reshape(-1))
    work = _Broadcasts(
        [dist.broadcast(part, group=group, group_src=rank, async_op=True) for rank, part in enumerate(parts)]
    )
    if async_op:
        return work
    work.wait()
    return None


class FsdpAllGather:
    """In the shape that `FSDPModule.set_custom_all_gather` takes."""

    __call__ = staticmethod(all_gather)
    allocate = staticmethod(torch.empty)
