"""Unbiased rounding of fp32 values to 16 bits, with the same result on every client and any sharding."""

import zlib

import torch
from torch import Tensor

from deca_ds.algorithm.tiles import tiles


def round_randomly(values: Tensor, dtype: torch.dtype, key: str, start: int) -> Tensor:
    """Round each value to one of its two neighbours in `dtype`, so that the expected result is the value.

    The draw depends only on `key` and on the element's index, `start` being that of the first.
    """
    if dtype.itemsize >= values.itemsize:
        return values
    rounded = values.to(dtype)
    for exact, near in tiles(values, rounded):
        error = exact - near
        far = torch.nextafter(near, torch.full_like(near, torch.inf).copysign_(error))
        gap = far.float().sub_(near).abs_()
        draw = _uniform(key, start, len(exact), values.device)
        torch.where(draw.mul_(gap) < error.abs_(), far, near, out=near)
        start += len(exact)
    return rounded


def _uniform(key: str, start: int, count: int, device: torch.device) -> Tensor:
    """A counter-based generator: MurmurHash3's finalizer, in wrapping int32 arithmetic."""
    bits = (torch.arange(start, start + count, device=device) * 0x9E3779B1 + zlib.crc32(key.encode())).int()
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        bits ^= (bits >> shift) & ((1 << 32 - shift) - 1)
        bits *= factor - 2**32
    return ((bits >> 8) & 0xFFFFFF).float().mul_(2**-24)
