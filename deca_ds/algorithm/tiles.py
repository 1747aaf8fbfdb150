"""Walks long flat tensors in tiles, so that temporaries stay small and, on a CPU, in cache."""

from collections.abc import Iterator

import torch
from torch import Tensor


def tile_size(device: torch.device) -> int:
    return 2**16 * torch.get_num_threads() if device.type == "cpu" else 2**24


def tiles(*tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    size = tile_size(tensors[0].device)
    return zip(*(tensor.split(size) for tensor in tensors), strict=True)


def squared_norm(values: Tensor) -> Tensor:
    return torch.stack([torch.dot(tile, tile) for (tile,) in tiles(values)]).sum()


def screen(values: Tensor) -> Tensor:
    """1 if all are finite, else 0, with those that are not set to zero. Never waits for a GPU."""
    finite = values.sum().isfinite()
    if not (values.is_cpu and finite):
        values.nan_to_num_(0, 0, 0)
    return finite.float()


def fingerprint(values: Tensor) -> Tensor:
    """Of fp32 values, however they are split. The bits are squared, or round-off up and down would cancel."""
    return torch.stack([tile.view(torch.int32).long().square_().sum() for (tile,) in tiles(values)]).sum()


def sum_of_bits(values: Tensor) -> Tensor:
    """An exact checksum that does not depend on how the values are split."""
    integer = {1: torch.int8, 2: torch.int16}.get(values.itemsize, torch.int32)
    return torch.stack([tile.view(integer).sum() for (tile,) in tiles(values)]).sum()
